//! `cargo xtask demo`: runs trained networks on real inputs.

mod binary;
mod classify;
mod lstm;
mod vad;

use clap::Parser;
use std::process::ExitCode;

/// Runs a trained network on Tilework.
#[derive(Parser)]
#[command(bin_name = "cargo xtask demo")]
enum Demo {
    /// Classifies an image with an ImageNet classifier
    Classify(classify::Options),
    /// Classifies CIFAR-10 images with a binary network
    Binary(binary::Options),
    /// Runs the classic MPI LSTM program's text input, and prints each step's h
    Lstm(lstm::Options),
    /// Finds the speech in a recording, with Silero's voice detector
    Vad(vad::Options),
}

fn run_demo(demo: Demo) -> anyhow::Result<()> {
    match demo {
        Demo::Classify(options) => classify::run(options),
        Demo::Binary(options) => binary::run(&options),
        Demo::Lstm(options) => lstm::run(&options),
        Demo::Vad(options) => vad::run(&options),
    }
}

fn main() -> ExitCode {
    match run_demo(Demo::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
