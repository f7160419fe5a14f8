//! The measurements of one case. Their serialised form is the `--json` format.

use anyhow::Result;
use benches::kinds::{LayerTime, Memory};
use benches::timing::median;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

#[derive(Default, Serialize, Deserialize)]
pub struct Record {
    pub case: String,
    pub file: String,
    pub threads: usize,
    /// With `--ranks`, their number. Each has `threads` threads.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ranks: Option<usize>,
    pub isa: String,
    pub seconds: f64,
    pub pack_seconds: f64,
    pub gflops: f64,
    pub peak_gflops: f64,
    pub algorithm: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error_bound: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Memory>,
    /// Only a model has these fields.
    #[serde(flatten)]
    pub footprint: Option<Footprint>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub layers: Vec<LayerTime>,
    /// The other libraries, by name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub peers: Comparisons,
    /// The same layer with each algorithm forced.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub forced: Comparisons,
}

pub type Comparisons = BTreeMap<String, Comparison>;

/// The time of a peer or a forced algorithm, measured in the same rounds as ours.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Comparison {
    pub seconds: f64,
    /// The median over the rounds of its time divided by ours.
    pub ratio: f64,
    #[serde(flatten)]
    pub footprint: Option<Footprint>,
    /// A model's largest error, relative to its largest output.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<f64>,
}

/// What a model costs besides its warm calls, in a new process.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Footprint {
    /// From the start of loading to the end of the first call.
    pub load_seconds: f64,
    /// The peak resident set size, less that before loading. It is 0 where it is unknown.
    pub memory_bytes: u64,
}

impl Comparison {
    /// One round's result.
    pub fn new(other_seconds: f64, our_seconds: f64) -> Self {
        let ratio = other_seconds / our_seconds;
        Self { seconds: other_seconds, ratio, footprint: None, error: None }
    }

    /// The median of each measurement over the `rounds`, and the largest error.
    pub fn summarize(rounds: &[Self]) -> Self {
        let footprints: Option<Vec<_>> = rounds.iter().map(|round| round.footprint).collect();
        Self {
            seconds: median(rounds.iter().map(|round| round.seconds)),
            ratio: median(rounds.iter().map(|round| round.ratio)),
            footprint: footprints.map(|rounds| Footprint {
                load_seconds: median(rounds.iter().map(|round| round.load_seconds)),
                memory_bytes: median(rounds.iter().map(|round| round.memory_bytes as f64)) as u64,
            }),
            error: rounds.iter().filter_map(|round| round.error).reduce(f64::max),
        }
    }
}

/// The results of each round, by the name of the peer or algorithm.
#[derive(Default)]
pub struct Rounds(BTreeMap<String, Vec<Comparison>>);

impl Rounds {
    pub fn push(&mut self, name: String, comparison: Comparison) {
        self.0.entry(name).or_default().push(comparison);
    }

    pub fn into_medians(self) -> Comparisons {
        self.0.into_iter().map(|(name, rounds)| (name, Comparison::summarize(&rounds))).collect()
    }
}

impl Record {
    pub fn is_inaccurate(&self) -> bool {
        self.error > self.error_bound
    }

    /// Whether the two belong in one table, and in one geometric mean.
    pub fn is_same_run(&self, other: &Self) -> bool {
        (&self.file, self.threads, self.ranks, &self.isa)
            == (&other.file, other.threads, other.ranks, &other.isa)
    }

    /// The heading of its table.
    pub fn title(&self) -> String {
        let plural = if self.threads == 1 { "" } else { "s" };
        let ranks = self.ranks.map(|ranks| format!("--ranks {ranks} of ")).unwrap_or_default();
        format!("{}, {ranks}{} thread{plural}, {}", self.file, self.threads, self.isa)
    }
}

/// Returns the name and ratio of the fastest entry.
pub fn find_fastest(comparisons: &Comparisons) -> Option<(&str, f64)> {
    let ratios = comparisons.iter().map(|(name, comparison)| (name.as_str(), comparison.ratio));
    ratios.min_by(|a, b| a.1.total_cmp(&b.1))
}

pub fn geometric_mean(ratios: &[f64]) -> f64 {
    (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp()
}

/// Reads the output of `--json`.
pub fn read_records(path: &Path) -> Result<Vec<Record>> {
    let bytes = fs::read(path)?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    Ok(serde_json::Deserializer::from_str(&text).into_iter().collect::<Result<_, _>>()?)
}
