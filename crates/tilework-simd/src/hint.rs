//! Hints to the CPU and to the optimiser. They change no result.

/// Prefetches the cache line at `address` into L2. The address need not be valid.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    cfg_select! {
        target_arch = "x86_64" => {
            use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
            // SAFETY: SSE is in the x86-64 baseline, and a prefetch never faults.
            unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
        }
        target_arch = "aarch64" => {
            // SAFETY: PRFM is in the AArch64 baseline, and never faults.
            unsafe {
                std::arch::asm!(
                    "prfm pldl2keep, [{}]",
                    in(reg) address,
                    options(nostack, readonly, preserves_flags),
                );
            }
        }
        _ => {
            let _ = address;
        }
    }
}

/// Orders this thread's [streaming stores](crate::Simd::store_streaming) before its later accesses.
#[inline(always)]
pub fn fence_streaming_stores() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is in the x86-64 baseline.
    unsafe {
        std::arch::x86_64::_mm_sfence()
    }
}

/// Returns `value` in a register whose contents the optimiser cannot analyse. It emits no
/// instruction, unlike [`std::hint::black_box`], which goes through memory.
///
/// Applied to a stride or an induction variable, it stops LLVM from precomputing and spilling every
/// address that a later iteration or a rare branch might need. In short loops those spills cost more
/// than the arithmetic.
#[inline(always)]
pub fn optimization_barrier(value: isize) -> isize {
    cfg_select! {
        any(target_arch = "x86_64", target_arch = "aarch64") => {
            let mut value = value;
            // SAFETY: the template is a comment, so nothing is executed.
            unsafe {
                std::arch::asm!(
                    "/* {} */",
                    inout(reg) value,
                    options(nomem, nostack, preserves_flags),
                );
            }
            value
        }
        _ => value,
    }
}
