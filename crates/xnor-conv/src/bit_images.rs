//! Batches of ±1 images, stored as bits.

use crate::pixel_matrix::for_each_pixel_chunk_mut;
use crate::words::count_words;
use gemm_pack::bits::{self, WORD_BITS};
use im2col::{Destination, ImagesBuf, Layout, Shape};
use tilework_core::{CpuProfile, Error, Result, check, parallel};
use tilework_simd::{Backend, Isa};

/// The cost of unpacking one bit to an f32 that is written to L3.
const UNPACK_CYCLES_PER_ELEMENT: f64 = 0.25;

/// A read-only batch of ±1 images, with one bit for each value.
///
/// Pixels are in NHWC order, and each occupies whole `u32` words. Channel `c` is bit `c % 32` of the
/// pixel's word `c / 32`, counting from the least significant bit. A set bit is −1 and a clear one
/// +1, as in Larq Compute Engine. The bits past the last channel are ignored when read, and cleared
/// when written.
#[derive(Clone, Copy, Debug)]
pub struct BitImages<'a> {
    words: &'a [u32],
    shape: Shape,
}

/// The shape of the word array that stores bits of `shape`.
fn to_word_shape(shape: Shape) -> Result<Shape> {
    shape.elements()?;
    Ok(Shape { channels: count_words(shape.channels), ..shape })
}

impl<'a> BitImages<'a> {
    /// Views `words` as `[batch, height, width, channels]`.
    pub fn new(words: &'a [u32], [batch, height, width, channels]: [usize; 4]) -> Result<Self> {
        let shape = Shape { batch, height, width, channels };
        check::length("words", &[to_word_shape(shape)?.elements()?], words.len())?;
        Ok(Self { words, shape })
    }

    /// The dimensions. `channels` counts bits, not words.
    #[inline]
    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// The packed words.
    #[inline]
    pub fn words(&self) -> &'a [u32] {
        self.words
    }

    /// The value, −1 or 1, at `[sample, row, column, channel]`.
    pub fn get(&self, [sample, row, column, channel]: [usize; 4]) -> Option<i8> {
        let Shape { batch, height, width, channels } = self.shape;
        (sample < batch && row < height && column < width && channel < channels).then(|| {
            let word =
                self.pixel_words((sample * height + row) * width + column)[channel / WORD_BITS];
            if word >> (channel % WORD_BITS) & 1 == 1 { -1 } else { 1 }
        })
    }

    /// Allocates the values as −1.0 and 1.0.
    pub fn unpack(&self, layout: Layout) -> Result<ImagesBuf> {
        let mut values = ImagesBuf::zeros(self.shape, layout)?;
        self.unpack_into(&mut values)?;
        Ok(values)
    }

    /// Writes the values as −1.0 and 1.0. A plain slice is written in NHWC order.
    pub fn unpack_into<'y>(&self, output: impl Destination<'y>) -> Result<()> {
        self.unpack_into_with_isa(output, Isa::best())
    }

    /// As [`unpack_into`](Self::unpack_into), on the given instruction set.
    pub fn unpack_into_with_isa<'y>(&self, output: impl Destination<'y>, isa: Isa) -> Result<()> {
        let (backend, channel_count) = (Backend::new(isa)?, self.shape.channels);
        let output = output.images(self.shape, Layout::Nhwc)?;
        let cycles = UNPACK_CYCLES_PER_ELEMENT * self.shape.elements()? as f64;
        let thread_count = parallel::estimate_thread_count(CpuProfile::current(), cycles);
        let pixel_words = count_words(channel_count);
        for_each_pixel_chunk_mut(output, thread_count, |pixels, values| {
            let words = &self.words[pixels.start * pixel_words..pixels.end * pixel_words];
            bits::unpack_signs(backend, words, values);
        });
        Ok(())
    }

    /// The words of the pixel at `index`, which counts through all samples.
    #[inline]
    pub(crate) fn pixel_words(&self, index: usize) -> &'a [u32] {
        let word_count = count_words(self.shape.channels);
        &self.words[index * word_count..][..word_count]
    }
}

/// An owned batch of ±1 images, laid out as [`BitImages`].
#[derive(Clone, Debug, Default)]
pub struct BitImagesBuf {
    words: ImagesBuf<u32>,
    channels: usize,
}

impl BitImagesBuf {
    /// Allocates a batch of +1.
    pub fn new(shape: Shape) -> Result<Self> {
        let mut images = Self::default();
        images.reshape(shape)?;
        Ok(images)
    }

    /// Sets the shape, reallocating only if it is larger than any before. The values are then
    /// unspecified.
    pub fn reshape(&mut self, shape: Shape) -> Result<()> {
        self.words.reshape(to_word_shape(shape)?, Layout::Nhwc)?;
        self.channels = shape.channels;
        Ok(())
    }

    /// The dimensions. `channels` counts bits, not words.
    #[inline]
    pub fn shape(&self) -> Shape {
        Shape { channels: self.channels, ..self.words.shape() }
    }

    /// A read-only view.
    #[inline]
    pub fn view(&self) -> BitImages<'_> {
        BitImages { words: self.words(), shape: self.shape() }
    }

    /// The packed words.
    #[inline]
    pub fn words(&self) -> &[u32] {
        self.words.as_slice()
    }

    /// The packed words, mutably.
    #[inline]
    pub fn words_mut(&mut self) -> &mut [u32] {
        self.words.as_mut_slice()
    }
}

impl<'a> From<&'a BitImagesBuf> for BitImages<'a> {
    fn from(images: &'a BitImagesBuf) -> Self {
        images.view()
    }
}

/// The output argument of a call that writes bits: `&mut` a [`BitImagesBuf`] or a slice of words,
/// which must already have the output's size.
pub trait BitDestination<'a> {
    /// The words to write, given the output's `shape`.
    fn words_for(self, shape: Shape) -> Result<&'a mut [u32]>;
}

impl<'a> BitDestination<'a> for &'a mut BitImagesBuf {
    fn words_for(self, shape: Shape) -> Result<&'a mut [u32]> {
        if self.shape() != shape {
            return Err(Error::shape("output", shape, self.shape()));
        }
        Ok(self.words_mut())
    }
}

impl<'a, W: AsMut<[u32]> + ?Sized> BitDestination<'a> for &'a mut W {
    fn words_for(self, shape: Shape) -> Result<&'a mut [u32]> {
        let words = self.as_mut();
        check::length("output", &[to_word_shape(shape)?.elements()?], words.len())?;
        Ok(words)
    }
}

/// The words of `output`. Their length is checked again, because the trait is not sealed.
pub(crate) fn resolve_bit_output<'a>(
    output: impl BitDestination<'a>,
    shape: Shape,
) -> Result<&'a mut [u32]> {
    output.words_for(shape)?.words_for(shape)
}
