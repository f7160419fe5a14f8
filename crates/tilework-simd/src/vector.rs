//! The operations that every instruction set provides.

/// The lane count of the widest vector of any instruction set.
pub const MAX_LANES: usize = 16;

/// Kernels rely on [`Simd`]'s constants for memory safety, so only this crate implements it.
pub trait Sealed {}

/// A direction of rounding to an integer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    /// To the nearest integer, with ties to the even one.
    NearestEven,
    /// Towards −∞.
    Down,
    /// Towards +∞.
    Up,
    /// Towards zero.
    TowardZero,
}

/// Lane-wise operations on one instruction set's vectors. A value of the type is a token: it
/// exists only if the CPU supports the instruction set.
///
/// The trait is sealed:
///
/// ```compile_fail,E0603
/// #[derive(Clone, Copy)]
/// struct Token;
/// impl tilework_simd::vector::Sealed for Token {}
/// ```
pub trait Simd: Sealed + Copy + Send + Sync + 'static {
    /// A register of f32 lanes.
    type Vector: bytemuck::Pod;
    /// A register of as many i32 lanes.
    type IntVector: bytemuck::Pod;
    /// The lane count of a vector.
    const LANES: usize = size_of::<Self::Vector>() / size_of::<f32>();
    /// The number of architectural vector registers: 16 or 32.
    const REGISTER_COUNT: usize;
    /// The number of vectors in a row of a packed f32 panel.
    const PANEL_VECTORS: usize = Self::REGISTER_COUNT / 8;
    /// Whether both operands of [`Simd::dot_quads`] are signed.
    const HAS_SIGNED_QUADS: bool = false;
    /// Whether kernels have versions for common sizes. They would lengthen every build for the few
    /// CPUs that run the portable code.
    const HAS_SPECIALIZED_KERNELS: bool = true;

    /// Creates the token without detecting CPU features.
    ///
    /// # Safety
    /// The CPU supports the instruction set.
    unsafe fn assume_available() -> Self;
    /// Calls `f` with the target features enabled. `f` must be `#[inline(always)]` to benefit.
    fn with_features<R>(self, f: impl FnOnce() -> R) -> R;

    /// `value` in every lane.
    fn splat(self, value: f32) -> Self::Vector;
    /// `a + b`.
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a - b`.
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b`.
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a / b`.
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`, fused except on the portable instruction set and on WebAssembly.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// The minimum. It is NaN if `b` is NaN, and unspecified if only `a` is.
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// The maximum. It is NaN if `b` is NaN, and unspecified if only `a` is.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `if a < b { if_less } else { otherwise }`.
    fn select_less(
        self,
        a: Self::Vector,
        b: Self::Vector,
        if_less: Self::Vector,
        otherwise: Self::Vector,
    ) -> Self::Vector;
    /// `if a == b { if_equal } else { otherwise }`.
    fn select_equal(
        self,
        a: Self::Vector,
        b: Self::Vector,
        if_equal: Self::Vector,
        otherwise: Self::Vector,
    ) -> Self::Vector;
    /// The square root.
    fn sqrt(self, a: Self::Vector) -> Self::Vector;
    /// Rounds to an integer.
    fn round(self, a: Self::Vector, rounding: Rounding) -> Self::Vector;

    /// The bitwise and.
    fn and(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// The bitwise or.
    fn or(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// The bitwise exclusive or.
    fn xor(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Each lane's bits, shifted left by `count`, which is below 32.
    fn shift_left(self, a: Self::Vector, count: u32) -> Self::Vector;
    /// The maximum of the lanes' bits as unsigned integers. On absolute values, NaN is the largest.
    fn max_bits(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// A mask whose bit `i` is the sign bit of lane `i`.
    fn sign_mask(self, a: Self::Vector) -> u32;

    /// `a + b`, wrapping.
    fn add_int(self, a: Self::IntVector, b: Self::IntVector) -> Self::IntVector;
    /// `a - b`, wrapping.
    fn sub_int(self, a: Self::IntVector, b: Self::IntVector) -> Self::IntVector;
    /// `a * b`, wrapping.
    fn mul_int(self, a: Self::IntVector, b: Self::IntVector) -> Self::IntVector;
    /// Each lane, shifted right arithmetically by `count`, which is below 32.
    fn shift_right_int(self, a: Self::IntVector, count: u32) -> Self::IntVector;
    /// The nearest f32 to each lane.
    fn convert_to_float(self, a: Self::IntVector) -> Self::Vector;
    /// The nearest i32 to each lane, with ties to the even one. It is unspecified outside i32's range.
    fn convert_to_int(self, a: Self::Vector) -> Self::IntVector;
    /// The lanes of four vectors as consecutive bytes. Each lane is in `0..=255`.
    fn pack_bytes(self, vectors: [Self::IntVector; 4]) -> Self::IntVector;

    /// `a + b` on both i16 halves of each lane, wrapping.
    fn add_pairs(self, a: Self::IntVector, b: Self::IntVector) -> Self::IntVector;
    /// `a - b` on both i16 halves of each lane, wrapping.
    fn sub_pairs(self, a: Self::IntVector, b: Self::IntVector) -> Self::IntVector;
    /// `a * b` on both i16 halves of each lane, wrapping.
    fn mul_pairs(self, a: Self::IntVector, b: Self::IntVector) -> Self::IntVector;
    /// Adds to each lane of `sums[i]` the dot product of that lane's i16 halves in `a` and in `b[i]`,
    /// wrapping. All lanes of `a` are equal.
    fn accumulate_pairs<const N: usize>(
        self,
        sums: [Self::IntVector; N],
        a: Self::IntVector,
        b: [Self::IntVector; N],
    ) -> [Self::IntVector; N];

    /// Whether the CPU has instructions that add a dot product to a lane: VNNI, or Arm's `sdot`.
    #[inline(always)]
    fn has_dot_product(self) -> bool {
        false
    }

    /// [`Simd::accumulate_pairs`] for one vector, in one instruction if there is one.
    ///
    /// # Safety
    /// [`Simd::has_dot_product`] is true.
    #[inline(always)]
    unsafe fn dot_pairs(
        self,
        sum: Self::IntVector,
        a: Self::IntVector,
        b: Self::IntVector,
    ) -> Self::IntVector {
        self.accumulate_pairs([sum], a, [b])[0]
    }

    /// Adds to each lane of `sum` the dot product of that lane's four bytes in `a` and in `b`,
    /// wrapping. Those of `b` are signed, and so are those of `a` if [`Simd::HAS_SIGNED_QUADS`].
    ///
    /// # Safety
    /// [`Simd::has_dot_product`] is true.
    #[inline(always)]
    unsafe fn dot_quads(
        self,
        _sum: Self::IntVector,
        _a: Self::IntVector,
        _b: Self::IntVector,
    ) -> Self::IntVector {
        unreachable!("an instruction set that has a dot product implements dot_quads")
    }

    /// Loads [`Self::LANES`] bytes, and zero-extends each to a lane.
    ///
    /// # Safety
    /// `LANES` elements from `source` are readable.
    unsafe fn load_u8(self, source: *const u8) -> Self::IntVector;
    /// Loads [`Self::LANES`] bytes, and sign-extends each to a lane.
    ///
    /// # Safety
    /// `LANES` elements from `source` are readable.
    unsafe fn load_i8(self, source: *const i8) -> Self::IntVector;
    /// Loads twice [`Self::LANES`] bytes, and sign-extends each to half of a lane.
    ///
    /// # Safety
    /// `2 * LANES` elements from `source` are readable.
    unsafe fn load_i8_pairs(self, source: *const i8) -> Self::IntVector;

    /// Lane `i` is `a`'s lane `indices[i]`, for indices below [`Self::LANES`].
    fn permute(self, a: Self::Vector, indices: &[u32; MAX_LANES]) -> Self::Vector;
    /// Transposes each 4×4 block of the matrix whose rows are the four vectors.
    fn transpose_quads(self, rows: [Self::Vector; 4]) -> [Self::Vector; 4];

    /// Loads [`Self::LANES`] IEEE half-precision values, and widens them exactly.
    ///
    /// # Safety
    /// `LANES` elements from `source` are readable.
    unsafe fn load_f16(self, source: *const u16) -> Self::Vector;

    /// `accumulator + a * b` as [`Simd::mul_add`] rounds it, in the register of `accumulator`.
    #[inline(always)]
    fn accumulate(
        self,
        accumulator: Self::Vector,
        a: Self::Vector,
        b: Self::Vector,
    ) -> Self::Vector {
        self.mul_add(a, b, accumulator)
    }

    /// Loads lanes `4q..4q + 4` from `source + q * stride`.
    ///
    /// # Safety
    /// Four elements are readable at each of those `LANES / 4` addresses.
    #[inline(always)]
    unsafe fn load_quads(self, source: *const f32, _stride: isize) -> Self::Vector {
        const { assert!(Self::LANES == 4) };
        // SAFETY: the vector is the one quad at `source`.
        unsafe { self.load(source) }
    }

    /// Loads the first `count` lanes, and zeroes the others.
    ///
    /// # Safety
    /// `count` is at most [`Self::LANES`], and `count` elements from `source` are readable.
    #[inline(always)]
    unsafe fn load_partial(self, source: *const f32, count: usize) -> Self::Vector {
        debug_assert!(count <= Self::LANES);
        let mut vector = self.zero();
        for (lane, value) in lanes_mut(&mut vector).iter_mut().enumerate() {
            if lane < count {
                // SAFETY: `lane` is below `count`.
                *value = unsafe { *source.add(lane) };
            }
        }
        vector
    }

    /// Stores the first `count` lanes.
    ///
    /// # Safety
    /// `count` is at most [`Self::LANES`], and `count` elements from `target` are writable.
    #[inline(always)]
    unsafe fn store_partial(self, target: *mut f32, count: usize, mut vector: Self::Vector) {
        debug_assert!(count <= Self::LANES);
        for (lane, value) in lanes_mut(&mut vector).iter().enumerate() {
            if lane < count {
                // SAFETY: `lane` is below `count`.
                unsafe { *target.add(lane) = *value };
            }
        }
    }

    /// Loads a vector from an address of any alignment.
    ///
    /// # Safety
    /// [`Self::LANES`] elements from `source` are readable.
    #[inline(always)]
    unsafe fn load(self, source: *const f32) -> Self::Vector {
        // SAFETY: a vector is exactly `LANES` elements, and any bits are a valid one.
        unsafe { source.cast::<Self::Vector>().read_unaligned() }
    }

    /// Stores a vector to an address of any alignment.
    ///
    /// # Safety
    /// [`Self::LANES`] elements from `target` are writable.
    #[inline(always)]
    unsafe fn store(self, target: *mut f32, vector: Self::Vector) {
        // SAFETY: a vector is exactly `LANES` elements.
        unsafe { target.cast::<Self::Vector>().write_unaligned(vector) }
    }

    /// Stores a vector without loading its cache line, where the instruction set can.
    ///
    /// # Safety
    /// - `target` is aligned to the size of a vector, and [`Self::LANES`] elements are writable.
    /// - This thread calls [`fence_streaming_stores`](crate::fence_streaming_stores) before any
    ///   other access to those elements.
    #[inline(always)]
    unsafe fn store_streaming(self, target: *mut f32, vector: Self::Vector) {
        // SAFETY: `LANES` elements are writable.
        unsafe { self.store(target, vector) }
    }

    /// Loads `min(count, LANES)` lanes, and zeroes the others.
    ///
    /// # Safety
    /// That many elements from `source` are readable.
    #[inline(always)]
    unsafe fn load_up_to(self, source: *const f32, count: usize) -> Self::Vector {
        // SAFETY: each branch reads `min(count, LANES)` elements.
        unsafe {
            if count >= Self::LANES { self.load(source) } else { self.load_partial(source, count) }
        }
    }

    /// Stores `min(count, LANES)` lanes.
    ///
    /// # Safety
    /// That many elements from `target` are writable.
    #[inline(always)]
    unsafe fn store_up_to(self, target: *mut f32, count: usize, vector: Self::Vector) {
        // SAFETY: each branch writes `min(count, LANES)` elements.
        unsafe {
            if count >= Self::LANES {
                self.store(target, vector)
            } else {
                self.store_partial(target, count, vector)
            }
        }
    }

    /// Loads the start of a slice, with zeros in the lanes past its end.
    #[inline(always)]
    fn read(self, source: &[f32]) -> Self::Vector {
        // SAFETY: at most `source.len()` elements are read.
        unsafe { self.load_up_to(source.as_ptr(), source.len()) }
    }

    /// Stores as many lanes as fit to the start of a slice.
    #[inline(always)]
    fn write(self, target: &mut [f32], vector: Self::Vector) {
        // SAFETY: at most `target.len()` elements are written.
        unsafe { self.store_up_to(target.as_mut_ptr(), target.len(), vector) }
    }

    /// [`Self::LANES`], where only the token is in scope.
    #[inline(always)]
    fn lanes(self) -> usize {
        Self::LANES
    }

    /// Zero in every lane.
    #[inline(always)]
    fn zero(self) -> Self::Vector {
        bytemuck::Zeroable::zeroed()
    }

    /// `value` in every lane.
    #[inline(always)]
    fn splat_int(self, value: i32) -> Self::IntVector {
        self.cast_to_int(self.splat(f32::from_bits(value.cast_unsigned())))
    }

    /// The same bits as i32 lanes.
    #[inline(always)]
    fn cast_to_int(self, a: Self::Vector) -> Self::IntVector {
        bytemuck::must_cast(a)
    }

    /// The same bits as f32 lanes.
    #[inline(always)]
    fn cast_to_float(self, a: Self::IntVector) -> Self::Vector {
        bytemuck::must_cast(a)
    }

    /// The absolute value.
    #[inline(always)]
    fn abs(self, a: Self::Vector) -> Self::Vector {
        self.and(a, self.splat(f32::from_bits(u32::MAX >> 1)))
    }

    /// The minimum, or NaN if either operand is NaN.
    #[inline(always)]
    fn min_or_nan(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        self.select_equal(a, a, self.min(a, b), a)
    }

    /// The maximum, or NaN if either operand is NaN.
    #[inline(always)]
    fn max_or_nan(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        self.select_equal(a, a, self.max(a, b), a)
    }

    /// `a` limited to `min..=max`. NaN propagates.
    #[inline(always)]
    fn clamp(self, a: Self::Vector, min: f32, max: f32) -> Self::Vector {
        self.min(self.splat(max), self.max(self.splat(min), a))
    }

    /// Lane `i` is `a`'s lane `i ^ mask`. If `mask` is not below [`Self::LANES`], the result is `a`.
    /// With a constant `mask` this is one shuffle.
    #[inline(always)]
    fn swap_lanes(self, a: Self::Vector, mask: usize) -> Self::Vector {
        let mut indices = [0; MAX_LANES];
        for (lane, index) in indices.iter_mut().enumerate() {
            *index = (lane ^ mask) as u32;
        }
        if mask < Self::LANES { self.permute(a, &indices) } else { a }
    }

    /// The first `count` lanes of `a`, and the remaining lanes of `otherwise`.
    #[inline(always)]
    fn select_first(self, count: usize, a: Self::Vector, otherwise: Self::Vector) -> Self::Vector {
        const INDICES: [f32; MAX_LANES] =
            [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
        let count = self.splat(count.min(MAX_LANES) as f32);
        self.select_less(self.read(&INDICES), count, a, otherwise)
    }

    /// Lane 0.
    #[inline(always)]
    fn first_lane(self, mut a: Self::Vector) -> f32 {
        lanes_mut(&mut a)[0]
    }

    /// The sum of the lanes, added pairwise.
    #[inline(always)]
    fn reduce_sum(self, mut a: Self::Vector) -> f32 {
        for level in (0..Self::LANES.ilog2()).rev() {
            a = self.add(a, self.swap_lanes(a, 1 << level));
        }
        self.first_lane(a)
    }
}

/// The lanes of a vector, or of an array of vectors.
#[inline(always)]
pub fn lanes_mut<V: bytemuck::Pod>(vector: &mut V) -> &mut [f32] {
    bytemuck::cast_slice_mut(std::slice::from_mut(vector))
}
