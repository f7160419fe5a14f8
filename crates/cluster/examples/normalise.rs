//! Scales every row of a matrix to unit length, with the rows partitioned over the ranks.
//!
//! ```text
//! cargo build --release -p cluster --features mpi --example normalise
//! mpirun -n 2 target/release/examples/normalise
//! ```

use std::convert::Infallible;

use cluster::{BatchRunner, World};

const ROW_COUNT: usize = 1000;
const ROW_LEN: usize = 64;

fn normalise(input: &[f32], output: &mut [f32]) -> Result<(), Infallible> {
    for (row, scaled) in input.chunks(ROW_LEN).zip(output.chunks_mut(ROW_LEN)) {
        let norm = row.iter().map(|x| x * x).sum::<f32>().sqrt();
        scaled.iter_mut().zip(row).for_each(|(y, x)| *y = x / norm);
    }
    Ok(())
}

fn main() -> Result<(), cluster::Error> {
    let world = World::init()?;
    let local_len = if world.is_root() { ROW_COUNT * ROW_LEN } else { 0 };
    let input: Vec<f32> = (0..local_len).map(|index| (index % 7) as f32).collect();
    let mut output = vec![0.0; local_len];

    BatchRunner::new(&world, ROW_LEN, ROW_LEN).run(ROW_COUNT, &input, &mut output, normalise)?;
    if world.is_root() {
        println!("{} ranks; the last row ends in {:?}", world.ranks(), &output[local_len - 3..]);
    }
    Ok(())
}
