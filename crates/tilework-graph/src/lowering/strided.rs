//! Loops over tensors with arbitrary strides, for the types and moves that `tilework-ops` lacks.

use super::emit::Lowering;
use super::view::View;
use crate::program::Kernel;
use bytemuck::Pod;
use tilework_core::Result;
use tilework_ops::MAX_RANK;

/// Calls `$function::<T>(…)` with the unsigned `T` of `$size` bytes.
macro_rules! dispatch_size {
    ($size:expr, $function:ident($($argument:expr),*)) => {
        match $size {
            1 => $function::<u8>($($argument),*),
            4 => $function::<u32>($($argument),*),
            _ => $function::<u64>($($argument),*),
        }
    };
}
pub(super) use dispatch_size;

#[derive(Clone, Copy)]
struct LoopAxis<const N: usize> {
    len: usize,
    strides: [isize; N],
}

/// A loop over the elements of a contiguous output, and over `N` strided inputs.
pub(super) struct StridedLoop<const N: usize> {
    outer_axes: Vec<LoopAxis<N>>,
    inner_axis: LoopAxis<N>,
}

impl<const N: usize> StridedLoop<N> {
    /// `strides` has each input's stride along each axis of `output`.
    pub fn new(output: &View, strides: [&[isize]; N]) -> Self {
        let mut axes: Vec<LoopAxis<N>> = Vec::new();
        for &axis in output.order().iter().filter(|&&axis| output.shape[axis] != 1) {
            let (len, strides) = (output.shape[axis], strides.map(|strides| strides[axis]));
            let merged_strides = strides.map(|stride| stride.wrapping_mul(len as isize));
            match axes.last_mut() {
                Some(outer) if outer.strides == merged_strides => {
                    *outer = LoopAxis { len: outer.len * len, strides };
                }
                _ => axes.push(LoopAxis { len, strides }),
            }
        }
        let inner_axis = axes.pop().unwrap_or(LoopAxis { len: 1, strides: [0; N] });
        Self { outer_axes: axes, inner_axis }
    }

    pub fn inner_strides(&self) -> [isize; N] {
        self.inner_axis.strides
    }

    /// Calls `visit` with each innermost row of `output`, and the inputs' offsets for its start.
    pub fn for_each_row<T>(&self, output: &mut [T], mut visit: impl FnMut(&mut [T], [isize; N])) {
        let (mut index, mut offsets) = ([0; MAX_RANK], [0; N]);
        for row in output.chunks_mut(self.inner_axis.len) {
            visit(row, offsets);
            for (axis, index) in self.outer_axes.iter().zip(&mut index).rev() {
                *index = (*index + 1) % axis.len;
                let step_count = if *index == 0 { 1 - axis.len as isize } else { 1 };
                offsets = std::array::from_fn(|i| offsets[i] + step_count * axis.strides[i]);
                if *index != 0 {
                    break;
                }
            }
        }
    }
}

/// The strides with which `view` is read when it is broadcast to `rank` axes.
pub(super) fn compute_broadcast_strides(view: &View, rank: usize) -> Vec<isize> {
    let strides = view.strides().into_iter().zip(view.shape.iter());
    let strides = strides.map(|(stride, &len)| if len == 1 { 0 } else { stride as isize });
    std::iter::repeat_n(0, rank - view.rank()).chain(strides).collect()
}

impl Lowering {
    /// Fills `output` from `input`'s memory, from element `start` on and with the given `strides`.
    pub(super) fn copy_strided(
        &mut self,
        name: &'static str,
        input: View,
        start: usize,
        strides: &[isize],
        output: View,
    ) -> Result<View> {
        let rows = StridedLoop::new(&output, [strides]);
        let kernel = dispatch_size!(input.data_type.size(), create_copy(name, rows, start));
        self.emit(kernel, &[input], output)
    }
}

fn create_copy<T: Pod>(name: &'static str, rows: StridedLoop<1>, start: usize) -> Kernel {
    Kernel::other(name, move |operands| {
        let (input, [stride]) = (operands.input::<T>(0), rows.inner_strides());
        rows.for_each_row(operands.output(0), |row, [offset]| {
            let first = start.wrapping_add_signed(offset);
            match stride {
                0 => row.fill(input[first]),
                1 => row.copy_from_slice(&input[first..][..row.len()]),
                _ => (0..).zip(row).for_each(|(index, element)| {
                    *element = input[first.wrapping_add_signed(index * stride)];
                }),
            }
        });
        Ok(())
    })
}
