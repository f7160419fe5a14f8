//! Cache block sizes, the staging mode, and the partition over threads.

use super::call::LayerCall;
use super::footprint::Footprints;
use super::output::{Adjacency, Output};
use super::staging::{StagingMode, StagingPlan};
use crate::pixel_source::BINARIZE_CYCLES_PER_ELEMENT;
use crate::weights::EPILOGUE_CYCLES_PER_PANEL_ROW;
use gemm_pack::bits::NR;
use tilework_core::CpuProfile;
use tilework_core::parallel::{GridPartition, RangePartitioner};

/// Below this, a block's border regions have too few pixels to fill register tiles.
const MIN_BLOCK_PIXELS: usize = 256;
/// Above this, a block's row list no longer fits in L1.
const MAX_BLOCK_PIXELS: usize = 1024;
/// Blocks are multiples of this many pixels and panels: the AVX2 kernel processes both in pairs.
pub(super) const BLOCK_GRAIN: usize = 2;
/// The limit on the staged input, as a multiple of the L2 size. A block reads only the rows under
/// its taps, so the rest need not stay in L2.
const MAX_STAGING_L2_MULTIPLE: usize = 4;

pub(super) struct Plan {
    /// The most pixels of a block of the output.
    pub block_pixels: usize,
    /// The most panels of a block of the output. The macro-kernel blocks their weights.
    pub block_panels: usize,
    pub staging: StagingPlan,
    cost: CostModel,
}

impl Plan {
    /// Plans a call that has at least one output pixel.
    pub fn new(profile: &CpuProfile, call: &LayerCall<'_>, output: &Output) -> Self {
        let (filters, pixel_count) = (&call.layer.filters, call.output_pixel_count());
        let groups = filters.groups;

        // A block's input and its output each take at most an eighth of L2, next to the weights and
        // the prefetched input of the next block.
        let input_elements = groups.total_inputs().saturating_mul(count_inputs_per_output(call));
        let max_pixels =
            profile.l2_bytes / 8 / size_of::<f32>() / input_elements.max(groups.total_outputs());
        let block_pixels = max_pixels.clamp(MIN_BLOCK_PIXELS, MAX_BLOCK_PIXELS).min(pixel_count);
        let has_magnitudes = output.has_beta() && call.beta.is_none();
        let (block_pixels, staging) = plan_staging(profile, call, block_pixels, has_magnitudes);

        // A block's results take at most half of L2, so that the deferred epilogue finds them there.
        let max_panels = profile.l2_bytes / 2 / (block_pixels * NR * size_of::<f32>());
        let block_panels = max_panels.max(BLOCK_GRAIN).min(groups.total_panels());
        let cost = CostModel::new(profile, call, output.adjacency(groups), staging.mode);
        Self { block_pixels, block_panels, staging, cost }
    }

    /// The cycles of the whole call on one core.
    pub fn estimate_total_cycles(&self) -> f64 {
        self.cost.estimate_cycles([self.cost.pixel_count, self.cost.panel_count])
    }

    /// Partitions `[pixels, panels]` over threads. The reduction is never split.
    pub fn partition(&self, thread_count: usize) -> GridPartition<2> {
        let CostModel { pixel_count, panel_count, adjacency, .. } = self.cost;
        let panel_grain = if adjacency == Adjacency::Bits { panel_count } else { 1 };
        let axes = [
            RangePartitioner::new(0..pixel_count, 1),
            RangePartitioner::new(0..panel_count, panel_grain),
        ];
        GridPartition::new(axes, thread_count, |block| self.cost.estimate_cycles(block))
    }
}

/// The input pixels that sliding advances by for each output pixel.
fn count_inputs_per_output(call: &LayerCall<'_>) -> usize {
    call.geometry.axes().iter().map(|axis| axis.stride().min(axis.input())).product()
}

