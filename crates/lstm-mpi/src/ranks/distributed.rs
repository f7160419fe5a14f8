//! The public interface of a layer on several ranks.

use std::fmt;
use std::marker::PhantomData;
use std::rc::Rc;

use tilework_core::{Error, Result};
use tilework_simd::Isa;

use super::protocol::{Method, RankLayer};
use super::split::Split;
use crate::cell::{CellKind, ElmanCell, GruCell, LstmCell};
use crate::run::{Arguments, allocate_output};
use crate::sequences::Sequences;
use crate::state::State;

/// An [`Lstm`](crate::Lstm) on several ranks.
pub type DistributedLstm<'w> = DistributedRecurrent<'w, LstmCell>;
/// A [`Gru`](crate::Gru) on several ranks.
pub type DistributedGru<'w> = DistributedRecurrent<'w, GruCell>;
/// An [`Rnn`](crate::Rnn) on several ranks.
pub type DistributedRnn<'w> = DistributedRecurrent<'w, ElmanCell>;

/// A [`Recurrent`](crate::Recurrent) layer distributed over the ranks of a [`World`](crate::World).
/// Its results are bitwise identical to those of one process.
///
/// Create it with [`build_on`](crate::RecurrentBuilder::build_on). All ranks make the same calls.
/// An error on one of them is an error on all, and leaves the output and state unmodified. A clone
/// is the same layer, and shares its weights.
///
/// ```
/// use lstm_mpi::{CellWeights, Lstm, Sequences, Split, World};
///
/// let (weights, x) = (vec![0.1; 4 * 8 * 8], vec![1.0; 5 * 2 * 8]);
/// let builder = Lstm::builder(8, 8).weights(CellWeights::new(&weights, &weights));
/// let input = Sequences::time_major(&x, [5, 2, 8])?;
///
/// // Three threads stand in for ranks here. Under `mpirun`, use `World::init()`.
/// let outputs = World::spawn(3, |world| {
///     let lstm = builder.clone().build_on(world, Split::Units)?;
///     lstm.forward(world.is_root().then_some(input))
/// })?;
/// assert_eq!(outputs[0], builder.build()?.forward(input));
/// # Ok::<(), lstm_mpi::Error>(())
/// ```
#[derive(Clone)]
pub struct DistributedRecurrent<'w, C> {
    layer: Rc<RankLayer<'w>>,
    kind: PhantomData<C>,
}

impl<'w, C: CellKind> DistributedRecurrent<'w, C> {
    pub(super) fn new(layer: RankLayer<'w>) -> Self {
        Self { layer: Rc::new(layer), kind: PhantomData }
    }

    /// As [`Recurrent::forward`](crate::Recurrent::forward), for input that starts on the root. The
    /// other ranks pass `None`, and get an empty result. If they pass an input, only its shape is
    /// used, and must be the root's.
    pub fn forward<'a>(&self, input: impl Into<Option<Sequences<'a>>>) -> Result<Vec<f32>> {
        let (layer, input) = (&self.layer, input.into());
        let root_input = input.filter(|_| layer.world.is_root());
        let mut output =
            root_input.map_or(Ok(Vec::new()), |x| allocate_output(&layer.local.descriptor, x));
        let output_slice = output.as_deref_mut().map_err(|error| Error::clone(error));
        layer.run_from_root(Method::Forward, input, None, output_slice)?;
        output
    }

    /// As [`forward`](Self::forward), into the root's `output`. The other ranks' is not used.
    pub fn forward_into<'a>(
        &self,
        input: impl Into<Option<Sequences<'a>>>,
        output: &mut [f32],
    ) -> Result<()> {
        self.layer.run_from_root(Method::ForwardInto, input.into(), None, Ok(output))
    }

    /// As [`Recurrent::forward_with_state`](crate::Recurrent::forward_with_state), with the root's
    /// `state`. The other ranks' is not used.
    pub fn forward_with_state<'a>(
        &self,
        input: impl Into<Option<Sequences<'a>>>,
        state: impl Into<Option<&'a mut State>>,
        output: &mut [f32],
    ) -> Result<()> {
        self.layer.run_from_root(Method::ForwardWithState, input.into(), state.into(), Ok(output))
    }

    /// Runs on data that is already on the ranks, with an optional `state`.
    ///
    /// With [`Split::Batch`], each rank passes its own sequences, any number of them. With the
    /// other splits, all ranks pass the same sequences and state, and all get the whole result.
    pub fn forward_resident<'a>(
        &self,
        input: Sequences<'_>,
        state: impl Into<Option<&'a mut State>>,
        output: &mut [f32],
    ) -> Result<()> {
        self.layer.run_resident(Arguments { input, state: state.into(), output })
    }

    /// A state of zeros for `batch` sequences. This is not a collective call.
    pub fn state(&self, batch: usize) -> Result<State> {
        State::zeroed(&self.layer.local.descriptor, batch)
    }

    /// How the work is divided. It is never [`Split::Auto`].
    pub fn split(&self) -> Split {
        self.layer.split
    }

    /// The feature count of one step of the input.
    pub fn input_size(&self) -> usize {
        self.layer.local.descriptor.settings.input_size
    }

    /// The feature count of one step of the output.
    pub fn output_size(&self) -> usize {
        self.layer.local.descriptor.output_size()
    }

    /// The instruction set that all ranks run on.
    pub fn isa(&self) -> Isa {
        self.layer.local.descriptor.settings.isa
    }

    /// The size of this rank's packed weights, in bytes.
    pub fn packed_bytes(&self) -> usize {
        self.layer.local.count_bytes()
    }
}

impl<C> fmt::Debug for DistributedRecurrent<'_, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let RankLayer { world, split, local, .. } = &*self.layer;
        let mut fields = f.debug_struct("DistributedRecurrent");
        fields.field("world", world).field("split", split).field("layer", local).finish()
    }
}
