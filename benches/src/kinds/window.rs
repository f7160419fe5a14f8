//! The keys that every sliding-window case shares.

use crate::data::{product, unravel};
use crate::keys::Keys;
use anyhow::{Result, ensure};
use im2col::{Images, Layout, PaddingMode, Shape};
use test_support::reference::{Convolution, Edge, Tensor, VolumeConvolution};

/// The values of `pad_mode`, each as the layers' type and the references'.
pub const PADDING_MODES: &[(&str, (PaddingMode, Edge))] = &[
    ("zeros", (PaddingMode::Zeros, Edge::Zeros)),
    ("reflect", (PaddingMode::Reflect, Edge::Reflect)),
    ("replicate", (PaddingMode::Replicate, Edge::Replicate)),
    ("circular", (PaddingMode::Circular, Edge::Circular)),
];

/// A batch of images, and the order of its values in memory.
#[derive(Clone, Copy)]
pub struct ImageBatch {
    /// `[n, c, h, w]`.
    pub shape: [usize; 4],
    /// Whether the layout is NCHW rather than NHWC.
    pub is_nchw: bool,
}

impl ImageBatch {
    /// Parses `n`, `c`, `h`, `w` and `layout`. A one-dimensional case has no `h`.
    pub fn parse(keys: &mut Keys, rank: SpatialRank) -> Result<Self> {
        let (n, c) = (keys.parse_size("n")?, keys.parse_size("c")?);
        let h = if rank >= SpatialRank::Two { keys.parse_size("h")? } else { 1 };
        let shape = [n, c, h, keys.parse_size("w")?];
        Ok(Self {
            shape,
            is_nchw: keys.parse_choice("layout", &[("nhwc", false), ("nchw", true)])?,
        })
    }

    /// The element count. It cannot overflow once the case has passed `--max-memory`.
    pub fn element_count(self) -> usize {
        self.shape.iter().product()
    }

    /// A view of `data` for the references.
    pub fn tensor(self, data: &[f32]) -> Tensor<'_> {
        let [n, c, h, w] = self.shape;
        if self.is_nchw { Tensor::nchw(data, self.shape) } else { Tensor::nhwc(data, [n, h, w, c]) }
    }

    /// Converts a memory offset to `[n, c, y, x]`.
    pub fn position(self, index: usize) -> [usize; 4] {
        if self.is_nchw {
            return unravel(index, self.shape);
        }
        let [n, c, h, w] = self.shape;
        let [n, y, x, c] = unravel(index, [n, h, w, c]);
        [n, c, y, x]
    }

    /// The shape as the layers' type.
    pub fn to_shape(self) -> Shape {
        let [batch, channels, height, width] = self.shape;
        Shape { batch, height, width, channels }
    }

    /// A batch of another shape in the same layout.
    pub fn with_shape(self, Shape { batch, height, width, channels }: Shape) -> Self {
        Self { shape: [batch, channels, height, width], ..self }
    }

    /// The layout as the layers' type.
    pub fn layout(self) -> Layout {
        if self.is_nchw { Layout::Nchw } else { Layout::Nhwc }
    }

    /// A view of `data` for the layers.
    pub fn view(self, data: &[f32]) -> Result<Images<'_>> {
        Ok(Images::new(data, self.to_shape(), self.layout())?)
    }
}

/// The number of spatial axes.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum SpatialRank {
    /// Sequences, represented as images of height 1.
    One,
    /// Images.
    Two,
    /// Volumes.
    Three,
}

/// A window along one axis.
#[derive(Clone, Copy)]
pub struct WindowAxis {
    /// The input's length.
    pub len: usize,
    pub kernel: usize,
    stride: usize,
    dilation: usize,
    pad_before: usize,
    pad_after: usize,
}

/// The names of the keys of one axis.
struct AxisKeys {
    len: &'static str,
    kernel: &'static str,
    stride: &'static str,
    pad_before: &'static str,
    pad_after: &'static str,
}

const DEPTH_KEYS: AxisKeys = AxisKeys {
    len: "d",
    kernel: "t",
    stride: "stride_d",
    pad_before: "pad_front",
    pad_after: "pad_back",
};
const HEIGHT_KEYS: AxisKeys = AxisKeys {
    len: "h",
    kernel: "r",
    stride: "stride_h",
    pad_before: "pad_top",
    pad_after: "pad_bottom",
};
const WIDTH_KEYS: AxisKeys = AxisKeys {
    len: "w",
    kernel: "s",
    stride: "stride_w",
    pad_before: "pad_left",
    pad_after: "pad_right",
};

impl WindowAxis {
    /// An axis that the case does not have.
    pub const UNIT: Self =
        Self { len: 1, kernel: 1, stride: 1, dilation: 1, pad_before: 0, pad_after: 0 };

