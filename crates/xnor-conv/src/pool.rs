//! Max pooling on bits.
//!
//! A maximum is −1, a set bit, only if every tap is, so pooling is a bitwise and. A channel that
//! takes the minimum instead is inverted before and after it.

use crate::bit_images::{BitDestination, BitImages, BitImagesBuf, resolve_bit_output};
use crate::words::{count_words, low_bit_mask};
use gemm_pack::bits::WORD_BITS;
use im2col::{Geometry, Padding, PerAxis, Shape, Window};
use std::sync::Arc;
use tilework_core::memory::{Buffer, Scratch, Workspace, WorkspaceSize};
use tilework_core::{CpuProfile, Error, Result, check, parallel};

/// The cost of combining one word of one tap.
const CYCLES_PER_TAP_WORD: f64 = 1.0;

/// Max pooling of ±1 images, with the options of PyTorch's `nn.MaxPool2d`.
#[derive(Clone, Debug)]
pub struct BitMaxPool2d {
    window: Window,
    minimum_channels: Option<Arc<ChannelMask>>,
}

/// One bit for each channel.
#[derive(Debug)]
struct ChannelMask {
    channel_count: usize,
    words: Buffer<u32>,
}

/// The settings of a [`BitMaxPool2d`]. They are validated by [`build`](Self::build).
#[derive(Clone, Debug)]
#[must_use]
pub struct BitMaxPool2dBuilder<'a> {
    window: Window,
    scale: Option<&'a [f32]>,
}

impl<'a> BitMaxPool2dBuilder<'a> {
    /// Sets the stride, in pixels. The default is the kernel size.
    pub fn stride(self, stride: impl Into<PerAxis>) -> Self {
        Self { window: self.window.stride(stride), ..self }
    }

    /// Sets the distance between taps, in pixels.
    pub fn dilation(self, dilation: impl Into<PerAxis>) -> Self {
        Self { window: self.window.dilation(dilation), ..self }
    }

    /// Sets the padding. Padded taps are ignored.
    pub fn padding(self, padding: impl Into<Padding>) -> Self {
        Self { window: self.window.padding(padding), ..self }
    }

    /// Rounds the output size up, which keeps a last window that extends past the padding.
    pub fn ceil_mode(self, ceil_mode: bool) -> Self {
        Self { window: self.window.ceil_mode(ceil_mode), ..self }
    }

    /// Declares that the trained network pools *before* it applies `scale` and takes the sign, as in
    /// convolution, pooling, batch norm, sign. Channels with a negative scale then take the minimum
    /// of their bits. Pass the convolution's [`scale`](crate::BinaryConv2d::scale).
    pub fn before_scale(self, scale: &'a [f32]) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Validates the settings.
    pub fn build(self) -> Result<BitMaxPool2d> {
        self.window.check()?;
        let find_negative_channels = |scale: &[f32]| {
            check::finite("before_scale", scale)?;
            let mut words = Buffer::zeroed("before_scale", count_words(scale.len()))?;
            for (channel, &factor) in scale.iter().enumerate() {
                words[channel / WORD_BITS] |= u32::from(factor < 0.0) << (channel % WORD_BITS);
            }
            Ok::<_, Error>(Arc::new(ChannelMask { channel_count: scale.len(), words }))
        };
        let minimum_channels = self.scale.map(find_negative_channels).transpose()?;
        Ok(BitMaxPool2d { window: self.window, minimum_channels })
    }
}

impl BitMaxPool2d {
    /// Starts a layer with windows of size `kernel`, which by default do not overlap.
    pub fn builder<'a>(kernel: impl Into<PerAxis>) -> BitMaxPool2dBuilder<'a> {
        let kernel = kernel.into();
        BitMaxPool2dBuilder { window: Window::new(kernel).stride(kernel), scale: None }
    }

    /// The shape of the result for an input of `shape`.
    pub fn output_shape(&self, shape: Shape) -> Result<Shape> {
        if let Some(mask) = &self.minimum_channels
            && mask.channel_count != shape.channels
        {
            let expected = format_args!("{} channels, as in before_scale", mask.channel_count);
            return Err(Error::shape("input", expected, shape));
        }
        self.window.over(shape.size())?.output_shape(shape.batch, shape.channels)
    }

    /// Pools a batch, and allocates the result.
    pub fn forward<'x>(&self, input: impl Into<BitImages<'x>>) -> Result<BitImagesBuf> {
        let input = input.into();
        let mut output = BitImagesBuf::new(self.output_shape(input.shape())?)?;
        self.forward_into(input, &mut output)?;
        Ok(output)
    }

    /// Pools a batch into `output`.
    pub fn forward_into<'x, 'y>(
        &self,
        input: impl Into<BitImages<'x>>,
        output: impl BitDestination<'y>,
    ) -> Result<()> {
        let input = input.into();
        self.pool_batch(input, resolve_bit_output(output, self.output_shape(input.shape())?)?)
    }

