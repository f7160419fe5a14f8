//! One step on one block.

use super::function::{Binary, Function, MAX_ARITY, Unary};
use super::math;
use crate::copy::fill_run;
use std::mem::MaybeUninit;
use tilework_core::RawMat;
use tilework_core::epilogue::DeferredEpilogue;
use tilework_simd::math::{elu, leaky_relu, ln};
use tilework_simd::{Backend, MAX_LANES, Rounding, Simd, vector_array, with_simd};

/// The number of independent vectors in the inner loop, which hides their latency.
const UNROLL: usize = 4;

/// The values of one argument over a block.
#[derive(Clone, Copy, Debug)]
pub(super) struct Values {
    pub start: *const f32,
    /// The distance between the starts of two rows, in elements.
    pub row_stride: usize,
    /// 1 if a row is consecutive elements, and 0 if it is one value for all elements.
    pub column_stride: usize,
}

impl Values {
    /// Consecutive rows of `row_len` elements.
    #[inline]
    pub fn contiguous(start: *const f32, row_len: usize) -> Self {
        Self { start, row_stride: row_len, column_stride: 1 }
    }

    /// The value at `address` for the whole block.
    #[inline]
    pub fn scalar(address: *const f32) -> Self {
        Self { start: address, row_stride: 0, column_stride: 0 }
    }
}

/// The operands of one step.
#[derive(Clone, Copy, Debug)]
pub(super) struct Block {
    pub arguments: [Values; MAX_ARITY],
    /// Its rows are consecutive.
    pub target: *mut f32,
    pub row_count: usize,
    pub row_len: usize,
    /// Whether the target is written with streaming stores.
    pub is_streaming: bool,
}

impl Block {
    /// Writes `function` of the arguments to the target.
    ///
    /// # Safety
    /// - The rows are writable at `target`, and readable in each argument. They are not empty.
    /// - Each argument is either the target or does not overlap it.
    /// - If `is_streaming`, the target is one row that starts on a cache line, and the thread issues a
    ///   fence before any other access to it.
    #[inline]
    pub unsafe fn apply(&self, backend: Backend, function: &Function) {
        let Function::Activation(activation) = function else {
            // SAFETY: the preconditions are the same.
            return with_simd!(backend, |simd| unsafe { self.apply_arithmetic(simd, function) });
        };
        let Self { arguments: [values, ..], row_count, row_len, .. } = *self;
        let target = RawMat::row_major(self.target, row_count, row_len, row_len);
        let mut source =
            RawMat::row_major(values.start.cast_mut(), row_count, row_len, values.row_stride);
        if values.column_stride == 0 {
            with_simd!(backend, |simd| for row in 0..row_count {
                // SAFETY: the row is one value of the source, and `row_len` elements of the target.
                unsafe { fill_run(simd, *source.at(row, 0), target.at(row, 0), row_len) }
            });
            source = target;
        }
        let epilogue = DeferredEpilogue::from_source(activation, source, target);
        // SAFETY: both matrices have contiguous rows, and the source's are initialised. A streamed
        // target is aligned, and is followed by a fence.
        unsafe { epilogue.streaming(self.is_streaming).apply(backend, 0..row_count) }
    }

