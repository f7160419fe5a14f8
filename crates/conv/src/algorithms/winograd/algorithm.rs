//! Winograd convolution as a [`ConvAlgorithm`].

use super::accuracy::{FilterStatistics, MAX_KC};
use super::cache::{TransformCache, TransformedFilters};
use super::cost;
use super::exactness::is_exact;
use super::pipeline;
use super::plan::{Plan, Schedule};
use super::points::MAX_POINTS;
use super::strip::count_tiles;
use super::tile::{Tile, TiledFilter, WeightMagnitudes};
use crate::algorithm::Algorithm;
use crate::algorithms::blocked::{self, BlockKernel};
use crate::algorithms::direct::{self, Direct};
use crate::algorithms::interface::{ConvAlgorithm, ConvProblem, FamilyWeights};
use crate::driver::{Block, BlockLimits, CostModel, Operands};
use crate::filter::{ConvDescriptor, PackedFilter, WeightSource};
use im2col::Axis;
use std::sync::Arc;
use tilework_core::Result;
use tilework_core::memory::{Workspace, WorkspaceSize};

/// Every tile that some layer may have.
pub(in crate::algorithms) fn list_algorithms() -> impl Iterator<Item = Algorithm> {
    (1..MAX_POINTS).flat_map(|rows| {
        (1..MAX_POINTS).map(move |columns| Algorithm::Winograd { tile: [rows, columns] })
    })
}

#[derive(Debug)]
pub(in crate::algorithms) struct Winograd {
    filters: Arc<Vec<PackedFilter>>,
    /// `None` for integers.
    statistics: Option<FilterStatistics>,
    cache: TransformCache,
}

/// The layer with one tile size, on inputs of one size.
pub(in crate::algorithms) struct TiledKernel<'a> {
    layer: &'a Winograd,
    /// The tile of filter 0.
    tile: Tile,
    schedule: Schedule,
    cached: Option<Arc<TransformedFilters>>,
}

impl Winograd {
    /// The kernel for `algorithm`, unless that would exceed the error bound on these weights.
    pub fn create_kernel(
        &self,
        problem: &ConvProblem<'_>,
        algorithm: Algorithm,
    ) -> Option<TiledKernel<'_>> {
        let Algorithm::Winograd { tile: outputs } = algorithm else { return None };
        let filter = &self.filters[0];
        let tile = Tile::new(&filter.shape, outputs)?;
        let limit_kc = |statistics: &FilterStatistics| statistics.limit_kc(tile, &filter.shape);
        let max_kc = self.statistics.as_ref().map_or(Some(MAX_KC), limit_kc)?;
        // A volume counts as one slice, like a batch as one image. That keeps a 3-D network, which has a
        // filter for each depth tap, within a fraction of its weights' size.
        let [_, height, width] = problem.representative_axes().map(|axis| axis.output());
        let pixel_count = height.saturating_mul(width);
        let is_cached = self.cache.should_store(&self.filters, tile, pixel_count);
        let schedule = Schedule::new(filter, tile, max_kc, is_cached);
        Some(TiledKernel { layer: self, tile, schedule, cached: None })
    }

    /// The kernel for a problem that `estimate_cost` has accepted, with its cached filters.
    fn load_kernel(
        &self,
        problem: &ConvProblem<'_>,
        algorithm: Algorithm,
    ) -> Result<TiledKernel<'_>> {
        let mut kernel =
            self.create_kernel(problem, algorithm).expect("the algorithm was accepted");
        if kernel.schedule.is_cached {
            kernel.cached = self.cache.get_or_insert(&self.filters, kernel.tile)?;
        }
        Ok(kernel)
    }
}

impl FamilyWeights for Winograd {
    fn reads_integers() -> bool {
        true
    }

    fn is_applicable(descriptor: &ConvDescriptor, algorithm: Algorithm) -> bool {
        let Algorithm::Winograd { tile } = algorithm else { return false };
        Tile::new(&descriptor.filter, tile).is_some_and(|tile| {
            descriptor.weight_range.is_none_or(|range| is_exact(&descriptor.filter, tile, range))
        })
    }

    fn pack_weights(source: &WeightSource<'_>) -> Result<Self> {
        let filters = source.pack_shared_filters()?;
        let is_float = !source.descriptor.filter.is_integer();
        let statistics = is_float.then(|| FilterStatistics::measure(&filters)).transpose()?;
        let cache = TransformCache::new(&filters, source.descriptor.has_cold_weights);
        Ok(Self { filters, statistics, cache })
    }

