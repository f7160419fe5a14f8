//! Measures how much of a batch's transfer time is hidden behind its compute time, on your network
//! and your MPI.
//!
//! ```text
//! cargo build --release -p cluster --features mpi --example overlap
//! mpirun --host a,b target/release/examples/overlap
//! ```

use std::convert::Infallible;
use std::hint::black_box;
use std::time::Instant;

use cluster::{BatchRunner, Result, World};

const SAMPLES_PER_RANK: usize = 64;
const SAMPLE_BYTES: usize = 1 << 20;
const REPETITION_COUNT: usize = 3;
const COMPUTE_TO_TRANSFER_RATIO: f64 = 4.0;

/// Keeps one core busy with a chain of dependent multiplications, whose latency is constant.
fn burn_cycles(iteration_count: usize) {
    black_box((0..iteration_count).fold(black_box(3_u64), |state, _| state.wrapping_mul(state)));
}

/// The time until every rank has finished `call`.
fn measure_seconds(world: &World, call: impl FnOnce() -> Result<()>) -> Result<f64> {
    world.barrier()?;
    let start = Instant::now();
    call()?;
    world.barrier()?;
    Ok(start.elapsed().as_secs_f64())
}

fn main() -> Result<()> {
    let world = World::builder().threads(1).init()?;
    let batch = SAMPLES_PER_RANK * world.ranks();
    let local_batch = if world.is_root() { batch } else { 0 };
    let (input, mut output) = (vec![1_u8; local_batch * SAMPLE_BYTES], vec![0_u8; local_batch]);
    let mut runner = BatchRunner::new(&world, SAMPLE_BYTES, 1);
    let mut time_batch = |iterations_per_sample: usize| {
        let layer = |_: &[u8], output: &mut [u8]| {
            burn_cycles(output.len() * iterations_per_sample);
            Ok::<_, Infallible>(())
        };
        measure_seconds(&world, || runner.run(batch, &input, &mut output, layer))
    };
    let time_compute = |iterations_per_sample: usize| {
        measure_seconds(&world, || {
            burn_cycles(SAMPLES_PER_RANK * iterations_per_sample);
            Ok(())
        })
    };

    // The first batch connects the ranks and allocates their buffers.
    time_batch(0)?;
    let transfer_seconds = time_batch(0)?;
    let trial_iterations = 1 << 22;
    let scale = COMPUTE_TO_TRANSFER_RATIO * transfer_seconds / time_compute(trial_iterations)?;
    let mut iterations = [(trial_iterations as f64 * scale) as usize];
    world.broadcast(&mut iterations)?;
    let (mut compute_seconds, mut total_seconds) = (f64::INFINITY, f64::INFINITY);
    for _ in 0..REPETITION_COUNT {
        compute_seconds = compute_seconds.min(time_compute(iterations[0])?);
        total_seconds = total_seconds.min(time_batch(iterations[0])?);
    }
    if world.is_root() {
        println!(
            "transfer {transfer_seconds:.2} s, compute {compute_seconds:.2} s, \
             together {total_seconds:.2} s, ratio to compute {:.3}",
            total_seconds / compute_seconds
        );
    }
    Ok(())
}
