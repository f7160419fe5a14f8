//! The stage that drivers apply to a block in cache.

use super::block::OutputBlock;
use super::fused::ClampRange;
use crate::{Activation, RawMat, ResolvedResidual};
use std::ops::Range;
use tilework_simd::{Backend, Simd, math, vector_array, with_simd};

/// `output = activation(source + before) + after`, where the source is the output by default.
#[derive(Clone, Copy, Debug)]
pub struct DeferredEpilogue<'a> {
    activation: &'a Activation,
    source: RawMat,
    output: RawMat,
    before: Option<RawMat>,
    after: Option<RawMat>,
    first_channel: usize,
    is_streaming: bool,
}

/// One contiguous run of each operand.
#[derive(Clone, Copy)]
struct RowOperands {
    source: *mut f32,
    output: *mut f32,
    before: Option<*mut f32>,
    after: Option<*mut f32>,
    len: usize,
}

impl<'a> DeferredEpilogue<'a> {
    /// Applies all of `activation` and the block's residual, which does not alias its output.
    #[inline]
    pub fn new(activation: &'a Activation, block: OutputBlock) -> Self {
        let OutputBlock { output, residual, first_column, .. } = block;
        debug_assert!(residual.is_none_or(|residual| !residual.is_output));
        let (before, after) = ResolvedResidual::split(residual);
        Self {
            activation,
            source: output,
            output,
            before,
            after,
            first_channel: first_column,
            is_streaming: false,
        }
    }

    /// Applies only `activation`. `source` has the shape of `output`, and is either the same matrix
    /// or does not overlap it.
    #[inline]
    pub fn from_source(activation: &'a Activation, source: RawMat, output: RawMat) -> Self {
        debug_assert_eq!(source.shape(), output.shape());
        Self {
            activation,
            source,
            output,
            before: None,
            after: None,
            first_channel: 0,
            is_streaming: false,
        }
    }

    /// Sets the channel of column 0, which indexes PReLU slopes.
    #[inline]
    pub fn at_channel(self, first_channel: usize) -> Self {
        Self { first_channel, ..self }
    }

    /// Sets whether it writes with [streaming stores](Simd::store_streaming).
    ///
    /// # Safety
    /// If `is_streaming`, each row of the output starts on a cache line, and after
    /// [`apply`](Self::apply) the thread issues a fence before any other access to the output.
    #[inline]
    pub unsafe fn streaming(self, is_streaming: bool) -> Self {
        Self { is_streaming, ..self }
    }

    /// Whether it changes nothing.
    #[inline]
    pub fn is_identity(&self) -> bool {
        matches!((self.activation, self.before, self.after), (Activation::Identity, None, None))
            && self.source.start == self.output.start
    }

    /// Applies the stage to some `rows` of the block.
    ///
    /// # Safety
    /// Those rows are contiguous and writable in the output, and are contiguous, initialised and
    /// readable in the source and the residual.
    ///
    /// # Panics
    /// If a PReLU has too few slopes.
    #[inline]
    pub unsafe fn apply(&self, backend: Backend, rows: Range<usize>) {
        if !self.is_identity() {
            // SAFETY: the preconditions are the same.
            unsafe { self.apply_to_rows(backend, rows) }
        }
    }

    /// # Safety
    /// As for [`apply`](Self::apply).
    unsafe fn apply_to_rows(&self, backend: Backend, mut rows: Range<usize>) {
        let operands = [Some(self.source), Some(self.output), self.before, self.after];
        debug_assert!(operands.iter().flatten().all(|matrix| matrix.has_contiguous_rows()));
        let mut len = self.output.column_count;
        // Adjacent rows are one run, unless the activation depends on the column.
        if operands.iter().flatten().all(|matrix| matrix.row_stride == len as isize)
            && !matches!(self.activation, Activation::Prelu { .. })
        {
            (len, rows) = (len * rows.len(), rows.start..rows.start + 1);
        }
        with_simd!(backend, |simd| for row in rows {
            let operands = RowOperands {
                source: self.source.at(row, 0),
                output: self.output.at(row, 0),
                before: self.before.map(|matrix| matrix.at(row, 0)),
                after: self.after.map(|matrix| matrix.at(row, 0)),
                len,
            };
            // SAFETY: the run is one of the rows, or all of them if they are adjacent.
            unsafe {
                let tail_start = self.apply_to_run::<_, 4>(simd, operands, 0);
                self.apply_to_run::<_, 1>(simd, operands, tail_start);
            }
        })
    }