    /// # Safety
    /// As for [`apply`](Self::apply).
    #[inline(always)]
    unsafe fn apply_arithmetic<S: Simd>(&self, simd: S, function: &Function) {
        let mut splats = [const { MaybeUninit::uninit() }; MAX_ARITY];
        // Computes `N` vectors at a time, while that many are left in the row. If `N` is 1, the last
        // vector may be partial, and nothing is left.
        macro_rules! map_row {
            ($count:expr, $target:ident..$end:ident, |$($argument:ident),*| $results:expr) => {{
                const N: usize = $count;
                while $target.wrapping_add(if N == 1 { 1 } else { N * S::LANES }) <= $end {
                    let remaining_len = ($end.addr() - $target.addr()) / size_of::<f32>();
                    let lane_count = if N == 1 { remaining_len } else { S::LANES };
                    // SAFETY: the loop condition keeps these lanes within the row. A streamed row is
                    // aligned, and is followed by a fence.
                    unsafe {
                        $(let $argument = $argument.load_and_advance::<S, N>(simd, lane_count);)*
                        let results: [S::Vector; N] = $results;
                        store_vectors(simd, $target, results, lane_count, N > 1 && self.is_streaming);
                    }
                    $target = $target.wrapping_add(N * S::LANES);
                }
            }};
        }
        // Each function has its own loops, so that its constants stay in registers.
        macro_rules! map_groups {
            (|$($argument:ident),*| $results:expr) => {
                for row in 0..self.row_count {
                    let mut arguments = self.arguments.iter().zip(&mut splats);
                    $(let Some((values, splat)) = arguments.next() else { unreachable!() };
                    // SAFETY: the row is one of the block's.
                    let mut $argument = unsafe { values.locate_row(simd, row, splat) };)*
                    let mut target = self.target.wrapping_add(row * self.row_len);
                    let end = target.wrapping_add(self.row_len);
                    map_row!(UNROLL, target..end, |$($argument),*| $results);
                    map_row!(1, target..end, |$($argument),*| $results);
                }
            };
        }
        macro_rules! map_vectors {
            (|$($argument:ident),*| $result:expr) => {
                map_groups!(|$($argument),*| vector_array!(simd, |i| {
                    $(let $argument = $argument[i];)*
                    $result
                }))
            };
        }
        let (zero, one, sign_bit) = (simd.zero(), simd.splat(1.0), simd.splat(-0.0));
        match *function {
            Function::Activation(_) => unreachable!("`apply` runs activations"),
            Function::Unary(function) => match function {
                Unary::Neg => map_vectors!(|x| simd.xor(x, sign_bit)),
                Unary::Abs => map_vectors!(|x| simd.abs(x)),
                Unary::Sqrt => map_vectors!(|x| simd.sqrt(x)),
                Unary::Reciprocal => map_vectors!(|x| simd.div(one, x)),
                Unary::Exp => map_groups!(|x| math::exp(simd, x)),
                Unary::Log => map_groups!(|x| ln(simd, x)),
                Unary::Sin | Unary::Cos => {
                    map_groups!(|x| math::sin_or_cos(simd, x, function == Unary::Cos))
                }
                Unary::Erf => map_groups!(|x| math::erf(simd, x)),
                Unary::Floor => map_vectors!(|x| simd.round(x, Rounding::Down)),
                Unary::Ceil => map_vectors!(|x| simd.round(x, Rounding::Up)),
                Unary::Round => map_vectors!(|x| simd.round(x, Rounding::NearestEven)),
                Unary::Trunc => map_vectors!(|x| simd.round(x, Rounding::TowardZero)),
                Unary::Sign => map_vectors!(|x| {
                    simd.select_less(zero, simd.abs(x), simd.or(one, simd.and(x, sign_bit)), x)
                }),
                Unary::Not => map_vectors!(|x| simd.select_equal(x, zero, one, zero)),
                Unary::IsNan => map_vectors!(|x| simd.select_equal(x, x, zero, one)),
                Unary::Selu { alpha, gamma } => map_groups!(|x| {
                    let unscaled = elu(simd, x, alpha);
                    vector_array!(simd, |i| simd.mul(unscaled[i], simd.splat(gamma)))
                }),
            },
            Function::Binary(function) => match function {
                Binary::Add => map_vectors!(|x, y| simd.add(x, y)),
                Binary::Sub => map_vectors!(|x, y| simd.sub(x, y)),
                Binary::Mul => map_vectors!(|x, y| simd.mul(x, y)),
                Binary::Div => map_vectors!(|x, y| simd.div(x, y)),
                Binary::Pow => map_groups!(|x, y| math::pow(simd, x, y)),
                Binary::Fmod | Binary::Remainder => {
                    let remainder = match function {
                        Binary::Fmod => |x, y| x % y,
                        _ => math::compute_floored_remainder,
                    };
                    map_groups!(|x, y| {
                        math::replace_marked_lanes(simd, x, [sign_bit; N], [x, y], remainder)
                    })
                }
                Binary::Min => map_vectors!(|x, y| simd.min_or_nan(x, y)),
                Binary::Max => map_vectors!(|x, y| simd.max_or_nan(x, y)),
                Binary::Prelu => map_groups!(|x, y| leaky_relu(simd, x, y)),
                Binary::Equal
                | Binary::Less
                | Binary::LessOrEqual
                | Binary::Greater
                | Binary::GreaterOrEqual => {
                    use Binary::{Equal, Greater, GreaterOrEqual, Less, LessOrEqual};
                    let less = splat_truth(simd, matches!(function, Less | LessOrEqual));
                    let greater = splat_truth(simd, matches!(function, Greater | GreaterOrEqual));
                    let equal =
                        splat_truth(simd, matches!(function, Equal | LessOrEqual | GreaterOrEqual));
                    map_vectors!(|x, y| {
                        let result = simd.select_equal(x, y, equal, zero);
                        simd.select_less(x, y, less, simd.select_less(y, x, greater, result))
                    })
                }
                Binary::And | Binary::Or | Binary::Xor => {
                    let if_one = splat_truth(simd, function != Binary::And);
                    let if_both = splat_truth(simd, function != Binary::Xor);
                    map_vectors!(|x, y| {
                        let if_x = simd.select_equal(y, zero, if_one, if_both);
                        simd.select_equal(x, zero, simd.select_equal(y, zero, zero, if_one), if_x)
                    })
                }
            },
            Function::MulAdd => map_vectors!(|x, y, z| simd.mul_add(x, y, z)),
            Function::Select => map_vectors!(|x, y, z| simd.select_equal(x, zero, z, y)),
        }
    }
}

