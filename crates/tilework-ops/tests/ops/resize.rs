//! Resizing in every convention, against the formulas of the ONNX specification.

use crate::harness::{any_shape, check_operator, count_elements};
use proptest::prelude::*;
use test_support::reference::operators::{
    self, Tap, cubic_kernel, linear_kernel, list_filter_taps,
};
use test_support::{assert_close, create_config, random};
use tilework_ops::{Coordinates, Interpolation, NearestRounding, Resize, ResizeBuilder, Tensor};

const INTERPOLATIONS: [Interpolation; 3] =
    [Interpolation::Nearest, Interpolation::Linear, Interpolation::Cubic];

const SCALES: &[f64] = &[1.0, 1.0, 1.0, 2.0, 0.5, 0.25, 0.625, 1.25, 3.0];

#[derive(Clone, Copy, Debug)]
struct Settings {
    interpolation: Interpolation,
    coordinates: Coordinates,
    rounding: NearestRounding,
    antialias: bool,
    exclude_outside: bool,
}

impl Settings {
    fn new(interpolation: Interpolation) -> Self {
        let (coordinates, rounding) = (Coordinates::HalfPixel, NearestRounding::RoundPreferFloor);
        Self { interpolation, coordinates, rounding, antialias: false, exclude_outside: false }
    }

    fn any() -> impl Strategy<Value = Self> {
        use {Coordinates::*, NearestRounding::*, prop::sample::select};
        let coordinates =
            vec![HalfPixel, HalfPixelSymmetric, PytorchHalfPixel, AlignCorners, Asymmetric];
        let roundings = vec![Floor, Ceil, RoundPreferFloor, RoundPreferCeil];
        (select(&INTERPOLATIONS[..]), select(coordinates), select(roundings), any::<[bool; 2]>())
            .prop_map(|(interpolation, coordinates, rounding, [antialias, exclude_outside])| Self {
                interpolation,
                coordinates,
                rounding,
                antialias,
                exclude_outside,
            })
    }

    /// `ratio` is the scale as a numerator and a denominator, which keeps ties exact.
    fn list_taps(self, index: usize, len: usize, output_len: usize, ratio: [f64; 2]) -> Vec<Tap> {
        let (x, input, output) = (index as f64, len as f64, output_len as f64);
        let unrounded = input * ratio[0] / ratio[1];
        let half_pixel = (x + 0.5) * ratio[1] / ratio[0] - 0.5;
        let align =
            |output: f64| if output > 1.0 { x * (input - 1.0) / (output - 1.0) } else { 0.0 };
        let position = match self.coordinates {
            Coordinates::PytorchHalfPixel if output_len == 1 => 0.0,
            Coordinates::HalfPixel | Coordinates::PytorchHalfPixel => half_pixel,
            Coordinates::HalfPixelSymmetric => {
                input / 2.0 * (1.0 - output / unrounded) + half_pixel
            }
            Coordinates::AlignCorners => align(output),
            _ => x * ratio[1] / ratio[0],
        };
        let nearest = match self.rounding {
            NearestRounding::Floor => position.floor(),
            NearestRounding::Ceil => position.ceil(),
            NearestRounding::RoundPreferFloor => (position - 0.5).ceil(),
            _ => (position + 0.5).floor(),
        };
        let width = if self.antialias { (ratio[1] / ratio[0]).max(1.0) } else { 1.0 };
        match self.interpolation {
            Interpolation::Nearest => vec![((nearest as usize).min(len - 1), 1.0)],
            Interpolation::Linear => {
                list_filter_taps(position, len, width, self.exclude_outside, linear_kernel)
            }
            _ => list_filter_taps(position, len, width, self.exclude_outside, |d| {
                cubic_kernel(d, -0.75)
            }),
        }
    }

    fn check(self, shape: &[usize], output_shape: &[usize], scales: Option<&[f64]>) {
        let x = random(count_elements(shape), 1);
        let expected = operators::resize(&x, shape, output_shape, |axis, index| {
            let (len, output_len) = (shape[axis], output_shape[axis]);
            let ratio =
                scales.map_or([output_len as f64, len as f64], |scales| [scales[axis], 1.0]);
            self.list_taps(index, len, output_len, ratio)
        });
        let tolerance = if self.interpolation == Interpolation::Nearest { 0.0 } else { 2e-6 };
        let expected: Vec<_> = expected.into_iter().map(|y| (y, tolerance)).collect();
        let builder = Resize::builder(self.interpolation)
            .coordinates(self.coordinates)
            .nearest_rounding(self.rounding)
            .antialias(self.antialias)
            .exclude_outside(self.exclude_outside);
        let builder = match scales {
            Some(scales) => builder.scales(scales),
            None => builder.sizes(output_shape),
        };
        check_operator!(builder.clone(), &x, shape, &expected, output_shape);
    }
}

