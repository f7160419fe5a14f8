//! Calls of packed recurrent layers.

use super::emit::Lowering;
use super::view::View;
use crate::layers::RecurrentLayer;
use crate::program::{Kernel, Operands};
use crate::tensor::DataType;
use lstm_mpi::{Sequences, State};
use std::sync::{Arc, Mutex, PoisonError};
use tilework_core::memory::try_zeroed_vec;
use tilework_core::{Error, Result};

/// The buffers of one call. A kernel keeps one for each thread that has called it at the same time.
struct CallBuffers {
    state: State,
    lengths: Vec<usize>,
}

struct RecurrentKernel {
    layer: Arc<dyn RecurrentLayer>,
    input_shape: [usize; 3],
    batch: usize,
    /// The input indices of the lengths, the initial h and the initial c.
    optional_inputs: [Option<usize>; 3],
    output_count: usize,
    buffers: Mutex<Vec<CallBuffers>>,
}

impl Lowering {
    /// `optional_inputs` are the lengths, the initial h and the initial c.
    pub(super) fn run_recurrent(
        &mut self,
        x: View,
        optional_inputs: [Option<View>; 3],
        layer: Arc<dyn RecurrentLayer>,
        output_count: usize,
    ) -> Result<Vec<View>> {
        let (directions, hidden) = (layer.direction_count(), layer.hidden_size());
        let input_shape = <[usize; 3]>::try_from(&x.shape[..])
            .ok()
            .filter(|shape| shape[2] == layer.input_size());
        let error = || {
            Error::shape(
                "input",
                format_args!("3 axes and {} features", layer.input_size()),
                x.shape,
            )
        };
        let input_shape @ [outer, inner, _] = input_shape.ok_or_else(error)?;
        let (batch, state_shape) = match layer.is_batch_first() {
            true => (outer, [outer, directions, hidden]),
            false => (inner, [directions, inner, hidden]),
        };
        let mut inputs = vec![self.make_row_major(x)?.access()];
        let mut indices = [None; 3];
        let expectations =
            [("lengths", &[batch][..]), ("initial_h", &state_shape), ("initial_c", &state_shape)];
        for ((input, index), (argument, shape)) in
            optional_inputs.into_iter().zip(&mut indices).zip(expectations)
        {
            let Some(input) = input else { continue };
            if input.shape[..] != *shape {
                return Err(Error::shape(argument, format_args!("{shape:?}"), input.shape));
            }
            *index = Some(inputs.len());
            inputs.push(self.widen_row_major(input)?.access());
        }
        let mut outputs =
            vec![self.declare_output(DataType::F32, &[outer, inner, directions, hidden], &[])?];
        for _ in 1..output_count {
            outputs.push(self.declare_output(DataType::F32, &state_shape, &[])?);
        }
        let y = if layer.is_batch_first() {
            outputs[0]
        } else {
            outputs[0].transpose(&[0, 2, 1, 3])?
        };
        let kernel = RecurrentKernel {
            layer,
            input_shape,
            batch,
            optional_inputs: indices,
            output_count,
            buffers: Mutex::default(),
        };
        self.emit_step(
            Kernel::other("Recurrent", move |operands| kernel.run(operands)),
            inputs,
            &outputs,
            None,
        )?;
        outputs[0] = y;
        Ok(outputs)
    }
}

impl RecurrentKernel {
    fn run(&self, operands: &Operands<'_>) -> Result<()> {
        let lock_buffers = || self.buffers.lock().unwrap_or_else(PoisonError::into_inner);
        let available = lock_buffers().pop();
        let mut buffers = match available {
            Some(buffers) => buffers,
            None => CallBuffers {
                state: self.layer.create_state(self.batch)?,
                lengths: try_zeroed_vec("lengths", self.batch)?,
            },
        };
        let result = self.run_with_buffers(operands, &mut buffers);
        lock_buffers().push(buffers);
        result
    }

    fn run_with_buffers(
        &self,
        operands: &Operands<'_>,
        CallBuffers { state, lengths }: &mut CallBuffers,
    ) -> Result<()> {
        let view_input = if self.layer.is_batch_first() {
            Sequences::batch_first
        } else {
            Sequences::time_major
        };
        let mut input = view_input(operands.input(0), self.input_shape)?;
        let [lengths_index, h_index, c_index] = self.optional_inputs;
        if let Some(index) = lengths_index {
            for (len, &value) in lengths.iter_mut().zip(operands.input::<i64>(index)) {
                *len = usize::try_from(value)
                    .map_err(|_| Error::invalid("lengths", "at least 0", value))?;
            }
            input = input.lengths(lengths)?;
        }
        state.reset();
        if let Some(index) = h_index {
            state.h_mut().copy_from_slice(operands.input(index));
        }
        if let Some(index) = c_index.filter(|_| !state.c().is_empty()) {
            state.c_mut().copy_from_slice(operands.input(index));
        }
        self.layer.run(input, state, operands.output(0))?;
        for (index, values) in (1..self.output_count).zip([state.h(), state.c()]) {
            operands.output(index).copy_from_slice(values);
        }
        Ok(())
    }
}
