//! Case files: one case per line, `#` starts a comment, and `a|b` expands to a case for each value.

use crate::keys::Keys;
use crate::kinds::{KINDS, Problem};
use anyhow::{Context, Result, ensure};
use std::fs;
use std::path::Path;

/// The default of `--max-memory`.
pub const DEFAULT_MEMORY_GIB: f64 = 16.0;

/// The most cases that one line may expand to. More would run for hours.
const MAX_CASES_PER_LINE: usize = 100_000;

macro_rules! embed_files {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!(concat!("../cases/", $name)))),*] };
}

/// The files that run when none is named.
const SUITE: &[(&str, &str)] = embed_files![
    "gemm.txt",
    "fc.txt",
    "conv-3x3.txt",
    "conv-other.txt",
    "transposed.txt",
    "xnor.txt",
    "lstm.txt",
    "net.txt",
];

/// One benchmark case.
pub struct Case {
    /// The line, single-spaced and without its comment.
    pub text: String,
    /// Its first word.
    pub kind: &'static str,
    /// The parsed keys.
    pub problem: Box<dyn Problem>,
}

impl Case {
    /// Parses a kind and its keys, such as `gemm m=64 n=64 k=64`.
    pub fn parse(line: &str) -> Result<Self> {
        let words: Vec<&str> = line.split_whitespace().collect();
        let (kind, pairs) = words.split_first().context("the case is empty")?;
        let &(kind, parse) = KINDS.iter().find(|(name, _)| name == kind).with_context(|| {
            let names: Vec<_> = KINDS.iter().map(|(name, _)| *name).collect();
            format!("unknown kind {kind:?}; the kinds are {}", names.join(", "))
        })?;
        let mut keys = Keys::new(pairs.iter().copied())?;
        let problem = parse(&mut keys)?;
        keys.reject_unknown()?;
        Ok(Self { text: words.join(" "), kind, problem })
    }

    /// Returns this case with `key` set to `value`.
    pub fn with_key(&self, key: &str, value: &str) -> Result<Self> {
        let prefix = format!("{key}=");
        let others: Vec<_> = self.text.split(' ').filter(|w| !w.starts_with(&prefix)).collect();
        Self::parse(&format!("{} {prefix}{value}", others.join(" ")))
    }
}

/// The cases of one file.
pub struct CaseFile {
    /// The file's name, without its directory.
    pub name: String,
    /// Its cases, in order.
    pub cases: Vec<Case>,
}

impl CaseFile {
    /// Reads a file, as [`CaseFile::parse`] does.
    pub fn read(path: &Path, max_memory_gib: f64) -> Result<Self> {
        let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        Self::parse(&path.file_name().unwrap_or_default().to_string_lossy(), &text, max_memory_gib)
    }

    /// Parses every line. Fails at the first that is invalid or needs over `max_memory_gib` of memory.
    pub fn parse(name: &str, text: &str, max_memory_gib: f64) -> Result<Self> {
        let mut cases = Vec::new();
        for (index, line) in text.replace("\r\n", "\n").split(['\n', '\r']).enumerate() {
            let parsed = parse_line(line, max_memory_gib);
            cases.extend(parsed.with_context(|| format!("{name}, line {}", index + 1))?);
        }
        ensure!(!cases.is_empty(), "{name} has no cases");
        Ok(Self { name: name.to_owned(), cases })
    }

    /// Parses the default suite.
    pub fn load_suite(max_memory_gib: f64) -> Result<Vec<Self>> {
        SUITE.iter().map(|(name, text)| Self::parse(name, text, max_memory_gib)).collect()
    }
}

fn parse_line(line: &str, max_memory_gib: f64) -> Result<Vec<Case>> {
    let line = line.split_once('#').map_or(line, |(case, _comment)| case);
    if line.trim().is_empty() {
        return Ok(Vec::new());
    }
    let parse = |text: &String| {
        let case = Case::parse(text)?;
        let required_gib = case.problem.estimate_bytes() / f64::from(1 << 30);
        ensure!(
            required_gib <= max_memory_gib,
            "needs {required_gib:.1} GiB, and --max-memory is {max_memory_gib} GiB"
        );
        Ok(case)
    };
    expand_alternatives(line)?.iter().map(parse).collect()
}

/// Expands the `a|b` values of a line to their Cartesian product, with the last key varying fastest.
fn expand_alternatives(line: &str) -> Result<Vec<String>> {
    let mut lines = vec![String::new()];
    for word in line.split_whitespace() {
        let (key, values) = word.split_at(word.find('=').map_or(0, |index| index + 1));
        let values = values.split('|');
        let count = lines.len() * values.clone().count();
        ensure!(count <= MAX_CASES_PER_LINE, "expands to more than {MAX_CASES_PER_LINE} cases");
        let extended = |start| values.clone().map(move |value| format!("{start} {key}{value}"));
        lines = lines.iter().flat_map(extended).collect();
    }
    Ok(lines)
}
