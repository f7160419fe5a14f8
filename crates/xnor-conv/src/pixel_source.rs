//! Reading a call's input as packed words, from f32 values or from bits.

use crate::bit_images::BitImages;
use crate::pixel_matrix::{PixelMatrix, PixelRun};
use crate::words::{append_bits, count_words};
use gemm_pack::MatRef;
use gemm_pack::bits::{self, WORD_BITS};
use im2col::Images;
use std::marker::PhantomData;
use std::ops::Range;
use std::slice;
use tilework_core::RawMat;
use tilework_simd::{Backend, Simd, with_simd};

/// The cost of binarizing one f32 that is read from L3.
pub(crate) const BINARIZE_CYCLES_PER_ELEMENT: f64 = 0.2;

/// f32 pixels that are borrowed for `'a`.
#[derive(Clone, Copy)]
pub(crate) struct FloatPixels<'a> {
    matrix: PixelMatrix,
    pixel_count: usize,
    borrow: PhantomData<&'a [f32]>,
}

impl<'a> From<Images<'a>> for FloatPixels<'a> {
    fn from(images: Images<'a>) -> Self {
        let raw = images.raw();
        let pixel_count = raw.shape.batch * raw.shape.pixel_count();
        Self { matrix: raw.into(), pixel_count, borrow: PhantomData }
    }
}

impl<'a> From<MatRef<'a>> for FloatPixels<'a> {
    fn from(rows: MatRef<'a>) -> Self {
        let raw = rows.raw();
        Self { matrix: raw.into(), pixel_count: raw.row_count, borrow: PhantomData }
    }
}

impl FloatPixels<'_> {
    /// The address and strides. The elements must not be written.
    pub fn matrix(self) -> PixelMatrix {
        self.matrix
    }

    /// `[pixel_count, channel_count]`.
    pub fn shape(self) -> [usize; 2] {
        [self.pixel_count, self.matrix.channel_count()]
    }

    /// As [`PixelMatrix::split_by_sample`], and panics unless the elements are within the batch.
    #[inline]
    fn split_checked(
        self,
        pixels: PixelRun,
        channels: Range<usize>,
    ) -> impl Iterator<Item = (Range<usize>, RawMat)> {
        let last_offset = pixels.len.saturating_sub(1).saturating_mul(pixels.step);
        assert!(pixels.len == 0 || pixels.first.saturating_add(last_offset) < self.pixel_count);
        assert!(channels.end <= self.matrix.channel_count());
        self.matrix.split_by_sample(pixels, channels)
    }

    /// Packs `pixels` × `channels` into whole words for each pixel. `thresholds` has an entry for
    /// every channel of the batch.
    pub fn binarize(
        self,
        backend: Backend,
        pixels: PixelRun,
        channels: Range<usize>,
        thresholds: Option<&[f32]>,
        words: &mut [u32],
    ) {
        let pixel_words = count_words(channels.len());
        let thresholds = thresholds.map(|thresholds| &thresholds[channels.clone()]);
        for (rows, block) in self.split_checked(pixels, channels) {
            // SAFETY: `split_checked` yields only elements of the borrowed view.
            let block = unsafe { MatRef::from_raw(block) };
            let words = &mut words[rows.start * pixel_words..rows.end * pixel_words];
            bits::pack_signs(backend, block, thresholds, words);
        }
    }

    /// Writes the mean |x| over all channels for each of `pixels`.
    pub fn average_magnitudes(self, backend: Backend, pixels: PixelRun, means: &mut [f32]) {
        let channel_count = self.matrix.channel_count();
        for (rows, block) in self.split_checked(pixels, 0..channel_count) {
            // SAFETY: `split_checked` yields only elements of the borrowed view, and `rows` has the
            // block's row count.
            with_simd!(backend, |simd| unsafe { sum_magnitudes(simd, block, &mut means[rows]) });
        }
        means.iter_mut().for_each(|sum| *sum /= channel_count as f32);
    }

    /// The address range of `pixels`, if they are contiguous.
    pub fn address_range(self, pixels: Range<usize>) -> Option<Range<*const u8>> {
        let matrix = self.matrix.as_row_major()?;
        let address_of = |pixel: usize| matrix.at(pixel, 0).cast_const().cast();
        (matrix.row_stride == matrix.column_count as isize)
            .then(|| address_of(pixels.start)..address_of(pixels.end))
    }
}

/// Sums |x| along each row, in an order that does not depend on the other rows.
///
/// # Safety
/// - `block` is readable.
/// - `sums` has at most `block.row_count` elements.
#[inline(always)]
unsafe fn sum_magnitudes<S: Simd>(simd: S, block: RawMat, sums: &mut [f32]) {
    debug_assert!(sums.len() <= block.row_count);
    if block.has_contiguous_rows() {
        for (row, sum) in sums.iter_mut().enumerate() {
            // SAFETY: `row` is a row of the block, and rows are contiguous.
            let values = unsafe { slice::from_raw_parts(block.at(row, 0), block.column_count) };
            let vectors = values.chunks_exact(S::LANES);
            let remainder = vectors.remainder();
            let mut accumulator =
                if remainder.is_empty() { simd.zero() } else { simd.abs(simd.read(remainder)) };
            for vector in vectors {
                accumulator = simd.add(accumulator, simd.abs(simd.read(vector)));
            }
            *sum = simd.reduce_sum(accumulator);
        }
        return;
    }
    sums.fill(0.0);
    for column in 0..block.column_count {
        for (row, sum) in sums.iter_mut().enumerate() {
            // SAFETY: `row` and `column` are within the block's shape.
            *sum += unsafe { *block.at(row, column) }.abs();
        }
    }
}

/// The input of a convolution or a dense layer.
#[derive(Clone, Copy)]
pub(crate) enum PixelSource<'a> {
    Floats(FloatPixels<'a>),
    Bits(BitImages<'a>),
    /// Each sample is one pixel, whose channels are the sample's values in NHWC order.
    FlattenedBits(BitImages<'a>),
}

impl PixelSource<'_> {
    /// Writes `pixels` × `channels` as whole words for each pixel. `thresholds` applies only to f32
    /// input. Flattened input requires all channels.
    pub fn pack(
        self,
        backend: Backend,
        pixels: PixelRun,
        channels: Range<usize>,
        thresholds: Option<&[f32]>,
        words: &mut [u32],
    ) {
        let (bits, flattened_count, copied_channels) = match self {
            Self::Floats(values) => {
                return values.binarize(backend, pixels, channels, thresholds, words);
            }
            Self::Bits(bits) => (bits, 1, channels.clone()),
            Self::FlattenedBits(bits) => {
                (bits, bits.shape().height * bits.shape().width, 0..bits.shape().channels)
            }
        };
        let (stored_channels, pixel_words) = (bits.shape().channels, count_words(channels.len()));
        let is_word_aligned =
            copied_channels.len() == stored_channels && stored_channels.is_multiple_of(WORD_BITS);
        if is_word_aligned && pixels.step == 1 {
            words.copy_from_slice(&bits.words()[pixels.first * pixel_words..][..words.len()]);
            return;
        }
        for (index, target) in words.chunks_exact_mut(pixel_words).enumerate() {
            let first_stored = (pixels.first + index * pixels.step) * flattened_count;
            for offset in 0..flattened_count {
                let source = bits.pixel_words(first_stored + offset);
                append_bits(target, offset * stored_channels, source, copied_channels.clone());
            }
        }
    }
}
