//! Scaled dot-product attention.

use crate::reference::{Sum, indices};

/// The dimensions of tensors in the order `[batch, heads, length, head_size]`.
#[derive(Clone, Copy, Debug)]
pub struct AttentionShape {
    /// The number of samples.
    pub batch: usize,
    /// The number of heads of the query.
    pub head_count: usize,
    /// The number of heads of the key and the value.
    pub key_head_count: usize,
    /// The query's length.
    pub query_count: usize,
    /// The length of the key and the value.
    pub key_count: usize,
    /// The head size of the query and the key.
    pub head_size: usize,
    /// The value's head size.
    pub value_size: usize,
}

/// `softmax(scale · query · keyᵀ + bias) · value`, where `compute_bias` takes `[sample, head, query,
/// key]`. A query whose scores are all −∞ gets zeros.
pub fn attention(
    [query, key, value]: [&[f32]; 3],
    shape: AttentionShape,
    scale: f64,
    compute_bias: impl Fn([usize; 4]) -> f64,
) -> Vec<f64> {
    let AttentionShape {
        batch,
        head_count,
        key_head_count,
        query_count,
        key_count,
        head_size,
        value_size,
    } = shape;
    let mut output = Vec::new();
    for ([sample, head, i], query) in
        indices([batch, head_count, query_count]).zip(query.chunks(head_size))
    {
        let first_key = (sample * key_head_count + head * key_head_count / head_count) * key_count;
        let compute_score = |j: usize| {
            let key = &key[(first_key + j) * head_size..];
            let product = Sum::of(query.iter().copied().zip(key.iter().copied())).value;
            scale * product + compute_bias([sample, head, i, j])
        };
        let scores: Vec<_> = (0..key_count).map(compute_score).collect();
        let maximum = scores.iter().copied().fold(f64::MIN, f64::max);
        let powers: Vec<_> = scores.iter().map(|score| (score - maximum).exp()).collect();
        let total: f64 = powers.iter().sum();
        output.extend((0..value_size).map(|feature| {
            let read_value = |j: usize| f64::from(value[(first_key + j) * value_size + feature]);
            let sum: f64 = powers.iter().enumerate().map(|(j, power)| power * read_value(j)).sum();
            if total == 0.0 { 0.0 } else { sum / total }
        }));
    }
    output
}
