//! Which inputs an output index reads along one axis, and with what weights.

use std::ops::Range;

/// How an output is computed from the inputs around its position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Interpolation {
    /// The nearest input, as [`NearestRounding`] defines it.
    Nearest,
    /// Linear along each resized axis: bilinear for two, and trilinear for three.
    Linear,
    /// Keys' cubic convolution along each resized axis.
    Cubic,
}

/// The position in the input of the output index x. The names are those of ONNX's
/// `coordinate_transformation_mode`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Coordinates {
    /// (x + ½) / scale − ½: PyTorch's `align_corners=False`, and ONNX's default.
    HalfPixel,
    /// As `HalfPixel`, but centred if the output length was rounded.
    HalfPixelSymmetric,
    /// As `HalfPixel`, but 0 if the output length is 1.
    PytorchHalfPixel,
    /// x · (input length − 1) / (output length − 1): PyTorch's `align_corners=True`.
    AlignCorners,
    /// x / scale: PyTorch's `nearest`.
    Asymmetric,
}

/// How [`Interpolation::Nearest`] rounds a position. The names are those of ONNX's `nearest_mode`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NearestRounding {
    /// Down: PyTorch's `nearest`.
    Floor,
    /// Up.
    Ceil,
    /// To the nearest index, with ties down: ONNX's default.
    RoundPreferFloor,
    /// To the nearest index, with ties up: PyTorch's `nearest-exact`, with half-pixel coordinates.
    RoundPreferCeil,
}

/// The settings that all axes share.
#[derive(Clone, Copy, Debug)]
pub(super) struct Filter {
    pub interpolation: Interpolation,
    pub coordinates: Coordinates,
    pub rounding: NearestRounding,
    pub cubic_coefficient: f64,
    pub is_antialiased: bool,
    pub excludes_outside: bool,
}

/// The position `(x + origin) · numerator / denominator + offset`. Dividing last keeps the position
/// exact wherever it is an integer or a tie.
#[derive(Clone, Copy, Debug)]
struct PositionMap {
    origin: f64,
    numerator: f64,
    denominator: f64,
    offset: f64,
}

impl PositionMap {
    const IDENTITY: Self = Self { origin: 0.0, numerator: 1.0, denominator: 1.0, offset: 0.0 };

    /// Maps the first of `len` outputs to `first`, and the last to `last`.
    fn between(first: f64, last: f64, len: f64) -> Self {
        let (numerator, denominator) =
            if len > 1.0 { (last - first, len - 1.0) } else { (0.0, 1.0) };
        Self { origin: 0.0, numerator, denominator, offset: first }
    }
}

/// What the caller specified for one axis. Both lengths are positive.
#[derive(Clone, Copy, Debug)]
pub(super) struct AxisRequest {
    pub input_len: usize,
    pub output_len: usize,
    pub scale: Option<f64>,
    /// The positions of the first and the last output, as fractions of the input.
    pub crop: Option<[f64; 2]>,
}

/// One axis of a call. Output `x` reads `tap_count` consecutive inputs, and those past an end of the
/// input repeat that end.
#[derive(Clone, Copy, Debug)]
pub(super) struct ResizedAxis {
    pub input_len: usize,
    pub output_len: usize,
    pub tap_count: usize,
    /// `None` if the axis is unchanged.
    filter: Option<Filter>,
    positions: PositionMap,
    /// The factor of a tap's distance, which is below 1 when antialiasing widens the filter.
    distance_scale: f64,
    /// Whether outputs whose position is outside the input get the extrapolation value.
    is_cropped: bool,
}

impl ResizedAxis {
    /// An axis whose outputs are its inputs.
    pub fn unchanged(len: usize) -> Self {
        Self {
            input_len: len,
            output_len: len,
            tap_count: 1,
            filter: None,
            positions: PositionMap::IDENTITY,
            distance_scale: 1.0,
            is_cropped: false,
        }
    }

