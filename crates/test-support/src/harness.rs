//! Proptest configuration and strategies, and thread pools.

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use std::cell::Cell;

#[cfg(target_family = "wasm")]
use crate::wasm_host::read_variable;

/// Parses the environment variable `name` as an integer, if it is set.
#[cfg(not(target_family = "wasm"))]
fn read_variable(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(
        text.parse()
            .unwrap_or_else(|_| panic!("{name} must be a non-negative integer, got {text:?}")),
    )
}

/// The percentage of the default number of proptest cases to run.
fn read_effort_percent() -> u64 {
    read_variable("TILEWORK_TEST_EFFORT").unwrap_or(100)
}

/// The configuration of a seeded proptest with `case_count` cases and no failure persistence.
///
/// `TILEWORK_TEST_EFFORT` scales the count, in percent: 5 suits an emulator, and 5000 a long search.
/// `TILEWORK_TEST_SEED` selects the seed.
pub fn create_config(case_count: u32) -> ProptestConfig {
    ProptestConfig {
        cases: (u64::from(case_count) * read_effort_percent())
            .div_ceil(100)
            .try_into()
            .unwrap_or(u32::MAX),
        rng_seed: RngSeed::Fixed(read_variable("TILEWORK_TEST_SEED").unwrap_or(1)),
        failure_persistence: None,
        max_shrink_iters: 400,
        ..ProptestConfig::default()
    }
}

/// Runs `test` on `case_count` cases, scaled as by [`create_config`]. `test` returns whether its case
/// reached a kernel, and at least `min_fraction` of the cases must.
#[track_caller]
pub fn fuzz_arguments<S: Strategy>(
    case_count: u32,
    min_fraction: f64,
    strategy: S,
    test: impl Fn(S::Value) -> bool,
) {
    let (config, reached_count) = (create_config(case_count), Cell::new(0u32));
    let total_count = config.cases;
    let result = TestRunner::new(config).run(&strategy, |case| {
        reached_count.set(reached_count.get() + u32::from(test(case)));
        Ok(())
    });
    result.unwrap_or_else(|error| panic!("{error}"));
    assert!(
        f64::from(reached_count.get()) >= min_fraction * f64::from(total_count),
        "{} of {total_count} cases reached a kernel, expected a fraction of at least {min_fraction}",
        reached_count.get()
    );
}

/// Whether `TILEWORK_TEST_EFFORT` is below 100, in which case tests should use smaller sizes.
pub fn is_reduced_effort() -> bool {
    read_effort_percent() < 100
}

/// A strategy for sizes: mostly 0 to 4, otherwise at a boundary where arithmetic overflows.
pub fn boundary_size() -> impl Strategy<Value = usize> + Clone {
    // The smallest is too large to allocate, and its square wraps to zero.
    let boundaries =
        vec![1 << (usize::BITS * 5 / 8), usize::MAX / 4, usize::MAX / 2, usize::MAX - 1];
    let huge =
        (prop::sample::select(boundaries), 0..2usize).prop_map(|(size, offset)| size + offset);
    prop_oneof![1 => Just(0), 12 => 1..5usize, 2 => huge]
}

/// Strides of either sign, with the magnitudes of [`boundary_size`].
pub fn boundary_stride() -> impl Strategy<Value = isize> + Clone {
    (boundary_size(), any::<bool>()).prop_map(|(size, negate)| match negate {
        true => size.cast_signed().wrapping_neg(),
        false => size.cast_signed(),
    })
}

/// Runs `work` inside a new rayon pool, whose threads start with no scratch.
#[cfg(not(target_family = "wasm"))]
pub fn run_in_pool<R: Send>(thread_count: usize, work: impl FnOnce() -> R + Send) -> R {
    rayon::ThreadPoolBuilder::new().num_threads(thread_count).build().unwrap().install(work)
}

/// Runs `work` on the only thread as if it were a new one: it starts with no scratch, and its
/// allocation limit ends with it.
#[cfg(target_family = "wasm")]
pub fn run_in_pool<R: Send>(_thread_count: usize, work: impl FnOnce() -> R + Send) -> R {
    tilework_core::memory::Scratch::free_retained();
    let result = work();
    crate::set_allocation_limit(usize::MAX);
    result
}