    /// Parses an axis. `stride` and `pad` are the defaults of their per-axis and per-side keys.
    fn parse(keys: &mut Keys, names: &AxisKeys) -> Result<Self> {
        let stride = keys.parse_size_or("stride", 1)?;
        let pad = keys.parse_optional("pad")?.unwrap_or(0);
        Ok(Self {
            len: keys.parse_size(names.len)?,
            kernel: keys.parse_size(names.kernel)?,
            stride: keys.parse_size_or(names.stride, stride)?,
            dilation: keys.parse_size_or("dilation", 1)?,
            pad_before: keys.parse_optional(names.pad_before)?.unwrap_or(pad),
            pad_after: keys.parse_optional(names.pad_after)?.unwrap_or(pad),
        })
    }
}

/// A window that slides over a batch.
#[derive(Clone, Copy)]
pub struct SlidingWindow {
    /// The input, or one depth slice of it.
    pub input: ImageBatch,
    /// `[r, s]`.
    pub kernel: [usize; 2],
    /// The stride, dilation and padding of the height and the width.
    pub settings: Convolution,
    pub depth: WindowAxis,
}

impl SlidingWindow {
    /// Parses the batch and the `rank` last axes.
    pub fn parse(keys: &mut Keys, rank: SpatialRank) -> Result<Self> {
        let input = ImageBatch::parse(keys, rank)?;
        let mut parse_axis = |min_rank, names| match rank >= min_rank {
            true => WindowAxis::parse(keys, names),
            false => Ok(WindowAxis::UNIT),
        };
        let depth = parse_axis(SpatialRank::Three, &DEPTH_KEYS)?;
        let height = parse_axis(SpatialRank::Two, &HEIGHT_KEYS)?;
        let width = parse_axis(SpatialRank::One, &WIDTH_KEYS)?;
        let settings = Convolution {
            stride: [height.stride, width.stride],
            dilation: [height.dilation, width.dilation],
            padding: [height.pad_before, width.pad_before, height.pad_after, width.pad_after],
            ..Convolution::default()
        };
        Ok(Self { input, kernel: [height.kernel, width.kernel], settings, depth })
    }

    /// Parses `k` and `groups`, and returns the shape of the weights: `[k, c / groups, r, s]`.
    pub fn parse_weight_shape(&mut self, keys: &mut Keys) -> Result<[usize; 4]> {
        let (c, k, groups) =
            (self.input.shape[1], keys.parse_size("k")?, keys.parse_size_or("groups", 1)?);
        ensure!(c % groups == 0 && k % groups == 0, "groups={groups} must divide c={c} and k={k}");
        self.settings.groups = groups;
        Ok([k, c / groups, self.kernel[0], self.kernel[1]])
    }

    /// The settings of all three axes.
    pub fn to_volume_settings(self) -> VolumeConvolution {
        let Self {
            settings: Convolution { stride, dilation, padding, edge, groups }, depth, ..
        } = self;
        let [top, left, bottom, right] = padding;
        VolumeConvolution {
            stride: [depth.stride, stride[0], stride[1]],
            dilation: [depth.dilation, dilation[0], dilation[1]],
            padding: [depth.pad_before, top, left, depth.pad_after, bottom, right],
            edge,
            groups,
            output_padding: None,
        }
    }

    /// Counts the output pixels of the whole batch.
    pub fn count_windows(&self) -> Result<f64> {
        self.count_pixels(|_, len, stride, extent| ((len - extent) / stride).floor() + 1.0)
    }

    /// Counts the output pixels of the transposed layer, over the whole batch.
    pub fn count_transposed_outputs(&self, output_padding: [usize; 3]) -> Result<f64> {
        self.count_pixels(|axis, len, stride, extent| {
            (len - 1.0) * stride + extent + output_padding[axis] as f64
        })
    }

    /// `compute_output_len` takes an axis, its input length, its stride, and its effective kernel
    /// size minus its total padding.
    fn count_pixels(
        &self,
        compute_output_len: impl Fn(usize, f64, f64, f64) -> f64,
    ) -> Result<f64> {
        let VolumeConvolution { stride, dilation, padding, .. } = self.to_volume_settings();
        let ([n, _, h, w], [r, s]) = (self.input.shape, self.kernel);
        let (size, kernel) = ([self.depth.len, h, w], [self.depth.kernel, r, s]);
        let output_size = [0, 1, 2].map(|axis| {
            let effective_kernel_size = product(&[dilation[axis], kernel[axis] - 1]) + 1.0;
            let extent = effective_kernel_size - padding[axis] as f64 - padding[axis + 3] as f64;
            compute_output_len(axis, size[axis] as f64, stride[axis] as f64, extent)
        });
        ensure!(
            output_size.iter().all(|&len| len >= 1.0),
            "this window and padding leave no output"
        );
        Ok(n as f64 * output_size.iter().product::<f64>())
    }
}
