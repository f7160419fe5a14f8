//! The one-dimensional input and output transforms, on vectors of channels. A tile takes one pass
//! along each axis.

use tilework_simd::optimization_barrier;

/// The addresses of a batch of sequences of points. Strides are in elements.
#[derive(Clone, Copy)]
pub(super) struct StridedPtr {
    pub start: *mut f32,
    pub point_stride: isize,
    pub sequence_stride: isize,
}

impl StridedPtr {
    #[inline]
    pub fn new(start: *const f32, point_stride: usize, sequence_stride: usize) -> Self {
        let [point_stride, sequence_stride] =
            [point_stride, sequence_stride].map(usize::cast_signed);
        Self { start: start.cast_mut(), point_stride, sequence_stride }
    }

    #[inline(always)]
    pub fn skip_sequences(self, count: usize) -> Self {
        let offset = optimization_barrier(self.sequence_stride.wrapping_mul(count as isize));
        Self { start: self.start.wrapping_offset(offset), ..self }
    }

    #[inline(always)]
    fn skip_channels(self, count: usize) -> Self {
        Self { start: self.start.wrapping_add(count), ..self }
    }

    #[inline(always)]
    fn locate_point(self, index: usize) -> *mut f32 {
        self.start.wrapping_offset(self.point_stride.wrapping_mul(index as isize))
    }
}

/// A batch of sequences to transform. Each of their points is a run of contiguous channels.
#[derive(Clone, Copy)]
pub(super) struct TransformBatch {
    pub source: StridedPtr,
    pub sequence_count: usize,
    pub channel_count: usize,
}

impl TransformBatch {
    /// The same batch as one sequence of more channels, if its sequences are adjacent in the source.
    /// They must be adjacent in the target.
    #[inline]
    pub fn merge_if_contiguous(self) -> Self {
        let channel_count = self.sequence_count * self.channel_count;
        match self.source.sequence_stride == self.channel_count as isize {
            true => Self { sequence_count: 1, channel_count, ..self },
            false => self,
        }
    }
}

/// Calls the instance of a generic function whose constants are `$sizes`, in f32 or in the `$integer`
/// arithmetic. The first list of sizes is for both, and the second for f32 alone.
macro_rules! dispatch_sizes {
    (
        $shape:expr, $integer:ty, $sizes:expr, $function:ident $arguments:tt,
        $([$($n:literal)*])*, $([$($m:literal)*])*
    ) => {
        match ($shape.is_integer(), $sizes) {
            $((true, [$($n),*]) => dispatch_sizes!(@call $shape, $function, $integer, [$($n)*], $arguments),)*
            $((false, [$($n),*]) => dispatch_sizes!(@call $shape, $function, Float, [$($n)*], $arguments),)*
            $((false, [$($m),*]) => dispatch_sizes!(@call $shape, $function, Float, [$($m)*], $arguments),)*
            _ => unreachable!("an axis has 1 to 9 points, and one output or fewer outputs than points"),
        }
    };
    (@call $shape:expr, $function:ident, $arithmetic:ty, [$($n:literal)*], ($($argument:expr),*)) => {
        with_simd!($shape.backend, |simd| $function::<_, $arithmetic, $($n),*>(simd, $($argument),*))
    };
}

/// Evaluates `$body` with `$from` and `$to` at each vector in `$channels` of each sequence.
macro_rules! for_each_vector {
    ($batch:expr, $target:expr, $channels:expr, |$from:ident, $to:ident| $body:expr) => {{
        let (mut source, mut target) = ($batch.source, $target);
        for _ in 0..$batch.sequence_count {
            let mut channel = $channels.start;
            while channel < $channels.end {
                let ($from, $to) = (source.skip_channels(channel), target.skip_channels(channel));
                $body;
                channel += S::LANES;
            }
            (source, target) = (source.skip_sequences(1), target.skip_sequences(1));
        }
    }};
}

// These follow the macros that they use.
mod inputs;
mod outputs;

pub(super) use outputs::{OutputRows, OutputTarget};
