//! The bit-packed copy of the input that one block of output pixels reads.

use super::call::LayerCall;
use super::footprint::Footprints;
use super::windows::{WindowSource, pack_windows};
use crate::pixel_matrix::PixelRun;
use crate::pixel_source::PixelSource;
use crate::weights::MergedGroups;
use gemm_pack::kernel::{RowOffsets, Segment};
use im2col::regions::{self, Region, SegmentLayout, TapRect};
use std::ops::Range;
use tilework_core::memory::{Workspace, WorkspaceSize};
use tilework_simd::with_simd;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum StagingMode {
    /// The block's whole footprint. It slides along the input, so each pixel is binarized once.
    Sliding,
    /// The input pixel of each tap of each output, as `[tap][output pixel]`. It is binarized once
    /// for each tap, but its size does not depend on the image width, the stride or the dilation.
    Gathered,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct StagingPlan {
    pub mode: StagingMode,
    pub pixel_capacity: usize,
    /// The length of one group's packed windows, which is 0 unless taps share words.
    pub window_words: usize,
    /// Whether each pixel's mean |x| is staged too, for β.
    pub has_magnitudes: bool,
}

impl StagingPlan {
    /// The scratch for `group_count` of the merged `groups`.
    pub fn workspace_size(&self, groups: MergedGroups, group_count: usize) -> WorkspaceSize {
        WorkspaceSize::of::<u32>(
            self.pixel_capacity.saturating_mul(group_count * groups.pixel_words()),
        ) + WorkspaceSize::of::<u32>(group_count * self.window_words)
            + WorkspaceSize::of::<f32>(self.magnitude_count())
    }

    fn magnitude_count(&self) -> usize {
        if self.has_magnitudes { self.pixel_capacity } else { 0 }
    }
}

pub(super) struct StagedInput<'a> {
    call: &'a LayerCall<'a>,
    plan: StagingPlan,
    /// The merged groups that are staged.
    groups: Range<usize>,
    /// `[merged group][staged pixel][word]`.
    words: &'a mut [u32],
    /// `[merged group][word][output pixel]`, if taps share words. The kernel then reads these.
    windows: &'a mut [u32],
    /// The mean |x| of each staged pixel.
    magnitudes: &'a mut [f32],
    /// The current block of output pixels.
    outputs: Range<usize>,
    /// Its input pixels, in sliding mode.
    footprint: Range<usize>,
}

impl<'a> StagedInput<'a> {
    pub fn new(
        call: &'a LayerCall<'a>,
        plan: StagingPlan,
        groups: Range<usize>,
        workspace: &mut Workspace<'a>,
    ) -> Self {
        let pixel_words = call.layer.filters.groups.pixel_words();
        let words = workspace.take(groups.len() * plan.pixel_capacity * pixel_words);
        let windows = workspace.take(groups.len() * plan.window_words);
        let magnitudes = workspace.take(plan.magnitude_count());
        Self { call, plan, groups, words, windows, magnitudes, outputs: 0..0, footprint: 0..0 }
    }

    fn pixel_words(&self) -> usize {
        self.call.layer.filters.groups.pixel_words()
    }

    fn packs_taps(&self) -> bool {
        self.call.layer.filters.groups.packs_taps()
    }

    /// The words of one merged group that the kernel reads.
    pub fn group_words(&self, group: usize) -> &[u32] {
        let (words, group_len) = match self.packs_taps() {
            true => (&self.windows, self.plan.window_words),
            false => (&self.words, self.plan.pixel_capacity * self.pixel_words()),
        };
        &words[(group - self.groups.start) * group_len..][..group_len]
    }

    /// Stages the input of `outputs`, which follow the previous block.
    ///
    /// # Panics
    /// If it exceeds the planned capacity.
    pub fn load(&mut self, outputs: Range<usize>) {
        self.outputs = outputs;
        match self.plan.mode {
            StagingMode::Sliding => self.slide(),
            StagingMode::Gathered => self.gather(),
        }
        if self.packs_taps() {
            self.pack_windows();
        }
    }

