//! The memory use of this process. It is `None` on systems without Linux's `/proc`.

use std::fs;

/// The resident set size, in bytes.
pub fn read_rss_bytes() -> Option<u64> {
    read_status_bytes("VmRSS:")
}

/// The peak resident set size, in bytes. Unlike `ru_maxrss`, it excludes the parent process.
pub fn read_peak_rss_bytes() -> Option<u64> {
    read_status_bytes("VmHWM:")
}

fn read_status_bytes(key: &str) -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix(key))?;
    Some(value.trim().strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)
}
