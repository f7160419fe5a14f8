//! Pooling over all spatial axes.

use super::kernel::reduce_pair;
use super::operator;
use super::reduction::{Divisor, Reduction, Strategy};
use crate::driver::Operands;
use crate::kind::{Avg, Max, PoolKind};
use crate::window::WindowSettings;
use im2col::{Axis, BatchShape, Destination, Dims, Images, ImagesBuf, Volumes, VolumesMut};
use std::marker::PhantomData;
use tilework_core::{CpuProfile, Result, parallel};
use tilework_simd::{Backend, Isa, MAX_LANES, Simd, with_simd};

/// The mean of each channel of an image or volume, as PyTorch's `nn.AdaptiveAvgPool2d(1)`.
pub type GlobalAvgPool = GlobalPool<Avg>;
/// The maximum of each channel of an image or volume, as PyTorch's `nn.AdaptiveMaxPool2d(1)`. It
/// propagates NaN.
pub type GlobalMaxPool = GlobalPool<Max>;

/// A global pooling layer: [`GlobalAvgPool`] or [`GlobalMaxPool`].
#[derive(Clone, Copy, Debug)]
pub struct GlobalPool<K: PoolKind> {
    pub(super) backend: Backend,
    marker: PhantomData<K>,
}

impl<K: PoolKind> Default for GlobalPool<K> {
    fn default() -> Self {
        Self::new()
    }
}

impl<K: PoolKind> GlobalPool<K> {
    pub(super) const REDUCTION: Reduction =
        if K::IS_MAX { Reduction::Max } else { Reduction::Mean(Divisor::ValidTaps) };

    /// The layer, on the best instruction set.
    pub fn new() -> Self {
        Self { backend: Backend::best(), marker: PhantomData }
    }

    /// The layer, on a given instruction set.
    pub fn with_isa(isa: Isa) -> Result<Self> {
        Ok(Self { backend: Backend::new(isa)?, marker: PhantomData })
    }

    /// The instruction set that the layer runs on.
    pub fn isa(&self) -> Isa {
        self.backend.isa()
    }

    /// Runs a batch, and allocates its result, which has one pixel for each sample.
    pub fn forward<'x, S: BatchShape>(
        &self,
        x: impl Into<Images<'x, f32, S>>,
    ) -> Result<ImagesBuf<f32, S>> {
        let x = x.into();
        let mut output = ImagesBuf::zeros(self.output_shape(x.shape())?, x.layout())?;
        self.forward_into(x, &mut output)?;
        Ok(output)
    }

    /// Runs a batch into `out`, which must have the [output shape](Self::output_shape).
    pub fn forward_into<'x, 'y, S: BatchShape>(
        &self,
        x: impl Into<Images<'x, f32, S>>,
        out: impl Destination<'y, f32, S>,
    ) -> Result<()> {
        let x = x.into();
        let output = out.images(self.output_shape(x.shape())?, x.layout())?.into_volumes();
        let reduction = Self::REDUCTION;
        match x.get_plane(0, 0) {
            Some(_) => reduce_planes(self.backend, reduction, x.into_volumes(), output),
            // SAFETY: `output` has the shape of `x` with one pixel.
            None => unsafe { reduce_pixels(self.backend, reduction, x.into_volumes(), output) },
        }
    }

    /// The shape of the output for an `input` of this shape.
    pub fn output_shape<S: BatchShape>(&self, input: S) -> Result<S> {
        let input = input.to_dims();
        let axes = ["depth", "height", "width"].into_iter().zip(input.spatial());
        axes.into_iter().try_for_each(|(name, len)| tilework_core::check::positive(name, len))?;
        Ok(S::from_dims(input.with_spatial([1; 3])))
    }
}

/// The axes of one window that covers images of `size`.
pub(super) fn describe_whole_window(size: [usize; 3]) -> Result<[Axis; 3]> {
    let mut window = WindowSettings::UNIT;
    window.0.iter_mut().zip(size).for_each(|(axis, len)| axis.kernel = len);
    window.validate(2)?.over(size)
}

/// Pools an input whose channels are contiguous, as one window over its stacked slices.
///
/// # Safety
/// `output` has the shape of `input` with one pixel.
unsafe fn reduce_pixels(
    backend: Backend,
    reduction: Reduction,
    input: Volumes<'_>,
    output: VolumesMut<'_>,
) -> Result<()> {
    let operands = Operands::new(input, output).stack_input_slices();
    let axes @ [_, height_axis, width_axis] =
        describe_whole_window(operands.input().shape.spatial())?;
    let strategy = Strategy::select([height_axis, width_axis], false);
    // SAFETY: the window covers the input, so `axes` have one output, as `output` has.
    unsafe { operator::run_strategy(backend, reduction, strategy, axes, operands) }
}

