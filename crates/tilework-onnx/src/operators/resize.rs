//! `Resize`.

use crate::translation::Node;
use tilework_graph::{
    AspectRatio, Binary, Coordinates, DataType, Interpolation, NearestRounding, Op, Resizing,
    Unary, Value,
};

/// A `coordinate_transformation_mode`.
#[derive(Clone, Copy)]
enum Transformation {
    Standard(Coordinates),
    CropAndResize,
    /// Opset 11's `tf_half_pixel_for_nn`: half a pixel beyond [`Coordinates::HalfPixel`].
    ShiftedHalfPixel,
}

const TRANSFORMATIONS: [(&str, Transformation); 7] = [
    ("half_pixel", Transformation::Standard(Coordinates::HalfPixel)),
    ("half_pixel_symmetric", Transformation::Standard(Coordinates::HalfPixelSymmetric)),
    ("pytorch_half_pixel", Transformation::Standard(Coordinates::PytorchHalfPixel)),
    ("align_corners", Transformation::Standard(Coordinates::AlignCorners)),
    ("asymmetric", Transformation::Standard(Coordinates::Asymmetric)),
    ("tf_crop_and_resize", Transformation::CropAndResize),
    ("tf_half_pixel_for_nn", Transformation::ShiftedHalfPixel),
];

const INTERPOLATIONS: [(&str, Interpolation); 3] = [
    ("nearest", Interpolation::Nearest),
    ("linear", Interpolation::Linear),
    ("cubic", Interpolation::Cubic),
];

const ROUNDINGS: [(&str, NearestRounding); 4] = [
    ("round_prefer_floor", NearestRounding::RoundPreferFloor),
    ("round_prefer_ceil", NearestRounding::RoundPreferCeil),
    ("floor", NearestRounding::Floor),
    ("ceil", NearestRounding::Ceil),
];

const ASPECT_RATIOS: [(&str, AspectRatio); 3] = [
    ("stretch", AspectRatio::Stretch),
    ("not_larger", AspectRatio::NotLarger),
    ("not_smaller", AspectRatio::NotSmaller),
];

const ROI_INPUT: usize = 1;
const SCALES_INPUT: usize = 2;

pub(super) fn map_resize(node: &mut Node<'_>) -> Op {
    let mut settings = Resizing::new(node.take_choice("mode", &INTERPOLATIONS));
    settings.nearest_rounding = node.take_choice("nearest_mode", &ROUNDINGS);
    settings.cubic_coefficient = node.take_or("cubic_coeff_a", settings.cubic_coefficient);
    settings.antialias = node.take("antialias");
    settings.exclude_outside = node.take("exclude_outside");
    settings.extrapolation_value = node.take("extrapolation_value");
    settings.axes = node.take("axes");
    settings.aspect_ratio = node.take_choice("keep_aspect_ratio_policy", &ASPECT_RATIOS);
    match node.take_choice("coordinate_transformation_mode", &TRANSFORMATIONS) {
        Transformation::Standard(coordinates) => settings.coordinates = Some(coordinates),
        Transformation::CropAndResize => settings.coordinates = None,
        Transformation::ShiftedHalfPixel => shift_rounding(node, &mut settings),
    }
    // Opset 11 has no optional inputs before the last, so an empty tensor stands for one.
    for index in ROI_INPUT..node.inputs.len() {
        let is_unused = index == ROI_INPUT && settings.coordinates.is_some();
        if is_unused || node.get_constant_shape(index) == Some(&[0]) {
            node.inputs[index] = None;
        }
    }
    if settings.coordinates == Some(Coordinates::AlignCorners)
        && !node.is_from_pytorch
        && let Some(scales) = node.get_optional_input(SCALES_INPUT)
        && node.get_optional_input(SCALES_INPUT + 1).is_none()
    {
        node.inputs[ROI_INPUT] = Some(add_aligned_region(node, scales, &settings.axes));
        settings.coordinates = None;
    }
    Op::Resize(settings)
}

/// ONNX aligns the last input with the end of the output before its length is rounded down. This adds
/// the `roi` that the rounded output then covers. PyTorch and ONNX Runtime align the rounded output,
/// as [`Coordinates::AlignCorners`] does.
fn add_aligned_region(node: &mut Node<'_>, scales: Value, axes: &[i64]) -> Value {
    let x = node.get_input(0);
    let mut lengths = node.add_shape(x);
    if !axes.is_empty() {
        let axes = node.add_vector(axes);
        lengths = node.apply(Op::Gather { axis: 0 }, &[lengths, axes]);
    }
    let [zero, one, epsilon] = [0.0, 1.0, f32::EPSILON].map(|value| node.add_scalar(value));
    let lengths = node.apply(Op::Cast(DataType::F32), &[lengths]);
    let lengths = node.apply(Op::Binary(Binary::Mul), &[lengths, scales]);
    let spans = node.apply(Op::Binary(Binary::Sub), &[lengths, one]);
    let spans = node.apply(Op::Binary(Binary::Max), &[spans, epsilon]);
    let rounded_spans = node.apply(Op::Unary(Unary::Floor), &[spans]);
    let ends = node.apply(Op::Binary(Binary::Div), &[rounded_spans, spans]);
    let starts = node.apply(Op::Binary(Binary::Mul), &[ends, zero]);
    node.apply(Op::Concat { axis: 0 }, &[starts, ends])
}

/// Selects the rounding of a coordinate x that equals the given rounding of x + ½.
fn shift_rounding(node: &mut Node<'_>, settings: &mut Resizing) {
    settings.nearest_rounding = match (settings.interpolation, settings.nearest_rounding) {
        (Interpolation::Nearest, NearestRounding::Floor) => NearestRounding::RoundPreferCeil,
        (Interpolation::Nearest, NearestRounding::RoundPreferFloor) => NearestRounding::Ceil,
        _ => {
            let feature = "tf_half_pixel_for_nn, other than nearest by floor or round_prefer_floor";
            return node.report_unsupported(feature);
        }
    };
}
