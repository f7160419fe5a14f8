//! Max pooling that also returns the index of each maximum.

use super::argmax::ArgmaxArgs;
use super::layer::Pool;
use crate::kind::{Max, Rank};
use im2col::{BatchShape, Destination, Dims, Images, ImagesBuf};
use tilework_core::memory::Workspace;
use tilework_core::parallel::{GridPartition, RangePartitioner, estimate_thread_count};
use tilework_core::{CpuProfile, Error, Result};
use tilework_simd::{MAX_LANES, with_simd};

/// The cost of comparing one element with the running maximum.
const CYCLES_PER_TAP: f64 = 0.4;
/// The cost of storing one maximum and its index.
const CYCLES_PER_OUTPUT: f64 = 1.0;

/// The maxima, and their indices.
type MaximaAndIndices<S> = (ImagesBuf<f32, S>, ImagesBuf<i64, S>);

impl<R: Rank> Pool<R, Max> {
    /// As [`forward`](Self::forward), and also returns the index of each maximum, as PyTorch does with
    /// `return_indices=True`.
    ///
    /// In either layout, an index is `(slice · height + row) · width + column` in the input. It is that
    /// of the window's last NaN, or else of its first maximum, or −1 if the window is all padding. A
    /// sample may have at most 2³² pixels.
    pub fn forward_with_indices<'x>(
        &self,
        x: impl Into<Images<'x, f32, R::Shape>>,
    ) -> Result<MaximaAndIndices<R::Shape>> {
        let x = x.into();
        let shape = self.output_shape(x.shape())?;
        let (mut maxima, mut indices) =
            (ImagesBuf::zeros(shape, x.layout())?, ImagesBuf::zeros(shape, x.layout())?);
        self.forward_with_indices_into(x, &mut maxima, &mut indices)?;
        Ok((maxima, indices))
    }

    /// As [`forward_with_indices`](Self::forward_with_indices), into `out` and `indices`, which both
    /// have the [output shape](Self::output_shape).
    pub fn forward_with_indices_into<'x, 'y, 'i>(
        &self,
        x: impl Into<Images<'x, f32, R::Shape>>,
        out: impl Destination<'y, f32, R::Shape>,
        indices: impl Destination<'i, i64, R::Shape>,
    ) -> Result<()> {
        let x = x.into();
        let ((axes, shape), input) = (self.infer_geometry(x.shape())?, x.raw());
        if u32::try_from(input.shape.pixel_count() - 1).is_err() {
            let reason =
                format_args!("indices support at most 2³² pixels in a sample, got {}", x.shape());
            return Err(Error::unsupported("input", reason));
        }
        let maxima = out.images(shape, x.layout())?.raw();
        let indices =
            indices.images(shape, x.layout()).map_err(|error| error.context("indices"))?.raw();
        let shape = shape.to_dims().into_array();
        if shape.contains(&0) {
            return Ok(());
        }

        let tap_count: f64 =
            axes.iter().map(|axis| axis.kernel().min(axis.input()) as f64).product();
        let estimate_cycles = |block: [usize; 5]| {
            block.iter().product::<usize>() as f64
                * (tap_count * CYCLES_PER_TAP + CYCLES_PER_OUTPUT)
        };
        // Threads write whole cache lines.
        let grain = Dims { width: MAX_LANES, channels: MAX_LANES, ..Dims::splat(1) }.into_array();
        let partitioners =
            std::array::from_fn(|axis| RangePartitioner::new(0..shape[axis], grain[axis]));
        let thread_count = estimate_thread_count(CpuProfile::current(), estimate_cycles(shape));
        let args = ArgmaxArgs { axes, input, maxima, indices };
        GridPartition::new(partitioners, thread_count, estimate_cycles).run_in(
            Workspace::default(),
            |block, _| {
                // SAFETY: the axes and both output shapes were inferred from the input's. The blocks are
                // disjoint, and the outputs are borrowed exclusively.
                with_simd!(self.backend, |simd| unsafe {
                    args.pool_block(simd, Dims::from_array(block))
                })
            },
        );
        Ok(())
    }
}
