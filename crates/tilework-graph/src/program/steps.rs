//! Steps, and the tensors that they read and write.

use super::kernel::Kernel;
use crate::tensor::{DataType, Tensor};
use std::sync::Arc;
use tilework_ops::TensorShape;

/// An index into [`Program::tensors`].
pub(crate) type TensorId = usize;

/// A flat tensor. Each step has its own idea of the shape, so reshaping is free.
#[derive(Debug)]
pub(crate) struct TensorInfo {
    pub data_type: DataType,
    pub len: usize,
    pub storage: Storage,
}

#[derive(Clone, Debug)]
pub(crate) enum Storage {
    Arena,
    Constant(Arc<Tensor>),
    /// The call's input with this index.
    Input(usize),
    /// The result of an earlier segment with this index.
    Carried(usize),
    /// Part of `parent` from element `offset` on. Without `rows` it is contiguous.
    View {
        parent: TensorId,
        offset: usize,
        rows: Option<Rows>,
    },
}

/// A range of the columns of a matrix, such as some of the channels of an NHWC tensor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Rows {
    pub len: usize,
    pub stride: usize,
}

/// A step's use of a tensor.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Access {
    pub tensor: TensorId,
    /// The length of the rows between which the kernel accepts gaps, if it accepts any.
    pub row_len: Option<usize>,
}

impl Access {
    pub fn contiguous(tensor: TensorId) -> Self {
        Self { tensor, row_len: None }
    }
}

pub(crate) struct Step {
    /// The name of the node that it was lowered from.
    pub name: Arc<str>,
    pub kernel: Kernel,
    pub inputs: Vec<Access>,
    pub outputs: Vec<Access>,
    /// The shape of output 0, with the axes in memory order.
    pub shape: TensorShape,
}

impl Step {
    pub fn accesses(&self) -> impl Iterator<Item = &Access> {
        self.inputs.iter().chain(&self.outputs)
    }
}

/// Each element of each tensor is written by one step, before any step reads it.
#[derive(Default)]
pub(crate) struct Program {
    pub tensors: Vec<TensorInfo>,
    pub steps: Vec<Step>,
    /// The tensors that are read after the last step, with their shapes.
    pub results: Vec<(TensorId, TensorShape)>,
}

impl Program {
    pub fn push_tensor(&mut self, data_type: DataType, len: usize, storage: Storage) -> TensorId {
        self.tensors.push(TensorInfo { data_type, len, storage });
        self.tensors.len() - 1
    }

    pub fn constant(&self, tensor: TensorId) -> Option<&Arc<Tensor>> {
        match &self.tensors[tensor].storage {
            Storage::Constant(constant) => Some(constant),
            _ => None,
        }
    }

    pub fn parent(&self, tensor: TensorId) -> Option<TensorId> {
        match self.tensors[tensor].storage {
            Storage::View { parent, .. } => Some(parent),
            _ => None,
        }
    }

    /// For each tensor, the number of results and step inputs that read it or a direct view of it.
    pub fn count_reads(&self) -> Vec<usize> {
        let mut read_counts = vec![0; self.tensors.len()];
        let inputs = self.steps.iter().flat_map(|step| &step.inputs).map(|input| input.tensor);
        for tensor in inputs.chain(self.results.iter().map(|result| result.0)) {
            read_counts[self.parent(tensor).unwrap_or(tensor)] += 1;
        }
        read_counts
    }
}
