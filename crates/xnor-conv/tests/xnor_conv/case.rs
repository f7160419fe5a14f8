//! Convolution test cases and their reference results.

use crate::tensors::*;
use proptest::prelude::*;
use std::ops::Range;
use test_support::reference::{Convolution, Tensor, indices};
use test_support::{is_reduced_effort, random};
use tilework_core::CpuProfile;
use xnor_conv::{BinaryBuilder, BinaryConv2d, Isa, Layout, PaddingValue};

/// With it, convolutions gather their input tap by tap, and pooling uses no scratch.
pub static PROFILE_WITHOUT_L2: CpuProfile = CpuProfile { l2_bytes: 0, ..CpuProfile::ZEN3 };
/// With it, inputs that are quick to compute exceed L2 by far.
pub static SMALL_L2_PROFILE: CpuProfile = CpuProfile { l2_bytes: 32 << 10, ..CpuProfile::ZEN3 };

pub fn any_profile() -> impl Strategy<Value = &'static CpuProfile> {
    prop::sample::select(vec![&CpuProfile::ZEN3, &PROFILE_WITHOUT_L2])
}

type Builder<'a> = BinaryBuilder<'a, BinaryConv2d>;

#[derive(Clone, Copy, Debug)]
pub struct Case {
    /// `[n, c, h, w]`.
    pub input_shape: [usize; 4],
    /// `[k, c / groups, r, s]`.
    pub weight_shape: [usize; 4],
    pub settings: Convolution,
    pub padding_value: PaddingValue,
    pub seed: u64,
}

impl Case {
    /// An ungrouped layer with a square kernel, and zero padding that preserves the image size.
    pub fn same_padded(input_shape: [usize; 4], output_channels: usize, kernel: usize) -> Self {
        let settings = Convolution { padding: [kernel / 2; 4], ..Convolution::default() };
        let weight_shape = [output_channels, input_shape[1], kernel, kernel];
        Self { input_shape, weight_shape, settings, padding_value: PaddingValue::Zero, seed: 1 }
    }

    pub fn with_groups(mut self, groups: usize) -> Self {
        self.settings.groups = groups;
        self.weight_shape[1] = self.input_shape[1] / groups;
        self
    }

    /// Sets the dilation, and scales the padding by it.
    pub fn with_dilation(mut self, dilation: [usize; 2]) -> Self {
        self.settings.dilation = dilation;
        self.settings.padding = [0, 1, 2, 3].map(|i| self.settings.padding[i] * dilation[i % 2]);
        self
    }

    pub fn any() -> impl Strategy<Value = Self> {
        let narrow_groups = (
            prop::sample::select(vec![5, 8, 32, 37, 64]),
            prop_oneof![4 => 1..5usize, 2 => 5..17usize],
            1..3usize,
        );
        let groups = prop_oneof![
            3 => (Just(1), any_channel_count(), any_channel_count()),
            1 => (2..4usize, any_channel_count(), any_channel_count()),
            1 => narrow_groups,
        ];
        Self::any_within(groups, [1..8, 1..8], 1..4)
    }

    /// Groups whose taps share words, on rows of several vectors of pixels.
    pub fn any_narrow() -> impl Strategy<Value = Self> {
        let groups = (prop_oneof![3 => Just(1), 1 => 2..4usize], 1..17usize, 1..70usize);
        Self::any_within(groups, [1..6, 1..50], 1..6)
    }

    /// `groups` gives their count, and each one's input and output channel counts.
    fn any_within(
        groups: impl Strategy<Value = (usize, usize, usize)>,
        size: [Range<usize>; 2],
        kernel_size: Range<usize>,
    ) -> impl Strategy<Value = Self> {
        let pair = |range: Range<usize>| [range.clone(), range];
        let window = (pair(kernel_size), pair(1..4), pair(1..3), [0..4usize, 0..4, 0..3, 0..3]);
        let padding_value = prop::sample::select(vec![
            PaddingValue::Zero,
            PaddingValue::PlusOne,
            PaddingValue::MinusOne,
        ]);
        (groups, 1..3usize, size, window, padding_value, 0..u64::MAX / 2).prop_map(
            |(
                (groups, c, k),
                n,
                size,
                (kernel, stride, dilation, padding),
                padding_value,
                seed,
            )| {
                let [h, w] = [0, 1].map(|axis| {
                    let effective_kernel = (kernel[axis] - 1) * dilation[axis] + 1;
                    size[axis]
                        .max(effective_kernel.saturating_sub(padding[axis] + padding[axis + 2]))
                });
                let settings =
                    Convolution { stride, dilation, padding, groups, ..Convolution::default() };
                let (input_shape, weight_shape) =
                    ([n, groups * c, h, w], [groups * k, c, kernel[0], kernel[1]]);
                Self { input_shape, weight_shape, settings, padding_value, seed }
            },
        )
    }

