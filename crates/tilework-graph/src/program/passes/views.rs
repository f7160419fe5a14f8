//! Removes the copies of concatenations and slices, where the neighbouring kernels can read or write
//! the larger tensor directly.

use crate::program::{Kernel, Program, Rows, Storage, TensorId};

/// The strided views that a tensor could become.
#[derive(Clone, Copy, PartialEq)]
enum Flexibility {
    Any,
    RowLen(usize),
    Contiguous,
}

impl Flexibility {
    /// Adds a use that accepts gaps between rows of `row_len`.
    fn restrict(&mut self, row_len: Option<usize>) {
        *self = match (*self, row_len) {
            (Self::Any, Some(len)) => Self::RowLen(len),
            (Self::RowLen(known), Some(len)) if known == len => *self,
            _ => Self::Contiguous,
        };
    }

    fn accepts(self, rows: Option<Rows>) -> bool {
        rows.is_none_or(|rows| self == Self::Any || self == Self::RowLen(rows.len))
    }
}

/// A copy has a view at one end. The tensor at the other end becomes that view.
pub(super) fn replace_copies_with_views(program: &mut Program) {
    let mut flexibilities = vec![Flexibility::Any; program.tensors.len()];
    program.results.iter().for_each(|&(tensor, _)| flexibilities[tensor].restrict(None));
    for access in program.steps.iter().flat_map(|step| step.accesses()) {
        flexibilities[access.tensor].restrict(access.row_len);
        if let Storage::View { parent, rows, .. } = program.tensors[access.tensor].storage {
            flexibilities[parent].restrict(rows.map(|rows| rows.stride));
        }
    }
    // These are the views from lowering, as opposed to the tensors that this pass turns into views.
    let is_view: Vec<_> =
        (0..program.tensors.len()).map(|id| program.parent(id).is_some()).collect();
    let Program { tensors, steps, .. } = program;
    let mut try_relocate = |tensor: TensorId, view: TensorId| {
        let storage = tensors[view].storage.clone();
        let can_relocate = matches!(tensors[tensor].storage, Storage::Arena)
            && matches!(storage, Storage::View { rows, .. } if flexibilities[tensor].accepts(rows));
        if can_relocate {
            tensors[tensor].storage = storage;
        }
        can_relocate
    };
    steps.retain(|step| {
        let Kernel::Copy { .. } = step.kernel else { return true };
        let (source, target) = (step.inputs[0].tensor, step.outputs[0].tensor);
        !if is_view[target] { try_relocate(source, target) } else { try_relocate(target, source) }
    });
}
