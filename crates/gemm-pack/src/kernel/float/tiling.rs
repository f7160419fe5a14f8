//! Covering an output block with register tiles, so that its edges run at vector speed too.

use super::args::{TileGrid, TileKernel};
use super::format::RhsFormat;
use super::table::{KernelTable, KernelsByMr};

/// The most grids that cover a block: tile widths only decrease, and each width has two heights.
pub(super) const MAX_GRID_COUNT: usize = 10;

/// Adjacent column tiles of one width.
#[derive(Clone, Copy)]
struct ColumnTiles {
    first_column: usize,
    count: usize,
    last_lanes: usize,
}

/// Calls `visit` with disjoint grids that cover `row_count` × `column_count`, and their kernels.
#[inline(always)]
pub(super) fn for_each_grid(
    table: &KernelTable,
    format: RhsFormat,
    row_count: usize,
    column_count: usize,
    mut visit: impl FnMut(TileKernel, &TileGrid),
) {
    if row_count == 0 {
        return;
    }
    // For dot products, a "vector" below is one column.
    let (lanes, panel_vectors, mut max_width) = if format == RhsFormat::Columns {
        (1, 1, 4)
    } else {
        let max_width = table.width_by_row_count.get(row_count).unwrap_or(&table.panel_vectors);
        (table.lanes, table.panel_vectors, *max_width)
    };
    let tail_lanes = column_count & (lanes - 1);
    let vector_count = (column_count + lanes - 1) >> lanes.ilog2();
    // In unpadded rows, the panel with a partial vector needs masked loads.
    let is_masked = format == RhsFormat::Rows && tail_lanes > 0;
    let unmasked_count =
        if is_masked { (vector_count - 1) & !(panel_vectors - 1) } else { vector_count };

    let mut covered = 0;
    while covered < vector_count {
        let (kernels, remaining) = if covered < unmasked_count {
            (table.kernels(format), unmasked_count - covered)
        } else {
            (&table.masked_tail, vector_count - covered)
        };
        // Every tile but the last ends on a panel boundary.
        while max_width > remaining
            || kernels[max_width].is_empty()
            || (max_width != remaining && max_width & (panel_vectors - 1) != 0)
        {
            max_width -= 1;
        }
        let (mut width, mut count) = (max_width, divide_small(remaining, max_width));
        // A tile of one vector is bound by its loads, so a last vector joins the tile before it.
        if remaining - count * width == 1 && kernels.get(width + 1).is_some_and(|k| !k.is_empty()) {
            (width, count) = if count == 1 { (width + 1, 1) } else { (width, count - 1) };
        }
        let first_column = covered * lanes;
        covered += width * count;
        let last_lanes = if covered == vector_count && tail_lanes > 0 { tail_lanes } else { lanes };
        let columns = ColumnTiles { first_column, count, last_lanes };
        cover_rows(kernels[width], row_count, columns, &mut visit);
        max_width = max_width.max(table.panel_vectors);
    }
}

/// Splits the rows into the fewest tiles, whose heights differ by at most one.
#[inline(always)]
fn cover_rows(
    kernels: KernelsByMr,
    row_count: usize,
    columns: ColumnTiles,
    visit: &mut impl FnMut(TileKernel, &TileGrid),
) {
    let max_mr = kernels[kernels.len() - 1].mr;
    let tile_count = divide_small(row_count + max_mr - 1, max_mr);
    let min_height = divide_small(row_count, tile_count);
    let higher_count = row_count - min_height * tile_count;
    for (row_tiles, tile_height) in
        [(0..higher_count, min_height + 1), (higher_count..tile_count, min_height)]
    {
        if !row_tiles.is_empty()
            && let Some(entry) = kernels.iter().find(|entry| entry.mr >= tile_height)
        {
            let grid = TileGrid {
                first_row: row_tiles.start * (min_height + 1),
                tile_height,
                row_tile_count: row_tiles.len(),
                first_column: columns.first_column,
                column_tile_count: columns.count,
                last_lanes: columns.last_lanes,
                first_row_tile: row_tiles.start,
                total_row_tile_count: tile_count,
            };
            visit(entry.kernel, &grid);
        }
    }
}

/// `a / b`, avoiding the division instruction for the quotients of the smallest GEMMs.
#[inline(always)]
fn divide_small(a: usize, b: usize) -> usize {
    match b {
        1 => a,
        _ if a < 2 * b => usize::from(a >= b),
        _ => a / b,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::HashSet;
    use tilework_simd::Backend;

    /// The kernel tester runs every block of these sizes.
    #[test]
    fn small_blocks_reach_every_kernel_of_the_table() {
        for table in Backend::available().map(KernelTable::of) {
            for format in [RhsFormat::Panels, RhsFormat::Rows, RhsFormat::Columns, RhsFormat::Pairs]
            {
                let mut reached = HashSet::new();
                for [m, n] in test_support::reference::indices([13, 8 * table.lanes + 2]) {
                    let mut grid_count = 0;
                    for_each_grid(table, format, m + 1, n + 1, |kernel, _| {
                        reached.insert(kernel as usize);
                        grid_count += 1;
                    });
                    assert!(grid_count <= MAX_GRID_COUNT);
                }
                let kernels = if format == RhsFormat::Rows {
                    &table.masked_tail
                } else {
                    table.kernels(format)
                };
                for (width, entries) in kernels.iter().enumerate() {
                    for entry in *entries {
                        let is_reached = reached.contains(&(entry.kernel as usize));
                        assert!(is_reached, "{format:?}: {} × {width}", entry.mr);
                    }
                }
            }
        }
    }
}
