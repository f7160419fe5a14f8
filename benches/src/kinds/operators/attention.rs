//! `attention n= heads= t= dim=`: scaled dot-product self-attention.

use super::case::{Forward, Input, OperatorCase, Output};
use crate::accuracy::{Accuracy, Reference};
use crate::data::product;
use crate::keys::Keys;
use crate::kinds::Problem;
use anyhow::Result;
use std::ops::Range;
use test_support::reference::operators::{AttentionShape, attention};
use tilework_ops::{Attention, AttentionInputs, Isa};

#[derive(Clone)]
struct AttentionCase {
    batch: usize,
    head_count: usize,
    len: usize,
    head_size: usize,
    is_causal: bool,
}

pub(in crate::kinds) fn parse_attention(keys: &mut Keys) -> Result<Box<dyn Problem>> {
    let case = AttentionCase {
        batch: keys.parse_size("n")?,
        head_count: keys.parse_size("heads")?,
        len: keys.parse_size("t")?,
        head_size: keys.parse_size("dim")?,
        is_causal: keys.parse_flag("causal")?,
    };
    Ok(case.into_problem())
}

impl OperatorCase for AttentionCase {
    fn input_shapes(&self) -> Vec<Vec<usize>> {
        vec![vec![self.batch, self.head_count, self.len, self.head_size]; 3]
    }

    fn input_range(&self) -> Range<f32> {
        -1.5..1.5
    }

    /// The two GEMMs, including the part that a causal mask skips.
    fn count_operations(&self) -> f64 {
        product(&[4, self.batch, self.head_count, self.len, self.len, self.head_size])
    }

    fn build(&self, isa: Isa) -> Result<Forward> {
        let operator = Attention::builder().causal(self.is_causal).isa(isa).build()?;
        Ok(Box::new(move |inputs, output| {
            let inputs =
                AttentionInputs::new(inputs[0].view()?, inputs[1].view()?, inputs[2].view()?);
            operator.forward_into(inputs, &mut output.values)
        }))
    }

    fn measure_accuracy(&self, inputs: &[Input], output: &Output) -> Accuracy {
        let Self { len, head_size, .. } = *self;
        Accuracy::from_sampled_rows(&output.values, head_size, |row| {
            let key_len = if self.is_causal { row % len + 1 } else { len };
            let query = &inputs[0].values[row * head_size..][..head_size];
            let [key, value] = [1, 2]
                .map(|i| &inputs[i].values[row / len * len * head_size..][..key_len * head_size]);
            let shape = AttentionShape {
                batch: 1,
                head_count: 1,
                key_head_count: 1,
                query_count: 1,
                key_count: key_len,
                head_size,
                value_size: head_size,
            };
            let row = attention([query, key, value], shape, (head_size as f64).powf(-0.5), |_| 0.0);
            row.into_iter().map(Reference::rounded).collect()
        })
    }
}
