//! What the program prints.

use crate::profile;
use serde_json::{Value, json};
use std::io::{self, Write};
use tilework_onnx::{Model, Profile, Tensor};

pub struct Report {
    pub model: Model,
    pub inputs: Vec<Tensor>,
    pub outputs: Vec<Tensor>,
    /// The median warm call.
    pub seconds: f64,
    /// Loading and the first call.
    pub load_seconds: f64,
    pub peak_rss_bytes: Option<u64>,
    pub profile: Option<Profile>,
}

impl Report {
    pub fn print_json(&self) -> io::Result<()> {
        let describe = |(name, tensor): (&str, &Tensor)| json!({"name": name, "shape": tensor.shape(), "dtype": tensor.data_type().to_string()});
        let mut object = json!({
            "seconds": self.seconds,
            "load_seconds": self.load_seconds,
            "peak_rss_bytes": self.peak_rss_bytes,
            "inputs": self.list_inputs().map(describe).collect::<Value>(),
            "outputs": self.list_outputs().map(describe).collect::<Value>(),
        });
        if let Some(profile) = &self.profile {
            object["profile"] = profile::convert_to_json(profile);
        }
        writeln!(io::stdout(), "{object}")
    }

    pub fn print_text(&self) -> io::Result<()> {
        let mut out = io::stdout().lock();
        let format_size = |bytes: f64| format!("{:.1} MB", bytes / 1e6);
        if let Some(profile) = &self.profile {
            profile::print_tables(&mut out, profile)?;
            writeln!(out, "arena        {}", format_size(profile.arena_bytes as f64))?;
            writeln!(out, "packed       {}", format_size(self.model.packed_bytes() as f64))?;
        }
        for (name, tensor) in self.list_inputs() {
            writeln!(out, "input        {name}: {tensor:?}")?;
        }
        for (name, tensor) in self.list_outputs() {
            writeln!(out, "output       {name}: {tensor:?}")?;
        }
        writeln!(out, "load         {:.1} ms, with the first call", 1e3 * self.load_seconds)?;
        if let Some(bytes) = self.peak_rss_bytes {
            writeln!(out, "peak memory  {}", format_size(bytes as f64))?;
        }
        let thread_count = rayon::current_num_threads();
        writeln!(out, "call         {:.3} ms (threads: {thread_count})", 1e3 * self.seconds)
    }

    fn list_inputs(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.model.inputs().iter().map(|input| input.name.as_str()).zip(&self.inputs)
    }

    fn list_outputs(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.model.outputs().iter().map(|output| output.name.as_str()).zip(&self.outputs)
    }
}
