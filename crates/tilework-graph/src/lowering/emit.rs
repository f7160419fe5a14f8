//! Appends steps to a program, or evaluates them if their inputs are constants.

use super::layout::Reordering;
use super::slicing::SliceOrigin;
use super::view::View;
use crate::program::{Access, Kernel, Program, Step, Storage, TensorId, evaluate_kernel};
use crate::tensor::{DataType, Element, Tensor};
use std::collections::HashMap;
use std::sync::Arc;
use tilework_core::{Error, Result};
use tilework_ops::TensorShape;

/// The largest tensor that a plan computes once and keeps. Larger ones are computed in each call.
const MAX_FOLDED_BYTES: usize = 256 << 10;

/// How much may be computed from constants.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FoldLimits {
    pub max_step_bytes: usize,
    pub remaining_bytes: usize,
}

impl FoldLimits {
    /// The limits of one plan.
    pub const PLAN: Self = Self { max_step_bytes: MAX_FOLDED_BYTES, remaining_bytes: 64 << 20 };
    const NONE: Self = Self { max_step_bytes: usize::MAX, remaining_bytes: usize::MAX };
}

pub(crate) struct Lowering {
    pub program: Program,
    pub fold_limits: FoldLimits,
    /// The size of the weights that had to be packed for these shapes.
    pub packed_bytes: usize,
    /// The name of the node that is being lowered.
    pub(super) name: Arc<str>,
    pub(super) memory_limit: usize,
    /// Each tensor is converted to an order or a type once, however many nodes need that.
    pub(super) reorderings: HashMap<Reordering, TensorId>,
    pub(super) casts: HashMap<(TensorId, DataType), TensorId>,
    pub(super) slice_origins: HashMap<TensorId, SliceOrigin>,
    /// The result of each concatenation, by its parts and its row count.
    pub(super) concatenations: HashMap<(Vec<TensorId>, usize), TensorId>,
}

impl Lowering {
    pub fn new(memory_limit: usize, fold_limits: FoldLimits) -> Self {
        Self {
            program: Program::default(),
            fold_limits,
            packed_bytes: 0,
            name: Arc::default(),
            memory_limit,
            reorderings: HashMap::new(),
            casts: HashMap::new(),
            slice_origins: HashMap::new(),
            concatenations: HashMap::new(),
        }
    }

    /// A row-major view of a new tensor in `storage`.
    pub fn declare(
        &mut self,
        data_type: DataType,
        shape: &[usize],
        storage: Storage,
    ) -> Result<View> {
        let shape = TensorShape::new(shape)?;
        let bytes = data_type.count_bytes(&shape)?;
        if matches!(storage, Storage::Arena) && bytes > self.memory_limit {
            let limit = self.memory_limit;
            let reason = format_args!(
                "{data_type} of shape {shape} takes {bytes} bytes, over the memory limit of {limit}"
            );
            return Err(Error::unsupported("output", reason));
        }
        let tensor = self.program.push_tensor(data_type, shape.element_count(), storage);
        Ok(View::new(tensor, data_type, shape))
    }

    /// A tensor for a step to write, with its axes in `order`.
    pub(super) fn declare_output(
        &mut self,
        data_type: DataType,
        shape: &[usize],
        order: &[usize],
    ) -> Result<View> {
        Ok(self.declare(data_type, shape, Storage::Arena)?.relabel(order))
    }

    pub fn declare_constant(&mut self, tensor: impl Into<Arc<Tensor>>) -> Result<View> {
        let tensor = tensor.into();
        self.declare(tensor.data_type(), tensor.shape(), Storage::Constant(Arc::clone(&tensor)))
    }

    pub(super) fn declare_scalar(&mut self, value: impl Element) -> Result<View> {
        self.declare_constant(Tensor::scalar(value))
    }

    /// The elements of `view` in memory order, if it is a constant. Their shape is arbitrary.
    pub fn find_constant(&self, view: &View) -> Option<&Arc<Tensor>> {
        self.program.constant(view.tensor)
    }

    /// The value of a constant that is a single f32.
    pub(super) fn find_scalar(&self, view: &View) -> Option<f32> {
        let values = self.find_constant(view)?.as_slice().ok()?;
        <[f32; 1]>::try_from(values).ok().map(|[value]| value)
    }

