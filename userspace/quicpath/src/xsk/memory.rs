//! A queue's UMEM: near its worker, and on huge pages where there are some.

use std::{fs, io, num::NonZeroU32, thread};

use xsk_rs::config::{self, UmemConfig};

use super::{
    frames::Frames,
    layout::{FrameSize, Layout},
    ring_size,
};
use crate::placement::pin_to;

/// Larger ones would be mostly waste.
const HUGE_PAGE: u32 = 2 << 20;

/// Also returns whether the frames are on huge pages.
pub(super) fn allocate(
    layout: Layout,
    frame_size: FrameSize,
    cpu: usize,
) -> io::Result<(Frames, bool)> {
    let config = UmemConfig::builder()
        .frame_size(config::FrameSize::new(frame_size.0).map_err(io::Error::other)?)
        .fill_queue_size(ring_size(layout.fill_ring())?)
        .comp_queue_size(ring_size(layout.completion_ring())?)
        .build()
        .map_err(io::Error::other)?;
    let needed = layout.rx_frames + layout.tx_frames;
    let map = |count: u32, huge_pages| {
        let nonzero = NonZeroU32::try_from(count).map_err(io::Error::other)?;
        let mut frames = Frames::allocate(config, nonzero, huge_pages)?;
        frames.split_off((count - needed) as usize);
        Ok((frames, huge_pages))
    };
    // Pages come from the NUMA node of the thread that first touches them, as mapping them does.
    let from_cpu = || {
        let _ = pin_to(&[cpu]);
        // Only whole huge pages can be unmapped.
        let whole_pages = needed.next_multiple_of(HUGE_PAGE / frame_size.0);
        let huge = (free_huge_pages() > 0).then(|| map(whole_pages, true));
        huge.and_then(io::Result::ok)
            .map_or_else(|| map(needed, false), Ok)
    };
    thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, from_cpu)?;
        thread
            .join()
            .map_err(|_| io::Error::other("allocating a UMEM panicked"))?
    })
}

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
