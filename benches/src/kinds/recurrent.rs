//! `lstm` and `gru`: whole sequences from a zero state, or with `stream=1` step by step.

use super::{DistributedWorkload, Problem, Workload};
use crate::accuracy::{Accuracy, Reference};
use crate::data::{StoredWeights, create_nan_output, product, random};
use crate::keys::Keys;
use anyhow::{Result, ensure};
use cluster::World;
use lstm_mpi::{CellKind, CellWeights, Direction, DistributedRecurrent, GruCell, Isa, LstmCell};
use lstm_mpi::{Precision, Recurrent, RecurrentBuilder, Sequences, Split, State};
use std::time::Instant;
use test_support::reference::{self, RecurrentKind, RecurrentState, RecurrentWeights};

/// The f64 reference is slow, so it checks only as many steps of a forward layer as this allows.
const MAX_REFERENCE_MULTIPLIES: f64 = 5e7;

#[derive(Clone, Copy)]
struct RecurrentCase {
    kind: RecurrentKind,
    steps: usize,
    batch: usize,
    input: usize,
    hidden: usize,
    layers: usize,
    directions: usize,
    projection: Option<usize>,
    precision: Precision,
    data: InputData,
    stream: bool,
    split: Split,
    resident: bool,
}

/// The input data. The non-random kinds drive the state towards subnormals, with all weights −0.1.
#[derive(Clone, Copy, PartialEq)]
enum InputData {
    Random,
    /// One step of input, followed by zeros.
    Decaying,
    /// Inputs of alternating sign that saturate every gate.
    Saturating,
}

pub(super) fn parse_lstm(keys: &mut Keys) -> Result<Box<dyn Problem>> {
    let projection = keys.parse_optional("projection")?.filter(|&size| size > 0);
    let case = parse_common(keys, RecurrentKind::Lstm { input_forget: false })?;
    let case = RecurrentCase { projection, ..case };
    Ok(Box::new(TypedCase::<LstmCell> {
        case,
        configure_cell: |case, builder| match case.projection {
            Some(size) => builder.projection(size),
            None => builder,
        },
    }))
}

pub(super) fn parse_gru(keys: &mut Keys) -> Result<Box<dyn Problem>> {
    let linear_before_reset =
        keys.parse_choice("linear_before_reset", &[("1", true), ("0", false)])?;
    Ok(Box::new(TypedCase::<GruCell> {
        case: parse_common(keys, RecurrentKind::Gru { linear_before_reset })?,
        configure_cell: |case, builder| {
            builder
                .linear_before_reset(case.kind == RecurrentKind::Gru { linear_before_reset: true })
        },
    }))
}

fn parse_common(keys: &mut Keys, kind: RecurrentKind) -> Result<RecurrentCase> {
    let batch = keys.parse_size("n")?;
    let data = [
        ("random", InputData::Random),
        ("decaying", InputData::Decaying),
        ("saturating", InputData::Saturating),
    ];
    let splits = [
        ("auto", Split::Auto { batch }),
        ("units", Split::Units),
        ("batch", Split::Batch),
        ("gates", Split::Gates),
    ];
    let case = RecurrentCase {
        kind,
        steps: keys.parse_size("t")?,
        batch,
        input: keys.parse_size("in")?,
        hidden: keys.parse_size("hidden")?,
        layers: keys.parse_size_or("layers", 1)?,
        directions: 1 + usize::from(keys.parse_flag("bidirectional")?),
        projection: None,
        precision: StoredWeights::parse_precision(keys)?,
        data: keys.parse_choice("data", &data)?,
        stream: keys.parse_flag("stream")?,
        split: keys.parse_choice("split", &splits)?,
        resident: keys.parse_flag("resident")?,
    };
    ensure!(!case.stream || case.directions == 1, "a bidirectional layer cannot stream");
    Ok(case)
}

impl RecurrentCase {
    fn cell_output(&self) -> usize {
        self.projection.unwrap_or(self.hidden)
    }

    /// The number of weights, which equals the multiplies in one step of one sequence.
    fn count_weights(&self) -> f64 {
        let Self { input, hidden, layers, directions, .. } = *self;
        let inputs = input as f64 + product(&[layers - 1, directions, self.cell_output()]);
        let gate_count = self.kind.gate_count();
        let matrices_per_unit = gate_count + usize::from(self.projection.is_some());
        product(&[directions, hidden])
            * (gate_count as f64 * inputs
                + product(&[layers, matrices_per_unit, self.cell_output()]))
    }

