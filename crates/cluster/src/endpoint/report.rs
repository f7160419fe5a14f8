//! What the ranks compare before a call, as a hash and as text.

use std::fmt::{self, Debug, Write};
use std::hash::{DefaultHasher, Hasher};

use crate::Error;

/// A name, and a value whose `Debug` form must be the same on all ranks.
pub type Setting<'a> = (&'a str, &'a dyn Debug);

/// Separates the fields of a report. `Debug` forms escape it.
const SEPARATOR: char = '\0';

/// A collective call, as the ranks compare it.
#[derive(Clone, Copy)]
pub struct CallDescriptor<'a> {
    /// The method that the user called, for error messages.
    pub name: &'a str,
    /// Calls match if they have the same protocol, as `forward` and `forward_into` do.
    pub protocol: &'a str,
    /// The values that must be the same on all ranks.
    pub settings: &'a [Setting<'a>],
}

/// One number of an input's shape. The root has all of them, and other ranks may have none.
#[derive(Clone, Copy)]
pub struct Dimension {
    /// Its name in error messages.
    pub name: &'static str,
    /// Its value, if this rank knows it.
    pub value: Option<usize>,
}

impl<'a> CallDescriptor<'a> {
    /// A call that matches only calls of the same `name`.
    pub fn new(name: &'a str, settings: &'a [Setting<'a>]) -> Self {
        Self { name, protocol: name, settings }
    }

    /// Hashes the protocol and the settings, without allocating.
    pub(super) fn compute_hash(&self) -> u64 {
        let mut writer = HashWriter(DefaultHasher::new());
        self.write_compared_fields(&mut writer);
        writer.0.finish()
    }

    /// The name, the protocol, and each setting's name and value, with `shape` as the last one.
    pub(super) fn to_report(self, shape: &[Dimension]) -> String {
        let mut report = format!("{}{SEPARATOR}", self.name.replace(SEPARATOR, " "));
        self.write_compared_fields(&mut report);
        if !shape.is_empty() {
            let describe = |dimension: &Dimension| {
                dimension.value.map(|value| format!("{} = {value}", dimension.name))
            };
            let dimensions: Vec<_> = shape.iter().filter_map(describe).collect();
            report += &format!("{SEPARATOR}input shape{SEPARATOR}[{}]", dimensions.join(", "));
        }
        report
    }

    fn write_compared_fields(&self, writer: &mut impl Write) {
        // Neither writer fails. A `Debug` implementation that does is compared as far as it wrote.
        let _ = writer.write_str(self.protocol);
        for (name, value) in self.settings {
            let _ = write!(writer, "{SEPARATOR}{name}{SEPARATOR}{value:?}");
        }
    }
}

struct HashWriter(DefaultHasher);

impl Write for HashWriter {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.write(text.as_bytes());
        Ok(())
    }
}

struct ParsedReport<'a> {
    name: &'a str,
    protocol: &'a str,
    /// Names and values, alternating.
    settings: Vec<&'a str>,
}

fn parse_report(report: &str) -> ParsedReport<'_> {
    let mut fields = report.split(SEPARATOR);
    let (name, protocol) = (fields.next().unwrap_or_default(), fields.next().unwrap_or_default());
    ParsedReport { name, protocol, settings: fields.collect() }
}

/// Returns the first difference between the root's report and that of `rank`, if there is one.
pub(super) fn find_mismatch(root_report: &str, rank: usize, report: &str) -> Option<Error> {
    let (root, other) = (parse_report(root_report), parse_report(report));
    let to_error = |setting: &str, expected: &str, actual: &str| Error::Mismatch {
        rank,
        setting: setting.into(),
        expected: expected.into(),
        actual: actual.into(),
    };
    if root.protocol != other.protocol {
        return Some(to_error("call", root.name, other.name));
    }
    match root.settings.chunks(2).zip(other.settings.chunks(2)).find(|(a, b)| a != b) {
        Some(([name, expected], [other_name, actual])) if name == other_name => {
            Some(to_error(name, expected, actual))
        }
        _ if root.settings == other.settings => None,
        _ => Some(to_error("settings", &root.settings.join(" "), &other.settings.join(" "))),
    }
}
