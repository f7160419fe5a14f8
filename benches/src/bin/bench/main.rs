//! `cargo xtask bench`: times cases, checks their results, and compares them with the peers.

mod chart;
mod measure;
mod models;
mod options;
mod peers;
mod ranks;
mod record;
mod report;

use anyhow::{Context, Result};
use clap::Parser;
use options::Options;
use peers::Peer;
use report::Report;
use std::num::NonZeroUsize;
use std::process::ExitCode;

fn main() -> ExitCode {
    let options = Options::parse();
    match if options.replay.is_empty() { run_cases(&options) } else { replay_records(&options) } {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run_cases(options: &Options) -> Result<()> {
    if let Some(count) = options.ranks {
        let threads = options.threads.map(NonZeroUsize::get);
        return demo_common::run_on_ranks(count.get(), threads, |world| {
            ranks::run_cases(world, options)
        });
    }
    let threads = options.threads.map_or(0, NonZeroUsize::get);
    rayon::ThreadPoolBuilder::new().num_threads(threads).build_global()?;
    if let [model, directory] = &options.time_model[..] {
        return models::time_model(model, directory, options.budget);
    }
    if let Some(names) = &options.models {
        return models::run_models(names, options);
    }
    let files = options.read_case_files()?;
    let mut peers = match &options.peers {
        Some(names) => Peer::install(names, options.isa)?,
        None => Vec::new(),
    };
    let mut report = Report::new(options, files.iter().map(|file| file.cases.len()).sum());
    for file in &files {
        for case in &file.cases {
            report.start_case(&case.text);
            let record = measure::measure_case(&file.name, case, options, &mut peers);
            report.add_record(record.with_context(|| case.text.clone())?)?;
        }
    }
    report.finish()
}

fn replay_records(options: &Options) -> Result<()> {
    let mut report = Report::new(options, 0);
    for path in &options.replay {
        let records = record::read_records(path);
        for record in records.with_context(|| format!("cannot replay {}", path.display()))? {
            report.add_record(record)?;
        }
    }
    report.finish()
}
