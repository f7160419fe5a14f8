//! The operators of a transformer block, without its linear layers: causal self-attention on a
//! normalised sequence, a residual connection, and the most probable class of each position.

use tilework_ops::{
    ArgReduce, Attention, AttentionInputs, Binary, Elementwise, Extremum, HeadOrder, LayerNorm,
    Operand, Result, Tensor, TensorMut,
};

const LENGTH: usize = 10;
const HEAD_COUNT: usize = 4;
const HEAD_SIZE: usize = 16;
const WIDTH: usize = HEAD_COUNT * HEAD_SIZE;

fn main() -> Result<()> {
    let norm = LayerNorm::builder(&[WIDTH]).build()?;
    let attention = Attention::builder().causal(true).head_order(HeadOrder::LengthFirst).build()?;
    let add = Elementwise::builder().binary(Binary::Add, Operand::Input(1)).build()?;
    let argmax = ArgReduce::builder(Extremum::Max).axes(&[-1]).build()?;

    let shape = [1, LENGTH, WIDTH];
    let mut sequence: Vec<f32> = (0..LENGTH * WIDTH).map(|index| (index as f32).sin()).collect();

    let normalized = norm.forward(Tensor::new(&sequence, &shape)?)?;
    // Splitting the features into heads only changes the shape.
    let heads = Tensor::new(normalized.as_slice(), &[1, LENGTH, HEAD_COUNT, HEAD_SIZE])?;
    let attended = attention.forward(AttentionInputs::new(heads, heads, heads))?;
    let update = Tensor::new(attended.as_slice(), &shape)?;
    add.forward_in_place(TensorMut::new(&mut sequence, &shape)?, &[update])?;

    let classes = argmax.forward(Tensor::new(&sequence, &shape)?)?;
    println!("{:?}", classes.as_slice());
    Ok(())
}
