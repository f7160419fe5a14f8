//! Copies between layouts.

use super::borrowed::Images;
use super::destination::Destination;
use super::owned::ImagesBuf;
use super::shape::{BatchShape, Dims, Layout};
use tilework_core::memory::Workspace;
use tilework_core::parallel::{GridPartition, RangePartitioner, estimate_thread_count};
use tilework_core::{CpuProfile, Result};
use tilework_simd::{Backend, MAX_LANES};

impl<S: BatchShape> Images<'_, f32, S> {
    /// Copies the batch into a new buffer that has the given `layout`.
    pub fn to_layout(self, layout: Layout) -> Result<ImagesBuf<f32, S>> {
        // SAFETY: `copy_into` writes every element through a raw pointer, and reads none.
        unsafe { ImagesBuf::written_by(self.shape(), layout, |output| self.copy_into(output)) }
    }

    /// Copies the batch into `output`, which has the same shape and either layout. Large batches
    /// are copied in parallel, on the caller's rayon pool.
    pub fn copy_into<'y>(self, output: impl Destination<'y, f32, S>) -> Result<()> {
        let (source, output) = (self.raw(), output.images(self.shape(), self.layout())?.raw());
        let (profile, shape) = (CpuProfile::current(), source.shape.into_array());
        if shape.contains(&0) {
            return Ok(());
        }
        let cycles_per_element = match source.layout == output.layout {
            true => profile.copy_cycles_per_element,
            false => profile.transpose_cycles_per_element,
        };
        let estimate_cycles =
            |block: [usize; 5]| block.iter().product::<usize>() as f64 * cycles_per_element;
        // Whole cache lines of columns and channels keep threads from sharing lines.
        let grain_sizes =
            Dims { width: MAX_LANES, channels: MAX_LANES, ..Dims::splat(1) }.into_array();
        let axes =
            std::array::from_fn(|axis| RangePartitioner::new(0..shape[axis], grain_sizes[axis]));
        let thread_count = estimate_thread_count(profile, estimate_cycles(shape));
        let partition = GridPartition::new(axes, thread_count, estimate_cycles);
        partition.run_in(Workspace::default(), |block, _| {
            let block = Dims::from_array(block);
            let (origin, shape) = (block.map(|range| range.start), block.map(|range| range.len()));
            // SAFETY: the blocks are disjoint and within both views, and `output` is borrowed
            // exclusively, so it does not overlap `source`.
            unsafe {
                output.block(origin, shape).copy_from(Backend::best(), source.block(origin, shape))
            }
        });
        Ok(())
    }
}

impl<S: BatchShape> ImagesBuf<f32, S> {
    /// Copies the batch into a new buffer that has the given `layout`.
    pub fn to_layout(&self, layout: Layout) -> Result<Self> {
        self.view().to_layout(layout)
    }
}
