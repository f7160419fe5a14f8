//! The command line.

use anyhow::{Context, Result};
use clap::Parser;
use std::num::NonZeroUsize;
use std::path::PathBuf;

/// Runs an ONNX model, times it, and writes its outputs.
#[derive(Parser)]
#[command(bin_name = "cargo xtask run")]
pub struct Options {
    #[arg(value_name = "MODEL.onnx")]
    pub model: PathBuf,
    /// An input. Unnamed files fill the remaining inputs in order [default: seeded random values]
    #[arg(long = "input", value_name = "[NAME=]FILE.npy")]
    pub inputs: Vec<PathBuf>,
    /// The length of a dynamic axis of the random inputs [default: as in an input file, or 1]
    #[arg(long = "dim", value_name = "NAME=SIZE", value_parser = parse_dimension)]
    pub dimensions: Vec<(String, usize)>,
    /// Write each output to DIR/output.INDEX.npy
    #[arg(long, value_name = "DIR")]
    pub output_directory: Option<PathBuf>,
    /// The thread count, of each rank [default: every core]
    #[arg(long, value_name = "N")]
    pub threads: Option<NonZeroUsize>,
    /// The number of calls after the first; their median time is reported
    #[arg(long, value_name = "N", default_value = "10")]
    pub repeat: NonZeroUsize,
    /// Print the time of each fused node
    #[arg(long)]
    pub profile: bool,
    /// Spread the batch over this many MPI ranks
    #[arg(long, value_name = "R", conflicts_with = "profile")]
    pub ranks: Option<NonZeroUsize>,
    /// Print one JSON object, and nothing else, on stdout
    #[arg(long)]
    pub json: bool,
}

fn parse_dimension(text: &str) -> Result<(String, usize)> {
    let (name, size) = text.rsplit_once('=').context("expected NAME=SIZE")?;
    Ok((name.into(), size.parse().context("expected a SIZE of 0 or more")?))
}
