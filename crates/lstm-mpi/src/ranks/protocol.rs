//! The validation and the transfers around one rank's computation.

use std::cell::RefCell;
use std::fmt::Debug;
use std::ops::Range;

use cluster::endpoint::{CallDescriptor, LayerId};
use cluster::{Setting, World};
use tilework_core::memory::try_zeroed_vec;
use tilework_core::{Error, Result};

use super::allgather::ColumnAllgather;
use super::packet::{CallShape, LocalOperands, PacketLayout, TransferBuffer};
use super::split::Split;
use crate::packed::PackedLayer;
use crate::run::{Arguments, PreparedCall, validate_arguments};
use crate::sequences::Sequences;
use crate::state::State;

/// The calls whose data starts and ends on the root match each other.
const ROOT_PROTOCOL: &str = "DistributedRecurrent::forward";

/// The collective methods of a distributed layer.
#[derive(Clone, Copy)]
pub(super) enum Method {
    Forward,
    ForwardInto,
    ForwardWithState,
    ForwardResident,
}

/// In the order of [`Method`].
const METHOD_NAMES: [&str; 4] =
    ["forward", "forward_into", "forward_with_state", "forward_resident"];

/// One rank's part of a distributed layer.
pub(super) struct RankLayer<'w> {
    pub world: &'w World,
    id: LayerId,
    pub split: Split,
    /// This rank's shard, or with `Split::Batch` the whole layer.
    pub local: PackedLayer,
    /// Each [`Method`] as the user writes it, for error messages.
    call_names: [String; METHOD_NAMES.len()],
    /// Receives this rank's input packet. It only grows.
    receive_buffer: RefCell<Vec<f32>>,
}

impl<'w> RankLayer<'w> {
    /// All ranks must create their layers in the same order.
    pub fn new(world: &'w World, split: Split, local: PackedLayer) -> Self {
        let layer_name = local.descriptor.cell.layer_name();
        let call_names = METHOD_NAMES.map(|method| format!("Distributed{layer_name}::{method}"));
        let id = world.endpoint().allocate_layer_id();
        Self { world, id, split, local, call_names, receive_buffer: RefCell::default() }
    }

    fn get_call_name(&self, method: Method) -> &str {
        &self.call_names[method as usize]
    }

