//! A convolution with all its options.

use conv::{Layout, WeightOrder};
use test_support::epilogue::EpilogueCase;
use test_support::images::ImageStorage;
use test_support::reference::{Edge, Tensor, VolumeConvolution};

#[derive(Clone, Debug)]
pub struct Case {
    /// The layer's number of spatial axes. The leading axes that it lacks have length 1.
    pub rank: usize,
    /// `[n, c, d, h, w]`.
    pub input_shape: [usize; 5],
    pub output_channels: usize,
    pub kernel: [usize; 3],
    pub settings: VolumeConvolution,
    pub order: WeightOrder,
    pub has_batch_norm: bool,
    pub has_output_scale: bool,
    pub epilogue: EpilogueCase,
    /// Of the input, the output and the residual.
    pub storages: [ImageStorage; 3],
}

impl Case {
    /// A 2-D NHWC layer on `[n, c, h, w]` with no epilogue, and the same `padding` on all sides.
    pub fn new_2d(
        [n, c, h, w]: [usize; 4],
        output_channels: usize,
        [r, s]: [usize; 2],
        padding: usize,
    ) -> Self {
        let mut case = Self::new_3d([n, c, 1, h, w], output_channels, [1, r, s], padding);
        (case.rank, case.settings.padding[0], case.settings.padding[3]) = (2, 0, 0);
        case
    }

    /// As [`Self::new_2d`], for a 3-D layer.
    pub fn new_3d(
        input_shape: [usize; 5],
        output_channels: usize,
        kernel: [usize; 3],
        padding: usize,
    ) -> Self {
        Self {
            rank: 3,
            input_shape,
            output_channels,
            kernel,
            settings: VolumeConvolution { padding: [padding; 6], ..VolumeConvolution::default() },
            order: WeightOrder::Oihw,
            has_batch_norm: false,
            has_output_scale: false,
            epilogue: EpilogueCase::NONE,
            storages: [ImageStorage::dense(Layout::Nhwc); 3],
        }
    }

    /// The same case with dense tensors in `layout`.
    pub fn in_layout(&self, layout: Layout) -> Self {
        Self { storages: [ImageStorage::dense(layout); 3], ..self.clone() }
    }

    /// The same case with changed `settings`.
    pub fn with_settings(mut self, change: impl FnOnce(&mut VolumeConvolution)) -> Self {
        change(&mut self.settings);
        self.make_valid()
    }

    /// The nearest case that a layer accepts.
    pub fn make_valid(mut self) -> Self {
        let VolumeConvolution { stride, dilation, padding, edge, output_padding, .. } =
            &mut self.settings;
        for axis in 0..3 - self.rank {
            (self.input_shape[2 + axis], self.kernel[axis], stride[axis], dilation[axis]) =
                (1, 1, 1, 1);
            (padding[axis], padding[3 + axis]) = (0, 0);
        }
        for axis in 3 - self.rank..3 {
            let effective_kernel_size = (self.kernel[axis] - 1) * dilation[axis] + 1;
            let [before, after] = [padding[axis], padding[3 + axis]];
            let min_len = effective_kernel_size.saturating_sub(before + after);
            let min_len = match (&mut *output_padding, *edge) {
                (Some(extra), _) => {
                    (extra[axis], *edge) =
                        (extra[axis] % stride[axis].max(dilation[axis]), Edge::Zeros);
                    let deficit =
                        (before + after + 1).saturating_sub(effective_kernel_size + extra[axis]);
                    deficit.div_ceil(stride[axis]) + 1
                }
                (None, Edge::Reflect) => min_len.max(before.max(after) + 1),
                (None, Edge::Circular) => min_len.max(before.max(after)),
                (None, _) => min_len,
            };
            self.input_shape[2 + axis] = self.input_shape[2 + axis].max(min_len);
        }
        output_padding.iter_mut().for_each(|extra| extra[..3 - self.rank].fill(0));
        self
    }

    /// The same layer on inputs that are small enough for the reference.
    pub fn limit_reference_cost(mut self) -> Self {
        let max_cost = if test_support::is_reduced_effort() { 1 << 21 } else { 1 << 25 };
        loop {
            let [_, channels, t, r, s] = self.weight_shape();
            let cost =
                self.output_shape().iter().product::<usize>() * t * ((channels + 4) * r * s + 60);
            let mut smaller = self.clone();
            for axis in [0, 2, 3, 4] {
                smaller.input_shape[axis] = (smaller.input_shape[axis] * 4 / 5).max(1);
            }
            let smaller = smaller.make_valid();
            if cost <= max_cost || smaller.input_shape == self.input_shape {
                return self;
            }
            self = smaller;
        }
    }

    /// The input's `[d, h, w]`.
    pub fn size(&self) -> [usize; 3] {
        let [_, _, size @ ..] = self.input_shape;
        size
    }

    /// In PyTorch's order, with three spatial axes.
    pub fn weight_shape(&self) -> [usize; 5] {
        let [grouped, other] = match self.settings.output_padding {
            Some(_) => [self.input_shape[1], self.output_channels],
            None => [self.output_channels, self.input_shape[1]],
        };
        let [t, r, s] = self.kernel;
        [grouped, other / self.settings.groups, t, r, s]
    }

    /// `weights`, which are in PyTorch's order, and their shape in the case's order and rank.
    pub fn reorder_weights(&self, weights: &[f32]) -> (Vec<f32>, Vec<usize>) {
        let Case {
            order, rank, settings: VolumeConvolution { groups, output_padding, .. }, ..
        } = *self;
        let [grouped, other, t, r, s] = self.weight_shape();
        let is_input_grouped = match order {
            WeightOrder::Oihw | WeightOrder::Hwio => output_padding.is_some(),
            order => order == WeightOrder::Hwcm,
        };
        let (mut values, mut shape) = (weights.to_vec(), [grouped, other, t, r, s]);
        if is_input_grouped != output_padding.is_some() {
            // Swap the two channel axes within each group.
            let by_group = Tensor::ncdhw(weights, [groups, grouped / groups, other, t, r * s]);
            (values, shape) = (
                by_group.permute([0, 2, 1, 3, 4]).to_vec(),
                [groups * other, grouped / groups, t, r, s],
            );
        }
        let axes = match order {
            WeightOrder::Oihw => [0, 1, 2, 3, 4],
            WeightOrder::Hwio => [2, 3, 4, 1, 0],
            WeightOrder::Ohwi => [0, 2, 3, 4, 1],
            WeightOrder::Hwcm => [2, 3, 4, 0, 1],
            WeightOrder::Ihwo => [1, 2, 3, 4, 0],
        };
        let present_axes = axes.into_iter().filter(|axis| !(2..5 - rank).contains(axis));
        (
            Tensor::ncdhw(&values, shape).permute(axes).to_vec(),
            present_axes.map(|axis| shape[axis]).collect(),
        )
    }

    /// `[n, k, d, h, w]`.
    pub fn output_shape(&self) -> [usize; 5] {
        self.settings.output_shape(self.input_shape, self.weight_shape())
    }
}