/// Slides if a block's footprint is within the limit, and otherwise gathers. Returns the M block
/// size, which gathering may reduce, and the staging plan.
fn plan_staging(
    profile: &CpuProfile,
    call: &LayerCall<'_>,
    block_pixels: usize,
    has_magnitudes: bool,
) -> (usize, StagingPlan) {
    let (groups, tap_count) = (call.layer.filters.groups, call.layer.filters.tap_count);
    let pixel_words = groups.count * groups.pixel_words() + usize::from(has_magnitudes);
    let max_bytes = MAX_STAGING_L2_MULTIPLE * profile.l2_bytes;
    // The windows of the smallest block always fit.
    let max_pixels = (max_bytes / size_of::<u32>() / pixel_words).max(BLOCK_GRAIN * tap_count);
    let footprint_pixels = Footprints::new(&call.geometry).max_len(block_pixels, call.sample_count);
    let (block_pixels, mode, pixel_capacity) = if footprint_pixels <= max_pixels {
        (block_pixels, StagingMode::Sliding, footprint_pixels)
    } else {
        let block_pixels = block_pixels.min(max_pixels / tap_count);
        (block_pixels, StagingMode::Gathered, block_pixels * tap_count)
    };
    let window_words = if groups.packs_taps() { groups.depth(tap_count) * block_pixels } else { 0 };
    (block_pixels, StagingPlan { mode, pixel_capacity, window_words, has_magnitudes })
}

/// The time of one thread's block of the output.
struct CostModel {
    pixel_count: usize,
    panel_count: usize,
    panels_per_group: usize,
    adjacency: Adjacency,
    /// For one pixel and one panel.
    multiply_cycles: f64,
    /// To binarize the input of one merged group for each output pixel.
    binarize_cycles: f64,
    /// To binarize the input rows of one merged group that a neighboring thread also reads.
    halo_cycles: f64,
    /// To load one panel from L3.
    panel_load_cycles: f64,
    false_sharing_cycles: f64,
}

impl CostModel {
    fn new(
        profile: &CpuProfile,
        call: &LayerCall<'_>,
        adjacency: Adjacency,
        mode: StagingMode,
    ) -> Self {
        let (filters, [height_axis, width_axis]) = (&call.layer.filters, call.geometry.axes());
        let halo_rows =
            ((height_axis.kernel() - 1) * height_axis.dilation()).min(height_axis.input());
        let (pixels_per_output, halo_pixels) = match mode {
            StagingMode::Sliding => (count_inputs_per_output(call), halo_rows * width_axis.input()),
            StagingMode::Gathered => (filters.tap_count, 0),
        };
        let pixel_cycles = BINARIZE_CYCLES_PER_ELEMENT * filters.groups.input_channels as f64;
        let kernel_cycles = filters.panels.cycles_per_panel_row();
        Self {
            pixel_count: call.output_pixel_count(),
            panel_count: filters.groups.total_panels(),
            panels_per_group: filters.groups.panels_per_group(),
            adjacency,
            multiply_cycles: kernel_cycles + EPILOGUE_CYCLES_PER_PANEL_ROW,
            binarize_cycles: pixel_cycles * pixels_per_output as f64,
            halo_cycles: pixel_cycles * halo_pixels as f64,
            panel_load_cycles: filters.panels.panel_bytes() as f64 / profile.l3_bytes_per_cycle,
            false_sharing_cycles: profile.false_sharing_cycles,
        }
    }

