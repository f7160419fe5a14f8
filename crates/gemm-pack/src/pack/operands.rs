//! The user-facing packed operands.

use super::matrices::PackedMatrices;
use super::quantized::center_columns;
use crate::kernel::RhsFormat;
use crate::matrix::MatRef;
use tilework_core::memory::{Buffer, pad_leading_dimension};
use tilework_core::quantized::CenteredWeights;
use tilework_core::{QuantizedWeights, RawMat, Result, check};
use tilework_simd::{Backend, Isa};

/// A right operand in the kernel's layout: panels of `nr` columns, each stored row by row.
#[derive(Clone, Debug)]
pub struct PackedB {
    pub(crate) matrices: PackedMatrices,
    /// The factor of each column, if the elements are i8.
    pub(crate) column_scales: Option<Buffer>,
}

impl PackedB {
    /// Packs `b` for `isa`.
    pub fn new(b: MatRef<'_>, isa: Isa) -> Result<Self> {
        let (backend, [row_count, column_count]) = (Backend::new(isa)?, b.shape());
        let format = RhsFormat::select_packed(backend, row_count, column_count);
        let mut packed = PackedMatrices::zeroed(backend, format, 1, row_count, column_count)?;
        packed.pack(0, 0, b)?;
        Ok(Self { matrices: packed, column_scales: None })
    }

    /// Packs a `[rows, columns]` matrix of f32, f16 or bf16 values, which is row-major unless
    /// `col_major` is set. They are stored in `precision`, rounded to the nearest if it is lower.
    /// A value that is not finite in that precision is an error.
    #[cfg(feature = "half")]
    pub fn from_weights(
        weights: crate::Weights<'_>,
        shape: [usize; 2],
        col_major: bool,
        precision: crate::Precision,
        isa: Isa,
    ) -> Result<Self> {
        use tilework_core::weights::{validate_weights, widen_weights};
        let (backend, [row_count, column_count]) = (Backend::new(isa)?, shape);
        validate_weights("weights", weights, &shape, precision)?;
        let format = match precision {
            crate::Precision::F32 => RhsFormat::select_packed(backend, row_count, column_count),
            half_precision => half_precision.into(),
        };
        let mut packed = PackedMatrices::zeroed(backend, format, 1, row_count, column_count)?;
        if row_count == 0 {
            return Ok(Self { matrices: packed, column_scales: None });
        }
        let mut buffer = Buffer::zeroed("weights", row_count * backend.nr().min(column_count))?;
        for first_column in (0..column_count).step_by(backend.nr()) {
            let width = backend.nr().min(column_count - first_column);
            let widened = &mut buffer[..row_count * width];
            let panel = if col_major {
                widen_weights(weights, first_column * row_count, widened);
                MatRef::col_major(widened, [row_count, width])?
            } else {
                for (row, target) in widened.chunks_exact_mut(width).enumerate() {
                    widen_weights(weights, row * column_count + first_column, target);
                }
                MatRef::row_major(widened, [row_count, width])?
            };
            packed.pack(0, first_column, panel)?;
        }
        Ok(Self { matrices: packed, column_scales: None })
    }

    /// Packs a `[rows, columns]` matrix of 8-bit weights for products with f32 matrices. It is row-major
    /// unless `col_major` is set, and its columns are the output channels.
    ///
    /// The weights stay in 8 bits if they are i8 values once their zero points are subtracted. Others are
    /// stored as f32.
    pub fn from_quantized(
        weights: QuantizedWeights<'_>,
        shape: [usize; 2],
        col_major: bool,
        isa: Isa,
    ) -> Result<Self> {
        let (backend, [row_count, column_count]) = (Backend::new(isa)?, shape);
        let CenteredWeights { values, range, channels } =
            center_columns(weights, shape, col_major)?;
        if !range.fits_i8 {
            let dequantize = |i: usize| f32::from(values[i]) * channels.scales[i / row_count];
            let values = Buffer::from_fn("weights", values.len(), dequantize)?;
            return Self::new(MatRef::col_major(&values, shape)?, isa);
        }
        let mut matrices =
            PackedMatrices::zeroed(backend, RhsFormat::I8Panels, 1, row_count, column_count)?;
        matrices.pack_columns(&values, |weight| weight as i8);
        Ok(Self { matrices, column_scales: Some(channels.scales) })
    }

    /// `[rows, columns]`.
    pub fn shape(&self) -> [usize; 2] {
        self.matrices.shape()
    }

    /// The instruction set that it is packed for, and that products with it run on.
    pub fn isa(&self) -> Isa {
        self.matrices.backend().isa()
    }

    /// The size of its buffer.
    pub fn bytes(&self) -> usize {
        self.matrices.bytes()
    }
}

/// A left operand in the layout that the kernel reads fastest: contiguous, aligned rows that map to
/// different cache sets.
#[derive(Clone, Debug)]
pub struct PackedA {
    data: Buffer,
    row_count: usize,
    column_count: usize,
    row_stride: usize,
}

impl PackedA {
    /// Packs `a`. That is faster if `a`'s rows are not contiguous, since every product would
    /// otherwise copy it.
    pub fn new(a: MatRef<'_>) -> Result<Self> {
        let [row_count, column_count] = a.shape();
        let row_stride = if column_count == 0 { 0 } else { pad_leading_dimension(column_count) };
        let mut data = Buffer::zeroed("a", check::size("a", &[row_count, row_stride])?)?;
        if !data.is_empty() {
            let target = RawMat::row_major(data.as_mut_ptr(), row_count, column_count, row_stride);
            // SAFETY: `a` is a borrowed view, and the new buffer holds a matrix of its shape.
            unsafe { target.copy_from(Backend::best(), a.raw()) };
        }
        Ok(Self { data, row_count, column_count, row_stride })
    }

    /// The matrix, to pass as a product's `a`.
    pub fn view(&self) -> MatRef<'_> {
        let start = self.data.as_ptr().cast_mut();
        let raw = RawMat::row_major(start, self.row_count, self.column_count, self.row_stride);
        // SAFETY: the buffer holds these rows, and is borrowed for the view's lifetime.
        unsafe { MatRef::from_raw(raw) }
    }
}
