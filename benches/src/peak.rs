//! Measures the machine's peak arithmetic throughput.

use anyhow::Result;
use std::hint::black_box;
use std::time::Instant;
use tilework_simd::{Backend, Isa, Simd, with_simd};

/// Independent FMA dependency chains: enough to saturate two ports, and few enough for 16 registers.
const CHAIN_COUNT: usize = 12;

/// The FMAs per chain in one trial, which then takes a few milliseconds.
const CHAIN_LEN: usize = 1 << 20;

const TRIAL_COUNT: usize = 64;

/// Measures the f32 operations per second of all threads of the current pool together.
pub fn measure_fma_rate(isa: Isa) -> Result<f64> {
    let backend = Backend::new(isa)?;
    Ok(measure_best_rate((2 * CHAIN_COUNT * CHAIN_LEN * backend.lanes()) as f64, || {
        with_simd!(backend, |s| run_fma_chains(s))
    }))
}

/// Returns the highest total rate over several trials. In a trial, every thread of the pool calls
/// `run_trial`, which performs `operations`.
pub fn measure_best_rate(operations: f64, run_trial: impl Fn() + Sync) -> f64 {
    let rate = |_| {
        let start = Instant::now();
        let thread_count = rayon::broadcast(|_| run_trial()).len();
        thread_count as f64 * operations / start.elapsed().as_secs_f64()
    };
    (0..TRIAL_COUNT).map(rate).fold(0.0, f64::max)
}

#[inline(always)]
fn run_fma_chains<S: Simd>(s: S) {
    let (factor, term) = (s.splat(black_box(0.5)), s.splat(black_box(1.0)));
    let mut chains = black_box([term; CHAIN_COUNT]);
    for _ in 0..CHAIN_LEN {
        for chain in &mut chains {
            *chain = s.mul_add(*chain, factor, term);
        }
    }
    black_box(chains);
}
