//! The operands of a conversion, and loading and storing their elements.

#![expect(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

use crate::RawMat;
use crate::quantized::format::ElementFormat;
use std::ops::Range;
use tilework_simd::{MAX_LANES, Simd};

/// A matrix whose element type is known only at run time.
#[derive(Clone, Copy, Debug)]
pub struct TypedMatrix {
    /// The first byte of each element. The strides are in bytes.
    pub bytes: RawMat<u8>,
    /// The format of the elements.
    pub format: ElementFormat,
}

impl TypedMatrix {
    /// `T` has the size of an element in `format`.
    #[inline]
    pub fn new<T>(matrix: RawMat<T>, format: ElementFormat) -> Self {
        debug_assert_eq!(size_of::<T>(), format.element_bytes());
        let [row_stride, column_stride] = [matrix.row_stride, matrix.column_stride]
            .map(|stride| stride.wrapping_mul(size_of::<T>() as isize));
        let (start, [row_count, column_count]) = (matrix.start.cast(), matrix.shape());
        Self { bytes: RawMat { start, row_count, column_count, row_stride, column_stride }, format }
    }

    /// A submatrix.
    #[inline]
    pub fn block(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        Self { bytes: self.bytes.block(rows, columns), ..self }
    }

    #[inline(always)]
    pub(super) fn has_contiguous_rows(&self) -> bool {
        self.bytes.column_stride == self.format.element_bytes() as isize
    }

    #[inline(always)]
    pub(super) fn is_contiguous(&self) -> bool {
        self.has_contiguous_rows()
            && self.bytes.row_stride == self.bytes.column_stride * self.bytes.column_count as isize
    }
}

/// Evenly spaced elements of one operand.
#[derive(Clone, Copy)]
pub(super) struct Run {
    start: *mut u8,
    /// The stride, in bytes.
    stride: isize,
}

impl Run {
    /// The first row of `matrix`.
    #[inline(always)]
    pub fn new(matrix: &TypedMatrix) -> Self {
        Self { start: matrix.bytes.start, stride: matrix.bytes.column_stride }
    }

    /// The run that is `bytes` further on.
    #[inline(always)]
    pub fn advance(self, bytes: isize) -> Self {
        Self { start: self.start.wrapping_offset(bytes), ..self }
    }

    /// Loads `N` vectors of `T` from element `index` on, through `load`. If `N` is 1, only `lane_count`
    /// elements are read, at any stride.
    ///
    /// # Safety
    /// Those elements are readable, and are contiguous unless `N` is 1.
    #[inline(always)]
    unsafe fn load<S: Simd, T: bytemuck::Pod, const N: usize>(
        self,
        index: usize,
        lane_count: usize,
        load: impl Fn(*const T) -> S::IntVector,
    ) -> [S::IntVector; N] {
        let mut vectors = [bytemuck::Zeroable::zeroed(); N];
        if N > 1 || (lane_count == S::LANES && self.stride == size_of::<T>() as isize) {
            for v in 0..N {
                vectors[v] = load(self.start.cast::<T>().wrapping_add(index + v * S::LANES));
            }
        } else {
            let mut lanes = [T::zeroed(); MAX_LANES];
            for (i, lane) in lanes[..lane_count].iter_mut().enumerate() {
                // SAFETY: `i` is below `lane_count`.
                *lane = unsafe { *self.start.offset((index + i) as isize * self.stride).cast() };
            }
            vectors[0] = load(lanes.as_ptr());
        }
        vectors
    }

    /// Stores the first `N · LANES` elements of `values`, with the conditions of [`Self::load`].
    ///
    /// # Safety
    /// Those elements are writable, and are contiguous unless `N` is 1.
    #[inline(always)]
    pub unsafe fn store<S: Simd, T: Copy, const N: usize>(
        self,
        index: usize,
        lane_count: usize,
        values: &[T],
    ) {
        // SAFETY: both branches write only those elements.
        unsafe {
            if N > 1 || (lane_count == S::LANES && self.stride == size_of::<T>() as isize) {
                let values = &values[..N * S::LANES];
                let target = self.start.cast::<T>().add(index);
                return target.copy_from_nonoverlapping(values.as_ptr(), values.len());
            }
            for (i, &value) in values[..lane_count].iter().enumerate() {
                *self.start.offset((index + i) as isize * self.stride).cast() = value;
            }
        }
    }

    /// The bits of 32-bit elements, or 8-bit elements widened to them.
    ///
    /// # Safety
    /// As for [`Self::load`]. The elements are stored as `storage`.
    #[inline(always)]
    pub unsafe fn load_lanes<S: Simd, const N: usize>(
        self,
        simd: S,
        storage: Storage,
        index: usize,
        lane_count: usize,
    ) -> [S::IntVector; N] {
        macro_rules! load {
            (|$at:ident| $vector:expr) => {
                // SAFETY: the closure is given the address of an element for each lane.
                unsafe {
                    self.load::<S, _, N>(
                        index,
                        lane_count,
                        #[inline(always)]
                        |$at| $vector,
                    )
                }
            };
        }
        match storage {
            Storage::I32 | Storage::F32 => load!(|at| simd.cast_to_int(simd.load(at))),
            Storage::U8 => load!(|at| simd.load_u8(at)),
            Storage::I8 => load!(|at| simd.load_i8(at)),
        }
    }
}

/// The element type of an [`ElementFormat`].
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Storage {
    I32,
    F32,
    U8,
    I8,
}

impl Storage {
    #[inline(always)]
    pub fn of(format: ElementFormat) -> Self {
        match format {
            ElementFormat::I32 => Self::I32,
            ElementFormat::F32 => Self::F32,
            ElementFormat::Bytes(format) if format.sign_bit == 0 => Self::U8,
            ElementFormat::Bytes(_) => Self::I8,
        }
    }
}