    /// The constant `view` as a tensor of its shape and of `data_type`.
    pub fn read_tensor(&mut self, view: View, data_type: DataType) -> Result<Arc<Tensor>> {
        let fold_limits = std::mem::replace(&mut self.fold_limits, FoldLimits::NONE);
        // An earlier conversion may have been too large to evaluate, so none is reused.
        let tensor = self.find_constant(&view).map(Arc::clone).expect("a parameter is a constant");
        let copy = self.declare_constant(tensor).map(|copy| view.with_tensor(copy.tensor));
        let converted = copy
            .and_then(|copy| self.make_row_major(copy))
            .and_then(|copy| self.cast(copy, data_type));
        self.fold_limits = fold_limits;
        let tensor = self.find_constant(&converted?).expect("conversions are evaluated");
        match tensor.shape() == &view.shape[..] {
            true => Ok(Arc::clone(tensor)),
            false => Tensor::from_bytes(data_type, view.shape, tensor.as_bytes()).map(Arc::new),
        }
    }

    /// The elements of the constant `view`, in row-major order.
    pub fn read<T: Element>(&mut self, view: View) -> Result<Vec<T>> {
        Ok(self.read_tensor(view, T::DATA_TYPE)?.as_slice()?.to_vec())
    }

    /// As [`Self::read`]. An omitted input has no elements.
    pub(super) fn read_optional<T: Element>(&mut self, view: Option<View>) -> Result<Vec<T>> {
        view.map_or(Ok(Vec::new()), |view| self.read(view))
    }

    /// The only element of the constant `view`.
    pub fn read_scalar<T: Element>(&mut self, argument: &'static str, view: View) -> Result<T> {
        match view.len() {
            1 => Ok(self.read(view)?[0]),
            _ => Err(Error::shape(argument, "one element", view.shape)),
        }
    }

    /// The elements of the constant `view`, which must not be negative.
    pub(super) fn read_lengths(
        &mut self,
        argument: &'static str,
        view: View,
    ) -> Result<Vec<usize>> {
        let convert = |len: i64| {
            usize::try_from(len).map_err(|_| Error::invalid(argument, "at least 0", len))
        };
        self.read(view)?.into_iter().map(convert).collect()
    }

    /// Adds a step with contiguous operands, and returns `output`.
    pub(super) fn emit(&mut self, kernel: Kernel, inputs: &[View], output: View) -> Result<View> {
        self.emit_step(kernel, inputs.iter().map(View::access).collect(), &[output], None)?;
        Ok(output)
    }

    /// Adds a step, or turns `outputs` into constants. Output 0 may have gaps between rows of
    /// `output_row_len`.
    pub(super) fn emit_step(
        &mut self,
        kernel: Kernel,
        inputs: Vec<Access>,
        outputs: &[View],
        output_row_len: Option<usize>,
    ) -> Result<()> {
        let types = outputs.iter().map(|output| (output.data_type, output.shape));
        let results = if outputs.iter().all(|output| output.len() == 0) {
            types
                .map(|(data_type, shape)| Tensor::zeroed(data_type, shape))
                .collect::<Result<_>>()?
        } else if let Some(constants) =
            self.try_fold(inputs.iter().map(|input| input.tensor), outputs)
        {
            evaluate_kernel(kernel, &constants, &types.collect::<Vec<_>>())?
        } else {
            let mut accesses: Vec<_> = outputs.iter().map(View::access).collect();
            accesses[0].row_len = output_row_len;
            self.push_step(kernel, inputs, accesses, outputs[0].memory_shape());
            return Ok(());
        };
        for (output, result) in outputs.iter().zip(results) {
            self.program.tensors[output.tensor].storage = Storage::Constant(Arc::new(result));
        }
        Ok(())
    }

    /// Adds a step that runs in every call.
    pub(super) fn push_step(
        &mut self,
        kernel: Kernel,
        inputs: Vec<Access>,
        outputs: Vec<Access>,
        shape: TensorShape,
    ) {
        let name = Arc::clone(&self.name);
        self.program.steps.push(Step { name, kernel, inputs, outputs, shape });
    }

    /// Returns the inputs if they are all constants and the limits allow `outputs`, which it charges.
    pub(super) fn try_fold(
        &mut self,
        inputs: impl Iterator<Item = TensorId>,
        outputs: &[View],
    ) -> Option<Vec<Arc<Tensor>>> {
        let constants = inputs.map(|tensor| self.program.constant(tensor).cloned());
        let constants = constants.collect::<Option<_>>()?;
        let sizes = outputs.iter().map(|output| output.len() * output.data_type.size());
        let bytes = Some(sizes.fold(0, usize::saturating_add));
        let bytes = bytes.filter(|&bytes| bytes <= self.fold_limits.max_step_bytes)?;
        self.fold_limits.remaining_bytes = self.fold_limits.remaining_bytes.checked_sub(bytes)?;
        Some(constants)
    }
}
