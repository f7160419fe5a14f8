//! A layer's settings and weights, from which both the layer under test and the reference are built.

use lstm_mpi::{CellWeights, Isa, Recurrent, RecurrentBuilder, bf16, f16};
use test_support::random_in;
use test_support::reference::{self, RecurrentState, RecurrentWeights};

use crate::batch::{Batch, Outputs};
use crate::spec::{Spec, TestCell};

pub struct Model {
    pub spec: Spec,
    pub cells: Vec<RecurrentWeights>,
}

impl Model {
    pub fn random(spec: &Spec) -> Self {
        let mut seeds = 100..;
        let mut draw = |row_count: usize, fan_in: usize| {
            let scale = (2.0 / fan_in.max(2) as f32).sqrt();
            random_in(-scale..scale, row_count * fan_in, seeds.next().unwrap())
        };
        let row_count = spec.kind.gate_count() * spec.hidden_size;
        let cells = (0..spec.cell_count()).map(|cell| {
            let is_first_layer = cell < spec.direction_count();
            let input_size = if is_first_layer { spec.input_size } else { spec.output_size() };
            RecurrentWeights {
                input: draw(row_count, input_size),
                recurrent: draw(row_count, spec.h_size()),
                bias: spec.has_bias.then(|| draw(row_count, 1)),
                recurrent_bias: spec.has_bias.then(|| draw(row_count, 1)),
                peepholes: spec.has_peepholes.then(|| [(); 3].map(|()| draw(spec.hidden_size, 1))),
                projection: spec.projection.map(|size| draw(size, spec.hidden_size)),
            }
        });
        Self { spec: spec.clone(), cells: cells.collect() }
    }

    /// Rounds every matrix to values that both f16 and bf16 represent exactly.
    pub fn round_to_half(mut self) -> Self {
        for cell in &mut self.cells {
            let matrices = [&mut cell.input, &mut cell.recurrent];
            for weight in matrices.into_iter().chain(&mut cell.projection).flatten() {
                *weight = f16::from_f32(bf16::from_f32(*weight).to_f32()).to_f32();
            }
        }
        self
    }

    pub fn builder<C: TestCell>(&self) -> RecurrentBuilder<'_, C> {
        self.builder_with(|tensor| tensor)
    }

    /// A builder that reads `substitute(tensor)` instead of each tensor.
    pub fn builder_with<'a, C: TestCell>(
        &'a self,
        substitute: impl Fn(&'a [f32]) -> &'a [f32],
    ) -> RecurrentBuilder<'a, C> {
        self.cells.iter().fold(self.spec.builder(), |builder, cell| {
            let mut weights =
                CellWeights::new(substitute(&cell.input), substitute(&cell.recurrent));
            if let Some(bias) = &cell.bias {
                weights = weights.bias(substitute(bias));
            }
            if let Some(bias) = &cell.recurrent_bias {
                weights = weights.recurrent_bias(substitute(bias));
            }
            if let Some([i, f, o]) = &cell.peepholes {
                weights = weights.peepholes(substitute(i), substitute(f), substitute(o));
            }
            if let Some(projection) = &cell.projection {
                weights = weights.projection(substitute(projection));
            }
            builder.weights(weights)
        })
    }

    pub fn build<C: TestCell>(&self, isa: Isa) -> Recurrent<C> {
        self.builder().isa(isa).build().unwrap()
    }

    pub fn build_for_each_isa<C: TestCell>(&self) -> impl Iterator<Item = Recurrent<C>> {
        Isa::available().map(|isa| self.build(isa))
    }

    /// The f64 results, for a state in PyTorch's layout.
    pub fn run_reference(&self, batch: &Batch) -> Outputs {
        let spec = &self.spec;
        let mut layer =
            reference::Recurrent::new(spec.kind, self.cells.clone(), spec.list_reversed_flags());
        layer.clip = spec.clip;
        if !spec.activations.is_empty() {
            layer.activations.clone_from(&spec.activations);
        }

        let y = vec![0.0; batch.step_count * batch.size * spec.output_size()];
        let mut outputs = Outputs { y, h: batch.h.clone(), c: batch.c.clone() };
        for sample in 0..batch.size {
            let length = batch.lengths.as_ref().map_or(batch.step_count, |lengths| lengths[sample]);
            let rows: Vec<_> = (0..length).map(|step| batch.row_index(step, sample)).collect();
            let state_rows = (0..self.cells.len()).map(|cell| cell * batch.size + sample);
            let read_state = |row| RecurrentState {
                h: read_row(&batch.h, row, spec.h_size()),
                c: read_row(&batch.c, row, spec.c_size()),
            };
            let mut states: Vec<_> = state_rows.clone().map(read_state).collect();
            let x = rows.iter().map(|&row| read_row(&batch.x, row, spec.input_size)).collect();
            let y = layer.forward(x, &mut states);
            rows.iter().zip(&y).for_each(|(&row, y)| write_row(&mut outputs.y, row, y));
            for (row, state) in state_rows.zip(&states) {
                write_row(&mut outputs.h, row, &state.h);
                write_row(&mut outputs.c, row, &state.c);
            }
        }
        outputs
    }
}

fn read_row(matrix: &[f32], row: usize, width: usize) -> Vec<f64> {
    matrix[row * width..][..width].iter().map(|&value| value.into()).collect()
}

fn write_row(matrix: &mut [f32], row: usize, values: &[f64]) {
    let targets = matrix[row * values.len()..].iter_mut();
    targets.zip(values).for_each(|(target, &value)| *target = value as f32);
}
