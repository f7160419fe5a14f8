//! `demo vad`: finds the speech in a recording.

use anyhow::Result;
use demos::tensors::TensorFile;
use demos::vad::{Detector, HOP_LEN, SAMPLE_RATE, find_segments};
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Instant;

#[derive(clap::Args)]
pub struct Options {
    /// A WAV file of integer or float samples, at any rate and with any number of channels
    audio: PathBuf,
    /// silero_vad/data/silero_vad_16k.safetensors, from version 6.3 of the Python package silero-vad
    #[arg(long, value_name = "FILE")]
    weights: PathBuf,
    /// Print {"probabilities": […]} instead, one for every 32 ms
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let detector = Detector::new(&TensorFile::open(&options.weights)?)?;
    let samples = demos::audio::read_mono(&options.audio, SAMPLE_RATE)?;
    anyhow::ensure!(!samples.is_empty(), "{} has no samples", options.audio.display());
    let start = Instant::now();
    let probabilities = rayon::scope(|_| detector.predict_speech(&samples))?;
    let elapsed_seconds = start.elapsed().as_secs_f64();

    let mut out = io::stdout().lock();
    if options.json {
        return Ok(writeln!(
            out,
            r#"{{"probabilities": {}}}"#,
            serde_json::to_string(&probabilities)?
        )?);
    }
    let to_seconds =
        |frames: usize| samples.len().min(frames * HOP_LEN) as f64 / f64::from(SAMPLE_RATE);
    let (speech, duration) = (find_segments(&probabilities), to_seconds(probabilities.len()));
    for segment in &speech {
        writeln!(
            out,
            "speech from {:8.2} s to {:8.2} s",
            to_seconds(segment.start),
            to_seconds(segment.end)
        )?;
    }
    writeln!(out, "{} segments of speech in {duration:.1} s of audio", speech.len())?;
    let (milliseconds, factor) = (elapsed_seconds * 1e3, elapsed_seconds / duration);
    Ok(writeln!(
        out,
        "{milliseconds:.1} ms: a real-time factor of {factor:.6}, {:.0} times real time",
        1.0 / factor
    )?)
}
