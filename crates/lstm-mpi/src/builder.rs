//! Describing a layer, and building it in one process.

use tilework_core::memory::try_reserve;
use tilework_core::{Error, Precision, Result};
use tilework_simd::Isa;

use crate::cell::{CellKind, ElmanCell, GruCell, LstmCell, Nonlinearity};
use crate::descriptor::{Descriptor, Direction, Settings};
use crate::packed::{PackedCell, PackedLayer, Shard, ShardLayout};
use crate::recurrent::Recurrent;
use crate::weights::{CellWeights, OnnxWeights, has_only_onnx_weights};

/// The builder of an [`Lstm`](crate::Lstm).
pub type LstmBuilder<'a> = RecurrentBuilder<'a, LstmCell>;
/// The builder of a [`Gru`](crate::Gru).
pub type GruBuilder<'a> = RecurrentBuilder<'a, GruCell>;
/// The builder of an [`Rnn`](crate::Rnn).
pub type RnnBuilder<'a> = RecurrentBuilder<'a, ElmanCell>;

/// The settings and weights of a [`Recurrent`] layer, in any order. They are validated when it is
/// built.
#[derive(Clone, Debug)]
#[must_use]
pub struct RecurrentBuilder<'a, C> {
    pub(crate) settings: Settings,
    pub(crate) cell: C,
    /// An error if the list could not be allocated.
    sources: Result<Vec<WeightSource<'a>>>,
}

#[derive(Clone, Copy, Debug)]
enum WeightSource<'a> {
    Cell(CellWeights<'a>),
    Onnx(OnnxWeights<'a>),
}

impl<C: CellKind> Recurrent<C> {
    /// Starts a layer with `input` features per step and `hidden` units.
    pub fn builder<'a>(input: usize, hidden: usize) -> RecurrentBuilder<'a, C> {
        let cell = C::default();
        let settings = Settings {
            input_size: input,
            hidden_size: hidden,
            layer_count: 1,
            direction: Direction::Forward,
            clip: None,
            activations: cell.structure().default_activations.to_vec(),
            round_to: None,
            onnx_state_layout: None,
            isa: Isa::best(),
        };
        RecurrentBuilder { settings, cell, sources: Ok(Vec::new()) }
    }
}

impl<'a, C: CellKind> RecurrentBuilder<'a, C> {
    /// Adds the weights of the next layer and direction. The order is PyTorch's: `l0`,
    /// `l0_reverse` if the layer is bidirectional, `l1`, and so on.
    pub fn weights(self, weights: CellWeights<'a>) -> Self {
        self.push_source(WeightSource::Cell(weights))
    }

    /// Adds the weights of all directions of the next layer.
    ///
    /// If every layer's weights come from here, [`onnx_state_layout`](Self::onnx_state_layout) and
    /// [`linear_before_reset`](RecurrentBuilder::linear_before_reset) have ONNX's defaults.
    pub fn onnx_weights(self, weights: OnnxWeights<'a>) -> Self {
        self.push_source(WeightSource::Onnx(weights))
    }

    /// Stacks this many layers, each reading the output of the previous one. The default is 1.
    pub fn layers(mut self, layers: usize) -> Self {
        self.settings.layer_count = layers;
        self
    }

    /// Sets the order in which every layer reads its steps. The default is forward.
    pub fn direction(mut self, direction: Direction) -> Self {
        self.settings.direction = direction;
        self
    }

    /// Clamps every gate's pre-activation to `-limit..=limit`, as ONNX's `clip` does.
    pub fn clip(mut self, limit: f32) -> Self {
        self.settings.clip = Some(limit);
        self
    }

    /// Replaces the activation functions, as ONNX's `activations` does. Give one set for all
    /// directions, or one set for each.
    ///
    /// | layer | a set | default |
    /// | --- | --- | --- |
    /// | [`Lstm`](crate::Lstm) | the gates', the candidate's, the cell state's | sigmoid, tanh, tanh |
    /// | [`Gru`](crate::Gru) | the gates', the candidate's | sigmoid, tanh |
    /// | [`Rnn`](crate::Rnn) | PyTorch's `nonlinearity` | tanh |
    pub fn activations(mut self, functions: impl IntoIterator<Item = Nonlinearity>) -> Self {
        // The iterator may be unbounded. One function beyond the maximum makes the count invalid.
        let max_count = 2 * self.cell.structure().default_activations.len();
        self.settings.activations = functions.into_iter().take(max_count + 1).collect();
        self
    }

    /// Sets the [`State`](crate::State)'s layout in calls with batch-first input:
    /// `[layers, batch, directions, size]` if `true`, as in ONNX, and otherwise
    /// `[layers, directions, batch, size]`, as in PyTorch. They differ only for bidirectional layers.
    ///
    /// The default is `true` if all weights are [`OnnxWeights`].
    pub fn onnx_state_layout(mut self, is_onnx: bool) -> Self {
        self.settings.onnx_state_layout = Some(is_onnx);
        self
    }

    /// Stores the matrices in this precision, rounded to the nearest. A value that would overflow
    /// is an error. By default each matrix keeps its precision. Arithmetic is always in f32.
    pub fn round_to(mut self, precision: Precision) -> Self {
        self.settings.round_to = Some(precision);
        self
    }

    /// Forces an instruction set. The default is the fastest that the CPU supports.
    pub fn isa(mut self, isa: Isa) -> Self {
        self.settings.isa = isa;
        self
    }

    /// Validates the settings and weights, and packs the weights.
    pub fn build(self) -> Result<Recurrent<C>> {
        self.pack().map(Recurrent::new)
    }

    pub(crate) fn pack(self) -> Result<PackedLayer> {
        let mut descriptor = self.validate_settings()?;
        let weights = self.validate_weights(&descriptor)?;
        if has_only_onnx_weights(&weights) {
            descriptor.apply_onnx_defaults();
        }
        let layout = ShardLayout::whole(&descriptor);
        let mut cells = Vec::new();
        try_reserve("layers", &mut cells, weights.len())?;
        for (cell_index, weights) in weights.iter().enumerate() {
            let shard = Shard::extract(&descriptor, cell_index, &layout, weights)?;
            cells.push(PackedCell::new(&descriptor, cell_index, &shard)?);
        }
        Ok(PackedLayer { descriptor, layout, cells })
    }

    pub(crate) fn validate_settings(&self) -> Result<Descriptor> {
        Descriptor::new(self.settings.clone(), Box::new(self.cell))
    }

    /// Returns the weights of each cell.
    pub(crate) fn validate_weights(&self, descriptor: &Descriptor) -> Result<Vec<CellWeights<'a>>> {
        validate_sources(descriptor, self.sources.as_deref().map_err(Error::clone)?)
    }

    fn push_source(mut self, source: WeightSource<'a>) -> Self {
        self.sources = self.sources.and_then(|mut sources| {
            try_reserve("weights", &mut sources, 1)?;
            sources.push(source);
            Ok(sources)
        });
        self
    }
}

