//! Building and calling a chain of element-wise steps.

use super::driver::{ChainCall, MAX_INPUT_COUNT};
use super::function::{Binary, Function, Operand, Step, Unary};
use super::scale_shift::align_channels;
use crate::operator::define_setters;
use crate::shape::TensorShape;
use crate::tensor::{RawTensor, SharedPointer, Tensor, TensorBuf, TensorMut, check_len};
use im2col::Layout;
use tilework_core::{Activation, Error, Result, check};
use tilework_simd::{Backend, Isa};

/// One or more element-wise steps, which run in one pass over memory.
///
/// The chain's value starts as input 0, and each step replaces it. The inputs are broadcast against
/// each other as in NumPy.
///
/// ```
/// use tilework_ops::{Activation, Binary, Elementwise, Operand, Tensor};
///
/// // relu(x · scale − 1)
/// let chain = Elementwise::builder()
///     .binary(Binary::Mul, Operand::Input(1))
///     .binary(Binary::Sub, Operand::Scalar(1.0))
///     .activation(Activation::Relu)
///     .build()?;
/// let x = Tensor::new(&[1.0, 2.0, 3.0, 4.0], &[2, 2])?;
/// let scale = Tensor::new(&[0.5, 2.0], &[2])?;
/// assert_eq!(chain.forward(&[x, scale])?.as_slice(), [0.0, 3.0, 0.5, 7.0]);
/// # Ok::<(), tilework_ops::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Elementwise {
    backend: Backend,
    steps: Vec<Step>,
    input_count: usize,
    /// The slopes of each PReLU. They follow the caller's inputs.
    slopes: Vec<Vec<f32>>,
    layout: Layout,
}

/// The settings of an [`Elementwise`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ElementwiseBuilder {
    steps: Vec<Step>,
    input_count: Option<usize>,
    layout: Layout,
    isa: Isa,
}

impl ElementwiseBuilder {
    /// Appends `value = function(value)`.
    pub fn unary(self, function: Unary) -> Self {
        self.push_step(Function::Unary(function), &[])
    }

    /// Appends `value = activation(value)`, which gives the bits that a layer's epilogue does.
    pub fn activation(self, activation: Activation) -> Self {
        self.push_step(Function::Activation(activation), &[])
    }

    /// Appends `value = function(value, operand)`.
    ///
    /// A [`Binary::Pow`] with the [`Operand::Scalar`] exponent 1, 2 or −1 is correctly rounded, and
    /// much faster.
    pub fn binary(self, function: Binary, operand: Operand) -> Self {
        match (function, operand) {
            (Binary::Pow, Operand::Scalar(1.0)) => self.activation(Activation::Identity),
            (Binary::Pow, Operand::Scalar(2.0)) => self.binary(Binary::Mul, Operand::Value),
            (Binary::Pow, Operand::Scalar(-1.0)) => self.unary(Unary::Reciprocal),
            _ => self.push_step(Function::Binary(function), &[Operand::Value, operand]),
        }
    }

    /// Appends `value = function(operand, value)`.
    pub fn binary_reversed(self, function: Binary, operand: Operand) -> Self {
        self.push_step(Function::Binary(function), &[operand, Operand::Value])
    }

    /// Appends `value = value · scale + shift`.
    pub fn mul_add(self, scale: Operand, shift: Operand) -> Self {
        self.push_step(Function::MulAdd, &[Operand::Value, scale, shift])
    }

    /// Appends `value = if value != 0 { if_true } else { if_false }`, which is ONNX's `Where`.
    pub fn select(self, if_true: Operand, if_false: Operand) -> Self {
        self.push_step(Function::Select, &[Operand::Value, if_true, if_false])
    }

    define_setters! {
        /// Sets the number of inputs of a call. The default is the fewest that the steps need. An
        /// input that no step reads still takes part in broadcasting.
        input_count: usize = Some,
        /// Sets the axis of an [`Activation::Prelu`]'s slopes: axis 1 for [`Layout::Nchw`], which is
        /// the default, and the last one for [`Layout::Nhwc`].
        layout: Layout,
    }

    /// Validates the steps. A chain without any copies input 0.
    pub fn build(mut self) -> Result<Elementwise> {
        if self.steps.is_empty() {
            self = self.activation(Activation::Identity);
        }
        let Self { mut steps, input_count, layout, isa } = self;
        let operands = steps.iter().flat_map(|step| step.arguments);
        let required_count = operands.fold(1, |count, operand| match operand {
            Operand::Input(index) => index.saturating_add(1).max(count),
            _ => count,
        });
        let input_count = input_count.unwrap_or(required_count);
        if input_count < required_count {
            let expected = format_args!("at least the {required_count} that the steps read");
            return Err(Error::invalid("input_count", expected, input_count));
        }
        let mut all_slopes = Vec::new();
        for step in &mut steps {
            match &mut step.function {
                Function::Activation(Activation::Prelu { slopes }) => {
                    check::finite("slopes", slopes)?;
                    step.arguments[1] =
                        Operand::Input(input_count.saturating_add(all_slopes.len()));
                    all_slopes.push(std::mem::take(slopes));
                    step.function = Function::Binary(Binary::Prelu);
                }
                Function::Activation(activation) => check::activation(activation, 0)?,
                &mut Function::Unary(Unary::Selu { alpha, gamma }) => {
                    check::finite("alpha", &[alpha])?;
                    check::finite("gamma", &[gamma])?;
                }
                _ => {}
            }
        }
        if input_count.saturating_add(all_slopes.len()) > MAX_INPUT_COUNT {
            let reason = format_args!(
                "{input_count} inputs and {} PReLUs exceed the limit of {MAX_INPUT_COUNT} in total",
                all_slopes.len()
            );
            return Err(Error::unsupported("inputs", reason));
        }
        let backend = Backend::new(isa)?;
        Ok(Elementwise { backend, steps, input_count, slopes: all_slopes, layout })
    }

