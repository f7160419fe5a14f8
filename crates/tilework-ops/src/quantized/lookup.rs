//! Functions of 8-bit values, as tables.

use super::quantizer::Quantizer;
use crate::elementwise::Elementwise;
use crate::tasks::select_thread_count;
use crate::tensor::TensorMut;
use std::marker::PhantomData;
use tilework_core::{
    Activation, Error, QuantizedElement, QuantizedFormat, Result, check, parallel,
};
use tilework_simd::Isa;

/// The number of values of an 8-bit element.
const ENTRY_COUNT: usize = 256;

/// Any function from the 8-bit elements `T` to `U`, evaluated once for each of them.
///
/// ```
/// use tilework_ops::{Activation, LookupTable, Quantization};
///
/// let (input_format, output_format) = (Quantization::new(0.1, 0i8), Quantization::new(0.01, 0u8));
/// let sigmoid = LookupTable::new(Activation::Sigmoid, input_format, output_format)?;
/// let mut output = [0; 3];
/// sigmoid.forward_into(&[-128, 0, 10], &mut output)?;
/// assert_eq!(output, [0, 50, 73]);
/// # Ok::<(), tilework_ops::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LookupTable<T = u8, U = T> {
    /// Indexed by an input's bits.
    entries: [U; ENTRY_COUNT],
    marker: PhantomData<T>,
}

impl<T: QuantizedElement, U: QuantizedElement> LookupTable<T, U> {
    /// The table of `activation`, which must not depend on the channel. It is the same on every CPU.
    pub fn new(
        activation: Activation,
        input_format: impl QuantizedFormat<Byte = T>,
        output_format: impl QuantizedFormat<Byte = U>,
    ) -> Result<Self> {
        if matches!(activation, Activation::Prelu { .. }) {
            return Err(Error::unsupported(
                "activation",
                "a PReLU has a function for each channel",
            ));
        }
        let chain = Elementwise::builder().activation(activation).isa(Isa::Portable).build()?;
        Self::from_values(input_format, output_format, |values| {
            chain.forward_in_place(TensorMut::new(values, &[ENTRY_COUNT])?, &[])
        })
    }

    /// The table of a `function` of real values.
    pub fn from_fn(
        function: impl Fn(f32) -> f32,
        input_format: impl QuantizedFormat<Byte = T>,
        output_format: impl QuantizedFormat<Byte = U>,
    ) -> Result<Self> {
        Self::from_values(input_format, output_format, |values| {
            values.iter_mut().for_each(|value| *value = function(*value));
            Ok(())
        })
    }

    /// The table whose entry `i` is the output for the input with the bits `i`.
    pub fn from_entries(entries: [U; ENTRY_COUNT]) -> Self {
        Self { entries, marker: PhantomData }
    }

    fn from_values(
        input_format: impl QuantizedFormat<Byte = T>,
        output_format: impl QuantizedFormat<Byte = U>,
        apply: impl FnOnce(&mut [f32]) -> Result<()>,
    ) -> Result<Self> {
        let inputs: [T; ENTRY_COUNT] = std::array::from_fn(|bits| bytemuck::cast(bits as u8));
        let (mut values, mut entries) = ([0.0; ENTRY_COUNT], [U::zeroed(); ENTRY_COUNT]);
        Quantizer::new().dequantize(&inputs, input_format, &mut values)?;
        apply(&mut values)?;
        Quantizer::new().quantize(&values, &mut entries, output_format)?;
        Ok(Self::from_entries(entries))
    }

    /// Applies the function to each element of `input`. `output` must have the same length.
    pub fn forward_into(&self, input: &[T], output: &mut [U]) -> Result<()> {
        /// The elements that are stored at once.
        const GROUP_LEN: usize = 8;
        check::length("output", &[input.len()], output.len())?;
        let input: &[u8] = bytemuck::cast_slice(input);
        let thread_count = select_thread_count(input.len() as f64, input.len() / 2);
        let look_up = |&bits: &u8| self.entries[usize::from(bits)];
        parallel::for_each_chunk_mut(output, 8 * GROUP_LEN, thread_count, |first, output| {
            let (inputs, input_tail) = input[first..][..output.len()].as_chunks::<GROUP_LEN>();
            let (outputs, output_tail) = output.as_chunks_mut::<GROUP_LEN>();
            outputs.iter_mut().zip(inputs).for_each(|(y, x)| *y = x.each_ref().map(look_up));
            output_tail.iter_mut().zip(input_tail).for_each(|(y, x)| *y = look_up(x));
        });
        Ok(())
    }
}
