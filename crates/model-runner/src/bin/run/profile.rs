//! `--profile`: the time of each fused node.

use anyhow::Result;
use demo_common::timing::median;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::num::NonZeroUsize;
use tilework_onnx::{Model, Profile, StepProfile, TensorView};

/// Profiles `call_count` calls, and returns the median time of each step.
pub fn measure_steps(
    model: &Model,
    inputs: &[TensorView<'_>],
    call_count: NonZeroUsize,
) -> Result<Profile> {
    let calls = (0..call_count.get()).map(|_| model.profile(inputs));
    let mut calls = calls.collect::<Result<Vec<_>, _>>()?;
    let mut profile = calls[0].clone();
    // A random value can select another branch in each call.
    calls.retain(|call| call.steps.len() == profile.steps.len());
    for (index, step) in profile.steps.iter_mut().enumerate() {
        step.seconds = median(calls.iter().map(|call| call.steps[index].seconds));
    }
    Ok(profile)
}

pub fn convert_to_json(profile: &Profile) -> Value {
    let convert_step = |step: &StepProfile| {
        let StepProfile { name, kernel, algorithm, shape, operations, seconds, .. } = step;
        json!({
            "name": name, "kernel": kernel, "algorithm": algorithm, "shape": shape,
            "operations": operations, "seconds": seconds,
        })
    };
    profile.steps.iter().map(convert_step).collect()
}

/// Prints each step in order, and then the totals of each kernel in descending order.
pub fn print_tables(out: &mut impl Write, profile: &Profile) -> io::Result<()> {
    let total_seconds: f64 = profile.steps.iter().map(|step| step.seconds).sum();
    let format_time = |seconds: f64, operations: u64| {
        let rate = (operations > 0).then(|| format!("{:.1}", operations as f64 / seconds / 1e9));
        let percent = 100.0 * seconds / total_seconds;
        format!("{:9.3} {percent:5.1} {:>8}", 1e3 * seconds, rate.unwrap_or_default())
    };
    let describe = |step: &StepProfile| match &step.algorithm {
        Some(algorithm) => format!("{} ({algorithm})", step.kernel),
        None => step.kernel.clone(),
    };
    let header = "       ms     %  GFLOP/s";
    writeln!(out, "{header}  {:40} {:22} node", "kernel", "shape in memory")?;
    let mut totals = BTreeMap::<String, (f64, u64, usize)>::new();
    for step in &profile.steps {
        let (time, kernel) = (format_time(step.seconds, step.operations), describe(step));
        writeln!(out, "{time}  {kernel:40} {:22} {}", format!("{:?}", step.shape), step.name)?;
        let total = totals.entry(kernel).or_default();
        *total = (total.0 + step.seconds, total.1 + step.operations, total.2 + 1);
    }
    let mut totals = Vec::from_iter(totals);
    totals.sort_by(|(_, a), (_, b)| b.0.total_cmp(&a.0));
    writeln!(out, "\n{header}  {:40} nodes", "kernel")?;
    for (kernel, (seconds, operations, count)) in totals {
        writeln!(out, "{}  {kernel:40} {count}", format_time(seconds, operations))?;
    }
    writeln!(out)
}
