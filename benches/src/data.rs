//! Operands for the cases.

use crate::keys::Keys;
use anyhow::Result;
use gemm_pack::{Precision, Weights, bf16, f16};
use std::time::Instant;
pub use test_support::random;
use test_support::random_in;
use tilework_core::memory::Buffer;

/// The total size of a cold case's weight copies: twice a typical core's last-level cache.
const COLD_BYTES: usize = 64 << 20;

/// With more copies than this, the layers' metadata alone overflows the cache.
const MAX_COPY_COUNT: usize = 1 << 15;

/// Generates uniform weights with variance 1 / `fan_in`, which preserves the inputs' variance.
pub fn generate_weights(len: usize, fan_in: usize, seed: u64) -> Vec<f32> {
    let scale = (3.0 / fan_in as f32).sqrt();
    random_in(-scale..scale, len, seed)
}

/// Weights in the precision that a checkpoint holds them in.
pub enum StoredWeights {
    /// `weights=f32`, the default.
    F32(Vec<f32>),
    /// `weights=f16`.
    F16(Vec<f16>),
    /// `weights=bf16`.
    Bf16(Vec<bf16>),
}

impl StoredWeights {
    /// Parses the key `weights`.
    pub fn parse_precision(keys: &mut Keys) -> Result<Precision> {
        let names = [("f32", Precision::F32), ("f16", Precision::F16), ("bf16", Precision::Bf16)];
        keys.parse_choice("weights", &names)
    }

    /// Rounds the values of [`generate_weights`] to `precision`.
    pub fn random(precision: Precision, len: usize, fan_in: usize, seed: u64) -> Self {
        let values = generate_weights(len, fan_in, seed);
        match precision {
            Precision::F32 => Self::F32(values),
            Precision::F16 => Self::F16(values.into_iter().map(f16::from_f32).collect()),
            Precision::Bf16 => Self::Bf16(values.into_iter().map(bf16::from_f32).collect()),
        }
    }

    /// A view for a layer's builder.
    pub fn view(&self) -> Weights<'_> {
        match self {
            Self::F32(values) => values.into(),
            Self::F16(values) => values.into(),
            Self::Bf16(values) => values.into(),
        }
    }

    /// The weight at `index`, converted to f32.
    pub fn get(&self, index: usize) -> f32 {
        match self {
            Self::F32(values) => values[index],
            Self::F16(values) => values[index].into(),
            Self::Bf16(values) => values[index].into(),
        }
    }
}

/// Copies `values` to a cache-line boundary, where the peers' tensors start too.
pub fn copy_aligned(values: Vec<f32>) -> Result<Buffer> {
    Ok(Buffer::copy_of("operand", &values)?)
}

/// Creates an output of NaNs, so that an element that is never written fails the accuracy check.
pub fn create_nan_output(len: usize) -> Vec<f32> {
    vec![f32::NAN; len]
}

/// The product of `sizes` in f64, where it cannot overflow.
pub fn product(sizes: &[usize]) -> f64 {
    sizes.iter().map(|&size| size as f64).product()
}

/// Converts a flat index into a row-major tensor of `shape` to coordinates.
pub fn unravel<const N: usize>(mut index: usize, shape: [usize; N]) -> [usize; N] {
    let mut position = [0; N];
    for axis in (0..N).rev() {
        position[axis] = index % shape[axis];
        index /= shape[axis];
    }
    position
}

/// One layer, or for a cold case enough copies that every call misses the cache for its weights.
pub struct LayerRotation<L> {
    layers: Vec<L>,
    next_index: usize,
    /// The time that building one copy took.
    pub pack_seconds: f64,
}

impl<L> LayerRotation<L> {
    /// Builds the layers. `packed_bytes` gives the size of one layer's weights.
    pub fn new(
        is_cold: bool,
        build: impl Fn() -> Result<L>,
        packed_bytes: impl Fn(&L) -> usize,
    ) -> Result<Self> {
        let start = Instant::now();
        let mut layers = vec![build()?];
        let pack_seconds = start.elapsed().as_secs_f64();
        if is_cold {
            for _ in 1..COLD_BYTES.div_ceil(packed_bytes(&layers[0]).max(1)).min(MAX_COPY_COUNT) {
                layers.push(build()?);
            }
        }
        Ok(Self { layers, next_index: 0, pack_seconds })
    }

    /// The first copy.
    pub fn first(&self) -> &L {
        &self.layers[0]
    }

    /// Returns the least recently used copy.
    pub fn advance(&mut self) -> &L {
        let index = self.next_index;
        self.next_index = if index + 1 < self.layers.len() { index + 1 } else { 0 };
        &self.layers[index]
    }
}