    fn push_step(mut self, function: Function, arguments: &[Operand]) -> Self {
        let arguments =
            std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(Operand::Value));
        self.steps.push(Step { function, arguments });
        self
    }
}

impl Elementwise {
    /// Starts an empty chain.
    pub fn builder() -> ElementwiseBuilder {
        let (layout, isa) = (Layout::Nchw, Isa::best());
        ElementwiseBuilder { steps: Vec::new(), input_count: None, layout, isa }
    }

    /// The shape that inputs of `input_shapes` broadcast to.
    pub fn output_shape(&self, input_shapes: &[&[usize]]) -> Result<TensorShape> {
        self.check_input_count(input_shapes.len())?;
        input_shapes.iter().try_fold(TensorShape::new(&[])?, |output, shape| {
            output.broadcast("inputs", &TensorShape::from_argument("inputs", shape)?)
        })
    }

    /// Applies the chain to `inputs`, and returns a new tensor.
    pub fn forward(&self, inputs: &[Tensor<'_>]) -> Result<TensorBuf> {
        let shape = &self.infer_shape(inputs)?;
        // SAFETY: the output is a new buffer of the inferred shape, all of which `run` initialises.
        unsafe {
            TensorBuf::written_by(*shape, |start| {
                self.run(inputs[0].raw(), &inputs[1..], RawTensor { start, shape })
            })
        }
    }

    /// As [`forward`](Self::forward), into a slice of exactly the output's length. Repeated calls
    /// allocate nothing.
    pub fn forward_into(&self, inputs: &[Tensor<'_>], output: &mut [f32]) -> Result<()> {
        let shape = &self.infer_shape(inputs)?;
        check_len("output", shape, output.len())?;
        let output = RawTensor { start: SharedPointer(output.as_mut_ptr()), shape };
        // SAFETY: the output holds the inferred shape, and is borrowed exclusively.
        unsafe { self.run(inputs[0].raw(), &inputs[1..], output) }
    }

    /// As [`forward_into`](Self::forward_into), where `values` is both input 0 and the output.
    /// `other_inputs` are the inputs from 1 on, and must broadcast to its shape.
    pub fn forward_in_place<'a>(
        &self,
        values: impl Into<TensorMut<'a>>,
        other_inputs: &[Tensor<'_>],
    ) -> Result<()> {
        let mut values = values.into();
        let values = values.raw();
        self.check_input_count(other_inputs.len() + 1)?;
        for input in other_inputs {
            input.raw().shape.check_broadcasts_to("other_inputs", values.shape)?;
        }
        // SAFETY: the inputs were checked above, and `values` is borrowed exclusively.
        unsafe { self.run(values, other_inputs, values) }
    }

    fn check_input_count(&self, count: usize) -> Result<()> {
        if count == self.input_count {
            return Ok(());
        }
        Err(Error::invalid("inputs", format_args!("{} tensors", self.input_count), count))
    }

    #[inline]
    fn infer_shape(&self, inputs: &[Tensor<'_>]) -> Result<TensorShape> {
        self.check_input_count(inputs.len())?;
        let mut shape = *inputs[0].raw().shape;
        for input in &inputs[1..] {
            if !input.shape().iter().eq(shape.iter()) {
                shape = shape.broadcast("inputs", input.raw().shape)?;
            }
        }
        Ok(shape)
    }

    /// Writes every element of the output, or none if it fails.
    ///
    /// # Safety
    /// - There are `input_count` inputs, which are readable and broadcast to `output`.
    /// - `output` is writable, and is either identical to `first_input` or overlaps no input.
    unsafe fn run(
        &self,
        first_input: RawTensor<'_>,
        other_inputs: &[Tensor<'_>],
        output: RawTensor<'_>,
    ) -> Result<()> {
        let slope_shape;
        let mut inputs = [first_input; MAX_INPUT_COUNT];
        for (raw, input) in inputs[1..].iter_mut().zip(other_inputs) {
            *raw = input.raw();
        }
        if let Some(slopes) = self.slopes.first() {
            slope_shape = align_channels(output.shape, self.layout, slopes.len())?;
            for (raw, slopes) in inputs[self.input_count..].iter_mut().zip(&self.slopes) {
                check_len("slopes", &slope_shape, slopes.len())?;
                let start = SharedPointer(slopes.as_ptr().cast_mut());
                *raw = RawTensor { start, shape: &slope_shape };
            }
        }
        let inputs = &inputs[..self.input_count + self.slopes.len()];
        // SAFETY: `build` ensured a step and limited the inputs, and the slopes broadcast too.
        unsafe { ChainCall { backend: self.backend, steps: &self.steps, inputs, output }.run() }
    }
}
