//! The tables, the JSON and the progress bar.

use crate::chart;
use crate::options::Options;
use crate::record::{Comparisons, Footprint, Record, find_fastest, geometric_mean};
use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use std::collections::BTreeMap;
use std::env;
use std::io::{self, Write};

/// The width of the column for the fastest peer.
const PEER_COLUMN_WIDTH: usize = 27;

const MODEL_COLUMNS: &str = "      time       load    memory    error   ratio  model, or peer";

pub struct Report<'a> {
    options: &'a Options,
    bar: ProgressBar,
    records: Vec<Record>,
}

impl<'a> Report<'a> {
    pub fn new(options: &'a Options, case_count: usize) -> Self {
        let style = ProgressStyle::with_template("{bar:24} {pos}/{len} {elapsed} {wide_msg}");
        let bar =
            ProgressBar::new(case_count as u64).with_style(style.expect("the template is valid"));
        Self { options, bar, records: Vec::new() }
    }

    /// Shows which case is running.
    pub fn start_case(&self, case: &str) {
        self.bar.set_message(case.to_owned());
    }

    pub fn add_record(&mut self, record: Record) -> Result<()> {
        let is_same_run = self.records.last().is_some_and(|last| last.is_same_run(&record));
        if !is_same_run {
            self.print_summary()?;
        }
        if self.options.json {
            let line = serde_json::to_string(&record)?;
            self.bar.suspend(|| writeln!(io::stdout(), "{line}"))?;
        } else if record.footprint.is_some() {
            if !is_same_run {
                self.print(&format!("\n{}\n{MODEL_COLUMNS}\n", record.title()))?;
            }
            self.print(&format_model_rows(&record))?;
        } else {
            let compared = self.options.peers.is_some() || !record.peers.is_empty();
            let peer_width = if compared { PEER_COLUMN_WIDTH } else { 0 };
            if !is_same_run {
                self.print(&format_heading(&record, peer_width))?;
            }
            self.print(&format_rows(&record, peer_width))?;
        }
        self.records.push(record);
        self.bar.inc(1);
        Ok(())
    }

    /// Prints the last summary, draws the chart, and fails if any error exceeds its bound.
    pub fn finish(self) -> Result<()> {
        self.print_summary()?;
        self.bar.finish_and_clear();
        if let Some(chart) = chart::draw_chart(&self.records) {
            let default_path = env::current_exe()?.with_file_name("bench.svg");
            let path = self.options.chart.as_ref().unwrap_or(&default_path);
            svg::save(path, &chart).with_context(|| format!("cannot write {}", path.display()))?;
            eprintln!("chart: {}", path.display());
        }
        let inaccurate = self.records.iter().filter(|record| record.is_inaccurate());
        let cases: Vec<_> = inaccurate.map(|record| record.case.as_str()).collect();
        ensure!(cases.is_empty(), "the error exceeds its bound in:\n  {}", cases.join("\n  "));
        Ok(())
    }

    /// Prints human-readable text: to stdout, or to stderr with `--json`.
    fn print(&self, text: &str) -> io::Result<()> {
        let text = text.as_bytes();
        self.bar.suspend(|| match self.options.json {
            true => io::stderr().write_all(text),
            false => io::stdout().write_all(text),
        })
    }

    /// Prints the geometric means of the table that has just ended.
    fn print_summary(&self) -> io::Result<()> {
        let Some(run) = self.records.chunk_by(Record::is_same_run).next_back() else {
            return Ok(());
        };
        self.print(&format_summary(run, "fastest peer", |record| &record.peers))?;
        self.print(&format_peer_means(run))?;
        self.print(&format_summary(run, "best forced algorithm", |record| &record.forced))
    }
}

fn format_heading(record: &Record, peer_width: usize) -> String {
    let comparison = format!("{:peer_width$.peer_width$}", "against fastest");
    format!(
        "\n{}; measured peak {:.0} GFLOP/s\n{:>10} {:>10} {:>8} {:>5}  {:<13} {:>7}  {comparison}case\n",
        record.title(),
        record.peak_gflops,
        "time",
        "packing",
        "GFLOP/s",
        "peak",
        "algorithm",
        "error",
    )
}