    /// Layers that need several M blocks, N blocks and threads.
    pub fn list_large() -> Vec<Self> {
        let mut strided = Self::same_padded([2, 40, 61, 45], 40, 3);
        (strided.settings.stride, strided.padding_value) = ([2, 1], PaddingValue::MinusOne);
        let mut sequence = Self::same_padded([3, 33, 1, 1500], 20, 5);
        (sequence.weight_shape[2], sequence.settings.padding) = (1, [0, 7, 0, 2]);
        let mut stem = Self::same_padded([2, 3, 70, 81], 16, 7);
        stem.settings.stride = [2; 2];
        let mut cases = vec![strided, sequence, stem];
        if !is_reduced_effort() {
            cases.extend([
                Self::same_padded([1, 8, 20, 20], 1100, 3),
                Self::same_padded([1, 1100, 3, 3], 330, 3),
                Self::same_padded([2, 96, 30, 30], 96, 3).with_groups(96),
                Self::same_padded([1, 60, 30, 30], 390, 1).with_groups(3),
            ]);
        }
        cases
    }

    /// `[n, k, h, w]`.
    pub fn output_shape(&self) -> [usize; 4] {
        self.settings.output_shape(self.input_shape, self.weight_shape)
    }

    /// Generates `len` values from the case's random stream number `stream`.
    pub fn generate_values(&self, len: usize, stream: u64) -> Vec<f32> {
        random(len, self.seed + stream)
    }

    /// Generates the NCHW input and the OIHW weights.
    pub fn generate_operands(&self) -> (Vec<f32>, Vec<f32>) {
        let input = self.generate_values(self.input_shape.iter().product(), 0);
        (input, self.generate_values(self.weight_shape.iter().product(), 1))
    }

    pub fn create_builder<'a>(&self, weights: &'a [f32]) -> Builder<'a> {
        self.apply_settings(BinaryConv2d::builder(weights, self.weight_shape))
    }

    pub fn apply_settings<'a>(&self, builder: Builder<'a>) -> Builder<'a> {
        let Convolution { stride, dilation, padding, groups, .. } = self.settings;
        let builder = builder.stride(stride).dilation(dilation).padding(padding);
        builder.groups(groups).padding_value(self.padding_value)
    }

    /// Computes the dot products in NCHW order, from an explicitly padded copy of the input.
    pub fn compute_dots(&self, input: &[f32], weights: &[f32]) -> Vec<i32> {
        let ([n, c, h, w], [top, left, bottom, right]) = (self.input_shape, self.settings.padding);
        let input = Tensor::nchw(input, self.input_shape);
        let padded_shape = [n, c, top + h + bottom, left + w + right];
        let read_padded = |[n, c, row, column]: [usize; 4]| match self.padding_value {
            _ if (top..top + h).contains(&row) && (left..left + w).contains(&column) => {
                binarize(input.at([n, c, row - top, column - left]))
            }
            PaddingValue::Zero => 0.0,
            PaddingValue::PlusOne => 1.0,
            PaddingValue::MinusOne => -1.0,
        };
        let padded: Vec<_> = indices(padded_shape).map(read_padded).collect();
        let sums = Convolution { padding: [0; 4], ..self.settings }.all(
            Tensor::nchw(&padded, padded_shape),
            Tensor::nchw(&binarize_all(weights), self.weight_shape),
        );
        sums.iter().map(|sum| sum.value as i32).collect()
    }

    /// Checks the i32, f32 and bit outputs of the layer without scaling, on every instruction set.
    pub fn assert_outputs_exact(&self, layout: Layout) {
        let (input, weights) = self.generate_operands();
        let expected_dots = self.compute_dots(&input, &weights);
        let expected_values = convert_to_f32(&expected_dots);
        let expected_signs = pack_signs(&expected_values, self.output_shape());
        let data = convert_layout(&input, self.input_shape, layout);
        let words = pack_signs_dirty(&input, self.input_shape);
        let images = view_images(&data, self.input_shape, layout);
        for isa in Isa::available() {
            let layer = self.create_builder(&weights).isa(isa).build().unwrap();
            let dots = layer.dots(images).unwrap();
            assert_eq!(collect_nchw(dots.view()), expected_dots, "{isa} {self:?}");
            let values = layer.forward(view_bits(&words, self.input_shape)).unwrap();
            assert_eq!(collect_nchw(values.view()), expected_values, "{isa} {self:?}");
            let mut signs = vec![0xdead_beef_u32; expected_signs.len()];
            layer.signs_into(images, &mut signs).unwrap();
            assert_eq!(signs, expected_signs, "{isa} {self:?}");
        }
    }
}