    /// Generates the weights as f32 values that the case's precision represents exactly.
    fn generate_cells(&self) -> Vec<RecurrentWeights> {
        let (hidden, output) = (self.hidden, self.cell_output());
        let (gate_rows, mut seed) = (self.kind.gate_count() * hidden, 1);
        let mut matrix = |rows: usize, columns: usize| -> Vec<f32> {
            seed += 1;
            let stored = StoredWeights::random(self.precision, rows * columns, columns, seed);
            let weight =
                |index| if self.data == InputData::Random { stored.get(index) } else { -0.1 };
            (0..rows * columns).map(weight).collect()
        };
        let cell = |cell| RecurrentWeights {
            input: matrix(
                gate_rows,
                if cell < self.directions { self.input } else { self.directions * output },
            ),
            recurrent: matrix(gate_rows, output),
            bias: (self.data == InputData::Random).then(|| matrix(self.kind.gate_count(), hidden)),
            // Only a GRU keeps its two biases apart.
            recurrent_bias: (self.data == InputData::Random
                && matches!(self.kind, RecurrentKind::Gru { .. }))
            .then(|| matrix(self.kind.gate_count(), hidden)),
            peepholes: None,
            projection: self.projection.map(|_| matrix(output, hidden)),
        };
        (0..self.layers * self.directions).map(cell).collect()
    }

    fn generate_operands(self, cells: Vec<RecurrentWeights>) -> Operands {
        let (step, len) = (self.batch * self.input, self.steps * self.batch * self.input);
        let amplitude =
            |t: usize| if (t / 50).is_multiple_of(2) { 450.0 } else { -450.0 } / self.input as f32;
        let x = match self.data {
            InputData::Random => random(len, 1),
            InputData::Decaying => {
                (0..len).map(|index| if index < step { -0.1 } else { 0.0 }).collect()
            }
            InputData::Saturating => (0..len).map(|index| amplitude(index / step)).collect(),
        };
        let y = create_nan_output(self.steps * self.batch * self.directions * self.cell_output());
        Operands { case: self, cells, x, y }
    }
}

/// A case with the type of its layer's cell.
struct TypedCase<C: CellKind> {
    case: RecurrentCase,
    /// Applies the settings that only this kind of cell has.
    configure_cell: for<'a> fn(&RecurrentCase, RecurrentBuilder<'a, C>) -> RecurrentBuilder<'a, C>,
}

impl<C: CellKind> TypedCase<C> {
    fn configure_builder<'a>(
        &self,
        isa: Isa,
        cells: &'a [RecurrentWeights],
    ) -> RecurrentBuilder<'a, C> {
        let RecurrentCase { input, hidden, layers, directions, precision, .. } = self.case;
        let direction = if directions == 2 { Direction::Bidirectional } else { Direction::Forward };
        let builder = Recurrent::builder(input, hidden).layers(layers).direction(direction);
        let builder = (self.configure_cell)(&self.case, builder).round_to(precision).isa(isa);
        cells.iter().fold(builder, |builder, cell| {
            let mut weights = CellWeights::new(&cell.input, &cell.recurrent);
            if let Some(bias) = &cell.bias {
                weights = weights.bias(bias);
            }
            if let Some(bias) = &cell.recurrent_bias {
                weights = weights.recurrent_bias(bias);
            }
            if let Some(projection) = &cell.projection {
                weights = weights.projection(projection);
            }
            builder.weights(weights)
        })
    }
}

impl<C: CellKind> Problem for TypedCase<C> {
    fn estimate_bytes(&self) -> f64 {
        let features =
            self.case.input as f64 + product(&[2, self.case.directions, self.case.cell_output()]);
        let per_cell = 4096.0 * product(&[self.case.layers, self.case.directions]);
        // The reference keeps a few vectors of f64 for each step of one sequence.
        let reference = self.case.steps as f64 * (16.0 * features + 256.0);
        let operands = 4.0 * self.case.count_weights()
            + product(&[self.case.steps, self.case.batch]) * features;
        4.0 * operands + per_cell + reference
    }

    fn count_operations(&self) -> f64 {
        product(&[2, self.case.steps, self.case.batch]) * self.case.count_weights()
    }

    fn build(&self, isa: Isa) -> Result<Box<dyn Workload>> {
        let operands = self.case.generate_operands(self.case.generate_cells());
        let start = Instant::now();
        let layer = self.configure_builder(isa, &operands.cells).build()?;
        let pack_seconds = start.elapsed().as_secs_f64();
        let state = self.case.stream.then(|| layer.state(self.case.batch)).transpose()?;
        Ok(Box::new(SingleProcess { operands, layer, state, pack_seconds }))
    }

