//! Tilework's timer. It has the interface of `peers/model_timer.py`.

use crate::record::Footprint;
use anyhow::Result;
use benches::timing::measure_median_seconds;
use model_runner::memory::{read_peak_rss_bytes, read_rss_bytes};
use model_runner::npy::{read_numbered_files, write_numbered_files};
use serde::{Deserialize, Serialize};
use std::path::Path;
use std::time::Instant;
use tilework_onnx::Tensor;

/// What a timer prints.
#[derive(Serialize, Deserialize)]
pub struct Measurement {
    /// The median warm call.
    pub seconds: f64,
    #[serde(flatten)]
    pub footprint: Footprint,
}

/// Times a model on the inputs in `directory`, and writes its outputs there.
pub fn time_model(path: &Path, directory: &Path, budget: f64) -> Result<()> {
    let inputs = read_numbered_files(&directory.join("input"))?;
    let (inputs, mut outputs) = (Vec::from_iter(inputs.iter().map(Tensor::view)), Vec::new());
    let baseline_bytes = read_rss_bytes().unwrap_or(0);
    let measurement = rayon::scope(|_| {
        let start = Instant::now();
        let model = tilework_onnx::load(path)?;
        let mut forward = || Ok(model.forward_into(&inputs, &mut outputs)?);
        forward()?;
        let load_seconds = start.elapsed().as_secs_f64();
        let seconds = measure_median_seconds(budget, forward)?;
        let memory_bytes = read_peak_rss_bytes().unwrap_or(0).saturating_sub(baseline_bytes);
        anyhow::Ok(Measurement { seconds, footprint: Footprint { load_seconds, memory_bytes } })
    })?;
    write_numbered_files(&directory.join("output"), &outputs)?;
    println!("{}", serde_json::to_string(&measurement)?);
    Ok(())
}