/// Formats a case's row, followed by its memory use, layers and forced algorithms.
fn format_rows(record: &Record, peer_width: usize) -> String {
    let Record { case, gflops, algorithm, .. } = record;
    let [time, packing] = [record.seconds, record.pack_seconds].map(format_duration);
    let percent_of_peak = 100.0 * gflops / record.peak_gflops;
    let error = record.error.map_or("-".into(), |error| format!("{error:.1e}"));
    let flag = if record.is_inaccurate() { '!' } else { ' ' };
    let comparison =
        find_fastest(&record.peers).map(|(name, ratio)| format!("{ratio:5.2}x {name}"));
    let comparison = format!("{:peer_width$}", comparison.unwrap_or_default());
    let mut text = format!(
        "{time:>10} {packing:>10} {gflops:8.1} {percent_of_peak:4.0}%  {algorithm:<13} {error:>7}{flag} {comparison}{case}\n"
    );
    if let Some(memory) = record.memory {
        let [weights, packed, activations] =
            [memory.weights, memory.packed, memory.activations].map(|bytes| bytes as f64 / 1e6);
        text += &format!(
            "{:10} {weights:.1} MB of weights take {packed:.1} MB packed; activations {activations:.1} MB\n",
            ""
        );
    }
    let total: f64 = record.layers.iter().map(|layer| layer.seconds).sum();
    for layer in &record.layers {
        let gflops = layer.operations / layer.seconds / 1e9;
        text += &format!(
            "{:>10} {:9.1}% {gflops:8.1} {:4.0}%  {:<13} {}\n",
            format_duration(layer.seconds),
            100.0 * layer.seconds / total,
            100.0 * gflops / record.peak_gflops,
            layer.algorithm,
            layer.layer,
        );
    }
    if let Some((best, ratio)) = find_fastest(&record.forced) {
        let times =
            record.forced.iter().map(|(name, f)| format!("{name} {}", format_duration(f.seconds)));
        let times = times.collect::<Vec<_>>().join(", ");
        text += &format!("{:10} automatic/best {:.2} ({best}); {times}\n", "", 1.0 / ratio);
    }
    text
}

/// Formats a model's row, with its ratio to the fastest peer, followed by a row for each peer.
fn format_model_rows(record: &Record) -> String {
    let format_row =
        |seconds, footprint: Option<Footprint>, error: Option<f64>, ratio, name: &str| {
            let load = format_duration(footprint.map_or(0.0, |footprint| footprint.load_seconds));
            let megabytes = footprint.map_or(0, |footprint| footprint.memory_bytes) as f64 / 1e6;
            let error = error.map_or("-".into(), |error| format!("{error:.1e}"));
            let ratio = Option::map_or(ratio, String::new(), |ratio: f64| format!("{ratio:.2}x"));
            let time = format_duration(seconds);
            format!("{time:>10} {load:>10} {megabytes:6.0} MB {error:>8} {ratio:>7}  {name}\n")
        };
    let ratio = find_fastest(&record.peers).map(|(_, ratio)| ratio);
    let mut text = format_row(record.seconds, record.footprint, record.error, ratio, &record.case);
    for (name, peer) in &record.peers {
        let name = format!("  {name}");
        text += &format_row(peer.seconds, peer.footprint, peer.error, Some(peer.ratio), &name);
    }
    text
}

/// Formats the geometric mean and the minimum of the ratios to each case's fastest comparison.
fn format_summary(
    run: &[Record],
    comparison: &str,
    comparisons: fn(&Record) -> &Comparisons,
) -> String {
    let against = |record| Some((find_fastest(comparisons(record))?.1, record));
    let compared: Vec<(f64, &Record)> = run.iter().filter_map(against).collect();
    let Some((worst, record)) = compared.iter().min_by(|a, b| a.0.total_cmp(&b.0)) else {
        return String::new();
    };
    let mean = geometric_mean(&compared.iter().map(|(ratio, _)| *ratio).collect::<Vec<_>>());
    format!(
        "{}: geometric mean {mean:.2}x the {comparison} over {} of {} cases; worst {worst:.2}x on {}\n",
        record.file,
        compared.len(),
        run.len(),
        record.case,
    )
}

/// Formats the geometric mean against each peer, over the cases that it supports.
fn format_peer_means(run: &[Record]) -> String {
    let mut ratios: BTreeMap<&str, Vec<f64>> = BTreeMap::new();
    for (name, comparison) in run.iter().flat_map(|record| &record.peers) {
        ratios.entry(name).or_default().push(comparison.ratio);
    }
    let line = |(name, ratios): (&str, Vec<f64>)| {
        format!("  {:5.2}x {name} over {}\n", geometric_mean(&ratios), ratios.len())
    };
    ratios.into_iter().map(line).collect()
}

fn format_duration(seconds: f64) -> String {
    match seconds {
        0.0 => "-".into(),
        ..1e-6 => format!("{:.1} ns", seconds * 1e9),
        ..1e-3 => format!("{:.2} µs", seconds * 1e6),
        ..1.0 => format!("{:.3} ms", seconds * 1e3),
        _ => format!("{seconds:.3} s"),
    }
}