    fn estimate_cycles(&self, [pixels, panels]: [usize; 2]) -> f64 {
        let shared_line_count = match self.adjacency {
            Adjacency::Channels if panels < self.panel_count => pixels,
            Adjacency::Pixels if pixels < self.pixel_count => panels * NR,
            Adjacency::Channels | Adjacency::Pixels | Adjacency::Bits => 0,
        };
        let group_count = panels.div_ceil(self.panels_per_group) as f64;
        panels as f64 * (pixels as f64 * self.multiply_cycles + self.panel_load_cycles)
            + group_count * (pixels as f64 * self.binarize_cycles + self.halo_cycles)
            + shared_line_count as f64 * self.false_sharing_cycles
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bit_images::BitImages;
    use crate::builder::BinaryBuilder;
    use crate::pixel_source::PixelSource;
    use crate::weights::WeightSource;
    use im2col::{BatchShape, Layout, RawImages, Shape};
    use std::ptr;
    use test_support::find_best_partition_cycles;
    use tilework_simd::Isa;

    /// A square, same-padded layer with equal input and output channel counts.
    #[derive(Clone, Copy, Debug)]
    struct TestLayer {
        batch: usize,
        size: usize,
        channels: usize,
        kernel: usize,
        dilation: usize,
    }

    impl TestLayer {
        const fn new(batch: usize, size: usize, channels: usize, kernel: usize) -> Self {
            Self { batch, size, channels, kernel, dilation: 1 }
        }

        /// Planning accesses neither the input nor the output, so both are placeholders.
        fn plan(self, profile: &CpuProfile, isa: Isa, layout: Layout) -> Plan {
            let Self { batch, size, channels, kernel, dilation } = self;
            let words = vec![0; channels * kernel * kernel * channels / 32];
            let weights = BitImages::new(&words, [channels, kernel, kernel, channels]).unwrap();
            let mut builder = BinaryBuilder::<()>::new(WeightSource::Bits(weights)).isa(isa);
            builder.window = builder.window.dilation(dilation).padding(kernel / 2 * dilation);
            let layer = builder.build_layer().unwrap();
            let output_shape = Shape { batch, height: size, width: size, channels };
            let call = LayerCall {
                layer: &layer,
                source: PixelSource::Bits(weights),
                beta: None,
                geometry: layer.window.over([size; 2]).unwrap(),
                sample_count: batch,
                output_shape,
                input_layout: layout,
            };
            let output = RawImages::contiguous(ptr::null_mut(), output_shape.to_dims(), layout);
            Plan::new(profile, &call, &Output::Dots(output.into()))
        }
    }

    const COMMON_LAYERS: [TestLayer; 5] = [
        TestLayer::new(1, 56, 64, 3),
        TestLayer::new(1, 28, 128, 3),
        TestLayer::new(1, 27, 256, 5),
        TestLayer::new(1, 7, 512, 3),
        TestLayer::new(8, 28, 256, 3),
    ];

    #[test]
    fn partition_matches_an_exhaustive_search() {
        let settings = Isa::available().flat_map(|isa| [(isa, Layout::Nhwc), (isa, Layout::Nchw)]);
        for (isa, layout) in settings {
            for layer in COMMON_LAYERS {
                let plan = layer.plan(&CpuProfile::ZEN3, isa, layout);
                let lens = [plan.cost.pixel_count, plan.cost.panel_count];
                let estimate_cycles = |block| plan.cost.estimate_cycles(block);
                for thread_count in 4..=64 {
                    let partition = plan.partition(thread_count);
                    assert!(partition.block_count() <= thread_count);
                    assert_eq!(
                        estimate_cycles(partition.largest_block()),
                        find_best_partition_cycles(lens, [1, 1], thread_count, estimate_cycles),
                        "{layer:?} in {layout:?} on {thread_count} threads with {isa}"
                    );
                }
            }
        }
    }

    #[test]
    fn only_oversized_footprints_are_gathered() {
        let select_mode = |layer: TestLayer, profile: &CpuProfile| {
            layer.plan(profile, Isa::Portable, Layout::Nhwc).staging.mode
        };
        let without_l2 = CpuProfile { l2_bytes: 0, ..CpuProfile::ZEN3 };
        for layer in COMMON_LAYERS {
            assert_eq!(select_mode(layer, &CpuProfile::SMALLEST_CACHES), StagingMode::Sliding);
            assert_eq!(select_mode(layer, &without_l2), StagingMode::Gathered);
        }
        let dilated = TestLayer { dilation: 256, ..TestLayer::new(1, 1024, 32, 3) };
        assert_eq!(select_mode(dilated, &CpuProfile::ZEN3), StagingMode::Gathered);
    }
}
