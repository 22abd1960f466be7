//! The huge pages that a UMEM can be put on.

use std::fs;

/// Larger ones would be mostly waste.
pub(crate) const HUGE_PAGE: u32 = 2 << 20;

/// Zero unless the kernel's default size is the one that is used here.
pub(crate) fn free_huge_pages() -> u32 {
    let info = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let number = |name: &str| -> Option<u32> {
        let rest = info.lines().find_map(|line| line.strip_prefix(name))?;
        rest.split_whitespace().next()?.parse().ok()
    };
    let fits = number("Hugepagesize:") == Some(HUGE_PAGE >> 10);
    number("HugePages_Free:").filter(|_| fits).unwrap_or(0)
}
