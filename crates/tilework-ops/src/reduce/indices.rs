//! Argmax and argmin: a reduction finds the extreme values, and a search finds their indices.

use super::kernel::{Reduction, ReductionInput, ReductionKernel};
use super::selection::{AxisSelection, define_selection_setters};
use crate::operator::{Operator, define_forward_methods, define_setters};
use crate::shape::TensorShape;
use crate::tasks::split_into_blocks;
use crate::tensor::RawTensor;
use tilework_core::{Error, Result};
use tilework_simd::{Backend, Isa, Simd, vector_array, with_simd};

/// The number of rows that are searched together, which amortises loading and storing the results.
const BAND_ROWS: usize = 8;

/// The most terms, so that an index fits a lane.
const MAX_TERM_COUNT: usize = u32::MAX as usize;

/// The value whose index an [`ArgReduce`] finds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extremum {
    /// Argmax.
    Max,
    /// Argmin.
    Min,
}

/// The index of the largest or smallest value over any set of axes.
///
/// With several axes it is the row-major index among them. As in PyTorch, a NaN counts as the
/// extreme value.
#[derive(Clone, Debug)]
pub struct ArgReduce {
    backend: Backend,
    extremum: Extremum,
    selection: AxisSelection,
    selects_last: bool,
}

/// The settings of an [`ArgReduce`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ArgReduceBuilder {
    extremum: Extremum,
    selection: AxisSelection,
    select_last_index: bool,
    isa: Isa,
}

impl ArgReduce {
    /// Starts a search over all axes.
    pub fn builder(extremum: Extremum) -> ArgReduceBuilder {
        let selection = AxisSelection::default();
        ArgReduceBuilder { extremum, selection, select_last_index: false, isa: Isa::best() }
    }
}

impl ArgReduceBuilder {
    define_selection_setters!();
    define_setters! {
        /// Sets whether a tie gives the last of its indices. By default it gives the first.
        select_last_index: bool,
    }

    /// Validates the settings.
    pub fn build(self) -> Result<ArgReduce> {
        let Self { extremum, selection, select_last_index: selects_last, isa } = self;
        Ok(ArgReduce { backend: Backend::new(isa)?, extremum, selection, selects_last })
    }
}

impl Operator for ArgReduce {
    type Element = i64;

    fn infer_shape(&self, input: &TensorShape) -> Result<TensorShape> {
        let output = self.selection.infer_shape(input)?;
        match input.element_count().checked_div(output.element_count()) {
            None | Some(1..=MAX_TERM_COUNT) => Ok(output),
            Some(_) => {
                let expected = format_args!("1 to {MAX_TERM_COUNT} elements on the reduced axes");
                Err(Error::shape("input", expected, input))
            }
        }
    }

    unsafe fn run(&self, input: RawTensor<'_>, output: RawTensor<'_, i64>) -> Result<()> {
        let input = ReductionInput::new(self.backend, input, &self.selection)?;
        let kernel = ReductionKernel::new(match self.extremum {
            Extremum::Max => Reduction::Max,
            Extremum::Min => Reduction::Min,
        });
        // SAFETY: the input is readable, and the tiles partition the output.
        unsafe {
            input.run(kernel, &|first_output, extremes| {
                let search =
                    Search { input: &input, first_output, selects_last: self.selects_last };
                with_simd!(self.backend, |simd| match input.has_contiguous_terms() {
                    true => search.search_runs(simd, extremes),
                    false => search.search_columns(simd, extremes),
                });
                for (i, index) in extremes.iter().enumerate() {
                    output.start.at(first_output + i).write(index.to_bits().into());
                }
            })
        }
    }
}

define_forward_methods!(ArgReduce => i64);

/// The search for one tile. It replaces each extreme value with the bits of its index.
#[derive(Clone, Copy)]
struct Search<'a> {
    input: &'a ReductionInput,
    first_output: usize,
    selects_last: bool,
}

/// `if_match` in the lanes where `x` is `extreme` or NaN, and `otherwise` elsewhere.
#[inline(always)]
fn select_match<S: Simd>(
    simd: S,
    x: S::Vector,
    extreme: S::Vector,
    if_match: S::Vector,
    otherwise: S::Vector,
) -> S::Vector {
    simd.select_equal(x, x, simd.select_equal(x, extreme, if_match, otherwise), if_match)
}

