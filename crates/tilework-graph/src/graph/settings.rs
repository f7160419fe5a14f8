//! The attributes of the operators that have many.

use lstm_mpi::{Direction, Nonlinearity};
use tilework_ops::{Coordinates, Interpolation, NearestRounding};

/// How a window moves over the spatial axes.
///
/// A list has a value for each spatial axis, or one value for all. An empty list means 1.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Window {
    /// The distances between windows.
    pub strides: Vec<usize>,
    /// The distances between taps.
    pub dilations: Vec<usize>,
    /// The padding.
    pub padding: WindowPadding,
}

/// The padding of the spatial axes. The default is none.
#[derive(Clone, Debug, PartialEq)]
pub enum WindowPadding {
    /// The start of each axis followed by the end of each axis, or one value for all sides, or none.
    Explicit(Vec<usize>),
    /// ONNX's `SAME_UPPER`.
    SameUpper,
    /// ONNX's `SAME_LOWER`.
    SameLower,
}

impl Default for WindowPadding {
    fn default() -> Self {
        Self::Explicit(Vec::new())
    }
}

impl WindowPadding {
    pub(crate) fn is_same(&self) -> bool {
        !matches!(self, Self::Explicit(_))
    }
}

impl Window {
    /// A window with the same `stride` and `padding` on every axis.
    pub fn new(stride: usize, padding: usize) -> Self {
        let padding = WindowPadding::Explicit(vec![padding]);
        Self { strides: vec![stride], dilations: Vec::new(), padding }
    }
}

/// The attributes of a convolution.
#[derive(Clone, Debug, PartialEq)]
pub struct Convolution {
    /// The strides, dilations and padding.
    pub window: Window,
    /// The number of independent groups of channels.
    pub groups: usize,
}

impl Convolution {
    /// A convolution with one group, and the same `stride` and `padding` on every axis.
    pub fn new(stride: usize, padding: usize) -> Self {
        Self { window: Window::new(stride, padding), groups: 1 }
    }
}

/// The additional attributes of a transposed convolution.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Transposition {
    /// The extra outputs at the end of each spatial axis. An empty list means 0.
    pub output_padding: Vec<usize>,
    /// The output's spatial size, which then determines the padding. It may be empty.
    pub output_shape: Vec<usize>,
}

/// The attributes of a pooling layer.
#[derive(Clone, Debug, PartialEq)]
pub struct Pooling {
    /// The window's size on each spatial axis.
    pub kernel: Vec<usize>,
    /// The strides, dilations and padding.
    pub window: Window,
    /// Whether to keep a last window that extends beyond the padded input.
    pub ceil_mode: bool,
}

/// The cell of a recurrent layer.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "the variants are ONNX's operators, with their attributes")]
pub enum Cell {
    Lstm { input_forget: bool },
    Gru { linear_before_reset: bool },
    Rnn,
}

/// The attributes of a recurrent layer. Its sizes are those of its weights.
#[derive(Clone, Debug, PartialEq)]
pub struct Recurrence {
    /// The cell.
    pub cell: Cell,
    /// The order in which the steps are read.
    pub direction: Direction,
    /// ONNX's `layout = 1`.
    pub batch_first: bool,
    /// The limit of each gate's pre-activation.
    pub clip: Option<f32>,
    /// The activation functions. An empty list selects the cell's defaults.
    pub activations: Vec<Nonlinearity>,
}

/// ONNX's `keep_aspect_ratio_policy`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AspectRatio {
    /// The output has exactly the given sizes.
    Stretch,
    /// All axes have the largest scale at which none exceeds its size.
    NotLarger,
    /// All axes have the smallest scale at which none falls below its size.
    NotSmaller,
}

/// The attributes of a resize, as [`tilework_ops::ResizeBuilder`] describes them.
#[derive(Clone, Debug, PartialEq)]
#[expect(missing_docs, reason = "the fields are the settings of `tilework_ops::ResizeBuilder`")]
pub struct Resizing {
    pub interpolation: Interpolation,
    /// `None` is ONNX's `tf_crop_and_resize`, which reads the `roi` input.
    pub coordinates: Option<Coordinates>,
    pub nearest_rounding: NearestRounding,
    pub cubic_coefficient: f32,
    pub antialias: bool,
    pub exclude_outside: bool,
    pub extrapolation_value: f32,
    /// The axes that the other inputs describe. An empty list means all.
    pub axes: Vec<i64>,
    pub aspect_ratio: AspectRatio,
}

impl Resizing {
    /// ONNX's defaults.
    pub fn new(interpolation: Interpolation) -> Self {
        Self {
            interpolation,
            coordinates: Some(Coordinates::HalfPixel),
            nearest_rounding: NearestRounding::RoundPreferFloor,
            cubic_coefficient: -0.75,
            antialias: false,
            exclude_outside: false,
            extrapolation_value: 0.0,
            axes: Vec::new(),
            aspect_ratio: AspectRatio::Stretch,
        }
    }
}