    /// Processes a run from `column` on, `N` vectors at a time. Returns the first column that is
    /// left: if `N` is 1, the last vector may be partial and none is left.
    ///
    /// # Safety
    /// `row.len` elements are writable in the output, and readable in every operand.
    #[inline(always)]
    unsafe fn apply_to_run<S: Simd, const N: usize>(
        &self,
        simd: S,
        row: RowOperands,
        mut column: usize,
    ) -> usize {
        let is_streaming = N > 1 && self.is_streaming;
        // Each activation has its own loop, so that its constants stay in registers.
        macro_rules! apply_loop {
            (|$x:ident| $activated:expr) => {
                while column + if N == 1 { 1 } else { N * S::LANES } <= row.len {
                    let lane_count = if N == 1 { row.len - column } else { S::LANES };
                    let at = |start: *mut f32, i: usize| start.wrapping_add(column + i * S::LANES);
                    // SAFETY: the loop condition keeps these lanes below `row.len`. A streamed row is
                    // aligned, and `column` is a multiple of the lane count.
                    unsafe {
                        let mut $x =
                            vector_array!(simd, |i| simd.load_up_to(at(row.source, i), lane_count));
                        if let Some(before) = row.before {
                            $x = vector_array!(simd, |i| {
                                simd.add($x[i], simd.load_up_to(at(before, i), lane_count))
                            });
                        }
                        let mut y = $activated;
                        if let Some(after) = row.after {
                            y = vector_array!(simd, |i| {
                                simd.add(y[i], simd.load_up_to(at(after, i), lane_count))
                            });
                        }
                        if is_streaming {
                            for i in 0..N {
                                simd.store_streaming(at(row.output, i), y[i]);
                            }
                        } else {
                            for i in 0..N {
                                simd.store_up_to(at(row.output, i), lane_count, y[i]);
                            }
                        }
                    }
                    column += N * S::LANES;
                }
            };
        }
        match self.activation {
            Activation::Identity | Activation::Relu | Activation::Clamp { .. } => {
                let ClampRange { min, max } =
                    ClampRange::of(self.activation).unwrap_or(ClampRange::UNBOUNDED);
                apply_loop!(|x| vector_array!(simd, |i| simd.clamp(x[i], min, max)))
            }
            &Activation::LeakyRelu { slope } => {
                apply_loop!(|x| math::leaky_relu(simd, x, [simd.splat(slope); N]))
            }
            Activation::Prelu { slopes } => apply_loop!(|x| {
                let slopes = &slopes[self.first_channel + column..];
                math::leaky_relu(
                    simd,
                    x,
                    vector_array!(simd, |i| simd.read(&slopes[i * S::LANES..])),
                )
            }),
            Activation::Sigmoid => apply_loop!(|x| math::sigmoid(simd, x)),
            Activation::Tanh => apply_loop!(|x| math::tanh(simd, x)),
            Activation::Silu => apply_loop!(|x| math::silu(simd, x)),
            Activation::Gelu => apply_loop!(|x| math::gelu(simd, x)),
            Activation::HardSwish => apply_loop!(|x| vector_array!(simd, |i| {
                let ramp = simd.clamp(simd.add(x[i], simd.splat(3.0)), 0.0, 6.0);
                simd.mul(x[i], simd.mul(ramp, simd.splat(1.0 / 6.0)))
            })),
            &Activation::HardSigmoid { alpha, beta } => {
                apply_loop!(|x| math::hard_sigmoid(simd, x, alpha, beta))
            }
            Activation::GeluTanh => apply_loop!(|x| math::gelu_tanh(simd, x)),
            &Activation::Elu { alpha } => apply_loop!(|x| math::elu(simd, x, alpha)),
            Activation::Softplus => apply_loop!(|x| math::softplus(simd, x)),
            Activation::Mish => apply_loop!(|x| math::mish(simd, x)),
        }
        column
    }
}
