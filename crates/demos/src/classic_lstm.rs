//! The classic MPI LSTM program's text input.
//!
//! It is whitespace-separated numbers: the number of steps, n, each step's n×n input (features by
//! batch), and then W_x and W_h, both n×n, for each of the gates i, f, g and o in turn.

use anyhow::{Context, Result, bail};
use std::fmt::Display;
use std::str::FromStr;

/// A layer of n units with no bias, and a batch of n sequences with n features.
#[derive(Debug, Default, PartialEq)]
pub struct LstmProblem {
    /// The number of steps.
    pub steps: usize,
    /// The size of every other axis.
    pub n: usize,
    /// The input, `[steps, batch, features]`.
    pub x: Vec<f32>,
    /// The four gates' W_x, `[4n, n]`.
    pub input_weights: Vec<f32>,
    /// The four gates' W_h, `[4n, n]`.
    pub recurrent_weights: Vec<f32>,
}

impl LstmProblem {
    /// Parses a file's contents. An error gives the line number and the expected token.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let text = encoding_rs::UTF_8.decode(bytes).0.replace("\r\n", "\n");
        let lines = text.split(['\n', '\r']).zip(1..);
        let tokens = lines.flat_map(|(text, line)| text.split_whitespace().map(move |w| (line, w)));
        let mut reader = TokenReader { tokens, line: 1 };

        let (steps, n) = (reader.read_size("the number of steps")?, reader.read_size("n")?);
        let mut problem = Self { steps, n, ..Self::default() };
        for step in 1..=steps {
            let feature_major = reader.read_matrix(n, format_args!("the input of step {step}"))?;
            problem.x.extend(transpose(&feature_major, n));
        }
        for gate in ["i", "f", "g", "o"] {
            problem
                .input_weights
                .extend(reader.read_matrix(n, format_args!("W_x of gate {gate}"))?);
            problem
                .recurrent_weights
                .extend(reader.read_matrix(n, format_args!("W_h of gate {gate}"))?);
        }
        if let Some((line, token)) = reader.tokens.next() {
            bail!(
                "line {line}: {token:?} is an extra token: {steps} steps with n = {n} are complete"
            );
        }
        Ok(problem)
    }
}

/// Transposes an n×n matrix.
pub fn transpose(matrix: &[f32], n: usize) -> Vec<f32> {
    (0..n).flat_map(|column| matrix[column..].iter().step_by(n)).copied().collect()
}

struct TokenReader<I> {
    tokens: I,
    /// The line number of the last token.
    line: usize,
}

impl<'a, I: Iterator<Item = (usize, &'a str)>> TokenReader<I> {
    fn read_value<T: FromStr>(
        &mut self,
        description: impl Display,
        expected: &str,
        is_valid: fn(&T) -> bool,
    ) -> Result<T> {
        let Some((line, token)) = self.tokens.next() else {
            bail!("the file ends after line {}, before {description}", self.line)
        };
        self.line = line;
        let truncated = || token.chars().take(40).collect::<String>();
        let value = token.parse().ok().filter(is_valid);
        value.with_context(|| {
            format!("line {line}: {description} must be {expected}, got {:?}", truncated())
        })
    }

    fn read_size(&mut self, description: &str) -> Result<usize> {
        self.read_value(description, "a positive integer", |&size| size > 0)
    }

    /// Reads an n×n matrix. The result grows per token, so a huge `n` allocates nothing up front.
    fn read_matrix(&mut self, n: usize, name: impl Display) -> Result<Vec<f32>> {
        let positions = (1..=n).flat_map(|row| (1..=n).map(move |column| (row, column)));
        let read = |(row, column)| {
            let description = format_args!("row {row}, column {column} of {name}");
            self.read_value(description, "a finite number such as -0.25", |x: &f32| x.is_finite())
        };
        positions.map(read).collect()
    }
}
