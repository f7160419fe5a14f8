//! The one pass between formats: it dequantises, requantises, adds and quantises.
//!
//! No step is a fused multiply-add, so every instruction set gives the same bits.

mod kernel;
mod matrix;
mod scaling;

pub use matrix::TypedMatrix;
pub use scaling::SumScaling;

use crate::epilogue::ClampRange;
use kernel::Converter;
use scaling::{CHUNK_LEN, RunParameters};
use tilework_simd::{Backend, with_simd};

/// `target = clamp(source + addend)` on real values. An 8-bit target gets
/// `saturate(round(value / scale) + zero_point)`, where ties round to even and NaN counts as 0.
#[derive(Clone, Copy, Debug)]
pub struct Conversion<'a> {
    /// Real or quantised values, or else sums as integers in either 32-bit format.
    pub source: TypedMatrix,
    /// The factor of an f32 source that has no scaling.
    pub source_scale: f32,
    /// If set, the source holds sums. An i32 target gets them before their conversion to f32.
    pub scaling: Option<SumScaling<'a>>,
    /// Real or quantised values to add.
    pub addend: Option<TypedMatrix>,
    /// The limits of the real result.
    pub clamp: Option<ClampRange>,
    /// The output.
    pub target: TypedMatrix,
}

impl Conversion<'_> {
    /// Converts real or quantised values to another format.
    #[inline]
    pub fn new(source: TypedMatrix, target: TypedMatrix) -> Self {
        Self { source, source_scale: 1.0, scaling: None, addend: None, clamp: None, target }
    }

    /// Runs the conversion on the calling thread.
    ///
    /// # Safety
    /// - All matrices have the target's shape. It is writable, and the others are readable.
    /// - Each of the others is either the target or does not overlap it.
    ///
    /// # Panics
    /// If `scaling` has too few channels.
    pub unsafe fn run(&self, backend: Backend) {
        let [row_count, column_count] = self.target.bytes.shape();
        let operands = [self.source, self.addend.unwrap_or(self.source), self.target];
        debug_assert!(
            operands.iter().all(|matrix| matrix.bytes.shape() == [row_count, column_count])
        );
        if row_count == 0 || column_count == 0 {
            return;
        }
        // Short rows are joined, so that they fill whole vectors.
        let is_contiguous = operands.iter().all(TypedMatrix::is_contiguous);
        let Some(scaling) = &self.scaling else {
            let converter = Converter::new(self, &RunParameters::ZERO);
            // SAFETY: the preconditions are the same, and only contiguous rows are joined.
            return unsafe {
                converter.convert(backend, operands, if is_contiguous { row_count } else { 1 })
            };
        };
        let rows_per_run =
            if is_contiguous { (CHUNK_LEN / column_count).clamp(1, row_count) } else { 1 };
        let mut parameters = RunParameters::ZERO;
        for first in (0..column_count).step_by(CHUNK_LEN) {
            let columns = first..column_count.min(first + CHUNK_LEN);
            with_simd!(backend, |_simd| parameters.evaluate(
                scaling,
                columns.clone(),
                rows_per_run
            ));
            let operands = operands.map(|matrix| matrix.block(0..row_count, columns.clone()));
            // SAFETY: these are the same columns of every matrix, and the parameters cover a run of them.
            unsafe { Converter::new(self, &parameters).convert(backend, operands, rows_per_run) };
        }
    }
}