    pub fn run_resident(&self, arguments: Arguments<'_>) -> Result<()> {
        let shape = (arguments.input.shape, arguments.input.lengths, arguments.state.is_some());
        let shape: &dyn Debug = if self.split == Split::Batch { &() } else { &shape };
        let settings: [Setting<'_>; _] =
            [("split", &self.split), ("layer", &self.id), ("shape, lengths and state", shape)];
        let call = CallDescriptor::new(self.get_call_name(Method::ForwardResident), &settings);
        self.run_local(call, Ok(arguments))
    }

    /// `output` is an error if the root could not allocate it.
    pub fn run_from_root(
        &self,
        method: Method,
        input: Option<Sequences<'_>>,
        state: Option<&mut State>,
        output: Result<&mut [f32]>,
    ) -> Result<()> {
        let (endpoint, is_root) = (self.world.endpoint(), self.world.is_root());
        let settings: [Setting<'_>; _] = [("split", &self.split), ("layer", &self.id)];
        let call = CallDescriptor {
            name: self.get_call_name(method),
            protocol: ROOT_PROTOCOL,
            settings: &settings,
        };
        let mut state = state.filter(|_| is_root);
        if let (Some(input), 1) = (input, self.world.ranks()) {
            return self.run_local(call, output.map(|output| Arguments { input, state, output }));
        }

        let root_shape = input.filter(|_| is_root).map(|x| CallShape::new(x, state.as_deref()));
        let dimensions = CallShape::list_dimensions(input, root_shape);
        let prepared = output.and_then(|output| {
            let packets = is_root.then(|| self.pack_root_input(input, state.as_deref(), output));
            Ok((packets.transpose()?, output))
        });
        let ((mut root_packets, output), dimensions) =
            endpoint.validate_with_shape(call, dimensions, prepared)?;
        let shape = CallShape::from_dimensions(dimensions);
        let batch = shape.batch.batch_size;
        if batch == 0 || shape.batch.step_count == 0 {
            return Ok(());
        }

        let layout = PacketLayout::new(&self.local.descriptor, shape);
        let root_packets =
            root_packets.as_mut().map(TransferBuffer::as_mut_slice).unwrap_or_default();
        let mut output_packet = self.scatter_and_run(call, &layout, batch, root_packets)?;
        let mut output_packets = &*output_packet.as_mut_slice();
        if self.split == Split::Batch {
            let parts = self.world.partition(batch).scaled(layout.output_sample_len())?;
            endpoint.gather(&|rank| parts.range(rank), output_packets, root_packets)?;
            output_packets = root_packets;
        }
        if is_root {
            for samples in self.list_packet_samples(batch) {
                layout.unpack_output(&mut output_packets, &samples, state.as_deref_mut(), output);
            }
        }
        Ok(())
    }

    /// The sequences of each packet: one packet for each rank, or one that all ranks receive.
    fn list_packet_samples(&self, batch: usize) -> impl Iterator<Item = Range<usize>> {
        let packet_count = if self.split == Split::Batch { self.world.ranks() } else { 1 };
        (0..packet_count).map(move |rank| self.get_rank_samples(batch, rank))
    }

    fn get_rank_samples(&self, batch: usize, rank: usize) -> Range<usize> {
        if self.split == Split::Batch { self.world.partition(batch).range(rank) } else { 0..batch }
    }

    /// Checks the root's arguments and returns its input packets, in a buffer that is long enough
    /// to gather the output packets too.
    fn pack_root_input(
        &self,
        input: Option<Sequences<'_>>,
        state: Option<&State>,
        output: &[f32],
    ) -> Result<TransferBuffer> {
        let input =
            input.ok_or_else(|| Error::invalid("input", "sequences on the root", "None"))?;
        validate_arguments(&self.local.descriptor, input, state, output)?;
        if output.is_empty() {
            return TransferBuffer::acquire("input", &[0]);
        }
        let layout = PacketLayout::new(&self.local.descriptor, CallShape::new(input, state));
        self.grow_receive_buffer(&layout, input.batch())?;
        let gathered_len = if self.split == Split::Batch { layout.output_sample_len() } else { 0 };
        let sample_len = layout.input_sample_len().max(gathered_len);
        let mut packets = TransferBuffer::acquire("input", &[input.batch(), sample_len])?;
        let mut unwritten = packets.as_mut_slice();
        for samples in self.list_packet_samples(input.batch()) {
            layout.pack_input(input, state, &samples, &mut unwritten);
        }
        Ok(packets)
    }

    /// Returns the length of this rank's input packet, which the buffer then holds.
    fn grow_receive_buffer(&self, layout: &PacketLayout<'_>, batch: usize) -> Result<usize> {
        let len = self.get_rank_samples(batch, self.world.rank()).len() * layout.input_sample_len();
        let mut buffer = self.receive_buffer.borrow_mut();
        if buffer.len() < len {
            *buffer = try_zeroed_vec("input", len)?;
        }
        Ok(len)
    }

    /// Distributes the root's input packets, runs this rank's, and returns its output packet.
    fn scatter_and_run(
        &self,
        call: CallDescriptor<'_>,
        layout: &PacketLayout<'_>,
        batch: usize,
        root_packets: &[f32],
    ) -> Result<TransferBuffer> {
        let (endpoint, sample_len) = (self.world.endpoint(), layout.input_sample_len());
        // The root's buffer has grown before the validation round, so only another rank's can fail.
        let packet_len = self.grow_receive_buffer(layout, batch);
        let mut buffer = self.receive_buffer.borrow_mut();
        let mut packet = packet_len.map(|len| &mut buffer[..len]);
        let parts = self.world.partition(batch).scaled(sample_len)?;
        match (&mut packet, self.split) {
            (Ok(packet), Split::Batch) => {
                endpoint.scatter(&|rank| parts.range(rank), root_packets, packet)
            }
            (Err(_), Split::Batch) => endpoint.discard_scatter::<f32>(&|rank| parts.range(rank)),
            (Ok(packet), _) => {
                if self.world.is_root() {
                    packet.copy_from_slice(root_packets);
                }
                endpoint.broadcast(packet)
            }
            (Err(_), _) => endpoint.discard_broadcast::<f32>(parts.total()),
        }?;

        let local_batch = self.get_rank_samples(batch, self.world.rank()).len();
        let mut operands = packet.and_then(|packet| layout.unpack_input(packet, local_batch));
        let arguments = operands.as_mut().map(LocalOperands::as_arguments);
        self.run_local(call, arguments.map_err(|error| error.clone()))?;
        Ok(operands?.into_output_packet())
    }

    /// Prepares this rank's computation, validates `call`, and computes. Nothing can fail on one
    /// rank alone after the validation, so none follows the computation.
    fn run_local(&self, call: CallDescriptor<'_>, arguments: Result<Arguments<'_>>) -> Result<()> {
        let prepared = arguments.and_then(|arguments| {
            let batch_size = arguments.input.batch();
            let computation = PreparedCall::new(&self.local, arguments)?;
            let create_allgather = |_| ColumnAllgather::new(self.world, &self.local, batch_size);
            Ok((computation, self.local.layout.axis.map(create_allgather).transpose()?))
        });
        let (computation, allgather) = self.world.endpoint().validate(call, prepared)?;
        let Some(mut allgather) = allgather else {
            computation.run(None);
            return Ok(());
        };
        let mut result = Ok(());
        computation.run(Some(&mut |rows, block_width| {
            if result.is_ok() {
                result = allgather.run(rows, block_width);
            }
        }));
        result
    }
}
