//! Attention scores for several heads in one call, straight from the columns that hold each head.

use gemm_pack::{Gemm, MatMut, MatRef, Result};

const TOKEN_COUNT: usize = 50;
const HEAD_COUNT: usize = 4;
const HEAD_SIZE: usize = 16;

/// One head's columns of a `[TOKEN_COUNT, HEAD_COUNT * HEAD_SIZE]` matrix.
fn view_head(matrix: &[f32], index: usize) -> Result<MatRef<'_>> {
    MatRef::strided(
        &matrix[index * HEAD_SIZE..],
        [TOKEN_COUNT, HEAD_SIZE],
        [(HEAD_COUNT * HEAD_SIZE) as isize, 1],
    )
}

fn main() -> Result<()> {
    let queries: Vec<f32> =
        (0..TOKEN_COUNT * HEAD_COUNT * HEAD_SIZE).map(|i| (i as f32).sin()).collect();
    let keys: Vec<f32> =
        (0..TOKEN_COUNT * HEAD_COUNT * HEAD_SIZE).map(|i| (i as f32).cos()).collect();
    let mut scores = vec![0.0; HEAD_COUNT * TOKEN_COUNT * TOKEN_COUNT];

    let mut products = Vec::new();
    for (index, scores) in scores.chunks_mut(TOKEN_COUNT * TOKEN_COUNT).enumerate() {
        let scores = MatMut::row_major(scores, [TOKEN_COUNT, TOKEN_COUNT])?;
        products.push((view_head(&queries, index)?, view_head(&keys, index)?.t(), scores));
    }
    Gemm::new().alpha((HEAD_SIZE as f32).sqrt().recip()).run_batch(&mut products)?;

    println!("the first token's scores in the first head: {:.3?}", &scores[..4]);
    Ok(())
}