#[inline(always)]
fn splat_truth<S: Simd>(simd: S, is_true: bool) -> S::Vector {
    simd.splat(f32::from(is_true))
}

/// Stores `N` consecutive vectors of up to `lane_count` lanes each.
///
/// # Safety
/// Those lanes are writable. If `is_streaming`, they are whole vectors that meet the preconditions of
/// [`Simd::store_streaming`].
#[inline(always)]
unsafe fn store_vectors<S: Simd, const N: usize>(
    simd: S,
    target: *mut f32,
    vectors: [S::Vector; N],
    lane_count: usize,
    is_streaming: bool,
) {
    // SAFETY: these are the lanes of the precondition.
    unsafe {
        if is_streaming {
            for (i, vector) in vectors.into_iter().enumerate() {
                simd.store_streaming(target.add(i * S::LANES), vector);
            }
        } else {
            for (i, vector) in vectors.into_iter().enumerate() {
                simd.store_up_to(target.add(i * S::LANES), lane_count, vector);
            }
        }
    }
}

/// [`UNROLL`] vectors of one value.
#[repr(align(64))]
struct Splat([f32; UNROLL * MAX_LANES]);

/// The next elements of one argument's row.
struct RowCursor {
    address: *const f32,
    /// The distance to each next element: 1, or 0 for a [`Splat`].
    step: usize,
}

impl Values {
    /// The start of `row`. A broadcast value is repeated in `splat`, so that the inner loops need no
    /// branch for it.
    ///
    /// # Safety
    /// The row is readable.
    #[inline(always)]
    unsafe fn locate_row<S: Simd>(
        &self,
        simd: S,
        row: usize,
        splat: &mut MaybeUninit<Splat>,
    ) -> RowCursor {
        let address = self.start.wrapping_add(row * self.row_stride);
        if self.column_stride == 1 {
            return RowCursor { address, step: 1 };
        }
        // SAFETY: the row is one readable value, and `splat` has space for `UNROLL` vectors.
        unsafe {
            let (vector, splat) =
                (simd.splat(*address), (&raw mut (*splat.as_mut_ptr()).0).cast::<f32>());
            store_vectors(simd, splat, [vector; UNROLL], S::LANES, false);
            RowCursor { address: splat, step: 0 }
        }
    }
}

impl RowCursor {
    /// Loads `N` vectors of up to `lane_count` lanes each.
    ///
    /// # Safety
    /// Those lanes are within the row, and `N` is at most [`UNROLL`].
    #[inline(always)]
    unsafe fn load_and_advance<S: Simd, const N: usize>(
        &mut self,
        simd: S,
        lane_count: usize,
    ) -> [S::Vector; N] {
        let start = self.address;
        self.address = start.wrapping_add(self.step * N * S::LANES);
        // SAFETY: these are the lanes of the precondition.
        vector_array!(simd, |i| unsafe { simd.load_up_to(start.add(i * S::LANES), lane_count) })
    }
}
