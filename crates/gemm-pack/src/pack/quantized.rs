//! The right operand of an integer product.

use super::matrices::PackedMatrices;
use crate::kernel::RhsFormat;
use tilework_core::memory::Buffer;
use tilework_core::quantized::{CenteredWeights, ChannelParameters, Encoding};
use tilework_core::{QuantizedWeights, Result};
use tilework_simd::{Backend, Isa};

/// The right operand of a [`QuantizedGemm`](crate::QuantizedGemm): packed 8-bit weights whose columns
/// are the output channels, with their scales and biases.
#[derive(Clone, Debug)]
pub struct QuantizedB {
    pub(crate) matrices: PackedMatrices,
    pub(crate) encoding: Encoding,
    pub(crate) channels: ChannelParameters,
    row_count: usize,
}

impl QuantizedB {
    /// Packs a `[rows, columns]` matrix, which is row-major unless `col_major` is set. It is an error
    /// if a column's sum could overflow i32.
    pub fn new(
        weights: QuantizedWeights<'_>,
        shape: [usize; 2],
        col_major: bool,
        isa: Isa,
    ) -> Result<Self> {
        let (backend, [row_count, column_count]) = (Backend::new(isa)?, shape);
        let mut weights = center_columns(weights, shape, col_major)?;
        weights.channels.set_biases(None, None)?;
        // The weights stay in 8 bits where they can, since a product of few rows waits for them.
        let quads = RhsFormat::select_integer(backend, Encoding::Quads);
        let pairs = RhsFormat::select_integer(backend, Encoding::Pairs).unwrap_or(RhsFormat::Pairs);
        let (encoding, format) = match (weights.range.fits_i8, quads) {
            (true, Some(format)) => (Encoding::Quads, format),
            (true, None) => (Encoding::Pairs, RhsFormat::BytePairs),
            (false, _) => (Encoding::Pairs, pairs),
        };
        let (words, depth) =
            (weights.encode(encoding, row_count)?, encoding.count_words(row_count));
        let mut matrices = PackedMatrices::zeroed(backend, format, 1, depth, column_count)?;
        match format {
            RhsFormat::BytePairs => matrices.pack_columns(&words, |word| {
                bytemuck::cast::<f32, [i16; 2]>(word).map(|weight| weight as i8)
            }),
            _ => matrices.pack_columns(&words, |word| word),
        }
        Ok(Self { matrices, encoding, channels: weights.channels, row_count })
    }

    /// Adds one value to each column's sum, in units of the input's scale times the column's. It is an
    /// error if the result could overflow i32.
    pub fn with_bias(mut self, bias: &[i32]) -> Result<Self> {
        self.channels.set_biases(Some(bias), None).map(|()| self)
    }

    /// Adds one real value to each column, after the sums are scaled.
    pub fn with_real_bias(mut self, bias: &[f32]) -> Result<Self> {
        self.channels.set_biases(None, Some(bias)).map(|()| self)
    }

    /// `[rows, columns]`.
    pub fn shape(&self) -> [usize; 2] {
        [self.row_count, self.matrices.shape()[1]]
    }

    /// The instruction set that it is packed for, and that products with it run on.
    pub fn isa(&self) -> Isa {
        self.matrices.backend().isa()
    }

    /// The size of the packed weights.
    pub fn bytes(&self) -> usize {
        self.matrices.bytes()
    }
}

/// Validates a `[rows, columns]` matrix of weights, and returns its columns.
pub(super) fn center_columns(
    weights: QuantizedWeights<'_>,
    shape @ [row_count, column_count]: [usize; 2],
    col_major: bool,
) -> Result<CenteredWeights> {
    weights.validate(&shape, column_count)?;
    let [row_stride, column_stride] = if col_major { [1, row_count] } else { [column_count, 1] };
    let starts = Buffer::from_fn("weights", column_count, |column| column * column_stride)?;
    let offset_count = if column_count == 0 { 0 } else { row_count };
    let offsets = Buffer::from_fn("weights", offset_count, |row| row * row_stride)?;
    CenteredWeights::new(weights, &starts, &offsets)
}