    fn pack_windows(&mut self) {
        let LayerCall { layer, geometry, .. } = self.call;
        let staged = self.words.chunks_exact(self.plan.pixel_capacity);
        for (words, windows) in staged.zip(self.windows.chunks_exact_mut(self.plan.window_words)) {
            let source = match self.plan.mode {
                StagingMode::Sliding => {
                    WindowSource::Footprint { words, first_pixel: self.footprint.start }
                }
                StagingMode::Gathered => WindowSource::Gathered(words),
            };
            let (groups, outputs) = (layer.filters.groups, self.outputs.clone());
            with_simd!(layer.backend(), |_simd| pack_windows(
                groups, geometry, outputs, source, windows
            ));
        }
    }

    fn slide(&mut self) {
        let footprint = Footprints::new(&self.call.geometry).find(&self.outputs);
        assert!(footprint.len() <= self.plan.pixel_capacity);
        let kept_count = self.footprint.end.saturating_sub(footprint.start);
        let kept = self.footprint.len() - kept_count..self.footprint.len();
        let pixel_words = self.pixel_words();
        if kept_count > 0 {
            for words in self.words.chunks_exact_mut(self.plan.pixel_capacity * pixel_words) {
                words.copy_within(kept.start * pixel_words..kept.end * pixel_words, 0);
            }
            if self.plan.has_magnitudes {
                self.magnitudes.copy_within(kept, 0);
            }
        }
        self.stage_pixels((footprint.start + kept_count..footprint.end).into(), kept_count);
        self.footprint = footprint;
    }

    fn gather(&mut self) {
        let (grid, outputs) = (self.call.pixel_grid(1), self.outputs.clone());
        assert!(self.call.layer.filters.tap_count * outputs.len() <= self.plan.pixel_capacity);
        for region in regions::regions(&grid.axes) {
            region.lines(&grid).for_each_within(outputs.clone(), |line| {
                region.taps().for_each_tap(&grid, |tap, tap_offset| {
                    let first = (line.input + tap_offset) as usize;
                    let pixels = PixelRun { first, step: grid.axes[1].stride(), len: line.len };
                    self.stage_pixels(pixels, tap * outputs.len() + line.output - outputs.start);
                });
            });
        }
    }

    /// Binarizes `pixels` of the input into the staged pixels from `first_index` on.
    fn stage_pixels(&mut self, pixels: PixelRun, first_index: usize) {
        let LayerCall { layer, source, .. } = *self.call;
        let (channel_count, pixel_words) =
            (layer.filters.groups.input_channels, self.pixel_words());
        for (index, group) in self.groups.clone().enumerate() {
            let first_word = (index * self.plan.pixel_capacity + first_index) * pixel_words;
            source.pack(
                layer.backend(),
                pixels,
                group * channel_count..(group + 1) * channel_count,
                layer.input_thresholds.as_deref(),
                &mut self.words[first_word..][..pixels.len * pixel_words],
            );
        }
        if let (PixelSource::Floats(values), true) = (source, self.plan.has_magnitudes) {
            let means = &mut self.magnitudes[first_index..][..pixels.len];
            values.average_magnitudes(layer.backend(), pixels, means);
        }
    }

    /// The f32 input that staging `next_outputs` will read, if it is contiguous.
    pub fn find_prefetch_range(&self, next_outputs: &Range<usize>) -> Option<Range<*const u8>> {
        let (PixelSource::Floats(values), StagingMode::Sliding) =
            (self.call.source, self.plan.mode)
        else {
            return None;
        };
        let next = Footprints::new(&self.call.geometry).find(next_outputs);
        values.address_range(next.start.max(self.footprint.end)..next.end)
    }

    /// Calls `visit` for each line of `region` in the block, with the staged pixels that its tap
    /// offsets are relative to, and its outputs' indices in the block. The staged pixels are
    /// unspecified if the region has no valid tap.
    #[inline]
    fn for_each_line(&self, region: &Region, mut visit: impl FnMut(PixelRun, Range<usize>)) {
        let grid = self.call.pixel_grid(1);
        region.lines(&grid).for_each_within(self.outputs.clone(), |line| {
            let first_output = line.output - self.outputs.start;
            let (first, step) = match self.plan.mode {
                StagingMode::Sliding => (
                    (line.input as usize).wrapping_sub(self.footprint.start),
                    grid.axes[1].stride(),
                ),
                StagingMode::Gathered => (first_output, 1),
            };
            visit(PixelRun { first, step, len: line.len }, first_output..first_output + line.len);
        });
    }

