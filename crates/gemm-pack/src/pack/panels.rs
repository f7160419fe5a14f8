//! Copying a strided matrix into panels.

use tilework_core::RawMat;
use tilework_core::memory::CACHE_LINE_BYTES;
use tilework_simd::{Backend, Simd, prefetch, with_simd};

/// Copies `source` into consecutive panels of `width` columns, and zero-pads the last one.
///
/// # Safety
/// `source` is readable, and does not overlap `target`.
///
/// # Panics
/// If `width` is not a whole number of vectors, or `target` does not hold all panels.
pub unsafe fn pack_panels(backend: Backend, source: RawMat, target: &mut [f32], width: usize) {
    let RawMat { row_count, column_count, .. } = source;
    assert!(width.is_multiple_of(backend.lanes()));
    let target = &mut target[..row_count * column_count.next_multiple_of(width)];
    if source.has_contiguous_rows() {
        // SAFETY: the rows are contiguous, and `width` and `target` were checked above.
        return with_simd!(backend, |simd| unsafe { pack_rows(simd, source, target, width) });
    }
    for first in (0..column_count).step_by(width) {
        let block = source.block(0..row_count, first..column_count.min(first + width));
        let panel = &mut target[first * row_count..][..row_count * width];
        if block.column_count < width {
            panel.fill(0.0);
        }
        let panel = RawMat::row_major(panel.as_mut_ptr(), row_count, block.column_count, width);
        // SAFETY: `block` is part of `source`, and `panel` has its shape and is inside `target`.
        unsafe { panel.copy_from(backend, block) };
    }
}

/// # Safety
/// `source` is readable and has contiguous rows. `width` is a whole number of vectors, and `target`
/// holds all panels.
#[inline(always)]
unsafe fn pack_rows<S: Simd>(simd: S, source: RawMat, target: &mut [f32], width: usize) {
    /// The number of rows that are read together, so that each panel is written several cache lines
    /// at a time.
    const BAND_ROWS: usize = 8;
    let RawMat { row_count, column_count, .. } = source;
    let prefetch_offset = source.row_stride.wrapping_mul(2 * BAND_ROWS as isize);
    let nr = S::PANEL_VECTORS * S::LANES;
    for first_row in (0..row_count).step_by(BAND_ROWS) {
        for first_column in (0..column_count).step_by(width) {
            let remaining = column_count - first_column;
            for row in first_row..row_count.min(first_row + BAND_ROWS) {
                let from = source.at(row, 0).wrapping_add(first_column);
                let to = target.as_mut_ptr().wrapping_add(first_column * row_count + row * width);
                for byte in (0..nr * size_of::<f32>()).step_by(CACHE_LINE_BYTES) {
                    prefetch(from.wrapping_offset(prefetch_offset).wrapping_byte_add(byte));
                }
                // SAFETY: `from` has `remaining` elements, and `to` has `width`.
                unsafe {
                    if remaining >= nr && width == nr {
                        for v in 0..S::PANEL_VECTORS {
                            simd.store(to.add(v * S::LANES), simd.load(from.add(v * S::LANES)));
                        }
                    } else {
                        for lane in (0..width).step_by(S::LANES) {
                            let lane_count = remaining.saturating_sub(lane);
                            simd.store(
                                to.add(lane),
                                simd.load_up_to(from.wrapping_add(lane), lane_count),
                            );
                        }
                    }
                }
            }
        }
    }
}

/// Rounds whole panel rows to the nearest half-precision values, in the layout of `format`.
#[cfg(feature = "half")]
pub(super) fn narrow_panel(
    backend: Backend,
    format: crate::kernel::RhsFormat,
    source: &[f32],
    target: &mut [u16],
) {
    use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
    use half::{bf16, f16};
    if format == crate::kernel::RhsFormat::F16Panels {
        return target.reinterpret_cast_mut::<f16>().convert_from_f32_slice(source);
    }
    let (lanes, words) = (backend.lanes(), bytemuck::cast_slice_mut::<u16, u32>(target));
    let round = |value: f32| u32::from(bf16::from_f32(value).to_bits());
    for (pair, words) in source.chunks_exact(2 * lanes).zip(words.chunks_exact_mut(lanes)) {
        for (lane, word) in words.iter_mut().enumerate() {
            *word = round(pair[lane]) | round(pair[lanes + lane]) << 16;
        }
    }
}

/// The exact inverse of [`narrow_panel`].
#[cfg(feature = "half")]
pub(super) fn widen_panel(
    backend: Backend,
    format: crate::kernel::RhsFormat,
    source: &[u16],
    target: &mut [f32],
) {
    use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
    if format == crate::kernel::RhsFormat::F16Panels {
        return source.reinterpret_cast::<half::f16>().convert_to_f32_slice(target);
    }
    let (lanes, words) = (backend.lanes(), bytemuck::cast_slice::<u16, u32>(source));
    for (pair, words) in target.chunks_exact_mut(2 * lanes).zip(words.chunks_exact(lanes)) {
        let (low, high) = pair.split_at_mut(lanes);
        for ((low, high), &word) in low.iter_mut().zip(high).zip(words) {
            (*low, *high) = (f32::from_bits(word << 16), f32::from_bits(word & 0xffff_0000));
        }
    }
}
