//! A checked view of a batch of sequences.

use tilework_core::{Error, Result, check};

/// A batch of sequences, padded to the same number of steps.
///
/// A layer's output has the same axis order as its input.
#[derive(Clone, Copy, Debug)]
pub struct Sequences<'a> {
    pub(crate) data: &'a [f32],
    pub(crate) shape: BatchShape,
    pub(crate) feature_count: usize,
    pub(crate) lengths: Option<&'a [usize]>,
}

/// The two outer axes of a batch of sequences. Each index pair selects one row of features.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BatchShape {
    pub step_count: usize,
    pub batch_size: usize,
    pub batch_first: bool,
}

impl BatchShape {
    /// The shape of a tensor with these outer axes.
    pub fn with_features(self, feature_count: usize) -> [usize; 3] {
        match self.batch_first {
            true => [self.batch_size, self.step_count, feature_count],
            false => [self.step_count, self.batch_size, feature_count],
        }
    }

    pub fn row_index(self, step: usize, sample: usize) -> usize {
        match self.batch_first {
            true => sample * self.step_count + step,
            false => step * self.batch_size + sample,
        }
    }
}

impl<'a> Sequences<'a> {
    /// Views `data` as `[steps, batch, features]`, the default of PyTorch and ONNX.
    pub fn time_major(data: &'a [f32], shape: [usize; 3]) -> Result<Self> {
        let [step_count, batch_size, feature_count] = shape;
        Self::new(data, BatchShape { step_count, batch_size, batch_first: false }, feature_count)
    }

    /// Views `data` as `[batch, steps, features]`: PyTorch's `batch_first`, and ONNX's `layout = 1`.
    pub fn batch_first(data: &'a [f32], shape: [usize; 3]) -> Result<Self> {
        let [batch_size, step_count, feature_count] = shape;
        Self::new(data, BatchShape { step_count, batch_size, batch_first: true }, feature_count)
    }

    pub(crate) fn new(data: &'a [f32], shape: BatchShape, feature_count: usize) -> Result<Self> {
        check::length("data", &shape.with_features(feature_count), data.len())?;
        Ok(Self { data, shape, feature_count, lengths: None })
    }

    /// Sets each sequence's number of unpadded steps, from 0 to [`steps`](Self::steps), in any order.
    ///
    /// The padding is never read and costs no arithmetic. The output is zero there, and the final
    /// state is that of the last unpadded step.
    pub fn lengths(self, lengths: &'a [usize]) -> Result<Self> {
        check::length("lengths", &[self.batch()], lengths.len())?;
        if let Some(index) = lengths.iter().position(|&length| length > self.steps()) {
            let expected = format_args!("at most the step count, {}", self.steps());
            let actual = format_args!("{} at index {index}", lengths[index]);
            return Err(Error::invalid("lengths", expected, actual));
        }
        Ok(Self { lengths: Some(lengths), ..self })
    }

    /// The number of steps, including the padding.
    pub fn steps(&self) -> usize {
        self.shape.step_count
    }

    /// The number of sequences.
    pub fn batch(&self) -> usize {
        self.shape.batch_size
    }

    /// The number of values in one step of one sequence.
    pub fn features(&self) -> usize {
        self.feature_count
    }

    pub(crate) fn length(&self, sample: usize) -> usize {
        self.lengths.map_or(self.steps(), |lengths| lengths[sample])
    }

    pub(crate) fn row(&self, step: usize, sample: usize) -> &'a [f32] {
        &self.data[self.shape.row_index(step, sample) * self.feature_count..][..self.feature_count]
    }
}