impl RecurrentBuilder<'_, LstmCell> {
    /// Projects each h to `size` values, as PyTorch's `proj_size` does.
    pub fn projection(mut self, size: usize) -> Self {
        self.cell.projection = Some(size);
        self
    }

    /// Makes the forget gate one minus the input gate, as ONNX's `input_forget` does.
    pub fn input_forget(mut self, coupled: bool) -> Self {
        self.cell.input_forget = coupled;
        self
    }
}

impl RecurrentBuilder<'_, GruCell> {
    /// Applies the reset gate to `Rₙ·h + bias_hh` if `true`, and otherwise to h: see [`GruCell`].
    /// `true` is faster, because a step is then a single matrix product.
    ///
    /// The default is `true`, as in PyTorch. If all weights are [`OnnxWeights`] it is `false`, like
    /// ONNX's attribute of this name.
    pub fn linear_before_reset(mut self, is_linear: bool) -> Self {
        self.cell.linear_before_reset = Some(is_linear);
        self
    }
}

fn validate_sources<'a>(
    descriptor: &Descriptor,
    sources: &[WeightSource<'a>],
) -> Result<Vec<CellWeights<'a>>> {
    let direction_count = descriptor.direction_count();
    let count_cells = |source: &WeightSource<'_>| match source {
        WeightSource::Cell(_) => 1,
        WeightSource::Onnx(_) => direction_count,
    };
    let mut cell_count = 0;
    for source in sources {
        if cell_count % count_cells(source) != 0 {
            let layer = cell_count / direction_count;
            let reason = format_args!(
                "layer {layer} has only its forward CellWeights; add the reverse CellWeights before \
                 calling onnx_weights"
            );
            return Err(Error::conflict("onnx_weights", reason));
        }
        cell_count += count_cells(source);
    }
    if cell_count != descriptor.cell_count() {
        let expected = format!("{} cells, one per layer and direction", descriptor.cell_count());
        return Err(Error::invalid("weights", expected, cell_count));
    }

    let validate_cell = |cell_index: usize, source: &WeightSource<'a>| {
        let weights = match source {
            WeightSource::Cell(weights) => Ok(*weights),
            WeightSource::Onnx(weights) => weights.select_cell(descriptor, cell_index),
        };
        let layer = cell_index / direction_count;
        let direction = if descriptor.is_reversed(cell_index) { "reverse" } else { "forward" };
        weights
            .and_then(|weights| weights.validate(descriptor, cell_index).map(|()| weights))
            .map_err(|error| error.context(format_args!("weights of layer {layer}, {direction}")))
    };
    let mut cells = Vec::new();
    try_reserve("layers", &mut cells, cell_count)?;
    for source in sources {
        for _ in 0..count_cells(source) {
            cells.push(validate_cell(cells.len(), source)?);
        }
    }
    Ok(cells)
}
