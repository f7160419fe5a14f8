//! Normalising groups that are contiguous: rows, or the planes of a group of channels.

use super::call::NormCall;
use super::output::{Rows, Run};
use super::statistics::{
    MAX_PASS_COUNT, MAX_SHORT_GROUP_ELEMENTS, Moments, Standardizer, sum_four_moments, sum_moments,
};
use crate::tasks::{
    LINE_ELEMENTS, MAX_CHUNK_COUNT, ReductionChunks, fork_on_ranges, split_into_blocks,
};
use crate::writer::BlockWriter;
use std::ops::Range;
use tilework_core::parallel::RangePartitioner;
use tilework_simd::{Simd, with_simd};

/// The most short groups whose statistics are computed together, so that their latencies overlap.
const MAX_BATCH_GROUPS: usize = 8;
/// The most elements of such a batch, which stays in L1 between the two passes.
const MAX_BATCH_ELEMENTS: usize = 2048;
/// The number of groups that are written together if they have the same scale and bias, which are
/// then loaded once.
const ROWS_PER_TILE: usize = 2;

/// What one entry of the scale and the bias applies to. The entries repeat throughout the tensor.
#[derive(Clone, Copy, Debug)]
pub(super) enum ParameterAxis {
    /// One element.
    Elements,
    /// `plane_len` consecutive elements.
    Planes { plane_len: usize },
}

/// One call. A whole number of groups uses all parameters once.
pub(super) struct ContiguousGroups<'a> {
    pub call: NormCall<'a>,
    pub group_len: usize,
    pub parameter_axis: ParameterAxis,
}

