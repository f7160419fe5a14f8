//! `--ranks`: every rank runs each case, and the root times and reports it.

use crate::options::Options;
use crate::record::Record;
use crate::report::Report;
use anyhow::{Context, Result};
use benches::case::Case;
use benches::kinds::DistributedWorkload;
use benches::timing::{measure_median_seconds, median};
use cluster::World;
use std::time::Instant;

pub fn run_cases(world: &World, options: &Options) -> Result<()> {
    let files = options.read_case_files()?;
    let cases: Vec<_> =
        files.iter().flat_map(|file| file.cases.iter().map(move |c| (file, c))).collect();
    let mut report = world.is_root().then(|| Report::new(options, cases.len()));
    for (file, case) in cases {
        report.iter().for_each(|report| report.start_case(&case.text));
        let record = measure_case(world, case, options).with_context(|| case.text.clone())?;
        if let Some(report) = &mut report {
            report.add_record(Record { file: file.name.clone(), ..record })?;
        }
    }
    report.map_or(Ok(()), Report::finish)
}

fn measure_case(world: &World, case: &Case, options: &Options) -> Result<Record> {
    let peak = crate::measure::get_peak_rate(case, options)? * world.ranks() as f64;
    world.agree("bench", &[("case", &case.text)], anyhow::Ok(()))?;
    let start = Instant::now();
    let mut workload = case.problem.build_distributed(options.isa, world)?;
    let pack_seconds = start.elapsed().as_secs_f64();

    let rounds =
        (0..options.rounds.get()).map(|_| time_round(world, &mut *workload, options.budget));
    let seconds = median(rounds.collect::<Result<Vec<_>>>()?);
    let accuracy = workload.measure_accuracy();
    Ok(Record {
        case: case.text.clone(),
        threads: world.threads(),
        ranks: Some(world.ranks()),
        isa: options.isa.to_string(),
        seconds,
        pack_seconds,
        gflops: case.problem.count_operations() / seconds / 1e9,
        peak_gflops: peak / 1e9,
        algorithm: workload.algorithm(),
        error: accuracy.map(|accuracy| accuracy.error),
        error_bound: accuracy.map(|accuracy| accuracy.bound),
        ..Record::default()
    })
}

/// Returns the root's median time. Before each call, the root broadcasts whether to continue.
fn time_round(world: &World, workload: &mut dyn DistributedWorkload, budget: f64) -> Result<f64> {
    let broadcast_flag = |should_continue: bool| {
        let mut flag = [u8::from(should_continue)];
        world.broadcast(&mut flag).map(|()| flag == [1])
    };
    if !world.is_root() {
        while broadcast_flag(false)? {
            workload.call()?;
        }
        return Ok(0.0);
    }
    let seconds = measure_median_seconds(budget, || {
        broadcast_flag(true)?;
        workload.call()
    })?;
    broadcast_flag(false)?;
    Ok(seconds)
}