    fn build_distributed<'w>(
        &self,
        isa: Isa,
        world: &'w World,
    ) -> Result<Box<dyn DistributedWorkload + 'w>> {
        ensure!(!self.case.stream, "stream=1 does not run with --ranks");
        let cells = if world.is_root() { self.case.generate_cells() } else { Vec::new() };
        let layer = self.configure_builder(isa, &cells).build_on(world, self.case.split)?;
        let batch = match layer.split() {
            Split::Units | Split::Gates if self.case.resident => self.case.batch,
            _ => super::count_local_samples(world, self.case.batch, self.case.resident),
        };
        Ok(Box::new(Distributed {
            operands: RecurrentCase { batch, ..self.case }.generate_operands(cells),
            layer,
        }))
    }
}

struct Operands {
    case: RecurrentCase,
    cells: Vec<RecurrentWeights>,
    x: Vec<f32>,
    y: Vec<f32>,
}

impl Operands {
    fn views(&mut self) -> Result<(Sequences<'_>, &mut [f32])> {
        let RecurrentCase { steps, batch, input, .. } = self.case;
        Ok((Sequences::time_major(&self.x, [steps, batch, input])?, &mut self.y))
    }

    /// Checks the first and the last sequence, on a rank that has the weights.
    fn measure_accuracy(&self) -> Option<Accuracy> {
        let case @ RecurrentCase { steps, batch, input, hidden, directions, .. } = self.case;
        let max_steps = ((MAX_REFERENCE_MULTIPLIES / case.count_weights()) as usize).max(3);
        let steps = if directions == 1 { steps.min(max_steps) } else { steps };
        let reversed = [false, true][..directions].to_vec();
        let layer = reference::Recurrent::new(case.kind, self.cells.clone(), reversed);
        let check = |sample: usize| {
            let row = move |step: usize, width: usize| (step * batch + sample) * width;
            let to_f64 =
                |step| self.x[row(step, input)..][..input].iter().map(|&x| x.into()).collect();
            let zeros = RecurrentState { h: vec![0.0; case.cell_output()], c: vec![0.0; hidden] };
            let y =
                layer.forward((0..steps).map(to_f64).collect(), &mut vec![zeros; self.cells.len()]);
            y.into_iter().enumerate().flat_map(move |(step, y)| {
                let references = y.clone().into_iter().map(|y| Reference::exact(y).map(|y| y));
                self.y[row(step, y.len())..].iter().copied().zip(references)
            })
        };
        (!self.cells.is_empty())
            .then(|| Accuracy::from_pairs([0, batch - 1].into_iter().flat_map(check)))
    }
}

struct SingleProcess<C: CellKind> {
    operands: Operands,
    layer: Recurrent<C>,
    /// For streaming.
    state: Option<State>,
    pack_seconds: f64,
}

impl<C: CellKind> Workload for SingleProcess<C> {
    fn call(&mut self) -> Result<()> {
        let Some(state) = &mut self.state else {
            let (x, y) = self.operands.views()?;
            return Ok(self.layer.forward_into(x, y)?);
        };
        let Operands { case, x, y, .. } = &mut self.operands;
        state.reset();
        let outputs = y.chunks_mut(case.batch * case.cell_output());
        let mut steps = x.chunks(case.batch * case.input).zip(outputs);
        Ok(steps.try_for_each(|(x, y)| self.layer.step(x, state, y))?)
    }

    fn algorithm(&self) -> String {
        if self.state.is_some() { "steps" } else { "sequence" }.into()
    }

    fn pack_seconds(&self) -> f64 {
        self.pack_seconds
    }

    fn measure_accuracy(&self) -> Option<Accuracy> {
        self.operands.measure_accuracy()
    }
}

struct Distributed<'w, C: CellKind> {
    operands: Operands,
    layer: DistributedRecurrent<'w, C>,
}

impl<C: CellKind> DistributedWorkload for Distributed<'_, C> {
    fn call(&mut self) -> Result<()> {
        let resident = self.operands.case.resident;
        let (x, y) = self.operands.views()?;
        match resident {
            true => self.layer.forward_resident(x, None, y)?,
            false => self.layer.forward_into((x.batch() > 0).then_some(x), y)?,
        }
        Ok(())
    }

    fn algorithm(&self) -> String {
        format!("by {:?}", self.layer.split()).to_lowercase()
    }

    fn measure_accuracy(&self) -> Option<Accuracy> {
        self.operands.measure_accuracy()
    }
}
