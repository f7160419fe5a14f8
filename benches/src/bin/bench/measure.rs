//! Times one case in rounds, interleaved with the peers or the forced algorithms.

use crate::options::Options;
use crate::peers::Peer;
use crate::record::{Comparison, Record, Rounds};
use anyhow::{Result, ensure};
use benches::case::Case;
use benches::kinds::{LayerTime, Workload};
use benches::timing::{measure_median_seconds, median};
use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

/// The number of forced algorithms that are timed in every round, beside the automatic choice.
const CANDIDATE_COUNT: usize = 3;

pub fn measure_case(
    file: &str,
    case: &Case,
    options: &Options,
    peers: &mut [Peer],
) -> Result<Record> {
    let cold = options.algorithms.then(|| case.with_key("cold", "1")).transpose()?;
    let case = cold.as_ref().unwrap_or(case);
    let mut workload = rayon::scope(|_| case.problem.build(options.isa))?;
    let algorithms = if options.algorithms { workload.list_algorithms() } else { Vec::new() };
    let mut forced = build_fastest_candidates(case, algorithms, options)?;

    // This runs first because it also lets the scheduler migrate the threads to separate cores.
    let peak = get_peak_rate(case, options)?;
    let mut round_seconds = Vec::new();
    let (mut peer_rounds, mut forced_rounds) = (Rounds::default(), Rounds::default());
    for _ in 0..options.rounds.get() {
        let seconds = time_round(&mut *workload, options)?;
        round_seconds.push(seconds);
        for (name, other_seconds) in
            peers.iter_mut().filter_map(|p| p.time_case(&case.text, options.budget))
        {
            peer_rounds.push(name, Comparison::new(other_seconds, seconds));
        }
        for (name, workload) in &mut forced {
            let other_seconds = time_round(&mut **workload, options)?;
            forced_rounds.push(name.clone(), Comparison::new(other_seconds, seconds));
        }
    }

    let (seconds, accuracy) = (median(round_seconds), workload.measure_accuracy());
    Ok(Record {
        case: case.text.clone(),
        file: file.to_owned(),
        threads: rayon::current_num_threads(),
        ranks: None,
        isa: options.isa.to_string(),
        seconds,
        pack_seconds: workload.pack_seconds(),
        gflops: case.problem.count_operations() / seconds / 1e9,
        peak_gflops: peak / 1e9,
        algorithm: workload.algorithm(),
        error: accuracy.map(|accuracy| accuracy.error),
        error_bound: accuracy.map(|accuracy| accuracy.bound),
        memory: workload.memory(),
        footprint: None,
        layers: if options.breakdown { time_layers(&mut *workload, options)? } else { vec![] },
        peers: peer_rounds.into_medians(),
        forced: forced_rounds.into_medians(),
    })
}

/// Returns the peak rate of the case's kind, which is measured on first use.
pub fn get_peak_rate(case: &Case, options: &Options) -> Result<f64> {
    static PEAKS: Mutex<BTreeMap<&str, f64>> = Mutex::new(BTreeMap::new());
    let mut peaks = PEAKS.lock().unwrap_or_else(PoisonError::into_inner);
    if !peaks.contains_key(case.kind) {
        peaks.insert(case.kind, case.problem.measure_peak(options.isa)?);
    }
    Ok(peaks[case.kind])
}

/// Runs `work` on a thread of the pool, or with `--outside` on this one.
fn run_on_caller_thread<T: Send>(options: &Options, work: impl FnOnce() -> T + Send) -> T {
    if options.outside { work() } else { rayon::scope(|_| work()) }
}

fn time_round(workload: &mut dyn Workload, options: &Options) -> Result<f64> {
    run_on_caller_thread(options, || measure_median_seconds(options.budget, || workload.call()))
}

/// Builds a cold workload for each of the fastest algorithms among `names`.
///
/// A layer may have dozens, and cold workloads are slow to build. The warm time is a lower bound on
/// the cold time, so an algorithm whose warm time exceeds the best cold time is skipped.
fn build_fastest_candidates(
    case: &Case,
    names: Vec<String>,
    options: &Options,
) -> Result<Vec<(String, Box<dyn Workload>)>> {
    let run_trial = |name: &str, cold| {
        let case = case.with_key("cold", cold)?.with_key("algorithm", name)?;
        let mut workload = rayon::scope(|_| case.problem.build(options.isa))?;
        let seconds = run_on_caller_thread(options, || {
            measure_median_seconds(options.budget / 10.0, || workload.call())
        })?;
        anyhow::Ok((seconds, workload))
    };
    let mut warm = Vec::new();
    for name in names {
        let (seconds, workload) = run_trial(&name, "0")?;
        let is_inaccurate =
            workload.measure_accuracy().is_some_and(|check| check.error > check.bound);
        ensure!(!is_inaccurate, "the error of algorithm={name} exceeds its bound");
        warm.push((seconds, name));
    }
    warm.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut best: Vec<(f64, String, _)> = Vec::new();
    for (warm_seconds, name) in warm {
        if best.len() == CANDIDATE_COUNT && warm_seconds > best[0].0 {
            break;
        }
        let (seconds, workload) = run_trial(&name, "1")?;
        best.insert(best.partition_point(|other| other.0 < seconds), (seconds, name, workload));
        best.truncate(CANDIDATE_COUNT);
    }
    Ok(best.into_iter().map(|(_, name, workload)| (name, workload)).collect())
}

/// Measures each layer's median time over a round of calls.
fn time_layers(workload: &mut dyn Workload, options: &Options) -> Result<Vec<LayerTime>> {
    let mut layers = workload.time_layers()?;
    if !layers.is_empty() {
        let mut calls = Vec::new();
        let call = || workload.time_layers().map(|layers| calls.push(layers));
        run_on_caller_thread(options, || measure_median_seconds(options.budget, call))?;
        for (index, layer) in layers.iter_mut().enumerate() {
            layer.seconds = median(calls.iter().map(|call| call[index].seconds));
        }
    }
    Ok(layers)
}
