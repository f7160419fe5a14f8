//! The safe entry points: they validate a call's output arguments, plan it and run it.

use super::call::LayerCall;
use super::output::Output;
use super::plan::Plan;
use super::task::Task;
use crate::bit_images::{BitDestination, BitImagesBuf, resolve_bit_output};
use crate::pixel_matrix::PixelMatrix;
use crate::pixel_source::{FloatPixels, PixelSource};
use crate::words::count_words;
use im2col::Destination;
use tilework_core::{
    Activation, CpuProfile, Error, RawMat, Residual, ResolvedResidual, Result, check, parallel,
};

impl LayerCall<'_> {
    /// Writes the f32 output.
    ///
    /// # Panics
    /// If the residual does not have the output's shape.
    pub fn write_floats<'y>(
        &self,
        residual: Option<Residual<FloatPixels<'_>>>,
        output: impl Destination<'y>,
    ) -> Result<()> {
        if let Some(beta) = self.beta {
            check::length("scaled_by", &[self.output_pixel_count()], beta.len())?;
        } else if self.layer.computes_beta && !matches!(self.source, PixelSource::Floats(_)) {
            let reason = "mean_input_scale cannot compute β from bit-packed input; \
                          pass f32 input, or supply β with scaled_by";
            return Err(Error::conflict("input", reason));
        }
        if let Some(tensor) = residual.and_then(Residual::tensor) {
            assert_eq!(tensor.shape(), [self.output_pixel_count(), self.output_shape.channels]);
        }
        let matrix = PixelMatrix::from(output.images(self.output_shape, self.input_layout)?.raw());
        let residual = residual.map(|residual| {
            ResolvedResidual::new(residual.map(FloatPixels::matrix), &self.layer.activation, matrix)
        });
        let has_beta = self.beta.is_some() || self.layer.computes_beta;
        // SAFETY: the destination has the output's shape and is borrowed exclusively for `'y`. The
        // residual has that shape too, and is either borrowed immutably or the destination itself.
        unsafe { self.execute(Output::Floats { matrix, residual, has_beta }) }
    }

    /// Writes the dot products.
    pub fn write_dots<'y>(&self, output: impl Destination<'y, i32>) -> Result<()> {
        require_float_output("scaled_by", self.beta.is_some(), "dots")?;
        let matrix = output.images(self.output_shape, self.input_layout)?.raw().into();
        // SAFETY: the destination has the output's shape and is borrowed exclusively for `'y`.
        unsafe { self.execute(Output::Dots(matrix)) }
    }

    /// Writes the signs of the f32 output.
    pub fn write_signs<'y>(&self, output: impl BitDestination<'y>) -> Result<()> {
        require_float_output("scaled_by", self.beta.is_some(), "signs")?;
        require_float_output("mean_input_scale", self.layer.computes_beta, "signs")?;
        require_float_output("activation", self.layer.activation != Activation::Identity, "signs")?;
        let start = resolve_bit_output(output, self.output_shape)?.as_mut_ptr();
        let pixel_words = count_words(self.output_shape.channels);
        let words = RawMat::row_major(start, self.output_pixel_count(), pixel_words, pixel_words);
        // SAFETY: `resolve_bit_output` has checked that the slice, which is borrowed exclusively
        // for `'y`, has `pixel_words` words for each output pixel.
        unsafe { self.execute(Output::Signs(words)) }
    }

    pub fn allocate_signs(&self) -> Result<BitImagesBuf> {
        let mut output = BitImagesBuf::new(self.output_shape)?;
        self.write_signs(&mut output)?;
        Ok(output)
    }

    /// # Safety
    /// - `output` has the pixels and channels of `self.output_shape`, and is writable. Nothing else
    ///   accesses it during the call.
    /// - Its residual has the same shape and is readable. It overlaps the output only if it is
    ///   marked as the output.
    unsafe fn execute(&self, output: Output) -> Result<()> {
        let (filters, [height_axis, width_axis]) = (&self.layer.filters, self.geometry.axes());
        assert_eq!(self.output_shape.channels, filters.groups.total_outputs());
        assert_eq!(height_axis.kernel() * width_axis.kernel(), filters.tap_count);
        if self.output_pixel_count() == 0 {
            return Ok(());
        }
        let profile = CpuProfile::current();
        let plan = Plan::new(profile, self, &output);
        let thread_count = parallel::estimate_thread_count(profile, plan.estimate_total_cycles());
        let partition = plan.partition(thread_count);
        let task = Task { profile, call: self, plan: &plan, output };
        let workspace_size = task.workspace_size(partition.largest_block()[1]);
        partition.run(workspace_size, |[pixels, panels], workspace| {
            // SAFETY: the blocks of the partition are disjoint parts of the writable output, and
            // the plan does not split panels that share a word.
            unsafe { task.compute_block(pixels, panels, workspace) }
        })
    }
}

fn require_float_output(argument: &'static str, is_set: bool, method: &str) -> Result<()> {
    if !is_set {
        return Ok(());
    }
    let reason = format_args!("it applies only to the f32 output of `forward`, not to `{method}`");
    Err(Error::conflict(argument, reason))
}