impl ContiguousGroups<'_> {
    /// # Safety
    /// - `group_count` groups are readable at `source`, and writable at `target`.
    /// - The two are identical or disjoint, and disjoint if `is_streaming`.
    pub unsafe fn run(&self, group_count: usize, thread_count: usize) {
        let chunks = ReductionChunks::new(self.group_len, 1);
        let threads = chunks.assign_threads(group_count, thread_count);
        fork_on_ranges(RangePartitioner::new(0..group_count, 1), threads.for_items, |groups| {
            // SAFETY: the ranges of groups are disjoint, and below `group_count`.
            unsafe {
                if chunks.count() == 1 {
                    return self.run_short_groups(groups);
                }
                groups.for_each(|group| self.run_long_group(group, chunks, threads.for_chunks));
            }
        });
    }

    /// # Safety
    /// As for [`run`](Self::run), and no other task accesses `groups`.
    unsafe fn run_short_groups(&self, groups: Range<usize>) {
        let (backend, group_len) = (self.call.backend, self.group_len);
        let shares_parameters = matches!(self.parameter_axis, ParameterAxis::Elements)
            && self.call.scale.len() == group_len
            && !self.call.is_streaming;
        let batch_len = match group_len {
            ..=MAX_SHORT_GROUP_ELEMENTS => {
                (MAX_BATCH_ELEMENTS / group_len / 4 * 4).clamp(4, MAX_BATCH_GROUPS)
            }
            _ if shares_parameters => ROWS_PER_TILE,
            _ => 1,
        };
        BlockWriter::scope(backend, self.call.is_streaming, |writer| {
            with_simd!(backend, |simd| for mut batch in split_into_blocks(groups, batch_len) {
                let mut standardizers = [Standardizer::default(); MAX_BATCH_GROUPS];
                let (mut standardizers, prefetch_offset) =
                    (&mut standardizers[..batch.len()], batch.len() * group_len);
                // SAFETY: the batch is part of `groups`, and has a standardizer for each group.
                unsafe {
                    self.fit_batch(simd, batch.start, standardizers);
                    while shares_parameters
                        && let Some(tile) = standardizers.split_off_mut(..ROWS_PER_TILE)
                    {
                        let offset = batch.start * group_len;
                        let (source, target) =
                            (self.call.source.at(offset), self.call.target.at(offset));
                        let rows = Rows::<ROWS_PER_TILE> {
                            source,
                            target,
                            len: group_len,
                            prefetch_offset,
                        };
                        rows.write_elements(
                            simd,
                            std::array::from_fn(|row| tile[row]),
                            self.call.scale,
                            self.call.bias,
                        );
                        batch.start += ROWS_PER_TILE;
                    }
                    if !batch.is_empty() {
                        self.write_groups(writer, batch, standardizers, 0..group_len);
                    }
                }
            })
        })
    }

    /// Sets the `standardizers` of the groups from `first_group` on.
    ///
    /// # Safety
    /// Those groups are readable, and nothing writes them during this call.
    #[inline(always)]
    unsafe fn fit_batch<S: Simd>(
        &self,
        simd: S,
        first_group: usize,
        standardizers: &mut [Standardizer],
    ) {
        let group_len = self.group_len;
        for (index, standardizers) in standardizers.chunks_mut(4).enumerate() {
            // Missing groups repeat the last one.
            let groups: [&[f32]; 4] = std::array::from_fn(|i| {
                let group = first_group + 4 * index + i.min(standardizers.len() - 1);
                // SAFETY: the group has a standardizer, so it is one of the precondition's.
                unsafe { self.view_source(group * group_len, group_len) }
            });
            let mut moments = [Moments::default(); 4];
            if group_len <= MAX_SHORT_GROUP_ELEMENTS {
                // SAFETY: each slice has `group_len` elements.
                moments = unsafe { sum_four_moments(simd, groups.map(<[f32]>::as_ptr), group_len) };
            } else {
                for (moments, values) in moments.iter_mut().zip(&groups[..standardizers.len()]) {
                    *moments = sum_moments(simd, values, 0.0);
                }
            }
            for ((standardizer, values), moments) in
                standardizers.iter_mut().zip(groups).zip(moments)
            {
                let backend = self.call.backend;
                *standardizer = self.fit_standardizer(moments, |pivot| {
                    with_simd!(backend, |simd| sum_moments(simd, values, pivot))
                });
            }
        }
    }

    /// # Safety
    /// As for [`run`](Self::run), and no other task accesses `group`.
    unsafe fn run_long_group(&self, group: usize, chunks: ReductionChunks, thread_count: usize) {
        let (backend, group_len) = (self.call.backend, self.group_len);
        let compute_moments = |pivot| {
            let mut partial_moments = [Moments::default(); MAX_CHUNK_COUNT];
            let partial_moments = &mut partial_moments[..chunks.count()];
            chunks.reduce_each(partial_moments, thread_count, |terms, moments| {
                // SAFETY: the terms are part of the group, which nothing writes yet.
                let values =
                    unsafe { self.view_source(group * group_len + terms.start, terms.len()) };
                moments[0] = with_simd!(backend, |simd| sum_moments(simd, values, pivot));
            });
            partial_moments.iter().fold(Moments::default(), |total, &moments| total + moments)
        };
        let standardizer = self.fit_standardizer(compute_moments(0.0), compute_moments);
        fork_on_ranges(RangePartitioner::new(0..group_len, LINE_ELEMENTS), thread_count, |range| {
            // SAFETY: the ranges are disjoint parts of the group.
            BlockWriter::scope(backend, self.call.is_streaming, |writer| unsafe {
                self.write_groups(writer, group..group + 1, &[standardizer], range)
            })
        });
    }

    /// # Safety
    /// These elements of the source are readable, and are not written while the slice lives.
    #[inline(always)]
    unsafe fn view_source(&self, first_index: usize, len: usize) -> &[f32] {
        // SAFETY: the elements are readable, and stay unchanged.
        unsafe { std::slice::from_raw_parts(self.call.source.at(first_index), len) }
    }

    /// `moments` are the group's about 0, and `compute_moments` returns those about another pivot.
    #[inline(always)]
    fn fit_standardizer(
        &self,
        mut moments: Moments,
        compute_moments: impl Fn(f32) -> Moments,
    ) -> Standardizer {
        let (estimator, mut pivot) = (self.call.estimator, 0.0);
        for _ in 1..MAX_PASS_COUNT {
            let Some(better) = estimator.improve_pivot(pivot, moments) else { break };
            std::hint::cold_path();
            (pivot, moments) = (better, compute_moments(better));
        }
        estimator.create_standardizer(pivot, moments)
    }

    /// Writes the elements `range` of each of `groups`.
    ///
    /// # Safety
    /// As for [`run`](Self::run), and no other task accesses those elements.
    unsafe fn write_groups(
        &self,
        writer: &mut BlockWriter<'_>,
        groups: Range<usize>,
        standardizers: &[Standardizer],
        range: Range<usize>,
    ) {
        let Self { call: NormCall { scale, bias, .. }, group_len, .. } = *self;
        let (max_len, prefetch_offset) =
            (writer.limit_block_len(usize::MAX), groups.len() * group_len);
        let (parameters_per_group, plane_len) = match self.parameter_axis {
            ParameterAxis::Elements => (group_len, None),
            ParameterAxis::Planes { plane_len } => (group_len / plane_len, Some(plane_len)),
        };
        let mut first_parameter = groups.start * parameters_per_group % scale.len();
        let first_plane = plane_len.map_or(0, |plane_len| range.start / plane_len);
        with_simd!(
            self.call.backend,
            |simd| for (group, &standardizer) in groups.zip(standardizers) {
                let (mut index, mut plane) = (range.start, first_plane);
                while index < range.end {
                    let plane_end =
                        plane_len.map_or(usize::MAX, |plane_len| (plane + 1) * plane_len);
                    let len = max_len.min(range.end.min(plane_end) - index);
                    let (offset, parameter) = (group * group_len + index, first_parameter + plane);
                    let source = self.call.source.at(offset).cast_const();
                    // SAFETY: the `len` elements are inside `range`, and both arms write all of them.
                    unsafe {
                        writer.write(
                            self.call.target.at(offset),
                            len,
                            #[inline(always)]
                            |target| {
                                let run = Run { source, target, len, prefetch_offset };
                                if plane_len.is_some() {
                                    run.write_plane(
                                        simd,
                                        standardizer,
                                        scale[parameter],
                                        bias[parameter],
                                    )
                                } else {
                                    let (scale, bias) =
                                        (&scale[parameter + index..], &bias[parameter + index..]);
                                    run.write_elements(
                                        simd,
                                        [standardizer],
                                        &scale[..len],
                                        &bias[..len],
                                    )
                                }
                            },
                        )
                    };
                    index += len;
                    plane += usize::from(index == plane_end);
                }
                first_parameter += parameters_per_group;
                if first_parameter == scale.len() {
                    first_parameter = 0;
                }
            }
        )
    }
}
