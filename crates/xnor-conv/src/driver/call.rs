//! The description of a layer, and of one call to it.

use crate::pixel_source::PixelSource;
use crate::weights::{OutputParameters, PackedFilters};
use im2col::regions::{PixelGrid, PixelStrides};
use im2col::{Geometry, Layout, Shape, WeightOrder, Window};
use tilework_core::Activation;
use tilework_core::memory::Buffer;
use tilework_simd::Backend;

/// A built convolution or dense layer.
#[derive(Debug)]
pub(crate) struct BinaryLayer {
    pub window: Window,
    /// The shape that the user gave, in `weight_order`, for error messages.
    pub weight_shape: [usize; 4],
    pub weight_order: WeightOrder,
    pub input_thresholds: Option<Buffer>,
    /// Whether f32 output is scaled by the mean |x| of its window.
    pub computes_beta: bool,
    pub filters: PackedFilters,
    pub output_parameters: OutputParameters,
    pub activation: Activation,
}

impl BinaryLayer {
    pub fn backend(&self) -> Backend {
        self.filters.panels.backend().float_backend()
    }
}

/// A layer with an input whose shape it accepts.
pub(crate) struct LayerCall<'a> {
    pub layer: &'a BinaryLayer,
    pub source: PixelSource<'a>,
    /// The β that the user passed, which is not yet validated.
    pub beta: Option<&'a [f32]>,
    pub geometry: Geometry,
    /// The number of images that `geometry` applies to.
    pub sample_count: usize,
    pub output_shape: Shape,
    /// The layout of an output that is a plain slice.
    pub input_layout: Layout,
}

impl LayerCall<'_> {
    pub(super) fn output_pixel_count(&self) -> usize {
        self.output_shape.batch * self.output_shape.height * self.output_shape.width
    }

    /// The windows over a contiguous input with `pixel_len` elements in each pixel. Output offsets
    /// are pixel indices.
    pub(super) fn pixel_grid(&self, pixel_len: usize) -> PixelGrid {
        let axes = self.geometry.axes();
        let pixel_strides = PixelStrides::contiguous(axes.map(|axis| axis.input()));
        let to_elements = |pixels: usize| pixels.wrapping_mul(pixel_len) as isize;
        PixelGrid {
            axes,
            batch: self.sample_count,
            input_strides: PixelStrides {
                sample: to_elements(pixel_strides.sample),
                row: to_elements(pixel_strides.row),
                column: to_elements(pixel_strides.column),
            },
            output_strides: PixelStrides::contiguous(axes.map(|axis| axis.output())),
        }
    }
}
