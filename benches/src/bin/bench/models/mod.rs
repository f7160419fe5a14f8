//! `--models`: times whole ONNX models. Each round starts a new process for each library, so that
//! its load time and peak memory are its own.

mod export;
mod timer;

pub use timer::time_model;

use crate::options::Options;
use crate::peers::{EXACT_INT8_PEER, MODEL_PEERS, create_timer_command, install_selected};
use crate::record::{Comparison, Record, Rounds};
use crate::report::Report;
use anyhow::{Context, Result, ensure};
use benches::accuracy::{Accuracy, Reference};
use model_runner::npy::{read_numbered_files, write_numbered_files};
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::{env, fs, io};
use tilework_onnx::Tensor;
use timer::Measurement;

/// The error that a model may have, relative to its largest output.
const ERROR_BOUND: f64 = 1e-4;
/// That of an int8 model against its evaluation in f32, where a few roundings go the other way.
const INT8_ERROR_BOUND: f64 = 0.03;
/// The U-Net has random weights, which amplify those roundings: ONNX Runtime's exact mode is off by 7% too.
const INT8_UNET_ERROR_BOUND: f64 = 0.1;

pub fn run_models(names: &[String], options: &Options) -> Result<()> {
    let peers = options.peers.as_ref().map(|names| install_selected(&MODEL_PEERS, names));
    let peers = peers.transpose()?.unwrap_or_default();
    let paths = export::export_absent_models(names, options.model_directory.as_deref())?;
    let mut report = Report::new(options, paths.len());
    for path in paths {
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        report.start_case(&name);
        let record = measure_model(&path, &peers, options).with_context(|| name.to_string())?;
        report.add_record(Record { case: name.into(), ..record })?;
    }
    report.finish()
}

fn measure_model(path: &Path, peers: &[(&str, PathBuf)], options: &Options) -> Result<Record> {
    let batch = options.batch.get();
    let read_batches = |role| -> Result<Vec<_>> {
        let tensors = read_numbered_files(&path.with_extension(role))?;
        tensors.iter().map(|tensor| repeat_batch(tensor, batch)).collect()
    };
    let (inputs, expected) = (read_batches("input")?, read_batches("expected")?);
    let thread_count = rayon::current_num_threads();
    let run_timer = |mut command: Command, our_seconds: Option<f64>| {
        let directory = TensorDirectory::create()?;
        write_numbered_files(&directory.0.join("input"), &inputs)?;
        command.arg(path).arg(&directory.0).args(["--budget", &options.budget.to_string()]);
        let Measurement { seconds, footprint } = read_measurement(command)?;
        let outputs = read_numbered_files(&directory.0.join("output"))?;
        let error = Some(measure_error(&outputs, &expected)?);
        let comparison = Comparison::new(seconds, our_seconds.unwrap_or(seconds));
        anyhow::Ok(Comparison { footprint: Some(footprint), error, ..comparison })
    };

    let (mut our_rounds, mut peer_rounds) = (Vec::new(), Rounds::default());
    let is_int8 = path.to_string_lossy().ends_with(".int8.onnx");
    let mut peers = peers.to_vec();
    peers.retain(|&(name, _)| is_int8 || name != EXACT_INT8_PEER);
    for _ in 0..options.rounds.get() {
        let mut command = Command::new(env::current_exe()?);
        command.args(["--threads", &thread_count.to_string(), "--time-model"]);
        let ours = run_timer(command, None)?;
        our_rounds.push(ours);
        peers.retain(|(name, python)| {
            let command = create_timer_command(python, "peers/model_timer.py", name);
            run_timer(command, Some(ours.seconds))
                .map(|comparison| peer_rounds.push((*name).into(), comparison))
                .map_err(|error| eprintln!("{name} failed on {}: {error:#}", path.display()))
                .is_ok()
        });
    }
    let Comparison { seconds, footprint, error, .. } = Comparison::summarize(&our_rounds);
    let title = if is_int8 { "int8 models" } else { "models" };
    Ok(Record {
        file: if batch == 1 { title.into() } else { format!("{title} at batch {batch}") },
        threads: thread_count,
        isa: options.isa.to_string(),
        seconds,
        footprint,
        error,
        error_bound: Some(match is_int8 {
            true if path.ends_with("unet.int8.onnx") => INT8_UNET_ERROR_BOUND,
            true => INT8_ERROR_BOUND,
            false => ERROR_BOUND,
        }),
        peers: peer_rounds.into_medians(),
        ..Record::default()
    })
}

/// The directory of one timer's inputs and outputs, beside this program. Dropping it removes it.
struct TensorDirectory(PathBuf);

impl TensorDirectory {
    fn create() -> io::Result<Self> {
        let path = env::current_exe()?.with_file_name(format!("bench-tensors-{}", process::id()));
        fs::create_dir_all(&path).map(|()| Self(path))
    }
}

impl Drop for TensorDirectory {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_dir_all(&self.0) {
            eprintln!("warning: cannot remove {}: {error}", self.0.display());
        }
    }
}

/// Concatenates `count` copies of `tensor` along axis 0.
fn repeat_batch(tensor: &Tensor, count: usize) -> Result<Tensor> {
    if count == 1 {
        return Ok(tensor.clone());
    }
    let mut shape = tensor.shape().to_vec();
    let batch = shape.first_mut().context("--batch: a scalar has no batch axis")?;
    *batch = batch.saturating_mul(count);
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(tensor.as_bytes().len().saturating_mul(count)).context("--batch")?;
    (0..count).for_each(|_| bytes.extend(tensor.as_bytes()));
    Ok(Tensor::from_le_bytes(tensor.data_type(), bytes, &shape)?)
}

/// Runs a timer. A library may print other lines before the timer's own.
fn read_measurement(mut command: Command) -> Result<Measurement> {
    let output = command.env("RUST_BACKTRACE", "0").output()?;
    let get_last_line =
        |bytes| String::from_utf8_lossy(bytes).trim().lines().last().unwrap_or_default().to_owned();
    ensure!(output.status.success(), "{}: {}", output.status, get_last_line(&output.stderr));
    Ok(serde_json::from_str(&get_last_line(&output.stdout))?)
}

/// The largest error in any output, relative to that output's largest expected value.
fn measure_error(outputs: &[Tensor], expected: &[Tensor]) -> Result<f64> {
    let (actual_shapes, expected_shapes) = (outputs.iter(), expected.iter());
    ensure!(
        actual_shapes.map(Tensor::shape).eq(expected_shapes.map(Tensor::shape)),
        "outputs: expected {expected:?}, got {outputs:?}"
    );
    outputs.iter().zip(expected).try_fold(0.0, |error: f64, (actual, expected)| {
        let references = expected.as_slice::<f32>()?.iter().map(|&x| Reference::exact(x.into()));
        let pairs = actual.as_slice::<f32>()?.iter().copied().zip(references);
        Ok(error.max(Accuracy::from_pairs(pairs).error))
    })
}
