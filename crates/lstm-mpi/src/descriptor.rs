//! Everything that defines a layer, apart from its weights.

use tilework_core::{Error, Precision, Result, check};
use tilework_simd::{Backend, Isa, MAX_LANES};

use crate::cell::{Activations, CellStructure, NamedSetting, Nonlinearity, RnnCell};

/// The order in which a layer reads its steps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Direction {
    /// From the first step to the last.
    #[default]
    Forward,
    /// From each sequence's last unpadded step to its first.
    Reverse,
    /// Both, with weights and state for each. A step's output is the forward result followed by
    /// the reverse one.
    Bidirectional,
}

/// The builder's options that all recurrences have, before validation.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub input_size: usize,
    pub hidden_size: usize,
    pub layer_count: usize,
    pub direction: Direction,
    pub clip: Option<f32>,
    /// One set of functions for all directions, or one set for each.
    pub activations: Vec<Nonlinearity>,
    pub round_to: Option<Precision>,
    /// `None` follows the convention of the weights.
    pub onnx_state_layout: Option<bool>,
    pub isa: Isa,
}

impl Settings {
    /// Every option with its name, as `Debug` shows them and as ranks compare them.
    pub fn list_with<'a>(&'a self, cell: &'a dyn RnnCell) -> Vec<NamedSetting<'a>> {
        let common: [NamedSetting<'_>; _] = [
            ("input", &self.input_size),
            ("hidden", &self.hidden_size),
            ("layers", &self.layer_count),
            ("direction", &self.direction),
            ("clip", &self.clip),
            ("activations", &self.activations),
            ("round_to", &self.round_to),
            ("onnx_state_layout", &self.onnx_state_layout),
            ("isa", &self.isa),
        ];
        [&common[..], &cell.list_settings()].concat()
    }
}

/// Validated settings: no size that follows from them overflows.
///
/// A *cell* is one layer in one direction. Cells are indexed in PyTorch's order: `l0`,
/// `l0_reverse`, `l1`, and so on.
pub(crate) struct Descriptor {
    pub settings: Settings,
    pub cell: Box<dyn RnnCell>,
    pub structure: CellStructure,
    pub backend: Backend,
}

impl Descriptor {
    pub fn new(settings: Settings, cell: Box<dyn RnnCell>) -> Result<Self> {
        let (structure, backend) = (cell.structure(), Backend::new(settings.isa)?);
        let descriptor = Self { settings, cell, structure, backend };
        descriptor.validate().map(|()| descriptor)
    }

    fn validate(&self) -> Result<()> {
        let Settings { input_size, hidden_size, layer_count, clip, .. } = self.settings;
        check::positive("input", input_size)?;
        check::positive("hidden", hidden_size)?;
        check::positive("layers", layer_count)?;
        check::positive("projection", self.h_size())?;
        // One factor of 2 bounds the directions, and the other a bidirectional layer's output.
        let max_size = input_size.max(hidden_size).max(self.h_size());
        let (gate_count, padded_size) = (self.structure.gate_count(), hidden_size.max(MAX_LANES));
        check::size("weights", &[layer_count, 2, gate_count, padded_size, 2, max_size])?;

        if let Some(clip) = clip.filter(|clip| clip.is_nan() || *clip <= 0.0) {
            return Err(Error::invalid("clip", "a limit above 0", clip));
        }
        let (set_len, actual) = (self.activation_set_len(), self.settings.activations.len());
        if actual != set_len && actual != set_len * self.direction_count() {
            let expected = format_args!("{set_len} functions, or {set_len} for each direction");
            return Err(Error::invalid("activations", expected, actual));
        }
        Ok(())
    }

    /// Gives unset options ONNX's defaults. Otherwise they have PyTorch's.
    pub fn apply_onnx_defaults(&mut self) {
        self.settings.onnx_state_layout.get_or_insert(true);
        self.cell.apply_onnx_defaults();
        self.structure = self.cell.structure();
    }

    pub fn direction_count(&self) -> usize {
        if self.settings.direction == Direction::Bidirectional { 2 } else { 1 }
    }

    pub fn cell_count(&self) -> usize {
        self.settings.layer_count * self.direction_count()
    }

    /// 1 for the reverse cells of a bidirectional layer, and otherwise 0.
    pub fn direction_index(&self, cell_index: usize) -> usize {
        cell_index & (self.direction_count() - 1)
    }

    pub fn is_reversed(&self, cell_index: usize) -> bool {
        self.settings.direction == Direction::Reverse || self.direction_index(cell_index) == 1
    }

    pub fn cell_input_size(&self, cell_index: usize) -> usize {
        let is_first_layer = cell_index < self.direction_count();
        if is_first_layer { self.settings.input_size } else { self.output_size() }
    }

    /// The length of one cell's h.
    pub fn h_size(&self) -> usize {
        self.structure.projection_size().unwrap_or(self.settings.hidden_size)
    }

    /// The length of one cell's c, which is 0 unless it is an LSTM's.
    pub fn c_size(&self) -> usize {
        if self.structure.has_cell_state { self.settings.hidden_size } else { 0 }
    }

    /// The values per cell and sequence that pass between updates: c, or a two-stage GRU's z.
    pub fn unit_state_size(&self) -> usize {
        if self.structure.has_candidate_stage() { self.settings.hidden_size } else { self.c_size() }
    }

    pub fn output_size(&self) -> usize {
        self.direction_count() * self.h_size()
    }

    fn activation_set_len(&self) -> usize {
        self.structure.default_activations.len()
    }

    pub fn select_activations(&self, cell_index: usize) -> Activations {
        let (all, set_len) = (&self.settings.activations, self.activation_set_len());
        let functions = &all[cell_index * set_len % all.len()..][..set_len];
        Activations::new(functions, self.structure.default_activations, self.settings.clip)
    }
}
