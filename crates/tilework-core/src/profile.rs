//! The machine constants that planners and cost models use.

use crate::caches::{CacheLevel, detect_cache_levels};
use std::cell::Cell;
use std::sync::OnceLock;
use tilework_simd::Backend;

const KIB: usize = 1024;

/// Cache sizes, and the costs of basic operations in cycles of one core.
///
/// The cache sizes and the core count are detected. They may select block sizes and partitions, but
/// never an algorithm or a summation order. The costs are the same on every CPU, so they may.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CpuProfile {
    /// The size of one core's level-1 data cache.
    pub l1_bytes: usize,
    /// The size of one core's level-2 cache.
    pub l2_bytes: usize,
    /// The size of the shared level-3 cache.
    pub l3_bytes: usize,
    /// The number of threads that this process can run at the same time.
    pub core_count: usize,

    /// The peak throughput of vector multiply-adds.
    pub vector_fmas_per_cycle: f64,
    /// The bandwidth from L2.
    pub l2_bytes_per_cycle: f64,
    /// The bandwidth from L3.
    pub l3_bytes_per_cycle: f64,
    /// The bandwidth from L3 for weights that other layers have displaced since the last call.
    pub cold_l3_bytes_per_cycle: f64,
    /// One core's bandwidth from main memory.
    pub dram_bytes_per_cycle: f64,
    /// The fraction of min(compute time, memory time) that is not overlapped with the other.
    pub unoverlapped_fraction: f64,
    /// The cost of copying an f32 between contiguous rows.
    pub copy_cycles_per_element: f64,
    /// The cost of transposing an f32, which is also about that of an activation function.
    pub transpose_cycles_per_element: f64,

    /// The cost of each cache line that two cores write.
    pub false_sharing_cycles: f64,
    /// The average cost of reading an f32 that another core may have written.
    pub cross_core_cycles_per_element: f64,
    /// The cost of starting one more task.
    pub task_start_cycles: f64,
    /// The least work that amortises handing a task to a thread that is awake.
    pub min_cycles_per_thread: f64,
    /// The least work that amortises waking a sleeping thread.
    pub wakeup_cycles: f64,
}

thread_local! {
    static OVERRIDE: Cell<Option<&'static CpuProfile>> = const { Cell::new(None) };
}

impl CpuProfile {
    /// A 64-core AMD Zen 3.
    pub const ZEN3: Self = Self {
        l1_bytes: 32 * KIB,
        l2_bytes: 512 * KIB,
        l3_bytes: 32768 * KIB,
        core_count: 64,
        vector_fmas_per_cycle: 2.0,
        l2_bytes_per_cycle: 32.0,
        l3_bytes_per_cycle: 16.0,
        cold_l3_bytes_per_cycle: 12.0,
        dram_bytes_per_cycle: 6.0,
        unoverlapped_fraction: 0.3,
        copy_cycles_per_element: 0.1,
        transpose_cycles_per_element: 0.3,
        false_sharing_cycles: 100.0,
        cross_core_cycles_per_element: 0.25,
        task_start_cycles: 1000.0,
        min_cycles_per_thread: 20_000.0,
        wakeup_cycles: 200_000.0,
    };
    /// A 64-core AMD Zen 5.
    pub const ZEN5: Self = Self { l1_bytes: 48 * KIB, l2_bytes: 1024 * KIB, ..Self::ZEN3 };
    /// The smallest caches that detection accepts.
    pub const SMALLEST_CACHES: Self =
        Self { l1_bytes: 16 * KIB, l2_bytes: 128 * KIB, l3_bytes: 1024 * KIB, ..Self::ZEN3 };
    /// The largest cache sizes that detection reports.
    pub const LARGEST_CACHES: Self =
        Self { l1_bytes: 128 * KIB, l2_bytes: 4096 * KIB, l3_bytes: 65536 * KIB, ..Self::ZEN3 };

    /// The profile for a call that starts on this thread: the host's, or that of an enclosing
    /// [`scope`](Self::scope).
    #[inline]
    pub fn current() -> &'static Self {
        static HOST: OnceLock<CpuProfile> = OnceLock::new();
        OVERRIDE.get().unwrap_or_else(|| {
            HOST.get_or_init(|| Self {
                core_count: std::thread::available_parallelism().map_or(1, usize::from),
                ..Self::from_cache_levels(detect_cache_levels())
            })
        })
    }

    /// Runs `work` with this as the calling thread's [`current`](Self::current) profile.
    pub fn scope<R>(&'static self, work: impl FnOnce() -> R) -> R {
        struct Restore(Option<&'static CpuProfile>);
        impl Drop for Restore {
            fn drop(&mut self) {
                OVERRIDE.set(self.0);
            }
        }
        let _restore = Restore(OVERRIDE.replace(Some(self)));
        work()
    }

    /// The cycles for `count` scalar multiply-adds at the peak rate of `backend`.
    #[inline]
    pub fn fma_cycles(&self, backend: Backend, count: f64) -> f64 {
        count / (self.vector_fmas_per_cycle * backend.lanes() as f64)
    }

    /// The cycles for arithmetic and memory traffic that run concurrently.
    #[inline]
    pub fn overlap_cycles(&self, compute_cycles: f64, memory_cycles: f64) -> f64 {
        compute_cycles.max(memory_cycles)
            + self.unoverlapped_fraction * compute_cycles.min(memory_cycles)
    }

    /// A level that is missing or implausibly small gets a common size. Large ones are capped.
    fn from_cache_levels(levels: impl IntoIterator<Item = CacheLevel>) -> Self {
        let (min, max) = (Self::SMALLEST_CACHES, Self::LARGEST_CACHES);
        let mut profile = Self { l3_bytes: 8192 * KIB, ..Self::ZEN3 };
        for CacheLevel { level, bytes } in levels {
            match level {
                1 if bytes >= min.l1_bytes => profile.l1_bytes = bytes.min(max.l1_bytes),
                2 if bytes >= min.l2_bytes => profile.l2_bytes = bytes.min(max.l2_bytes),
                3 if bytes >= min.l3_bytes => profile.l3_bytes = bytes.min(max.l3_bytes),
                _ => {}
            }
        }
        profile
    }
}

#[cfg(test)]
mod tests {
    use super::{CacheLevel, CpuProfile};

    fn build_profile(levels: &[(u8, usize)]) -> CpuProfile {
        CpuProfile::from_cache_levels(
            levels.iter().map(|&(level, bytes)| CacheLevel { level, bytes }),
        )
    }

    #[test]
    fn missing_zero_and_fourth_levels_keep_the_defaults() {
        let default = build_profile(&[]);
        assert_eq!(default.l1_bytes, 32 << 10);
        assert_eq!(build_profile(&[(1, 0), (2, 0), (3, 0), (4, 128 << 20)]), default);
        assert_eq!(build_profile(&[(2, 1 << 20)]), CpuProfile { l2_bytes: 1 << 20, ..default });
    }

    #[test]
    fn a_scope_overrides_the_profile_until_it_ends() {
        let host = CpuProfile::current();
        assert_eq!(CpuProfile::ZEN5.scope(CpuProfile::current), &CpuProfile::ZEN5);
        assert!(std::ptr::eq(CpuProfile::current(), host));
    }
}
