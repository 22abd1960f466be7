//! The provided buffer ring: memory that the kernel picks from for each received batch.
//!
//! A buffer is the kernel's from [`Buffers::provide`] until a completion names it.

#![allow(unsafe_code)]

use std::{
    io,
    ptr::{self, NonNull},
    slice,
};

use io_uring::{IoUring, types::BufRingEntry};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

pub(super) const GROUP: u16 = 0;
/// They are used in turn, so more would only be colder. What does not fit waits in the socket.
pub(super) const COUNT: u16 = 32;
/// A whole GRO batch and its headers. An odd number of cache lines, so that the buffers' starts
/// do not all compete for one cache set.
const BUFFER_LEN: usize = 65_536 + 320;
const ENTRIES_LEN: usize = COUNT as usize * size_of::<BufRingEntry>();
const MAPPING_LEN: usize = ENTRIES_LEN + COUNT as usize * BUFFER_LEN;

/// One mapping: the ring's entries, which must start a page, and then the buffers.
pub(super) struct Buffers {
    mapping: NonNull<u8>,
    tail: u16,
}

// SAFETY: the mapping belongs to this value alone, and to no thread.
unsafe impl Send for Buffers {}

/// A buffer that the kernel has filled and given up.
pub(super) struct Filled {
    id: u16,
    len: usize,
}

impl Filled {
    /// # Safety
    ///
    /// A completion must have named the buffer, and this must be its only handle. It may be used
    /// only with the [`Buffers`] of that completion's ring.
    pub(super) unsafe fn new(id: u16, len: usize) -> Self {
        assert!(id < COUNT && len <= BUFFER_LEN);
        Self { id, len }
    }
}

impl Buffers {
    /// # Safety
    ///
    /// The result must not be dropped while `ring` has a receive that could pick a buffer.
    pub(super) unsafe fn register(ring: &IoUring) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses a fresh address.
        let mapping =
            unsafe { mmap_anonymous(ptr::null_mut(), MAPPING_LEN, access, MapFlags::PRIVATE) }?;
        let mut buffers = Self {
            mapping: NonNull::new(mapping.cast()).ok_or(io::ErrorKind::OutOfMemory)?,
            tail: 0,
        };
        for id in 0..COUNT {
            buffers.provide(Filled { id, len: 0 });
        }
        // SAFETY: the mapping starts with `COUNT` entries, and the caller keeps it alive.
        unsafe {
            (ring.submitter()).register_buf_ring_with_flags(mapping as u64, COUNT, GROUP, 0)
        }?;
        Ok(buffers)
    }

    pub(super) fn contents<'a>(&'a self, buffer: &'a Filled) -> &'a [u8] {
        // SAFETY: the range is within one buffer, which the kernel leaves alone until its handle
        // is given back.
        unsafe { slice::from_raw_parts(self.start_of(buffer.id), buffer.len) }
    }

    pub(super) fn provide(&mut self, buffer: Filled) {
        let entries = self.mapping.as_ptr().cast::<BufRingEntry>();
        let mut entry = [0; 14];
        entry[..8].copy_from_slice(&(self.start_of(buffer.id) as u64).to_ne_bytes());
        entry[8..12].copy_from_slice(&(BUFFER_LEN as u32).to_ne_bytes());
        entry[12..].copy_from_slice(&buffer.id.to_ne_bytes());
        let slot = usize::from(self.tail % COUNT);
        self.tail = self.tail.wrapping_add(1);
        // SAFETY: there is a slot for every buffer, so the kernel is done with this one. The write
        // stops short of the entry's last two bytes, which in the first entry are the ring's tail.
        unsafe {
            entries.add(slot).cast::<[u8; 14]>().write(entry);
            BufRingEntry::publish_tail(entries, self.tail);
        }
    }

    fn start_of(&self, id: u16) -> *mut u8 {
        (self.mapping.as_ptr()).wrapping_add(ENTRIES_LEN + usize::from(id) * BUFFER_LEN)
    }
}

impl Drop for Buffers {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `register` made, and no borrow of it outlives `self`.
        let _ = unsafe { munmap(self.mapping.as_ptr().cast(), MAPPING_LEN) };
    }
}
