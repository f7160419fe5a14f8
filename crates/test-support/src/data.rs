//! Seeded random data, identical on every machine.

use std::ops::Range;

/// `len` values uniformly distributed in −1..1.
pub fn random(len: usize, seed: u64) -> Vec<f32> {
    random_in(-1.0..1.0, len, seed)
}

/// `len` values uniformly distributed in `range`.
pub fn random_in(range: Range<f32>, len: usize, seed: u64) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| range.start + rng.f32() * (range.end - range.start)).collect()
}
