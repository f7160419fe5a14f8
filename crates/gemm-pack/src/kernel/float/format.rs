//! The formats of B that the f32 kernels read.

use crate::kernel::micro_kernel::Panels;
use tilework_core::quantized::Encoding;
use tilework_simd::Backend;

/// How B's elements are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RhsFormat {
    /// f32 panels whose rows are padded to whole vectors.
    Panels,
    /// Unpacked f32 rows. Nothing past the last column is read.
    Rows,
    /// Contiguous f32 columns, for dot products when there are too few columns to fill a vector.
    Columns,
    /// As `Panels`, in IEEE half precision. Its kernels need the `half` feature.
    F16Panels,
    /// As `Panels`, in bfloat16, with pairs of vectors interleaved so that one load yields both. Its
    /// kernels need the `half` feature.
    Bf16Panels,
    /// As `Panels`, in i8. The sums are multiplied by the epilogue's column scales.
    I8Panels,
    /// As `Panels`, with words of [`Encoding::Pairs`]. A step is a multiply and an addition.
    Pairs,
    /// As `Pairs`, with each weight stored as an i8 and widened by its load.
    BytePairs,
    /// As `Pairs`, for a CPU with dot-product instructions.
    DotPairs,
    /// As `Panels`, with words of [`Encoding::Quads`], for a CPU with dot-product instructions.
    Quads,
}

impl RhsFormat {
    /// The faster packed f32 format for a B of this shape.
    #[inline]
    pub fn select_packed(backend: Backend, row_count: usize, column_count: usize) -> Self {
        // Dot products gain where a quarter of the lanes would be empty, if the columns are long
        // enough to amortise the horizontal sums.
        let is_narrow = column_count <= backend.lanes() * 3 / 4;
        if is_narrow && row_count >= 8 * column_count.max(4) { Self::Columns } else { Self::Panels }
    }

    /// The panels that store words of `encoding` as they are, if the CPU can multiply them.
    #[inline]
    pub fn select_integer(backend: Backend, encoding: Encoding) -> Option<Self> {
        match (encoding, backend.has_dot_product()) {
            (Encoding::Pairs, false) => Some(Self::Pairs),
            (Encoding::Pairs, true) => Some(Self::DotPairs),
            (Encoding::Quads, true) => Some(Self::Quads),
            (Encoding::Quads, false) | (Encoding::Float, _) => None,
        }
    }

    /// The time of one step of the reduction, relative to that of a multiply-add in f32.
    #[inline]
    pub fn relative_step_cost(self) -> f64 {
        if matches!(self, Self::Pairs | Self::BytePairs) { 1.25 } else { 1.0 }
    }

    /// Whether the elements are f16 or bf16.
    #[inline]
    pub fn is_half_precision(self) -> bool {
        matches!(self, Self::F16Panels | Self::Bf16Panels)
    }

    /// The size of a stored element.
    #[inline]
    pub fn element_bytes(self) -> usize {
        match self {
            Self::I8Panels => size_of::<i8>(),
            Self::F16Panels | Self::Bf16Panels | Self::BytePairs => size_of::<u16>(),
            _ => size_of::<f32>(),
        }
    }

    /// The length of a packed panel's row: `nr`, or the fewest whole loads that hold `column_count`.
    #[inline]
    pub fn panel_width(self, backend: Backend, column_count: usize) -> usize {
        if self == Self::Columns {
            return 1;
        }
        let elements_per_load = backend.lanes() * if self.is_half_precision() { 2 } else { 1 };
        column_count.clamp(1, backend.nr()).next_multiple_of(elements_per_load)
    }

    /// Describes a B in this format. The strides are in stored elements.
    #[inline]
    pub fn describe_panels(
        self,
        backend: Backend,
        start: *const f32,
        row_stride: isize,
        panel_stride: isize,
    ) -> Panels<f32> {
        let element_bytes = self.element_bytes() as isize;
        Panels {
            start,
            row_stride: row_stride.wrapping_mul(element_bytes),
            panel_stride: panel_stride.wrapping_mul(element_bytes),
            log2_width: if self == Self::Columns { 0 } else { backend.nr().ilog2() },
        }
    }
}

#[cfg(feature = "half")]
impl From<tilework_core::Precision> for RhsFormat {
    /// The panels that store this precision.
    fn from(precision: tilework_core::Precision) -> Self {
        use tilework_core::Precision;
        match precision {
            Precision::F32 => Self::Panels,
            Precision::F16 => Self::F16Panels,
            Precision::Bf16 => Self::Bf16Panels,
        }
    }
}
