//! The checks that every operator gets.

use proptest::prelude::*;
use std::fmt::Debug;
use std::sync::LazyLock;
use test_support::{Guard, Guarded, assert_bitwise_equal, assert_close, count_allocations};
use tilework_core::CpuProfile;
use tilework_ops::{Isa, Result};

/// A machine on which even the smallest call uses all threads, and streams its output.
static EAGER_PROFILE: CpuProfile =
    CpuProfile { l3_bytes: 0, min_cycles_per_thread: 1e-3, ..CpuProfile::ZEN3 };

static POOL: LazyLock<rayon::ThreadPool> =
    LazyLock::new(|| rayon::ThreadPoolBuilder::new().num_threads(3).build().unwrap());

/// Runs `work` with three threads and streaming stores, where the target has them.
pub fn run_eagerly<R: Send>(work: impl FnOnce() -> R + Send) -> R {
    let work = || EAGER_PROFILE.scope(work);
    if cfg!(target_family = "wasm") { work() } else { POOL.install(work) }
}

/// Runs `work` on the calling thread only.
pub fn run_serially<R>(work: impl FnOnce() -> R) -> R {
    static PROFILE: CpuProfile =
        CpuProfile { min_cycles_per_thread: f64::INFINITY, ..CpuProfile::ZEN3 };
    PROFILE.scope(work)
}

/// A call that reads the first slice and writes the second.
pub type Call<'a> = Box<dyn Fn(&[f32], &mut [f32]) -> Result<()> + Sync + 'a>;

/// Checks the call that `create_call` returns for each instruction set, and returns its outputs.
///
/// It is within the `expected` values and tolerances, stays inside buffers beside guard pages,
/// allocates nothing when repeated, and gives the same bits with threads and streaming stores.
pub fn check_call<'a>(
    input: &[f32],
    expected: &[(f64, f64)],
    context: &dyn Debug,
    create_call: &dyn Fn(Isa) -> Call<'a>,
) -> Vec<(Isa, Vec<f32>)> {
    let stale_output = vec![-12345.0; expected.len()];
    let check_isa = |isa| {
        let call = create_call(isa);
        let (source, mut serial) =
            (Guarded::new(input, Guard::Before), Guarded::new(&stale_output, Guard::Before));
        run_serially(|| call(&source, &mut serial)).unwrap();
        assert_close(&serial, expected.iter().copied(), (isa, context));
        let (result, allocations) =
            count_allocations(|| run_serially(|| call(&source, &mut serial)));
        assert_eq!((result, allocations.count), (Ok(()), 0), "{context:?}");

        let (source, mut parallel) =
            (Guarded::new(input, Guard::After), Guarded::new(&stale_output, Guard::After));
        let (source, target) = (&*source, &mut *parallel);
        run_eagerly(|| call(source, target)).unwrap();
        assert_same_values(&parallel, &serial, &(isa, "three threads", context));
        (isa, serial.to_vec())
    };
    Isa::available().map(check_isa).collect()
}

/// As [`assert_bitwise_equal`], except that all NaNs are equal.
pub fn assert_same_values(actual: &[f32], expected: &[f32], context: &dyn Debug) {
    let canonicalize = |values: &[f32]| -> Vec<f32> {
        values.iter().map(|&x| if x.is_nan() { f32::NAN } else { x }).collect()
    };
    assert_bitwise_equal(&canonicalize(actual), &canonicalize(expected), context);
}

/// Runs [`check_call`] on the operator of `$builder`, and checks that `forward` gives the same bits
/// and the shape `$output_shape`. With `in_place` instead of that shape, so must `forward_in_place`.
macro_rules! check_operator {
    ($builder:expr, $input:expr, $shape:expr, $expected:expr, in_place) => {{
        for (isa, output) in check_operator!($builder, $input, $shape, $expected, $shape) {
            let (operator, mut values) = ($builder.isa(isa).build().unwrap(), $input.to_vec());
            let view = tilework_ops::TensorMut::new(&mut values, $shape).unwrap();
            $crate::harness::run_eagerly(|| operator.forward_in_place(view)).unwrap();
            $crate::harness::assert_same_values(&values, &output, &(isa, "in place", $shape));
        }
    }};
    ($builder:expr, $input:expr, $shape:expr, $expected:expr, $output_shape:expr) => {{
        let (shape, output_shape): (&[usize], &[usize]) = ($shape, $output_shape);
        let outputs = $crate::harness::check_call($input, $expected, &shape, &|isa| {
            let operator = $builder.isa(isa).build().unwrap();
            Box::new(move |x, y| operator.forward_into(tilework_ops::Tensor::new(x, shape)?, y))
        });
        let operator = $builder.build().unwrap();
        let output = operator.forward(tilework_ops::Tensor::new($input, shape).unwrap()).unwrap();
        assert_eq!(output.shape(), output_shape);
        assert_eq!(*operator.output_shape(shape).unwrap(), *output_shape);
        $crate::harness::assert_same_values(
            output.as_slice(),
            &outputs.last().unwrap().1,
            &"forward",
        );
        outputs
    }};
}
pub(crate) use check_operator;

/// Values with a tolerance of 0.
pub fn require_exactly(values: Vec<f64>) -> Vec<(f64, f64)> {
    values.into_iter().map(|value| (value, 0.0)).collect()
}

pub fn count_elements(shape: &[usize]) -> usize {
    shape.iter().product()
}

/// Non-empty shapes of at most `max_len` elements, whose axes are mostly short.
pub fn any_shape(
    ranks: std::ops::RangeInclusive<usize>,
    max_len: usize,
) -> impl Strategy<Value = Vec<usize>> {
    let len = prop_oneof![6 => 1..5usize, 3 => 5..40usize, 1 => 40..700usize];
    prop::collection::vec(len, ranks).prop_map(move |mut shape| {
        while shape.iter().map(|&len| len as f64).product::<f64>() > max_len as f64 {
            *shape.iter_mut().max().unwrap() /= 2;
        }
        shape
    })
}

/// Replaces the elements at `indices` with values that are not ordinary.
pub fn insert_special_values(values: &mut [f32], indices: &[prop::sample::Index]) {
    const SPECIAL_VALUES: [f32; 3] = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY];
    for index in indices {
        *index.get_mut(values) = SPECIAL_VALUES[index.index(3 * values.len()) % 3];
    }
}

/// Mostly none, and otherwise a few indices.
pub fn any_special_indices() -> impl Strategy<Value = Vec<prop::sample::Index>> {
    prop_oneof![3 => Just(vec![]), 1 => prop::collection::vec(any::<prop::sample::Index>(), 1..4)]
}
