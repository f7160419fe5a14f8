//! The median time of a call. The peers' timers follow the same rules.

use anyhow::Result;
use std::time::Instant;

/// The samples that are taken regardless of the budget. The first quarter of all samples is warm-up.
const MIN_SAMPLE_COUNT: usize = 4;

/// Shorter calls are timed in groups, to amortise the cost of reading the clock.
const MIN_SAMPLE_SECONDS: f64 = 2e-6;

/// Repeats a call for `budget` seconds, and returns the median seconds of one call.
pub fn measure_median_seconds(budget: f64, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    let (mut times, mut elapsed, mut calls_per_sample) = (Vec::new(), 0.0, 1);
    while elapsed < budget || times.len() < MIN_SAMPLE_COUNT {
        let start = Instant::now();
        for _ in 0..calls_per_sample {
            call()?;
        }
        let seconds = start.elapsed().as_secs_f64();
        elapsed += seconds;
        times.push(seconds / f64::from(calls_per_sample));
        if seconds < MIN_SAMPLE_SECONDS {
            calls_per_sample *= 2;
        }
    }
    Ok(median(times.drain(times.len() / 4..)))
}

/// The median of `values`, which must not be empty.
pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    f64::midpoint(values[(values.len() - 1) / 2], values[values.len() / 2])
}
