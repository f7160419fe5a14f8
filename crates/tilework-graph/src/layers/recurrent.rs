//! LSTM, GRU and RNN layers, behind one interface.

use crate::graph::{Cell, Recurrence};
use crate::tensor::Tensor;
use gemm_pack::Isa;
use lstm_mpi::{
    CellKind, Gru, Lstm, OnnxWeights, Recurrent, RecurrentBuilder, Rnn, Sequences, State,
};
use std::fmt::Debug;
use std::sync::Arc;
use tilework_core::{Error, Result};

pub(crate) trait RecurrentLayer: Debug + Send + Sync {
    fn is_batch_first(&self) -> bool;
    fn input_size(&self) -> usize;
    fn hidden_size(&self) -> usize;
    fn direction_count(&self) -> usize;
    fn packed_bytes(&self) -> usize;
    fn create_state(&self, batch: usize) -> Result<State>;
    fn run(&self, input: Sequences<'_>, state: &mut State, output: &mut [f32]) -> Result<()>;
}

#[derive(Debug)]
struct PackedRecurrent<C> {
    layer: Recurrent<C>,
    is_batch_first: bool,
}

/// The tensors are ONNX's `W`, `R`, `B` and `P`. The first two are present.
pub(crate) fn pack_recurrent(
    settings: &Recurrence,
    [w, r, bias, peepholes]: [Option<&Tensor>; 4],
    isa: Isa,
) -> Result<Arc<dyn RecurrentLayer>> {
    let [w, r] = [w, r].map(|tensor| tensor.expect("the weights are required inputs"));
    let (&[_, _, input], &[_, _, hidden]) = (w.shape(), r.shape()) else {
        return Err(Error::shape(
            "weights",
            "3 axes",
            format_args!("{:?} and {:?}", w.shape(), r.shape()),
        ));
    };
    let mut weights = OnnxWeights::new(w.as_slice::<f32>()?, r.as_slice::<f32>()?);
    if let Some(bias) = bias {
        weights = weights.bias(bias.as_slice()?);
    }
    if let Some(peepholes) = peepholes {
        weights = weights.peepholes(peepholes.as_slice()?);
    }
    match settings.cell {
        Cell::Lstm { input_forget } => build(
            Lstm::builder(input, hidden).isa(isa).input_forget(input_forget),
            settings,
            weights,
        ),
        Cell::Gru { linear_before_reset } => build(
            Gru::builder(input, hidden).isa(isa).linear_before_reset(linear_before_reset),
            settings,
            weights,
        ),
        Cell::Rnn => build(Rnn::builder(input, hidden).isa(isa), settings, weights),
    }
}

fn build<'a, C: CellKind + Debug>(
    builder: RecurrentBuilder<'a, C>,
    settings: &Recurrence,
    weights: OnnxWeights<'a>,
) -> Result<Arc<dyn RecurrentLayer>> {
    let mut builder = builder.direction(settings.direction).onnx_weights(weights);
    if let Some(limit) = settings.clip {
        builder = builder.clip(limit);
    }
    if !settings.activations.is_empty() {
        builder = builder.activations(settings.activations.iter().copied());
    }
    Ok(Arc::new(PackedRecurrent { layer: builder.build()?, is_batch_first: settings.batch_first }))
}

impl<C: CellKind + Debug> RecurrentLayer for PackedRecurrent<C> {
    fn is_batch_first(&self) -> bool {
        self.is_batch_first
    }

    fn input_size(&self) -> usize {
        self.layer.input_size()
    }

    fn hidden_size(&self) -> usize {
        self.layer.hidden_size()
    }

    fn direction_count(&self) -> usize {
        self.layer.output_size() / self.layer.hidden_size()
    }

    fn packed_bytes(&self) -> usize {
        self.layer.packed_bytes()
    }

    fn create_state(&self, batch: usize) -> Result<State> {
        self.layer.state(batch)
    }

    fn run(&self, input: Sequences<'_>, state: &mut State, output: &mut [f32]) -> Result<()> {
        self.layer.forward_with_state(input, state, output)
    }
}
