//! `cargo xtask run`: runs an ONNX model, times it, and writes its outputs.

mod batch;
mod inputs;
mod options;
mod profile;
mod report;

use anyhow::{Context, Result};
use batch::DistributedBatch;
use clap::Parser;
use cluster::World;
use demo_common::timing::median;
use model_runner::npy::write_numbered_files;
use options::Options;
use report::Report;
use std::fs;
use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::time::Instant;
use tilework_onnx::Tensor;

fn main() -> ExitCode {
    match start_threads(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn start_threads(options: &Options) -> Result<()> {
    let thread_count = options.threads.map(NonZeroUsize::get);
    if let Some(rank_count) = options.ranks {
        return demo_common::run_on_ranks(rank_count.get(), thread_count, |world| {
            run_model(options, Some(world))
        });
    }
    rayon::ThreadPoolBuilder::new().num_threads(thread_count.unwrap_or(0)).build_global()?;
    // Running inside the pool avoids waking a worker for each layer.
    rayon::scope(|_| run_model(options, None))
}

fn run_model(options: &Options, world: Option<&World>) -> Result<()> {
    let is_root = world.is_none_or(World::is_root);
    let start = Instant::now();
    let loaded = tilework_onnx::load(&options.model).map_err(Into::into).and_then(|model| {
        let seconds = start.elapsed().as_secs_f64();
        let inputs = is_root.then(|| inputs::create_inputs(model.inputs(), options)).transpose()?;
        Ok((model, seconds, inputs.unwrap_or_default()))
    });
    let (model, build_seconds, inputs) = batch::check_ranks(world, loaded)?;
    let views: Vec<_> = inputs.iter().map(Tensor::view).collect();

    let start = Instant::now();
    let batch = world.map(|world| DistributedBatch::plan(world, &model, &views));
    let mut batch = batch.transpose()?.flatten();
    if batch.is_none() && !is_root {
        return Ok(());
    }
    let mut outputs = Vec::new();
    let mut forward = || match &mut batch {
        Some(batch) => batch.forward_into(&views, &mut outputs),
        None => Ok(model.forward_into(&views, &mut outputs)?),
    };
    forward()?;
    let load_seconds = build_seconds + start.elapsed().as_secs_f64();
    let time_call = |_| {
        let start = Instant::now();
        forward().map(|()| start.elapsed().as_secs_f64())
    };
    let seconds = median((0..options.repeat.get()).map(time_call).collect::<Result<Vec<_>>>()?);
    if !is_root {
        return Ok(());
    }

    let peak_rss_bytes = model_runner::memory::read_peak_rss_bytes();
    let profile = options.profile.then(|| profile::measure_steps(&model, &views, options.repeat));
    let profile = profile.transpose()?;
    if let Some(directory) = &options.output_directory {
        fs::create_dir_all(directory)
            .with_context(|| format!("cannot create {}", directory.display()))?;
        write_numbered_files(&directory.join("output"), &outputs)?;
    }
    let report = Report { model, inputs, outputs, seconds, load_seconds, peak_rss_bytes, profile };
    Ok(if options.json { report.print_json() } else { report.print_text() }?)
}