    fn pool_batch(&self, input: BitImages<'_>, output: &mut [u32]) -> Result<()> {
        let (profile, geometry) = (CpuProfile::current(), self.window.over(input.shape().size())?);
        let pixel_words = count_words(input.shape().channels);
        let inverted = self.minimum_channels.as_ref().map(|mask| &*mask.words);
        let pooling = RowPooling { input, geometry, inverted, pixel_words };

        let scratch_size = pooling.separable_scratch_size();
        let is_separable = scratch_size.bytes() <= profile.l2_bytes;
        let mut scratch =
            Scratch::acquire(if is_separable { scratch_size } else { WorkspaceSize::ZERO })?;
        let [tap_rows, tap_columns] = geometry.axes().map(|axis| axis.kernel().min(axis.input()));
        let cycles = CYCLES_PER_TAP_WORD * output.len() as f64 * (tap_rows * tap_columns) as f64;
        let thread_count = parallel::estimate_thread_count(profile, cycles);
        let row_words = geometry.columns.output() * pixel_words;
        let task = |first_word: usize, words: &mut [u32], workspace: Workspace<'_>| {
            let rows = (first_word / row_words..).zip(words.chunks_exact_mut(row_words));
            if is_separable {
                pooling.pool_separably(rows, workspace);
            } else {
                pooling.pool_directly(rows);
            }
        };
        parallel::run_on_chunks(output, row_words, thread_count, scratch.workspace(), task);
        Ok(())
    }
}

/// Computes output rows. A row index counts through all samples.
struct RowPooling<'a> {
    input: BitImages<'a>,
    geometry: Geometry,
    /// The channels that take the minimum.
    inverted: Option<&'a [u32]>,
    pixel_words: usize,
}

impl RowPooling<'_> {
    fn input_row_words(&self) -> usize {
        self.geometry.columns.input() * self.pixel_words
    }

    fn inversion_mask(&self, word_index: usize) -> u32 {
        self.inverted.map_or(0, |words| words[word_index])
    }

    fn separable_scratch_size(&self) -> WorkspaceSize {
        WorkspaceSize::of::<u32>(self.input_row_words().saturating_mul(2))
    }

    /// The input rows under the valid taps of `output_row`.
    fn input_rows(&self, output_row: usize) -> impl Iterator<Item = &[u32]> + Clone {
        let (axis, row_words) = (self.geometry.rows, self.input_row_words());
        let (sample, y) = (output_row / axis.output(), output_row % axis.output());
        axis.taps(y).map(move |tap| {
            let input_row = sample * axis.input() + axis.position(y, tap) as usize;
            &self.input.words()[input_row * row_words..][..row_words]
        })
    }

    /// Reduces each output row's input along the height into scratch, and then along the width.
    fn pool_separably<'y>(
        &self,
        rows: impl Iterator<Item = (usize, &'y mut [u32])>,
        mut workspace: Workspace<'_>,
    ) {
        let row_words = self.input_row_words();
        let (masks, maxima) = workspace.take::<u32>(2 * row_words).split_at_mut(row_words);
        for (mask, word_index) in masks.iter_mut().zip((0..self.pixel_words).cycle()) {
            *mask = self.inversion_mask(word_index);
        }
        for (output_row, output) in rows {
            maxima.fill(u32::MAX);
            for input_row in self.input_rows(output_row) {
                for ((maximum, word), mask) in maxima.iter_mut().zip(input_row).zip(&*masks) {
                    *maximum &= word ^ mask;
                }
            }
            self.reduce_along_width(output, |offset, _| maxima[offset]);
        }
    }

    /// Reads every tap of every window. It needs no scratch.
    fn pool_directly<'y>(&self, rows: impl Iterator<Item = (usize, &'y mut [u32])>) {
        for (output_row, output) in rows {
            let input_rows = self.input_rows(output_row);
            self.reduce_along_width(output, |offset, mask| {
                input_rows.clone().fold(u32::MAX, |maximum, row| maximum & (row[offset] ^ mask))
            });
        }
    }

    /// Writes one output row. `column_maximum(offset, inversion_mask)` is the reduction along the
    /// height of the word at `offset` in an input row.
    #[inline]
    fn reduce_along_width(&self, output: &mut [u32], column_maximum: impl Fn(usize, u32) -> u32) {
        let (axis, pixel_words) = (self.geometry.columns, self.pixel_words);
        let window_stride = axis.stride().saturating_mul(pixel_words);
        let tap_stride = axis.dilation().saturating_mul(pixel_words);
        for run in axis.runs() {
            for word_index in 0..pixel_words {
                let used_bits = low_bit_mask(self.input.shape().channels - word_index * WORD_BITS);
                let mask = self.inversion_mask(word_index);
                let mut offset = run.input * pixel_words + word_index;
                for x in run.outputs.clone() {
                    let maximum = (0..run.taps.len()).fold(used_bits, |maximum, tap| {
                        maximum & column_maximum(offset + tap * tap_stride, mask)
                    });
                    output[x * pixel_words + word_index] = maximum ^ mask;
                    offset = offset.wrapping_add(window_stride);
                }
            }
        }
    }
}
