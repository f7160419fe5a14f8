//! A bounded cache of a layer's transformed filters.

use super::filter_transform::{FilterBlock, FilterTransform};
use super::points::PointGroup;
use super::tile::Tile;
use crate::filter::PackedFilter;
use gemm_pack::pack::PackedMatrices;
use std::sync::{Arc, Mutex, PoisonError};
use tilework_core::Result;
use tilework_core::memory::{Buffer, try_reserve};

/// A layer's cache holds at most this many times its weights, and at most this many bytes.
const MAX_BYTES_PER_WEIGHT_BYTE: usize = 10;
const MAX_BYTES: usize = 16 << 20;
/// On images of fewer output pixels than this, reading transformed filters from memory takes about as long as
/// computing them. They are then cached only if they are small enough to stay in L3.
const MIN_COMPUTE_BOUND_PIXELS: usize = 512;
const MAX_L3_RESIDENT_BYTES: usize = 4 << 20;
/// The same for a layer that shares L3 with the rest of a network.
const MAX_SHARED_L3_RESIDENT_BYTES: usize = 1 << 20;

/// All filters of a layer, transformed for one tile size.
#[derive(Debug)]
pub(super) struct TransformedFilters {
    outputs: [usize; 2],
    /// For each filter that has a tile, a matrix for each group and point.
    pub matrices: Vec<Option<PackedMatrices>>,
    bytes: usize,
}

/// Entries are added until the capacity is reached, and are never evicted. Other tile sizes then
/// transform their filters on the fly, with bitwise identical results.
#[derive(Debug)]
pub(super) struct TransformCache {
    entries: Mutex<Vec<Arc<TransformedFilters>>>,
    capacity_bytes: usize,
    /// The largest entry for a small image.
    max_resident_bytes: usize,
}

impl TransformCache {
    pub fn new(filters: &[PackedFilter], has_cold_weights: bool) -> Self {
        let count_weights = |PackedFilter { shape, .. }: &PackedFilter| {
            shape.reduction_len() * shape.outputs * shape.group_count
        };
        let weight_bytes = filters.iter().map(count_weights).sum::<usize>() * size_of::<f32>();
        let capacity_bytes = weight_bytes.saturating_mul(MAX_BYTES_PER_WEIGHT_BYTE).min(MAX_BYTES);
        let max_resident_bytes =
            if has_cold_weights { MAX_SHARED_L3_RESIDENT_BYTES } else { MAX_L3_RESIDENT_BYTES };
        Self { entries: Mutex::default(), capacity_bytes, max_resident_bytes }
    }

    /// Whether images of `pixel_count` outputs should use the cache. It ignores the cache's contents.
    pub fn should_store(&self, filters: &[PackedFilter], tile: Tile, pixel_count: usize) -> bool {
        let bytes = measure_bytes(filters, tile);
        bytes <= self.capacity_bytes
            && (pixel_count >= MIN_COMPUTE_BOUND_PIXELS || bytes <= self.max_resident_bytes)
    }

    /// The entry for `tile`, which is added if it is missing and fits.
    pub fn get_or_insert(
        &self,
        filters: &[PackedFilter],
        tile: Tile,
    ) -> Result<Option<Arc<TransformedFilters>>> {
        // Nothing under the lock calls rayon, so this thread cannot steal a task that takes it too.
        let mut entries = self.entries.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(entry) = entries.iter().find(|entry| entry.outputs == tile.outputs) {
            return Ok(Some(Arc::clone(entry)));
        }
        let bytes = measure_bytes(filters, tile);
        if entries.iter().map(|entry| entry.bytes).sum::<usize>() + bytes > self.capacity_bytes {
            return Ok(None);
        }
        let mut matrices = Vec::new();
        try_reserve("weights", &mut matrices, filters.len())?;
        for filter in filters {
            let tile = tile.adapt_to_phase(&filter.shape);
            matrices.push(tile.map(|tile| transform_filter(filter, tile)).transpose()?);
        }
        entries.push(Arc::new(TransformedFilters { outputs: tile.outputs, matrices, bytes }));
        Ok(entries.last().cloned())
    }

    /// The current size of all entries.
    pub fn bytes(&self) -> usize {
        self.entries
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .iter()
            .map(|entry| entry.bytes)
            .sum()
    }
}

/// The size of the entry for `tile`.
fn measure_bytes(filters: &[PackedFilter], tile: Tile) -> usize {
    let measure = |PackedFilter { shape, matrices }: &PackedFilter| {
        let point_count = tile.adapt_to_phase(shape).map_or(0, |tile| tile.point_count());
        let column_count = shape.outputs.next_multiple_of(matrices.panel_width());
        (shape.group_count * tile.depth(shape) * column_count * size_of::<f32>())
            .saturating_mul(point_count)
    };
    filters.iter().map(measure).fold(0, usize::saturating_add)
}

fn transform_filter(filter: &PackedFilter, tile: Tile) -> Result<PackedMatrices> {
    /// The K block, which only needs to fit L1.
    const KC: usize = 64;
    let PackedFilter { shape, matrices: direct } = filter;
    let (depth, width, point_count) = (tile.depth(shape), direct.panel_width(), tile.point_count());
    let mut matrices = PackedMatrices::zeroed(
        shape.backend,
        direct.format(),
        shape.group_count * point_count,
        depth,
        shape.outputs,
    )?;
    let (transform, panel_count) =
        (FilterTransform { filter, tile }, shape.outputs.div_ceil(width));
    let matrix_len = panel_count * depth * width;
    let mut scratch = Buffer::zeroed("weights", FilterTransform::scratch_len(tile, KC * width))?;
    for (group, panel) in (0..shape.group_count).flat_map(|g| (0..panel_count).map(move |p| (g, p)))
    {
        for first_row in (0..depth).step_by(KC) {
            let k = first_row..depth.min(first_row + KC);
            let (start, len) = ((panel * depth + first_row) * width, k.len() * width);
            let block = FilterBlock { group, panels: panel..panel + 1, k };
            transform.for_each_row(&block, &mut scratch, &mut |row, polynomial| {
                for (column, points) in tile.list_point_groups(1) {
                    let matrix = group * point_count + row * tile.points[1] + column;
                    let target = &mut matrices.as_mut_slice()[matrix * matrix_len + start..];
                    match points {
                        PointGroup::Single { tap } => target[..len].copy_from_slice(
                            &polynomial.values[tap * polynomial.tap_stride..][..len],
                        ),
                        PointGroup::Pair { point } => {
                            let (plus, minus) = target.split_at_mut(matrix_len);
                            let results = [&mut plus[..len], &mut minus[..len]];
                            transform.evaluate_pair(polynomial, 0, point, results);
                        }
                    }
                }
            });
        }
    }
    Ok(matrices)
}
