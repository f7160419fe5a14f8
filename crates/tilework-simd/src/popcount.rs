//! Population counts, for the instruction sets that can count the bits of a vector.

use crate::vector::{Sealed, Simd};

/// The integer vector of a [`Popcount`] token.
pub type CountVector<P> = <<P as Popcount>::Simd as Simd>::IntVector;

/// A byte that counts the bits of one byte in each step holds this many steps.
pub(crate) const MAX_BYTE_COUNTER_STEPS: usize = u8::MAX as usize / u8::BITS as usize;

/// Hamming distances of 32-bit lanes. A value of the type is a token, as for [`Simd`].
///
/// Distances are first summed in *counters*, whose format depends on the instruction set. Zero bits
/// are empty counters.
pub trait Popcount: Sealed + Copy {
    /// The instruction set that this one extends.
    type Simd: Simd;
    /// How many times counters can be accumulated into before they might overflow. `None` means that
    /// they are the lanes' 32-bit sums.
    const MAX_STEPS: Option<usize>;

    /// The token of the instruction set that this one extends.
    fn simd(self) -> Self::Simd;
    /// As [`Simd::with_features`], with the population count enabled too.
    fn with_popcount_features<R>(self, f: impl FnOnce() -> R) -> R;
    /// Adds `popcount(a ^ b)` to `counters`.
    fn accumulate_popcount(
        self,
        counters: CountVector<Self>,
        a: CountVector<Self>,
        b: CountVector<Self>,
    ) -> CountVector<Self>;
    /// Adds each lane's `counters` to its 32-bit `total`.
    fn widen_counters(
        self,
        total: CountVector<Self>,
        counters: CountVector<Self>,
    ) -> CountVector<Self>;
}