    /// Calls `visit` with each valid tap's index in the kernel, and its offset in staged pixels.
    #[inline]
    fn for_each_tap(&self, taps: TapRect, mut visit: impl FnMut(usize, usize)) {
        taps.for_each_tap(&self.call.pixel_grid(1), |tap, input_offset| match self.plan.mode {
            StagingMode::Sliding => visit(tap, input_offset as usize),
            StagingMode::Gathered => visit(tap, tap * self.outputs.len()),
        });
    }

    /// Lists the pixels of `region` in the block, as staged pixels and indices in the block. `rows`
    /// has an entry for each pixel of the block.
    pub fn list_rows<'r>(&self, region: &Region, rows: &'r mut [RowOffsets]) -> &'r [RowOffsets] {
        let mut row_count = 0;
        self.for_each_line(region, |pixels, outputs| {
            let pixels = if self.packs_taps() { outputs.clone().into() } else { pixels };
            let mut lhs_row = pixels.first;
            for (row, output_row) in rows[row_count..][..pixels.len].iter_mut().zip(outputs) {
                *row = RowOffsets { lhs_row, output_row };
                lhs_row = lhs_row.wrapping_add(pixels.step);
            }
            row_count += pixels.len;
        });
        &rows[..row_count]
    }

    /// Lists the reduction over `taps`. `segments` has an entry for each tap of each pass.
    pub fn list_segments<'s>(&self, taps: TapRect, segments: &'s mut [Segment]) -> &'s [Segment] {
        let (filters, pixel_words) = (&self.call.layer.filters, self.pixel_words());
        if self.packs_taps() {
            let segments = &mut segments[..filters.groups.depth(filters.tap_count)];
            for (word, segment) in segments.iter_mut().enumerate() {
                *segment = Segment {
                    lhs_offset: (word * self.outputs.len()) as isize,
                    rhs_row: word,
                    len: 1,
                };
            }
            return segments;
        }
        let (pass_len, mut segment_count) = (filters.tap_count * pixel_words, 0);
        for pass in 0..filters.groups.pass_count() {
            let mut push_segment = |lhs_offset: isize, k: usize, len: usize| {
                segments[segment_count] = Segment { lhs_offset, rhs_row: pass * pass_len + k, len };
                segment_count += 1;
            };
            match self.plan.mode {
                StagingMode::Sliding => {
                    let layout = SegmentLayout { channel_count: pixel_words, merges_columns: true };
                    let grid = self.call.pixel_grid(pixel_words);
                    taps.for_each_segment(&grid, layout, 0..pass_len, |segment| {
                        push_segment(segment.input_offset, segment.weight_row, segment.len)
                    });
                }
                StagingMode::Gathered => self.for_each_tap(taps, |tap, offset| {
                    push_segment((offset * pixel_words) as isize, tap * pixel_words, pixel_words)
                }),
            }
        }
        &segments[..segment_count]
    }

    /// Computes β for each pixel of the block: the window average of the staged magnitudes.
    pub fn compute_beta(&self, beta: &mut [f32]) {
        beta.fill(0.0);
        for region in regions::regions(&self.call.geometry.axes()) {
            self.for_each_line(&region, |pixels, outputs| {
                self.for_each_tap(region.taps(), |_, tap_offset| {
                    let magnitudes = &self.magnitudes[pixels.first + tap_offset..];
                    let sums = beta[outputs.clone()].iter_mut();
                    let add = |(sum, magnitude): (&mut f32, &f32)| *sum += magnitude;
                    // Only the first form is vectorized.
                    match pixels.step {
                        1 => sums.zip(magnitudes).for_each(add),
                        step => sums.zip(magnitudes.iter().step_by(step)).for_each(add),
                    }
                });
            });
        }
        let tap_count = self.call.layer.filters.tap_count as f32;
        beta.iter_mut().for_each(|sum| *sum /= tap_count);
    }
}
