//! A layer's inputs and outputs as plain data.

use std::fmt::Debug;

use lstm_mpi::{CellKind, Recurrent, Sequences, State};
use proptest::prelude::*;
use test_support::{assert_bitwise_equal, assert_close, random};

use crate::spec::Spec;

#[derive(Clone, Debug)]
pub struct BatchShape {
    pub step_count: usize,
    /// The number of sequences.
    pub size: usize,
    pub batch_first: bool,
    pub lengths: Option<Vec<usize>>,
}

impl BatchShape {
    /// Time-major sequences without padding.
    pub fn new(step_count: usize, size: usize) -> Self {
        Self { step_count, size, batch_first: false, lengths: None }
    }

    pub fn with_lengths(self, get_length: impl Fn(usize) -> usize) -> Self {
        Self { lengths: Some((0..self.size).map(get_length).collect()), ..self }
    }

    pub fn row_index(&self, step: usize, sample: usize) -> usize {
        if self.batch_first { sample * self.step_count + step } else { step * self.size + sample }
    }

    pub fn view<'a>(&'a self, x: &'a [f32], feature_count: usize) -> Sequences<'a> {
        let view = match self.batch_first {
            true => Sequences::batch_first(x, [self.size, self.step_count, feature_count]),
            false => Sequences::time_major(x, [self.step_count, self.size, feature_count]),
        };
        self.lengths.iter().fold(view.unwrap(), |view, lengths| view.lengths(lengths).unwrap())
    }
}

pub fn any_batch() -> impl Strategy<Value = BatchShape> {
    (0..9_usize, 0..12_usize, any::<bool>()).prop_flat_map(|(step_count, size, batch_first)| {
        let lengths = prop::option::of(prop::collection::vec(0..=step_count, size));
        lengths.prop_map(move |lengths| BatchShape { step_count, size, batch_first, lengths })
    })
}

/// Sequences and their initial state.
#[derive(Clone)]
pub struct Batch {
    pub shape: BatchShape,
    pub x: Vec<f32>,
    pub h: Vec<f32>,
    pub c: Vec<f32>,
}

impl std::ops::Deref for Batch {
    type Target = BatchShape;

    fn deref(&self) -> &BatchShape {
        &self.shape
    }
}

impl Batch {
    pub fn random(spec: &Spec, shape: &BatchShape) -> Self {
        let state_row_count = spec.cell_count() * shape.size;
        Self {
            shape: shape.clone(),
            x: random(shape.step_count * shape.size * spec.input_size, 1),
            h: random(state_row_count * spec.h_size(), 2),
            c: random(state_row_count * spec.c_size(), 3),
        }
    }

    /// Calls `forward` with the initial state, and an output of NaNs that reveals unwritten elements.
    pub fn run_with(
        &self,
        mut state: State,
        output_size: usize,
        forward: impl FnOnce(&mut State, &mut [f32]),
    ) -> Outputs {
        state.h_mut().copy_from_slice(&self.h);
        state.c_mut().copy_from_slice(&self.c);
        let mut y = vec![f32::NAN; self.step_count * self.size * output_size];
        forward(&mut state, &mut y);
        Outputs { y, h: state.h().to_vec(), c: state.c().to_vec() }
    }

    pub fn run<C: CellKind>(&self, layer: &Recurrent<C>) -> Outputs {
        self.run_with(layer.state(self.size).unwrap(), layer.output_size(), |state, y| {
            layer.forward_with_state(self.view(&self.x, layer.input_size()), state, y).unwrap();
        })
    }
}

#[derive(Clone, Debug)]
pub struct Outputs {
    pub y: Vec<f32>,
    pub h: Vec<f32>,
    pub c: Vec<f32>,
}

impl Outputs {
    fn zip_tensors<'a>(&'a self, other: &'a Self) -> [(&'a str, &'a [f32], &'a [f32]); 3] {
        [("y", &self.y, &other.y), ("h", &self.h, &other.h), ("c", &self.c, &other.c)]
    }

    #[track_caller]
    pub fn assert_close(&self, expected: &Self, context: impl Debug) {
        for (name, actual, expected) in self.zip_tensors(expected) {
            let max_magnitude = expected.iter().fold(1.0_f32, |max, value| max.max(value.abs()));
            let tolerance = 1e-5 * f64::from(max_magnitude);
            assert_close(actual, expected.iter().map(|&e| (e.into(), tolerance)), (name, &context));
        }
    }

    #[track_caller]
    pub fn assert_bitwise_equal(&self, expected: &Self, context: impl Debug) {
        for (name, actual, expected) in self.zip_tensors(expected) {
            assert_bitwise_equal(actual, expected, (name, &context));
        }
    }
}