impl Search<'_> {
    /// # Safety
    /// The terms are contiguous, and those of the tile's outputs are readable.
    #[inline(always)]
    unsafe fn search_runs<S: Simd>(self, simd: S, extremes: &mut [f32]) {
        let ReductionInput { start, output_axes, term_axes, .. } = self.input;
        let run_len = term_axes.innermost().len;
        let run_count = term_axes.index_count() / run_len;
        let mut output_offsets = output_axes.list_offsets(self.first_output);
        for extreme in extremes {
            let start = start.skip(output_offsets.take_next());
            for step in 0..run_count {
                let first_term =
                    if self.selects_last { run_count - 1 - step } else { step } * run_len;
                let first = start.at(term_axes.compute_offset(first_term));
                // SAFETY: this is one run of the output's terms.
                let values = unsafe { std::slice::from_raw_parts(first, run_len) };
                if let Some(index) = self.find_match(simd, values, simd.splat(*extreme)) {
                    *extreme = f32::from_bits((first_term + index) as u32);
                    break;
                }
            }
        }
    }

    /// The first or last index in `values` of `extreme` or of a NaN.
    #[inline(always)]
    fn find_match<S: Simd>(self, simd: S, values: &[f32], extreme: S::Vector) -> Option<usize> {
        /// The number of elements whose matches are collected in one mask.
        const GROUP_LEN: usize = u32::BITS as usize;
        let group_count = values.len().div_ceil(GROUP_LEN);
        for step in 0..group_count {
            let first = if self.selects_last { group_count - 1 - step } else { step } * GROUP_LEN;
            let mask = match values[first..].first_chunk::<GROUP_LEN>() {
                Some(group) => compute_match_mask(simd, group, extreme),
                None => {
                    let valid_lanes = (1 << (values.len() - first)) - 1;
                    compute_match_mask(simd, &values[first..], extreme) & valid_lanes
                }
            };
            if mask != 0 {
                let bit = if self.selects_last { mask.ilog2() } else { mask.trailing_zeros() };
                return Some(first + bit as usize);
            }
        }
        None
    }

    /// # Safety
    /// The tile's outputs are adjacent in the input, and their terms are readable.
    #[inline(always)]
    unsafe fn search_columns<S: Simd>(self, simd: S, extremes: &mut [f32]) {
        /// The number of columns that are searched together, whose indices are on the stack.
        const STRIP_COLUMNS: usize = 1024;
        let ReductionInput { start, output_axes, term_axes, .. } = self.input;
        let start = start.skip(output_axes.compute_offset(self.first_output));
        let term_count = term_axes.index_count();
        for columns in split_into_blocks(0..extremes.len(), STRIP_COLUMNS) {
            let (mut indices, extremes) = ([0.0; STRIP_COLUMNS], &mut extremes[columns.clone()]);
            // A later match overwrites an earlier one.
            for steps in split_into_blocks(0..term_count, BAND_ROWS) {
                let mut rows = [TermRow { start: start.at(0), index_bits: 0.0 }; BAND_ROWS];
                let rows = &mut rows[..steps.len()];
                for (row, step) in rows.iter_mut().zip(steps) {
                    let term = if self.selects_last { step } else { term_count - 1 - step };
                    let start = start.at(term_axes.compute_offset(term) + columns.start);
                    *row = TermRow { start, index_bits: f32::from_bits(term as u32) };
                }
                // SAFETY: each row is one term of each of the strip's outputs.
                unsafe {
                    let tail_start = search_band::<S, 4>(simd, rows, 0, extremes, &mut indices);
                    search_band::<S, 1>(simd, rows, tail_start, extremes, &mut indices);
                }
            }
            extremes.copy_from_slice(&indices[..columns.len()]);
        }
    }
}

/// One term of adjacent outputs.
#[derive(Clone, Copy)]
struct TermRow {
    start: *const f32,
    index_bits: f32,
}

/// Sets each of `indices` to that of the last of `rows` that matches its extreme, if any does. It starts
/// at `column`, takes `N` vectors at a time, and returns the first column that is left: if `N` is 1,
/// the last vector may be partial and none is left.
///
/// # Safety
/// `extremes.len()` elements are readable in each row.
#[inline(always)]
unsafe fn search_band<S: Simd, const N: usize>(
    simd: S,
    rows: &[TermRow],
    mut column: usize,
    extremes: &[f32],
    indices: &mut [f32],
) -> usize {
    while column + if N == 1 { 1 } else { N * S::LANES } <= extremes.len() {
        let lane_count = if N == 1 { extremes.len() - column } else { S::LANES };
        let indices = &mut indices[column..][..N * S::LANES];
        let extremes = vector_array!(simd, |i| simd.read(&extremes[column + i * S::LANES..]));
        let mut found = vector_array!(simd, |i| simd.read(&indices[i * S::LANES..]));
        for row in rows {
            found = vector_array!(simd, |i| {
                // SAFETY: the loop condition keeps these lanes inside the row.
                let x =
                    unsafe { simd.load_up_to(row.start.add(column + i * S::LANES), lane_count) };
                select_match(simd, x, extremes[i], simd.splat(row.index_bits), found[i])
            });
        }
        for (indices, found) in indices.chunks_exact_mut(S::LANES).zip(found) {
            simd.write(indices, found);
        }
        column += N * S::LANES;
    }
    column
}

/// A mask whose bit `i` says whether `values[i]` is `extreme` or NaN. The bits past the end of
/// `values`, which has at most 32 elements, are unspecified.
#[inline(always)]
fn compute_match_mask<S: Simd>(simd: S, values: &[f32], extreme: S::Vector) -> u32 {
    let mut mask = 0;
    for (i, vector) in values.chunks(S::LANES).enumerate() {
        let marks = select_match(simd, simd.read(vector), extreme, simd.splat(-0.0), simd.zero());
        mask |= simd.sign_mask(marks) << (i * S::LANES);
    }
    mask
}
