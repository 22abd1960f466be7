//! Memory that is shared with the kernel: a UMEM's pages, and the rings of a socket.
//!
//! libxdp would do this too. But it opens its sockets inheritable, so that a process which another
//! thread starts at that moment holds the NIC's queue for as long as it runs.

#![allow(unsafe_code)]

use std::{
    io,
    os::fd::BorrowedFd,
    ptr,
    sync::atomic::{
        AtomicU32,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use rustix::{
    mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap},
    net::xdp::XdpRingOffset,
};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
/// After a `fork`, private pages would be copied away from under the NIC.
const SHARED_NOW: MapFlags = MapFlags::SHARED.union(MapFlags::POPULATE);

pub(super) struct Mapping {
    pub(super) start: *mut u8,
    pub(super) len: usize,
}

// SAFETY: a mapping belongs to the process, and whoever follows its pointer answers for that.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub(super) fn anonymous(len: usize, huge_pages: bool) -> io::Result<Self> {
        let mut flags = SHARED_NOW;
        flags.set(MapFlags::HUGETLB, huge_pages);
        // SAFETY: the kernel chooses an address that is not in use.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), len, READ_WRITE, flags) }?.cast();
        Ok(Self { start, len })
    }

    pub(super) fn of_socket(socket: BorrowedFd<'_>, part: u64, len: usize) -> io::Result<Self> {
        // SAFETY: as above.
        let start = unsafe { mmap(ptr::null_mut(), len, READ_WRITE, SHARED_NOW, socket, part) }?;
        let start = start.cast();
        Ok(Self { start, len })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: each reference into it borrows its owner. The kernel has pinned what it still uses.
        let _ = unsafe { munmap(self.start.cast(), self.len) };
    }
}

/// What the kernel puts into rings. Any bytes are a value.
pub(super) trait Entry: Copy {}
impl Entry for u64 {}
impl Entry for libc::xdp_desc {}

/// A ring with the kernel at its other end. We either only produce or only consume.
///
/// Both indices run freely and wrap, and the entries between them belong to the consumer.
pub(super) struct Ring<T> {
    producer: *const AtomicU32,
    consumer: *const AtomicU32,
    entries: *mut T,
    /// A power of two.
    capacity: u32,
    /// The kernel's index when a producer last read it. Reading it takes its cache line away.
    consumed: u32,
    _memory: Mapping,
}

// SAFETY: the pointers lead into the ring's own mapping.
unsafe impl<T: Entry> Send for Ring<T> {}

impl<T: Entry> Ring<T> {
    /// # Safety
    ///
    /// `part` must name a new ring of this socket that has `capacity` entries of type `T`, and
    /// `offsets` must be the kernel's for it.
    pub(super) unsafe fn map(
        socket: BorrowedFd<'_>,
        part: u64,
        offsets: XdpRingOffset,
        capacity: u32,
    ) -> io::Result<Self> {
        let len = offsets.desc as usize + capacity as usize * size_of::<T>();
        let memory = Mapping::of_socket(socket, part, len)?;
        let at = |offset: u64| memory.start.wrapping_add(offset as usize);
        Ok(Self {
            producer: at(offsets.producer).cast(),
            consumer: at(offsets.consumer).cast(),
            entries: at(offsets.desc).cast(),
            capacity,
            consumed: 0,
            _memory: memory,
        })
    }

    fn indices(&self) -> (&AtomicU32, &AtomicU32) {
        // SAFETY: both are aligned integers in the mapping, which the kernel accesses atomically.
        unsafe { (&*self.producer, &*self.consumer) }
    }

    fn slot(&self, index: u32) -> *mut T {
        (self.entries).wrapping_add((index & (self.capacity - 1)) as usize)
    }

    /// The entries that are produced and not yet consumed.
    pub(super) fn len(&self) -> u32 {
        let (producer, consumer) = self.indices();
        producer.load(Acquire).wrapping_sub(consumer.load(Acquire))
    }

    /// Appends an entry for each item, or none if they do not all fit. Returns whether they did.
    pub(super) fn produce<I>(&mut self, items: &[I], entry: impl Fn(&I) -> T) -> bool {
        if items.is_empty() {
            return true;
        }
        let mut next = self.indices().0.load(Relaxed);
        let fits = |ring: &Self| {
            items.len()
                <= ring
                    .capacity
                    .saturating_sub(next.wrapping_sub(ring.consumed)) as usize
        };
        if !fits(self) {
            self.consumed = self.indices().1.load(Acquire);
            if !fits(self) {
                return false;
            }
        }
        for item in items {
            // SAFETY: the slot is in the mapping, and the kernel has consumed what was in it.
            unsafe { self.slot(next).write(entry(item)) };
            next = next.wrapping_add(1);
        }
        self.indices().0.store(next, Release);
        true
    }

    /// Moves up to `most` entries to `items`, and returns how many.
    pub(super) fn consume<I>(
        &mut self,
        most: usize,
        items: &mut Vec<I>,
        item: impl Fn(T) -> I,
    ) -> usize {
        let count = (self.len() as usize).min(most) as u32;
        if count > 0 {
            let first = self.indices().1.load(Relaxed);
            // SAFETY: the slot is in the mapping, and the kernel leaves it alone until the store below.
            let read = |offset| unsafe { self.slot(first.wrapping_add(offset)).read() };
            items.extend((0..count).map(read).map(item));
            self.indices().1.store(first.wrapping_add(count), Release);
        }
        count as usize
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    fn in_memory(capacity: u32, first_index: u32) -> Ring<u64> {
        let memory = Mapping::anonymous(4096, false).unwrap();
        let ring = Ring {
            producer: memory.start.cast(),
            consumer: memory.start.wrapping_add(64).cast(),
            entries: memory.start.wrapping_add(128).cast(),
            capacity,
            consumed: first_index,
            _memory: memory,
        };
        ring.indices().0.store(first_index, Relaxed);
        ring.indices().1.store(first_index, Relaxed);
        ring
    }

    #[test]
    fn it_is_a_bounded_queue_also_while_its_indices_wrap() {
        let mut rng = fastrand::Rng::with_seed(1);
        for before_the_wrap in 0..100 {
            let (mut ring, mut model) = (in_memory(16, !before_the_wrap), VecDeque::<u64>::new());
            for _ in 0..100 {
                let items = Vec::from_iter((0..rng.usize(..20)).map(|_| rng.u64(..)));
                let fits = model.len() + items.len() <= 16;
                assert_eq!(ring.produce(&items, |&it| it), fits);
                model.extend(items.iter().filter(|_| fits));
                assert_eq!(ring.len() as usize, model.len());

                let (most, mut taken) = (rng.usize(..12), Vec::new());
                assert_eq!(ring.consume(most, &mut taken, |it| it), taken.len());
                assert_eq!(taken, Vec::from_iter(model.drain(..most.min(model.len()))));
            }
        }
    }
}