    pub fn new(request: AxisRequest, filter: Filter) -> Self {
        let AxisRequest { input_len, output_len, scale, crop } = request;
        if input_len == output_len
            && scale.is_none_or(|scale| scale == 1.0)
            && crop.is_none_or(|crop| crop == [0.0, 1.0])
        {
            return Self::unchanged(input_len);
        }
        let (input, output) = (input_len as f64, output_len as f64);
        let (numerator, denominator) = scale.map_or((input, output), |scale| (1.0, scale));
        let unrounded_output = scale.map_or(output, |scale| scale * input);
        let half_pixel = PositionMap { origin: 0.5, numerator, denominator, offset: -0.5 };
        let positions =
            match (crop.map(|crop| crop.map(|end| end * (input - 1.0))), filter.coordinates) {
                (Some([first, last]), _) if output_len == 1 => {
                    PositionMap::between(first.midpoint(last), last, 1.0)
                }
                (Some([first, last]), _) => PositionMap::between(first, last, output),
                (_, Coordinates::PytorchHalfPixel) if output_len == 1 => {
                    PositionMap::between(0.0, 0.0, 1.0)
                }
                (_, Coordinates::HalfPixel | Coordinates::PytorchHalfPixel) => half_pixel,
                (_, Coordinates::HalfPixelSymmetric) => PositionMap {
                    offset: input / 2.0 * (1.0 - output / unrounded_output) - 0.5,
                    ..half_pixel
                },
                (_, Coordinates::AlignCorners) => PositionMap::between(0.0, input - 1.0, output),
                (_, Coordinates::Asymmetric) => {
                    PositionMap { numerator, denominator, ..PositionMap::IDENTITY }
                }
            };
        let distance_scale =
            if filter.is_antialiased { (denominator / numerator).min(1.0) } else { 1.0 };
        let count_taps =
            |radius: f64| ((radius / distance_scale).ceil() as usize).saturating_mul(2);
        let tap_count = match filter.interpolation {
            Interpolation::Nearest => 1,
            Interpolation::Linear => count_taps(1.0),
            Interpolation::Cubic => count_taps(2.0),
        };
        let (filter, is_cropped) = (Some(filter), crop.is_some());
        Self { input_len, output_len, tap_count, filter, positions, distance_scale, is_cropped }
    }

    #[inline]
    pub fn is_unchanged(&self) -> bool {
        self.filter.is_none()
    }

    /// It never decreases with `index`.
    #[inline]
    fn compute_position(&self, index: usize) -> f64 {
        let PositionMap { origin, numerator, denominator, offset } = self.positions;
        (index as f64 + origin) * numerator / denominator + offset
    }

    /// The outputs that do not get the extrapolation value.
    pub fn find_interpolated_range(&self) -> Range<usize> {
        /// The relative rounding error by which a position may exceed the last input.
        const TOLERANCE: f64 = 4.0 * f64::EPSILON;
        if !self.is_cropped {
            return 0..self.output_len;
        }
        let last = (self.input_len - 1) as f64 * (1.0 + TOLERANCE);
        let positions = (0..self.output_len).map(|index| self.compute_position(index));
        let start = positions.clone().take_while(|&position| position < 0.0).count();
        start..positions.take_while(|&position| position <= last).count()
    }

    /// Writes the `tap_count` weights of output `index`, and returns the input index of its first
    /// tap. That never decreases with `index`, and at least one tap is inside the input.
    #[inline]
    pub fn compute_taps(&self, index: usize, weights: &mut [f32]) -> isize {
        let last = self.input_len as isize - 1;
        let Some(filter) = self.filter else {
            weights[0] = 1.0;
            return index as isize;
        };
        let (min, max) = (-1.0f64.next_down(), (self.input_len as f64).next_down());
        let position = self.compute_position(index).clamp(min, max);
        // Without SSE4.1, `f64::floor` is a library call.
        let floor = position as isize - isize::from(position < 0.0);
        let fraction = position - floor as f64;
        if filter.interpolation == Interpolation::Nearest {
            let rounds_up = match filter.rounding {
                NearestRounding::Floor => false,
                NearestRounding::Ceil => fraction > 0.0,
                NearestRounding::RoundPreferFloor => fraction > 0.5,
                NearestRounding::RoundPreferCeil => fraction >= 0.5,
            };
            weights[0] = 1.0;
            return (floor + isize::from(rounds_up)).clamp(0, last);
        }
        let reach = weights.len() as isize - 1;
        let first = (floor - reach / 2).clamp(-reach, last);
        let mut total = 0.0;
        for (weight, tap) in weights.iter_mut().zip(first..) {
            let is_excluded = filter.excludes_outside && !(0..=last).contains(&tap);
            let distance = (tap as f64 - position).abs() * self.distance_scale;
            let value = if is_excluded { 0.0 } else { filter.evaluate(distance) };
            (*weight, total) = (value as f32, total + value);
        }
        if filter.is_antialiased || filter.excludes_outside {
            weights.iter_mut().for_each(|weight| *weight /= total as f32);
        }
        first
    }
}

impl Filter {
    /// The weight of an input at `distance`.
    #[inline]
    fn evaluate(&self, distance: f64) -> f64 {
        let (a, d) = (self.cubic_coefficient, distance);
        match self.interpolation {
            Interpolation::Linear if d < 1.0 => 1.0 - d,
            Interpolation::Cubic if d < 1.0 => ((a + 2.0) * d - (a + 3.0)) * d * d + 1.0,
            Interpolation::Cubic if d < 2.0 => a * (((d - 5.0) * d + 8.0) * d - 4.0),
            _ => 0.0,
        }
    }
}