    fn packed_bytes(&self) -> usize {
        self.cache.bytes()
    }
}

impl ConvAlgorithm for Winograd {
    fn estimate_cost(&self, problem: &ConvProblem<'_>, algorithm: Algorithm) -> Option<f64> {
        let dense_cycles =
            blocked::estimate_cost(&self.create_kernel(problem, algorithm)?, problem);
        let direct_cycles =
            blocked::estimate_cost(&Direct { filters: Arc::clone(&self.filters) }, problem);
        // Direct convolution precedes this family, so it wins a tie.
        match cost::is_fast_on_sparse_inputs(problem, dense_cycles, direct_cycles) {
            true => Some(dense_cycles),
            false => Some(dense_cycles.max(direct_cycles)),
        }
    }

    fn prepare(&self, problem: &ConvProblem<'_>, algorithm: Algorithm) -> Result<()> {
        self.load_kernel(problem, algorithm).map(drop)
    }

    unsafe fn run(
        &self,
        problem: &ConvProblem<'_>,
        algorithm: Algorithm,
        operands: Operands<'_>,
    ) -> Result<()> {
        // SAFETY: the filters were packed for the descriptor, and the operands match the problem.
        unsafe { blocked::run(&self.load_kernel(problem, algorithm)?, problem, operands) }
    }
}

impl TiledKernel<'_> {
    /// One filter with its tile, and the plan for its blocks. It is `None` if the filter is a phase
    /// with too few taps for a tile.
    fn plan_filter(
        &self,
        problem: &ConvProblem<'_>,
        index: usize,
        limits: &BlockLimits,
    ) -> Option<(TiledFilter<'_>, Plan)> {
        let direct = &self.layer.filters[index];
        let filter = TiledFilter {
            direct,
            tile: self.tile.adapt_to_phase(&direct.shape)?,
            cached: self.cached.as_ref().and_then(|cached| cached.matrices[index].as_ref()),
            magnitudes: self.layer.statistics.as_ref().map(|statistics| WeightMagnitudes {
                channel_scales: statistics.channel_scales(index),
                max_weight: statistics.max_weight,
            }),
        };
        let axes = [1, 2].map(|axis| problem.axes[axis].phase_upper_bound());
        let tile_count = count_tiles(filter.tile, limits.batch, limits.size, &axes);
        let schedule = Schedule { is_cached: filter.cached.is_some(), ..self.schedule };
        let plan = Plan::new(
            problem.profile,
            direct,
            filter.tile,
            schedule,
            tile_count,
            limits.channel_count,
        );
        Some((filter, plan))
    }
}

impl BlockKernel for TiledKernel<'_> {
    fn cost_model(&self, problem: &ConvProblem<'_>, axes: &[Axis; 2]) -> CostModel {
        let image_count =
            problem.descriptor.batch_hint.saturating_mul(problem.representative_axes()[0].output());
        cost::cost_model(
            problem.profile,
            &self.layer.filters[0],
            self.tile,
            self.schedule,
            image_count,
            axes,
        )
    }

    fn workspace_size(&self, problem: &ConvProblem<'_>, limits: &BlockLimits) -> WorkspaceSize {
        let sizes = problem.descriptor.representative_filters().map(|index| {
            let planned = self.plan_filter(problem, index, limits);
            planned.map_or(WorkspaceSize::ZERO, |(_, plan)| pipeline::workspace_size(&plan))
                + direct::workspace_size(problem.profile, &self.layer.filters[index], limits)
        });
        sizes.max().unwrap_or_default()
    }

    unsafe fn run_block(
        &self,
        problem: &ConvProblem<'_>,
        filter_index: usize,
        block: &Block,
        workspace: Workspace<'_>,
    ) {
        let (profile, direct) = (problem.profile, &self.layer.filters[filter_index]);
        // SAFETY: the block is valid, starts on a grain, and has this filter's geometry. The plan is
        // for its limits.
        unsafe {
            match self.plan_filter(problem, filter_index, &block.limits) {
                Some((filter, plan)) => {
                    pipeline::convolve_block(profile, &filter, &plan, block, workspace)
                }
                None => direct::convolve_block(profile, direct, block, workspace),
            }
        }
    }
}
