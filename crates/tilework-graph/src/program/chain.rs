//! Element-wise steps on f32 tensors, before they are compiled into one pass.

use super::kernel::{Function, get_variant_name};
use super::operands::InputRows;
use super::tasks::try_for_each_chunk;
use tilework_core::{Activation, CpuProfile, Result};
use tilework_ops::{Binary, Elementwise, Operand, Tensor, TensorMut, TensorShape, Unary};

/// One function of the chain's value.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum ChainStep {
    Unary(Unary),
    Activation(Activation),
    /// `function(value, operand)`, or `function(operand, value)` if it is reversed.
    Binary {
        function: Binary,
        operand: Operand,
        is_reversed: bool,
    },
    Select {
        if_true: Operand,
        if_false: Operand,
    },
    MulAdd {
        scale: Operand,
        shift: Operand,
    },
}

impl ChainStep {
    pub fn operands_mut(&mut self) -> impl Iterator<Item = &mut Operand> {
        let operands = match self {
            Self::Unary(_) | Self::Activation(_) => [None, None],
            Self::Binary { operand, .. } => [Some(operand), None],
            Self::Select { if_true, if_false } => [Some(if_true), Some(if_false)],
            Self::MulAdd { scale, shift } => [Some(scale), Some(shift)],
        };
        operands.into_iter().flatten()
    }
}

/// The value starts as input 0. All shapes have the same rank.
#[derive(Debug)]
pub(crate) struct Chain {
    pub steps: Vec<ChainStep>,
    pub input_shapes: Vec<TensorShape>,
    pub shape: TensorShape,
    /// Whether input 0 is the output's previous contents. The step's inputs then start at input 1.
    pub is_in_place: bool,
}

impl Chain {
    /// The limit of [`Elementwise`].
    pub const MAX_INPUT_COUNT: usize = 8;

    /// Whether input `index` has the output's shape.
    pub fn is_full(&self, index: usize) -> bool {
        self.input_shapes[index] == self.shape
    }

    /// The length of the last axis, if input 0 may have gaps between such rows. It may if the other
    /// inputs are the same for every row.
    pub fn find_row_len(&self) -> Option<usize> {
        let is_one_row = |shape: &TensorShape| shape.last() == Some(&shape.element_count());
        let accepts_gaps = self.is_full(0) && self.input_shapes[1..].iter().all(is_one_row);
        self.shape.last().copied().filter(|_| accepts_gaps)
    }

    /// Changes the output to `shape`, of the same length. It fails if an input is broadcast.
    pub fn try_reshape(&mut self, shape: TensorShape) -> bool {
        if self.shape != shape && self.input_shapes.iter().all(|input| *input == self.shape) {
            self.input_shapes.fill(shape);
            self.shape = shape;
        }
        self.shape == shape
    }

    pub fn describe(&self) -> String {
        let names = self.steps.iter().map(|step| match step {
            ChainStep::Unary(function) => get_variant_name(function),
            ChainStep::Activation(activation) => get_variant_name(activation),
            ChainStep::Binary { function, .. } => get_variant_name(function),
            ChainStep::Select { .. } => "Where".into(),
            ChainStep::MulAdd { .. } => "MulAdd".into(),
        });
        names.collect::<Vec<_>>().join(" + ")
    }

    pub fn compile(self) -> Result<Function> {
        let Self { steps, input_shapes, shape, is_in_place } = self;
        let builder = steps.into_iter().fold(Elementwise::builder(), |builder, step| match step {
            ChainStep::Unary(function) => builder.unary(function),
            ChainStep::Activation(activation) => builder.activation(activation),
            ChainStep::Binary { function, operand, is_reversed } => match is_reversed {
                true => builder.binary_reversed(function, operand),
                false => builder.binary(function, operand),
            },
            ChainStep::Select { if_true, if_false } => builder.select(if_true, if_false),
            ChainStep::MulAdd { scale, shift } => builder.mul_add(scale, shift),
        });
        let chain = builder.input_count(input_shapes.len()).build()?;
        let empty = Tensor::new(&[], &[0])?;
        Ok(Box::new(move |operands| {
            let has_gaps = !is_in_place && operands.has_gaps(0);
            let shapes = &input_shapes[usize::from(is_in_place)..];
            let mut inputs = [empty; Self::MAX_INPUT_COUNT];
            for (index, shape) in shapes.iter().enumerate().skip(usize::from(has_gaps)) {
                let shape = if has_gaps { &shape[shape.len() - 1..] } else { shape };
                inputs[index] = operands.input_tensor(index, shape)?;
            }
            let (inputs, output) = (&inputs[..shapes.len()], operands.output(0));
            if has_gaps {
                run_on_rows(&chain, operands.input_rows(0), &inputs[1..], output)
            } else if is_in_place {
                chain.forward_in_place(TensorMut::new(output, &shape)?, inputs)
            } else {
                chain.forward_into(inputs, output)
            }
        }))
    }
}

/// Copies `rows` to `output` a band at a time, and applies `chain` while the band is in L1.
fn run_on_rows(
    chain: &Elementwise,
    rows: InputRows<'_>,
    other_inputs: &[Tensor<'_>],
    output: &mut [f32],
) -> Result<()> {
    let (profile, row_len) = (CpuProfile::current(), rows.row_len());
    let band_len = (profile.l1_bytes / 2 / size_of::<f32>()).next_multiple_of(row_len);
    let cycles = 2.0 * output.len() as f64 * profile.copy_cycles_per_element;
    try_for_each_chunk(output, band_len, cycles, |index, band| {
        let first_row = index * band_len / row_len;
        band.chunks_mut(row_len)
            .zip(first_row..)
            .for_each(|(target, row)| target.copy_from_slice(rows.get(row)));
        let shape = [band.len() / row_len, row_len];
        chain.forward_in_place(TensorMut::new(band, &shape)?, other_inputs)
    })
}
