//! Streams a sine wave through a two-layer LSTM in chunks, and prints the state after each.

use lstm_mpi::{CellWeights, Lstm, Precision, Sequences};

const HIDDEN_SIZE: usize = 32;
const CHUNK_LEN: usize = 160;

/// A placeholder for a checkpoint's tensor.
fn create_tensor(len: usize) -> Vec<f32> {
    (0..len).map(|index| (index as f32 * 0.37).sin() / 4.0).collect()
}

fn main() -> Result<(), lstm_mpi::Error> {
    let input_weights = create_tensor(4 * HIDDEN_SIZE);
    let hidden_weights = create_tensor(4 * HIDDEN_SIZE * HIDDEN_SIZE);
    let lstm = Lstm::builder(1, HIDDEN_SIZE)
        .layers(2)
        .weights(CellWeights::new(&input_weights, &hidden_weights))
        .weights(CellWeights::new(&hidden_weights, &hidden_weights))
        .round_to(Precision::F16)
        .build()?;
    println!("{} bytes of weights, on {}", lstm.packed_bytes(), lstm.isa());

    let signal: Vec<f32> = (0..5 * CHUNK_LEN).map(|index| (index as f32 / 7.0).sin()).collect();
    let (mut state, mut output) = (lstm.state(1)?, vec![0.0; CHUNK_LEN * HIDDEN_SIZE]);
    for chunk in signal.chunks(CHUNK_LEN) {
        lstm.stream(Sequences::time_major(chunk, [CHUNK_LEN, 1, 1])?, &mut state, &mut output)?;
        println!("the last layer's h starts with {:.5?}", &state.h()[HIDDEN_SIZE..][..4]);
    }
    Ok(())
}
