//! The `key=value` words of a case, with typed accessors.

use anyhow::{Context, Result, anyhow, bail, ensure};
use std::fmt::Display;
use std::str::FromStr;

/// A case's keys. It records which were looked up, so that a misspelt key is an error.
pub struct Keys<'a> {
    pairs: Vec<(&'a str, &'a str)>,
    known_keys: Vec<&'static str>,
}

impl<'a> Keys<'a> {
    pub(crate) fn new(words: impl Iterator<Item = &'a str>) -> Result<Self> {
        let mut pairs = Vec::new();
        for word in words {
            let pair = word.split_once('=').filter(|(key, _)| !key.is_empty());
            let (key, value) = pair.with_context(|| format!("expected key=value, got {word:?}"))?;
            ensure!(pairs.iter().all(|&(seen, _)| seen != key), "{key} is given twice");
            pairs.push((key, value));
        }
        Ok(Self { pairs, known_keys: Vec::new() })
    }

    fn look_up(&mut self, key: &'static str) -> Option<&'a str> {
        if !self.known_keys.contains(&key) {
            self.known_keys.push(key);
        }
        self.pairs.iter().find(|&&(name, _)| name == key).map(|&(_, value)| value)
    }

    /// Parses the value of an optional key.
    pub fn parse_optional<T: FromStr<Err: Display>>(
        &mut self,
        key: &'static str,
    ) -> Result<Option<T>> {
        let parse = |text: &str| text.parse().map_err(|error| anyhow!("{key}={text}: {error}"));
        self.look_up(key).map(parse).transpose()
    }

    /// Parses the value of a required key.
    pub fn parse_required<T: FromStr<Err: Display>>(&mut self, key: &'static str) -> Result<T> {
        self.parse_optional(key)?.with_context(|| format!("the key {key} is missing"))
    }

    /// Parses a required positive integer.
    pub fn parse_size(&mut self, key: &'static str) -> Result<usize> {
        let size = self.parse_required(key)?;
        ensure!(size > 0, "{key} must be at least 1");
        Ok(size)
    }

    /// Parses a positive integer, or returns `default` if the key is absent.
    pub fn parse_size_or(&mut self, key: &'static str, default: usize) -> Result<usize> {
        if self.look_up(key).is_some() { self.parse_size(key) } else { Ok(default) }
    }

    /// Returns the entry of `choices` that the value names. The first is the default.
    pub fn parse_choice<T: Clone>(
        &mut self,
        key: &'static str,
        choices: &[(&str, T)],
    ) -> Result<T> {
        let text = self.look_up(key).unwrap_or(choices[0].0);
        let chosen = choices.iter().find(|(name, _)| *name == text);
        chosen.map(|(_, choice)| choice.clone()).with_context(|| {
            let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
            format!("{key}={text}: expected one of {}", names.join(", "))
        })
    }

    /// As [`parse_choice`](Self::parse_choice), for a key without a default.
    pub fn parse_required_choice<T: Clone>(
        &mut self,
        key: &'static str,
        choices: &[(&str, T)],
    ) -> Result<T> {
        self.parse_required::<String>(key)?;
        self.parse_choice(key, choices)
    }

    /// Parses an optional list of integers, such as `0,2,3,1`.
    pub fn parse_list(&mut self, key: &'static str, separator: char) -> Result<Option<Vec<usize>>> {
        let parse = |text: &str| {
            let values: Result<_, _> = text.split(separator).map(str::parse).collect();
            values.with_context(|| {
                format!("{key}={text}: expected integers separated by {separator:?}")
            })
        };
        self.look_up(key).map(parse).transpose()
    }

    /// Parses a required shape without empty axes, such as `8x197x768`.
    pub fn parse_shape(&mut self, key: &'static str) -> Result<Vec<usize>> {
        let shape =
            self.parse_list(key, 'x')?.with_context(|| format!("the key {key} is missing"))?;
        ensure!(!shape.contains(&0), "every dimension of {key} must be at least 1");
        Ok(shape)
    }

    /// Parses a required shape with four axes.
    pub fn parse_nchw_shape(&mut self, key: &'static str) -> Result<[usize; 4]> {
        let shape = self.parse_shape(key)?;
        shape.try_into().map_err(|shape| anyhow!("{key}: expected NxCxHxW, got {shape:?}"))
    }

    /// Parses `0` or `1`. The default is `0`.
    pub fn parse_flag(&mut self, key: &'static str) -> Result<bool> {
        self.parse_choice(key, &[("0", false), ("1", true)])
    }

    /// Fails if any key was never looked up.
    pub(crate) fn reject_unknown(self) -> Result<()> {
        if let Some((key, _)) = self.pairs.iter().find(|(key, _)| !self.known_keys.contains(key)) {
            bail!("unknown key {key:?}; the keys of this kind are {}", self.known_keys.join(", "));
        }
        Ok(())
    }
}