/// Pools an input whose planes are contiguous.
fn reduce_planes(
    backend: Backend,
    reduction: Reduction,
    input: Volumes<'_>,
    mut output: VolumesMut<'_>,
) -> Result<()> {
    const CYCLES_PER_ELEMENT: f64 = 0.2;
    const CYCLES_PER_PLANE: f64 = 20.0;
    let shape @ Dims { batch, channels, .. } = input.raw().shape;
    let plane_cycles = shape.pixel_count() as f64 * CYCLES_PER_ELEMENT + CYCLES_PER_PLANE;
    let reduce_into = |first_sample: usize, results: &mut [f32]| {
        let cycles = results.len() as f64 * plane_cycles;
        let thread_count = parallel::estimate_thread_count(CpuProfile::current(), cycles);
        parallel::for_each_chunk_mut(results, MAX_LANES, thread_count, |first_index, results| {
            with_simd!(backend, |simd| for (index, result) in (first_index..).zip(results) {
                let plane = input.get_plane(first_sample + index / channels, index % channels);
                let plane = plane.expect("the output has one element for each plane");
                *result = match reduction {
                    Reduction::Max => compute_max(simd, plane),
                    Reduction::Mean(_) => compute_mean(simd, plane),
                };
            })
        })
    };
    if let Some(results) = output.reborrow().into_slice() {
        reduce_into(0, results);
        return Ok(());
    }
    for sample in 0..batch {
        let results = output.reborrow().samples(sample..sample + 1)?.into_slice();
        reduce_into(sample, results.expect("the channels of one pixel are contiguous"));
    }
    Ok(())
}

/// The number of independent accumulators, which hides the latency of the reduction.
const ACCUMULATOR_COUNT: usize = 4;

#[inline(always)]
fn compute_mean<S: Simd>(simd: S, values: &[f32]) -> f32 {
    /// The number of values that each lane sums in f32 before the sum is added to the f64 total.
    const TERMS_PER_LANE: usize = 128;
    let mut total = 0.0;
    for chunk in values.chunks(TERMS_PER_LANE * ACCUMULATOR_COUNT * S::LANES) {
        let groups = chunk.chunks_exact(ACCUMULATOR_COUNT * S::LANES);
        let mut sums = [simd.zero(); ACCUMULATOR_COUNT];
        for vector in groups.remainder().chunks(S::LANES) {
            sums[0] = simd.add(sums[0], simd.read(vector));
        }
        for group in groups {
            for (index, sum) in sums.iter_mut().enumerate() {
                *sum = simd.add(*sum, simd.read(&group[index * S::LANES..]));
            }
        }
        let sum = simd.add(simd.add(sums[0], sums[1]), simd.add(sums[2], sums[3]));
        total += f64::from(simd.reduce_sum(sum));
    }
    (total / values.len() as f64) as f32
}

/// The maximum of `values`, which is not empty.
#[inline(always)]
fn compute_max<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let mut maxima = [simd.splat(values[0]); ACCUMULATOR_COUNT];
    if values.len() < S::LANES {
        for &value in values {
            maxima[0] = reduce_pair::<S, true>(simd, maxima[0], simd.splat(value));
        }
        return simd.first_lane(maxima[0]);
    }
    // The last vectors overlap earlier ones, which does not change a maximum.
    let last_start = values.len() - S::LANES;
    for start in (0..values.len()).step_by(ACCUMULATOR_COUNT * S::LANES) {
        for (index, maximum) in maxima.iter_mut().enumerate() {
            let vector = &values[last_start.min(start + index * S::LANES)..][..S::LANES];
            *maximum = reduce_pair::<S, true>(simd, *maximum, simd.read(vector));
        }
    }
    let mut maximum = maxima[0];
    for other in &maxima[1..] {
        maximum = reduce_pair::<S, true>(simd, maximum, *other);
    }
    for step in 0..S::LANES.ilog2() {
        maximum = reduce_pair::<S, true>(simd, maximum, simd.swap_lanes(maximum, 1 << step));
    }
    simd.first_lane(maximum)
}
