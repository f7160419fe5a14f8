//! Detecting the sizes of the host's caches.

/// A data or unified cache.
pub(crate) struct CacheLevel {
    pub level: u8,
    pub bytes: usize,
}

/// More than any CPU has. It bounds the enumeration if a hypervisor never terminates it.
#[cfg(any(target_arch = "x86_64", target_os = "linux", target_os = "android"))]
const MAX_CACHE_COUNT: usize = 8;

cfg_select! {
    target_arch = "x86_64" => {
        /// Reads CPUID's deterministic cache parameters.
        pub(crate) fn detect_cache_levels() -> impl Iterator<Item = CacheLevel> {
            use raw_cpuid::{CacheParameter, CacheType, CpuId};
            let caches = CpuId::new().get_cache_parameters().into_iter().flatten();
            let is_data = |cache: &CacheParameter| cache.cache_type() != CacheType::Instruction;
            caches.take(MAX_CACHE_COUNT).filter(is_data).map(|cache| {
                let line_count =
                    cache.associativity() * cache.physical_line_partitions() * cache.sets();
                let bytes = line_count.saturating_mul(cache.coherency_line_size());
                CacheLevel { level: cache.level(), bytes }
            })
        }
    }
    any(target_os = "linux", target_os = "android") => {
        /// Reads Linux's description of the first core.
        pub(crate) fn detect_cache_levels() -> impl Iterator<Item = CacheLevel> {
            (0..MAX_CACHE_COUNT).filter_map(|index| {
                let directory = format!("/sys/devices/system/cpu/cpu0/cache/index{index}");
                let read_file = |name| std::fs::read_to_string(format!("{directory}/{name}")).ok();
                let kib: usize = read_file("size")?.trim().strip_suffix('K')?.parse().ok()?;
                let level = read_file("level")?.trim().parse().ok()?;
                let is_data = read_file("type")?.trim() != "Instruction";
                is_data.then_some(CacheLevel { level, bytes: kib.saturating_mul(1024) })
            })
        }
    }
    target_vendor = "apple" => {
        /// Reads the description of Apple silicon's performance cores. A cluster of them shares its
        /// last cache, so one core's part of that is level 2, and all of it is level 3.
        pub(crate) fn detect_cache_levels() -> impl Iterator<Item = CacheLevel> {
            let l1_bytes = read_sysctl(c"hw.perflevel0.l1dcachesize");
            let cluster_bytes = read_sysctl(c"hw.perflevel0.l2cachesize");
            let l2_bytes = cluster_bytes / read_sysctl(c"hw.perflevel0.cpusperl2").max(1);
            let levels = [(1, l1_bytes), (2, l2_bytes), (3, cluster_bytes)];
            levels.into_iter().map(|(level, bytes)| CacheLevel { level, bytes })
        }

        /// The little-endian integer of up to 8 bytes with this `name`, or 0 if there is none.
        fn read_sysctl(name: &std::ffi::CStr) -> usize {
            let (mut value, mut len) = (0usize, size_of::<usize>());
            let (output, no_input) = ((&raw mut value).cast(), std::ptr::null_mut());
            // SAFETY: `name` ends with a NUL, and the call writes at most `len` bytes to `value`.
            let status = unsafe { libc::sysctlbyname(name.as_ptr(), output, &mut len, no_input, 0) };
            if status == 0 { value } else { 0 }
        }
    }
    _ => {
        /// Other systems, WebAssembly among them, report no level.
        pub(crate) fn detect_cache_levels() -> impl Iterator<Item = CacheLevel> {
            std::iter::empty()
        }
    }
}
