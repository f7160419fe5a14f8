//! The command line.

use crate::peers::list_names;
use anyhow::{Result, ensure};
use benches::Isa;
use benches::case::{CaseFile, DEFAULT_MEMORY_GIB};
use benches::random::draw_cases;
use clap::Parser;
use clap::builder::ArgPredicate::IsPresent;
use clap::builder::{PossibleValuesParser, RangedU64ValueParser};
use std::num::NonZeroUsize;
use std::path::PathBuf;

/// The largest `--random`. More cases would run for days.
const MAX_RANDOM_CASE_COUNT: u64 = 100_000;

/// Times Tilework's layers and checks their results against f64.
///
/// With no case it runs a suite of about a minute. docs/benchmarks.md describes the case format.
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
pub struct Options {
    /// One case, such as: conv n=1 c=64 h=56 w=56 k=64 r=3 s=3 pad=1
    case: Vec<String>,
    /// Files with one case per line
    #[arg(long, value_name = "FILE", num_args = 1..)]
    cases: Vec<PathBuf>,
    /// Draw this many cases of every kind, with the shapes of real networks
    #[arg(long, value_name = "COUNT", conflicts_with_all = ["models", "ranks", "replay"],
          value_parser = RangedU64ValueParser::<usize>::new().range(1..=MAX_RANDOM_CASE_COUNT))]
    random: Option<usize>,
    /// The seed of --random
    #[arg(long, value_name = "N", default_value = "1", requires = "random")]
    seed: u64,
    /// Time whole ONNX models: all 14, or those named, as in --models=resnet18,unet
    #[arg(long, value_name = "NAMES", num_args = 0.., require_equals = true, value_delimiter = ',',
          conflicts_with_all = ["case", "cases", "filter", "ranks", "isa", "outside", "algorithms", "breakdown", "replay"])]
    pub models: Option<Vec<String>>,
    /// The directory that the models are exported to [default: models in $MODELS_HOME]
    #[arg(long, value_name = "DIR", requires = "models")]
    pub model_directory: Option<PathBuf>,
    /// The batch size of the models
    #[arg(long, value_name = "N", default_value = "1", requires = "models")]
    pub batch: NonZeroUsize,
    /// Act as Tilework's timer for --models: the model, and the directory of its inputs
    #[arg(long, hide = true, num_args = 2)]
    pub time_model: Vec<PathBuf>,
    /// Run only the cases that contain this text
    #[arg(long, value_name = "TEXT")]
    filter: Option<String>,
    /// The thread count, for Tilework and each peer [default: every core]
    #[arg(long, value_name = "N")]
    pub threads: Option<NonZeroUsize>,
    /// Run conv, net, lstm and gru cases on this many MPI ranks, each with --threads threads
    #[arg(long, value_name = "R", conflicts_with_all = ["peers", "algorithms", "breakdown", "outside", "replay"])]
    pub ranks: Option<NonZeroUsize>,
    /// The instruction set: portable, avx2, avx512 or neon
    #[arg(long, value_name = "NAME", default_value_t = Isa::best())]
    pub isa: Isa,
    /// Call the layers from outside the thread pool
    #[arg(long)]
    pub outside: bool,
    /// Seconds of calls per round and library (1 with --models; else 0.1 with --peers or --algorithms)
    #[arg(long, value_name = "SECONDS", default_value = "0.2", value_parser = parse_budget,
          default_value_ifs = [("models", IsPresent, "1"), ("peers", IsPresent, "0.1"), ("algorithms", "true".into(), "0.1")])]
    pub budget: f64,
    /// The number of rounds; their median is reported
    #[arg(long, value_name = "N", default_value = "3")]
    pub rounds: NonZeroUsize,
    /// Install and time the other libraries: all, or those named, as in --peers=onednn,faer
    #[arg(long, value_name = "NAMES", num_args = 0.., require_equals = true, value_delimiter = ',',
          value_parser = PossibleValuesParser::new(list_names()))]
    pub peers: Option<Vec<String>>,
    /// The output path of the chart of ratios to the peers [default: beside this program]
    #[arg(long, value_name = "FILE.svg")]
    pub chart: Option<PathBuf>,
    /// Time a convolution's automatic choice of algorithm against the best forced ones, with cold weights
    #[arg(long, conflicts_with = "peers")]
    pub algorithms: bool,
    /// Time each layer of a network
    #[arg(long)]
    pub breakdown: bool,
    /// Print one JSON object per case, and nothing else, on stdout
    #[arg(long)]
    pub json: bool,
    /// Print and chart the output of earlier --json runs, without timing anything
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with_all = ["case", "cases", "peers"])]
    pub replay: Vec<PathBuf>,
    /// Reject a case that needs more memory than this
    #[arg(long, value_name = "GIB", default_value_t = DEFAULT_MEMORY_GIB)]
    max_memory: f64,
}

fn parse_budget(text: &str) -> Result<f64> {
    let budget = text.parse()?;
    ensure!((0.0..=3600.0).contains(&budget), "expected 0 to 3600 seconds");
    Ok(budget)
}

impl Options {
    /// Parses all the cases, so that an invalid one is reported before any runs.
    pub fn read_case_files(&self) -> Result<Vec<CaseFile>> {
        ensure!(self.isa.is_available(), "--isa: this processor does not support {}", self.isa);
        let read = self.cases.iter().map(|path| CaseFile::read(path, self.max_memory));
        let mut files = read.collect::<Result<Vec<_>>>()?;
        if !self.case.is_empty() {
            files.push(CaseFile::parse("command line", &self.case.join(" "), self.max_memory)?);
        }
        if let Some(count) = self.random {
            files.push(draw_cases(count, self.seed, self.max_memory)?);
        }
        if files.is_empty() && self.ranks.is_some() {
            let text = include_str!("../../../cases/ranks.txt");
            files.push(CaseFile::parse("ranks.txt", text, self.max_memory)?);
        } else if files.is_empty() {
            files = CaseFile::load_suite(self.max_memory)?;
        }
        if let Some(filter) = &self.filter {
            files.iter_mut().for_each(|file| file.cases.retain(|case| case.text.contains(filter)));
            ensure!(files.iter().any(|file| !file.cases.is_empty()), "no case contains {filter:?}");
        }
        Ok(files)
    }
}
