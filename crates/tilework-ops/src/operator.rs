//! The methods that all operators of one input have, defined once.

use crate::shape::TensorShape;
use crate::tensor::{RawTensor, SharedPointer, Tensor, TensorBuf, TensorMut, check_len};
use tilework_core::Result;

/// An operator with one input.
pub(crate) trait Operator {
    /// The output's element type.
    type Element: Copy;

    /// Validates the input's shape, and returns the output's.
    fn infer_shape(&self, input: &TensorShape) -> Result<TensorShape>;

    /// Writes every element of `output`, or none if it fails. It reads none before writing it.
    ///
    /// # Safety
    /// - `output` is not empty, and has the shape that `infer_shape` returned for `input`.
    /// - `input` is readable, and `output` is writable.
    /// - They do not overlap, except that they may be identical for an [`InPlaceOperator`].
    unsafe fn run(&self, input: RawTensor<'_>, output: RawTensor<'_, Self::Element>) -> Result<()>;
}

/// An operator that keeps its input's shape, and whose `run` accepts the input as the output.
pub(crate) trait InPlaceOperator: Operator<Element = f32> {}

/// # Safety
/// As for [`Operator::run`], except that the output may be empty.
#[inline]
unsafe fn run_unless_empty<O: Operator>(
    operator: &O,
    input: RawTensor<'_>,
    output: RawTensor<'_, O::Element>,
) -> Result<()> {
    match output.shape.element_count() {
        0 => Ok(()),
        // SAFETY: the output is not empty, and the other preconditions are the same.
        _ => unsafe { operator.run(input, output) },
    }
}

pub(crate) fn forward<O: Operator>(
    operator: &O,
    input: Tensor<'_>,
) -> Result<TensorBuf<O::Element>> {
    let shape = &operator.infer_shape(input.raw().shape)?;
    // SAFETY: the output is a new buffer of the inferred shape, all of which `run` initialises.
    unsafe {
        TensorBuf::written_by(*shape, |start| {
            run_unless_empty(operator, input.raw(), RawTensor { start, shape })
        })
    }
}

pub(crate) fn forward_into<O: Operator>(
    operator: &O,
    input: Tensor<'_>,
    output: &mut [O::Element],
) -> Result<()> {
    let shape = &operator.infer_shape(input.raw().shape)?;
    check_len("output", shape, output.len())?;
    let output = RawTensor { start: SharedPointer(output.as_mut_ptr()), shape };
    // SAFETY: the output holds the inferred shape, and is borrowed exclusively.
    unsafe { run_unless_empty(operator, input.raw(), output) }
}

pub(crate) fn forward_in_place(
    operator: &impl InPlaceOperator,
    mut values: TensorMut<'_>,
) -> Result<()> {
    let values = values.raw();
    let shape = operator.infer_shape(values.shape)?;
    debug_assert_eq!(&shape, values.shape);
    // SAFETY: the operator keeps the shape and accepts identical tensors, which are writable.
    unsafe { run_unless_empty(operator, values, values) }
}

/// Defines the public methods of an [`Operator`], and with `in_place` makes it an
/// [`InPlaceOperator`].
macro_rules! define_forward_methods {
    ($operator:ty => $element:ty) => {
        impl $operator {
            /// The shape of the output for an input of `input_shape`.
            pub fn output_shape(&self, input_shape: &[usize]) -> $crate::Result<$crate::TensorShape> {
                let input_shape = $crate::TensorShape::from_argument("input", input_shape)?;
                $crate::operator::Operator::infer_shape(self, &input_shape)
            }

            /// Applies the operator to `input`, and returns a new tensor.
            pub fn forward<'a>(
                &self,
                input: impl Into<$crate::Tensor<'a>>,
            ) -> $crate::Result<$crate::TensorBuf<$element>> {
                $crate::operator::forward(self, input.into())
            }

            /// As [`forward`](Self::forward), into a slice of exactly the output's length. Repeated
            /// calls allocate nothing.
            pub fn forward_into<'a>(
                &self,
                input: impl Into<$crate::Tensor<'a>>,
                output: &mut [$element],
            ) -> $crate::Result<()> {
                $crate::operator::forward_into(self, input.into(), output)
            }
        }
    };
    ($operator:ty, in_place) => {
        $crate::operator::define_forward_methods!($operator => f32);

        impl $crate::operator::InPlaceOperator for $operator {}

        impl $operator {
            /// As [`forward_into`](Self::forward_into), replacing `values` with the result.
            pub fn forward_in_place<'a>(
                &self,
                values: impl Into<$crate::TensorMut<'a>>,
            ) -> $crate::Result<()> {
                $crate::operator::forward_in_place(self, values.into())
            }
        }
    };
}

/// Defines a builder's `isa` method, and a setter for each listed field. With `= Some` the field is
/// an `Option`.
macro_rules! define_setters {
    ($($(#[$doc:meta])* $field:ident: $type:ty $(= $wrapper:ident)?,)*) => {
        $($(#[$doc])*
        pub fn $field(mut self, $field: $type) -> Self {
            self.$field = $($wrapper)?($field);
            self
        })*

        /// Sets the instruction set. The default is [`Isa::best`](crate::Isa::best).
        pub fn isa(mut self, isa: $crate::Isa) -> Self {
            self.isa = isa;
            self
        }
    };
}

pub(crate) use {define_forward_methods, define_setters};
