//! The weights that a user passes: validating and binarizing them.

use crate::bit_images::BitImages;
use crate::pixel_source::PixelSource;
use crate::words::count_words;
use gemm_pack::{MatRef, bits};
use im2col::weights::WeightLayout;
use im2col::{Shape, WeightOrder};
use tilework_core::memory::Buffer;
use tilework_core::{Error, Result, check};
use tilework_simd::Backend;

#[derive(Clone, Copy, Debug)]
pub(crate) enum WeightSource<'a> {
    Floats {
        values: &'a [f32],
        shape: [usize; 4],
        order: WeightOrder,
    },
    /// One image for each filter, with one pixel for each tap.
    Bits(BitImages<'a>),
    /// One image for each filter, all of whose values are the channels of a single tap.
    FlattenedBits(BitImages<'a>),
}

impl<'a> WeightSource<'a> {
    /// The shape in the order that the user gave it, and that order.
    pub fn shape_and_order(self) -> ([usize; 4], WeightOrder) {
        let shape = match self {
            Self::Floats { shape, order, .. } => return (shape, order),
            Self::Bits(bits) => bits.shape(),
            Self::FlattenedBits(bits) => {
                let Shape { batch, height, width, channels } = bits.shape();
                Shape { batch, height: 1, width: 1, channels: height * width * channels }
            }
        };
        ([shape.batch, shape.height, shape.width, shape.channels], WeightOrder::Ohwi)
    }

    /// Checks the shape, the length and the values. `groups` is `None` if the user has not set it.
    pub fn validate(self, groups: Option<usize>) -> Result<ValidatedWeights<'a>> {
        let (shape, order) = self.shape_and_order();
        if shape.contains(&0) {
            let actual = format_args!("{shape:?}");
            return Err(Error::shape("weights", "dimensions of at least 1", actual));
        }
        if let Self::Floats { values, .. } = self {
            check::length("weights", &shape, values.len())?;
            check::finite("weights", values)?;
        }
        let layout = WeightLayout::new(order, &shape, groups, false)?;
        Ok(ValidatedWeights { source: self, layout })
    }
}

/// Weights that are finite and match their shape, which has no zero.
#[derive(Clone, Copy)]
pub(crate) struct ValidatedWeights<'a> {
    source: WeightSource<'a>,
    pub layout: WeightLayout,
}

impl ValidatedWeights<'_> {
    pub fn filter_count(&self) -> usize {
        self.layout.group_count * self.layout.group_outputs
    }

    /// `[height, width]`.
    pub fn kernel_size(&self) -> [usize; 2] {
        let [_, height, width] = self.layout.kernel;
        [height, width]
    }

    pub fn tap_count(&self) -> usize {
        self.layout.kernel.iter().product()
    }

    /// Whether the output channel is the outermost axis of the f32 tensor.
    fn has_contiguous_filters(&self) -> bool {
        matches!(self.source.shape_and_order().1, WeightOrder::Oihw | WeightOrder::Ohwi)
    }

    /// The stride between taps of the f32 tensor. In every order the width follows the height.
    fn tap_stride(&self) -> usize {
        self.layout.tap_strides[2]
    }

    /// Splits the filters of the f32 tensor into runs that are `output_stride` apart. Returns the
    /// number of filters in a run, and each run's offset.
    fn split_filter_runs(&self) -> (usize, impl Iterator<Item = usize> + Clone + use<>) {
        let WeightLayout { group_count, group_outputs, group_stride, output_stride, .. } =
            self.layout;
        let run_count = if group_stride == group_outputs * output_stride { 1 } else { group_count };
        (self.filter_count() / run_count, (0..run_count).map(move |run| run * group_stride))
    }

    /// Computes XNOR-Net's α: the mean |w| of each filter.
    pub fn average_magnitudes(&self) -> Result<Buffer<f64>> {
        let WeightSource::Floats { values, .. } = self.source else {
            let reason = "α cannot be computed from bit-packed weights; pass it with `scale`";
            return Err(Error::conflict("mean_weight_scale", reason));
        };
        let mut means = Buffer::<f64>::zeroed("weights", self.filter_count())?;
        let filter_len = values.len() / self.filter_count();
        let magnitude = |weight: &f32| f64::from(weight.abs());
        if self.has_contiguous_filters() {
            for (sum, filter) in means.iter_mut().zip(values.chunks_exact(filter_len)) {
                *sum = filter.iter().map(magnitude).sum();
            }
        } else {
            // The output channel is innermost, so all filters advance together.
            let (run_len, run_offsets) = self.split_filter_runs();
            for tap in 0..self.tap_count() {
                for channel in 0..self.layout.group_inputs {
                    let offset = tap * self.tap_stride() + channel * self.layout.input_stride;
                    for (sums, run) in means.chunks_exact_mut(run_len).zip(run_offsets.clone()) {
                        let weights = values[offset + run..].iter().map(magnitude);
                        sums.iter_mut().zip(weights).for_each(|(sum, weight)| *sum += weight);
                    }
                }
            }
        }
        means.iter_mut().for_each(|sum| *sum /= filter_len as f64);
        Ok(means)
    }

    /// Packs the weights as `[filter][tap][word]`. The bits past a tap's last channel are clear.
    pub fn binarize(&self, backend: Backend) -> Result<Buffer<u32>> {
        let (channel_count, tap_total) =
            (self.layout.group_inputs, self.filter_count() * self.tap_count());
        let mut words = Buffer::zeroed("weights", tap_total * count_words(channel_count))?;
        let mut copy_bits = |source: PixelSource<'_>| {
            source.pack(backend, (0..tap_total).into(), 0..channel_count, None, &mut words)
        };
        match self.source {
            WeightSource::Bits(bits) => copy_bits(PixelSource::Bits(bits)),
            WeightSource::FlattenedBits(bits) => copy_bits(PixelSource::FlattenedBits(bits)),
            WeightSource::Floats { values, .. } => {
                self.binarize_floats(backend, values, &mut words)?
            }
        }
        Ok(words)
    }

    /// Packs matrices of taps × channels, or of filters × channels, whichever has a unit stride.
    fn binarize_floats(&self, backend: Backend, values: &[f32], words: &mut [u32]) -> Result<()> {
        let WeightLayout { group_inputs, input_stride, output_stride, .. } = self.layout;
        let (tap_count, tap_words) = (self.tap_count(), count_words(group_inputs));
        let pack_rows = |offset: usize, row_stride: usize, target: &mut [u32]| {
            let shape = [target.len() / tap_words, group_inputs];
            let strides = [row_stride as isize, input_stride as isize];
            let matrix = MatRef::strided(&values[offset..], shape, strides);
            matrix.map(|matrix| bits::pack_signs(backend, matrix, None, target))
        };
        if tap_count > 1 && self.has_contiguous_filters() {
            let mut filters = words.chunks_exact_mut(tap_count * tap_words).enumerate();
            return filters.try_for_each(|(filter, target)| {
                pack_rows(filter * output_stride, self.tap_stride(), target)
            });
        }
        let mut plane = Buffer::zeroed("weights", self.filter_count() * tap_words)?;
        let (run_len, run_offsets) = self.split_filter_runs();
        for tap in 0..tap_count {
            for (target, run) in
                plane.chunks_exact_mut(run_len * tap_words).zip(run_offsets.clone())
            {
                pack_rows(tap * self.tap_stride() + run, output_stride, target)?;
            }
            for (filter, source) in plane.chunks_exact(tap_words).enumerate() {
                words[(filter * tap_count + tap) * tap_words..][..tap_words]
                    .copy_from_slice(source);
            }
        }
        Ok(())
    }
}
