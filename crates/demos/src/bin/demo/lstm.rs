//! `demo lstm`: the classic MPI LSTM program, on any number of ranks.

use anyhow::{Context, Result};
use cluster::World;
use demos::classic_lstm::{LstmProblem, transpose};
use lstm_mpi::{CellWeights, Lstm, Sequences, Split};
use std::fs;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Options {
    /// Whitespace-separated numbers: steps, n, each step's n×n input (features by batch), then
    /// W_x and W_h, both n×n, for each of the gates i, f, g, o
    file: PathBuf,
    /// Run on this many MPI ranks [default: a single process, without MPI]
    #[arg(long, value_name = "R")]
    ranks: Option<usize>,
    /// How the work is partitioned over the ranks [default: chosen by a cost model]
    #[arg(long, value_enum)]
    split: Option<SplitOption>,
    /// Print {"h": [step][unit][sample]} instead
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum SplitOption {
    Units,
    Batch,
    Gates,
}

pub fn run(options: &Options) -> Result<()> {
    demo_common::run_on_ranks(options.ranks.unwrap_or(1), None, |world| run_rank(world, options))
}

/// Only the root reads the file and prints.
fn run_rank(world: &World, options: &Options) -> Result<()> {
    let path = options.file.display();
    let problem = if world.is_root() {
        let bytes = fs::read(&options.file).with_context(|| format!("cannot read {path}"))?;
        LstmProblem::parse(&bytes).with_context(|| path.to_string())?
    } else {
        LstmProblem::default()
    };
    let n = world.broadcast_to_vec(&[problem.n])?[0];
    let split = match options.split {
        None => Split::Auto { batch: n },
        Some(SplitOption::Units) => Split::Units,
        Some(SplitOption::Batch) => Split::Batch,
        Some(SplitOption::Gates) => Split::Gates,
    };
    let weights = CellWeights::new(&problem.input_weights, &problem.recurrent_weights);
    let lstm = Lstm::builder(n, n).weights(weights).build_on(world, split)?;
    let input = Sequences::time_major(&problem.x, [problem.steps, n, n])?;
    let output = lstm.forward(world.is_root().then_some(input))?;
    if world.is_root() {
        let steps: Vec<_> = output.chunks(n * n).map(|h| transpose(h, n)).collect();
        print_steps(
            &steps.iter().map(|h| h.chunks(n).collect()).collect::<Vec<_>>(),
            options.json,
        )?;
    }
    Ok(())
}

fn print_steps(steps: &[Vec<&[f32]>], json: bool) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    if json {
        writeln!(out, r#"{{"h": {}}}"#, serde_json::to_string(steps)?)?;
    } else {
        for (step, rows) in (1..).zip(steps) {
            writeln!(out, "step {step}")?;
            for row in rows {
                let values: Vec<_> = row.iter().map(|value| format!("{value:10.7}")).collect();
                writeln!(out, "{}", values.join(" "))?;
            }
        }
    }
    Ok(out.flush()?)
}
