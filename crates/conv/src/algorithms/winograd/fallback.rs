//! Direct convolution of the tiles that fail the range check.
//!
//! In an image of very uneven magnitudes most tiles fail it. They are merged into rectangles, on which
//! direct convolution is as fast as on the whole image.

use super::strip::Strip;
use super::tile::TiledFilter;
use crate::algorithms::direct;
use crate::driver::Block;
use tilework_core::CpuProfile;
use tilework_core::memory::Workspace;

/// Strips with the same columns, each directly below the previous one.
#[derive(Clone, Copy)]
struct Rectangle {
    top: Strip,
    strip_count: usize,
}

pub(super) struct Fallback<'a> {
    profile: &'a CpuProfile,
    filter: &'a TiledFilter<'a>,
    block: &'a Block,
    workspace: Workspace<'a>,
    /// The strip that the next tiles may extend to the right.
    strip: Option<Strip>,
    /// The rectangle that `strip` may extend downwards.
    rectangle: Option<Rectangle>,
}

impl<'a> Fallback<'a> {
    /// `workspace` is direct convolution's, for the block's limits.
    pub fn new(
        profile: &'a CpuProfile,
        filter: &'a TiledFilter<'a>,
        block: &'a Block,
        workspace: Workspace<'a>,
    ) -> Self {
        Self { profile, filter, block, workspace, strip: None, rectangle: None }
    }

    /// Computes the outputs of `tiles`, now or by the time that [`finish`](Self::finish) returns.
    ///
    /// # Safety
    /// The block meets the preconditions of [`direct::convolve_block`], and `tiles` are part of it.
    pub unsafe fn push(&mut self, tiles: Strip) {
        if let Some(strip) = &mut self.strip
            && let next =
                strip.select(self.block, self.filter.tile, strip.tile_count..strip.tile_count)
            && (next.sample, next.first_output) == (tiles.sample, tiles.first_output)
        {
            strip.tile_count += tiles.tile_count;
        } else if let Some(strip) = self.strip.replace(tiles) {
            // SAFETY: the strip consists of pushed tiles.
            unsafe { self.close_strip(strip) };
        }
    }

    /// Computes all tiles that are still pending.
    ///
    /// # Safety
    /// The block meets the preconditions of [`direct::convolve_block`].
    pub unsafe fn finish(mut self) {
        // SAFETY: both consist of pushed tiles.
        unsafe {
            if let Some(strip) = self.strip.take() {
                self.close_strip(strip);
            }
            if let Some(rectangle) = self.rectangle.take() {
                self.convolve(rectangle);
            }
        }
    }

    /// # Safety
    /// As for [`push`](Self::push).
    unsafe fn close_strip(&mut self, strip: Strip) {
        let strip_height = self.filter.tile.outputs[0] * self.block.grid.axes[0].dilation();
        if let Some(Rectangle { top, strip_count }) = &mut self.rectangle
            && (top.sample, top.tile_count) == (strip.sample, strip.tile_count)
            && [top.first_output[0] + *strip_count * strip_height, top.first_output[1]]
                == strip.first_output
        {
            *strip_count += 1;
        } else if let Some(rectangle) =
            self.rectangle.replace(Rectangle { top: strip, strip_count: 1 })
        {
            // SAFETY: the rectangle consists of pushed tiles.
            unsafe { self.convolve(rectangle) };
        }
    }

    /// # Safety
    /// As for [`push`](Self::push).
    unsafe fn convolve(&mut self, Rectangle { top, strip_count }: Rectangle) {
        let ([tile_height, tile_width], axes) = (self.filter.tile.outputs, &self.block.grid.axes);
        let size = [strip_count * tile_height, top.tile_count * tile_width];
        let part =
            self.block.select(top.sample, top.first_output, size, axes.map(|axis| axis.dilation()));
        // SAFETY: `select` clips the rectangle to the block, so it is valid and has the same channels.
        unsafe {
            direct::convolve_block(
                self.profile,
                self.filter.direct,
                &part,
                self.workspace.reborrow(),
            )
        };
    }
}
