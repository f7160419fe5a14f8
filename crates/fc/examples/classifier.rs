//! A two-layer classifier head with bf16 weights: `cargo run -p fc --example classifier`.

use fc::{Activation, Linear, Precision, softmax};

fn main() -> Result<(), fc::Error> {
    let (features, hidden, classes) = (256, 64, 10);
    let generate_values =
        |len: usize| (0..len).map(|i| (i as f32 * 0.37).sin() / 8.0).collect::<Vec<_>>();

    let first = Linear::builder(&generate_values(hidden * features), [hidden, features])
        .activation(Activation::Gelu)
        .round_to(Precision::Bf16)
        .build()?;
    let second = Linear::builder(&generate_values(classes * hidden), [classes, hidden]).build()?;

    let mut scores = second.forward(&first.forward(&generate_values(features))?)?;
    softmax(&mut scores, classes)?;
    println!("{scores:.3?}");
    Ok(())
}