proptest! {
    #![proptest_config(create_config(300))]

    #[test]
    fn every_convention_matches_f64(
        settings in Settings::any(),
        shape in any_shape(1..=4, 500),
        scales in prop::array::uniform4(prop::sample::select(SCALES)),
        uses_scales: bool,
    ) {
        let keep_one = |(&len, scale): (&usize, f64)| if len as f64 * scale < 1.0 { 1.0 } else { scale };
        let scales: Vec<_> = shape.iter().zip(scales).map(keep_one).collect();
        let scale_len = |(&len, scale): (&usize, &f64)| (len as f64 * scale) as usize;
        let output_shape: Vec<_> = shape.iter().zip(&scales).map(scale_len).collect();
        settings.check(&shape, &output_shape, uses_scales.then_some(&scales));
    }
}

#[test]
fn axes_longer_than_a_block_match_f64() {
    let cases: [(&[usize], &[usize]); 7] = [
        (&[2, 3001], &[3, 9000]),
        (&[2, 9000], &[2, 700]),
        (&[2500, 2], &[5000, 3]),
        (&[3, 90, 40], &[4, 200, 40]),
        (&[3, 5000], &[5, 5000]),
        (&[2, 1500, 3], &[2, 2100, 3]),
        (&[7, 5], &[7, 5]),
    ];
    for (shape, output_shape) in cases {
        for interpolation in INTERPOLATIONS {
            Settings::new(interpolation).check(shape, output_shape, None);
        }
    }
    Settings { antialias: true, ..Settings::new(Interpolation::Cubic) }.check(
        &[300, 900],
        &[2, 3],
        None,
    );
}

#[track_caller]
fn assert_resizes_to(builder: ResizeBuilder<'_>, x: &[f32], expected: &[f64]) {
    let resize = builder.sizes(&[expected.len()]).build().unwrap();
    let output = resize.forward(Tensor::new(x, &[x.len()]).unwrap()).unwrap();
    assert_close(output.as_slice(), expected.iter().map(|&y| (y, 1e-6)), resize);
}

#[test]
fn the_defaults_are_those_of_pytorch() {
    assert_resizes_to(
        Resize::builder(Interpolation::Nearest),
        &[1.0, 2.0, 3.0],
        &[1.0, 1.0, 2.0, 2.0, 3.0],
    );
    assert_resizes_to(Resize::builder(Interpolation::Linear), &[1.0, 2.0], &[1.0, 1.25, 1.75, 2.0]);
    let cubic = [229.0, 314.0, 454.0, 539.0].map(|y| y / 256.0);
    assert_resizes_to(Resize::builder(Interpolation::Cubic), &[1.0, 2.0], &cubic);
}

#[test]
fn a_crop_samples_its_region_and_extrapolates_outside_the_input() {
    let x = [0.0, 10.0, 20.0, 30.0, 40.0];
    let crop =
        |region| Resize::builder(Interpolation::Linear).crop(region).extrapolation_value(-1.0);
    assert_resizes_to(crop(&[[0.25, 0.5]]), &x, &[10.0, 15.0, 20.0]);
    assert_resizes_to(crop(&[[0.25, 0.5]]), &x, &[15.0]);
    assert_resizes_to(crop(&[[-0.5, 1.5]]), &x, &[-1.0, 0.0, 20.0, 40.0, -1.0]);
    assert_resizes_to(crop(&[[2.0, 9.0]]), &x, &[-1.0; 2]);
    let resize = crop(&[[0.0, 2.0], [-1.0, 1.0]]).sizes(&[3, 3]).build().unwrap();
    let output = resize.forward(Tensor::new(&x[..4], &[2, 2]).unwrap()).unwrap();
    assert_eq!(output.as_slice(), [-1.0, 0.0, 10.0, -1.0, 20.0, 30.0, -1.0, -1.0, -1.0]);
}

#[test]
fn a_nan_affects_only_the_outputs_whose_taps_include_it() {
    let mut x = vec![1.0; 20 * 20];
    x[10 * 20 + 10] = f32::NAN;
    for (interpolation, side) in INTERPOLATIONS.into_iter().zip([2, 4, 8]) {
        let resize = Resize::builder(interpolation).scales(&[2.0, 2.0]).build().unwrap();
        let output = resize.forward(Tensor::new(&x, &[20, 20]).unwrap()).unwrap();
        assert_eq!(output.as_slice().iter().filter(|y| y.is_nan()).count(), side * side);
    }
}

#[test]
fn many_small_planes_are_resized_to_their_nearest_inputs() {
    for size in [[6, 6], [2, 7], [3, 2]] {
        let output_shape = [3, 1001, size[0], size[1]];
        Settings::new(Interpolation::Nearest).check(&[3, 1001, 3, 3], &output_shape, None);
    }
}
