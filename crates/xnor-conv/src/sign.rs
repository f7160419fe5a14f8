//! Binarizing f32 images.

use crate::bit_images::{BitDestination, BitImagesBuf, resolve_bit_output};
use crate::pixel_source::{BINARIZE_CYCLES_PER_ELEMENT, FloatPixels};
use crate::words::count_words;
use im2col::Images;
use tilework_core::{CpuProfile, Result, check, parallel};
use tilework_simd::{Backend, Isa};

/// Packs f32 images, in either layout, into bits.
///
/// A value gives −1 only if it is below its channel's threshold, which is zero by default. So 0.0,
/// −0.0 and NaN all give +1.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Sign<'a> {
    thresholds: Option<&'a [f32]>,
    isa: Isa,
}

impl Default for Sign<'_> {
    fn default() -> Self {
        Self { thresholds: None, isa: Isa::best() }
    }
}

impl<'a> Sign<'a> {
    /// The sign function, with a threshold of zero.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets one threshold for each channel.
    pub fn thresholds(self, thresholds: &'a [f32]) -> Self {
        Self { thresholds: Some(thresholds), ..self }
    }

    /// Forces an instruction set.
    pub fn isa(self, isa: Isa) -> Self {
        Self { isa, ..self }
    }

    /// Packs a batch, and allocates the result.
    pub fn forward<'x>(&self, input: impl Into<Images<'x>>) -> Result<BitImagesBuf> {
        let input = input.into();
        let mut output = BitImagesBuf::new(input.shape())?;
        self.forward_into(input, &mut output)?;
        Ok(output)
    }

    /// Packs a batch into `output`.
    pub fn forward_into<'x, 'y>(
        &self,
        input: impl Into<Images<'x>>,
        output: impl BitDestination<'y>,
    ) -> Result<()> {
        let input = input.into();
        self.pack(input, resolve_bit_output(output, input.shape())?)
    }

    fn pack(&self, input: Images<'_>, output: &mut [u32]) -> Result<()> {
        let (backend, channel_count) = (Backend::new(self.isa)?, input.shape().channels);
        if let Some(thresholds) = self.thresholds {
            check::per_channel("thresholds", thresholds, channel_count)?;
        }
        let cycles = BINARIZE_CYCLES_PER_ELEMENT * input.shape().elements()? as f64;
        let thread_count = parallel::estimate_thread_count(CpuProfile::current(), cycles);
        let (input, pixel_words) = (FloatPixels::from(input), count_words(channel_count));
        parallel::for_each_chunk_mut(output, pixel_words, thread_count, |first_word, words| {
            let pixels = first_word / pixel_words..(first_word + words.len()) / pixel_words;
            input.binarize(backend, pixels.into(), 0..channel_count, self.thresholds, words);
        });
        Ok(())
    }
}
