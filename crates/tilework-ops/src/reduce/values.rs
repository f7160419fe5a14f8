//! The reductions whose results are values.

use super::kernel::{Reduction, ReductionInput, ReductionKernel};
use super::selection::{AxisSelection, define_selection_setters};
use crate::operator::{Operator, define_forward_methods, define_setters};
use crate::shape::TensorShape;
use crate::tensor::RawTensor;
use tilework_core::Result;
use tilework_simd::{Backend, Isa};

/// A [`Reduction`] over any set of axes.
#[derive(Clone, Debug)]
pub struct Reduce {
    backend: Backend,
    reduction: Reduction,
    selection: AxisSelection,
}

/// The settings of a [`Reduce`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ReduceBuilder {
    reduction: Reduction,
    selection: AxisSelection,
    isa: Isa,
}

impl Reduce {
    /// Starts a reduction over all axes.
    pub fn builder(reduction: Reduction) -> ReduceBuilder {
        ReduceBuilder { reduction, selection: AxisSelection::default(), isa: Isa::best() }
    }

    /// Turns the kernel's results for `term_count` terms into the reduction's.
    fn finish_results(&self, results: &mut [f32], term_count: usize) {
        match self.reduction {
            Reduction::Mean => results.iter_mut().for_each(|sum| *sum /= term_count as f32),
            Reduction::L2 => results.iter_mut().for_each(|sum| *sum = sum.sqrt()),
            _ => {}
        }
    }
}

impl ReduceBuilder {
    define_selection_setters!();
    define_setters!();

    /// Validates the settings.
    pub fn build(self) -> Result<Reduce> {
        let Self { reduction, selection, isa } = self;
        Ok(Reduce { backend: Backend::new(isa)?, reduction, selection })
    }
}

impl Operator for Reduce {
    type Element = f32;

    fn infer_shape(&self, input: &TensorShape) -> Result<TensorShape> {
        self.selection.infer_shape(input)
    }

    unsafe fn run(&self, input: RawTensor<'_>, output: RawTensor<'_>) -> Result<()> {
        let (kernel, output_count) =
            (ReductionKernel::new(self.reduction), output.shape.element_count());
        let term_count = input.shape.element_count() / output_count;
        if term_count == 0 {
            let mut result = [kernel.identity];
            self.finish_results(&mut result, 0);
            // SAFETY: `index` is inside the output.
            (0..output_count).for_each(|index| unsafe { output.start.at(index).write(result[0]) });
            return Ok(());
        }
        let input = ReductionInput::new(self.backend, input, &self.selection)?;
        // SAFETY: the input is readable, and the tiles partition the output.
        unsafe {
            input.run(kernel, &|first_output, results| {
                self.finish_results(results, term_count);
                output
                    .start
                    .at(first_output)
                    .copy_from_nonoverlapping(results.as_ptr(), results.len());
            })
        }
    }
}

define_forward_methods!(Reduce => f32);
