//! UMEM frames, and their way through the four rings.
//!
//! A frame has one owner at a time: the kernel, or one [`Frames`].
//!
//! ```text
//! receive:  Frames ─ fill ─▶ kernel ─ receive ─▶ Frames
//! send:     Frames ─ transmit ─▶ kernel ─ complete ─▶ Frames
//! ```
//!
//! The kernel's descriptors are `Copy`, so none leaves this module. Each is made once, by
//! [`Frames::allocate`], and from then on only moves. A frame's bytes can be reached only through
//! a borrow of the `Frames` that owns it, which rules out handing it on meanwhile.

#![allow(unsafe_code)]

use std::{io, marker::PhantomData, ops::Range, os::fd::BorrowedFd, ptr, sync::Arc};

use libc::xdp_desc;
use rustix::net::{
    sockopt,
    xdp::{
        XDP_PGOFF_RX_RING, XDP_PGOFF_TX_RING, XDP_UMEM_PGOFF_COMPLETION_RING,
        XDP_UMEM_PGOFF_FILL_RING, XdpUmemReg, XdpUmemRegFlags,
    },
};

use super::{
    layout::{FrameSize, HEADROOM},
    mapped::{Entry, Mapping, Ring},
};
use crate::host::memory::HUGE_PAGE;

struct Umem {
    memory: Mapping,
    /// That of all frames. The mapping may be longer.
    len: u64,
    frame_size: u64,
}

impl Umem {
    /// `None` if the bytes are not all within one frame.
    fn bytes(&self, address: u64, len: usize) -> Option<*mut [u8]> {
        let room = self.frame_size - (address & (self.frame_size - 1));
        let first = self.memory.start.wrapping_add(address as usize);
        (address < self.len && len as u64 <= room)
            .then(|| ptr::slice_from_raw_parts_mut(first, len))
    }
}

/// Frames of one UMEM that user space owns.
pub(super) struct Frames {
    umem: Arc<Umem>,
    owned: Vec<xdp_desc>,
}

/// A ring, with the UMEM whose frames it carries.
pub(super) struct XskRing<Role, T = xdp_desc> {
    umem: Arc<Umem>,
    ring: Ring<T>,
    role: PhantomData<Role>,
}

pub(super) enum ToKernel {}
pub(super) enum FromKernel {}

pub(super) type FillRing = XskRing<ToKernel, u64>;
pub(super) type CompletionRing = XskRing<FromKernel, u64>;

fn empty_frame(addr: u64) -> xdp_desc {
    let (len, options) = (0, 0);
    xdp_desc { addr, len, options }
}

impl Frames {
    /// A new UMEM and all of its frames, in the order of their addresses.
    pub(super) fn allocate(count: u32, size: FrameSize, huge_pages: bool) -> io::Result<Self> {
        let frame_size = u64::from(size.0);
        let len = u64::from(count) * frame_size;
        // Only whole huge pages can be unmapped.
        let mapped = len.next_multiple_of(if huge_pages { HUGE_PAGE.into() } else { 1 });
        let mapped = mapped.try_into().map_err(io::Error::other)?;
        let umem = Arc::new(Umem {
            memory: Mapping::anonymous(mapped, huge_pages)?,
            len,
            frame_size,
        });
        let addresses = (HEADROOM.into()..len).step_by(size.0 as usize);
        let owned = addresses.map(empty_frame).collect();
        Ok(Self { umem, owned })
    }

    /// Gives the UMEM to a new socket, through which later ones share it.
    pub(super) fn register(
        &self,
        socket: BorrowedFd<'_>,
        fill_len: u32,
        completion_len: u32,
    ) -> io::Result<(FillRing, CompletionRing)> {
        let umem = XdpUmemReg {
            addr: self.umem.memory.start.expose_provenance() as u64,
            len: self.umem.len,
            chunk_size: self.umem.frame_size as u32,
            headroom: 0,
            flags: XdpUmemRegFlags::empty(),
            tx_metadata_len: 0,
        };
        sockopt::set_xdp_umem_reg(socket, umem)?;
        sockopt::set_xdp_umem_fill_ring_size(socket, fill_len)?;
        sockopt::set_xdp_umem_completion_ring_size(socket, completion_len)?;
        let offsets = sockopt::xdp_mmap_offsets(socket)?;
        // SAFETY: the kernel has just made this ring, and it holds addresses.
        let fill = unsafe { Ring::map(socket, XDP_UMEM_PGOFF_FILL_RING, offsets.fr, fill_len) }?;
        let part = XDP_UMEM_PGOFF_COMPLETION_RING;
        // SAFETY: as above.
        let completion = unsafe { Ring::map(socket, part, offsets.cr, completion_len) }?;
        Ok((self.ring(fill), self.ring(completion)))
    }

    /// For a socket that is to be bound with this UMEM.
    pub(super) fn rx_ring(
        &self,
        socket: BorrowedFd<'_>,
        len: u32,
    ) -> io::Result<XskRing<FromKernel>> {
        sockopt::set_xdp_rx_ring_size(socket, len)?;
        let offsets = sockopt::xdp_mmap_offsets(socket)?.rx;
        // SAFETY: the kernel has just made this ring, and it holds descriptors.
        Ok(self.ring(unsafe { Ring::map(socket, XDP_PGOFF_RX_RING, offsets, len) }?))
    }

    /// For a socket that is to be bound with this UMEM.
    pub(super) fn tx_ring(
        &self,
        socket: BorrowedFd<'_>,
        len: u32,
    ) -> io::Result<XskRing<ToKernel>> {
        sockopt::set_xdp_tx_ring_size(socket, len)?;
        let offsets = sockopt::xdp_mmap_offsets(socket)?.tx;
        // SAFETY: the kernel has just made this ring, and it holds descriptors.
        Ok(self.ring(unsafe { Ring::map(socket, XDP_PGOFF_TX_RING, offsets, len) }?))
    }

    pub(super) fn len(&self) -> usize {
        self.owned.len()
    }

    /// Moves the last `count` frames, or as many as there are, to a new owner.
    pub(super) fn split_off(&mut self, count: usize) -> Self {
        let owned = self.owned.split_off(self.len().saturating_sub(count));
        let umem = self.umem.clone();
        Self { umem, owned }
    }

    pub(super) fn take_all(&mut self, from: &mut Self) {
        self.check(&from.umem);
        self.owned.append(&mut from.owned);
    }

    /// Moves each frame to the owner that `pick` names for its address.
    pub(super) fn deal(&mut self, owners: &mut [Self], pick: impl Fn(usize) -> usize) {
        for frame in self.owned.drain(..) {
            let owner = &mut owners[pick(frame.addr as usize)];
            owner.check(&self.umem);
            owner.owned.push(frame);
        }
    }

    /// The contents of the frames from the `first` on.
    pub(super) fn contents(&self, first: usize) -> impl Iterator<Item = &[u8]> {
        (self.owned.iter().skip(first)).map(|frame| {
            let bytes = self.umem.bytes(frame.addr, frame.len as usize);
            // SAFETY: the frame is of this UMEM, and stays ours for as long as `self` is borrowed.
            bytes.map_or(&[][..], |bytes| unsafe { &*bytes })
        })
    }

    /// Has the CPU fetch the first `len` bytes of these frames, which the kernel has left cold.
    pub(super) fn prefetch(&self, frames: Range<usize>, len: usize) {
        const CACHE_LINE: usize = 64;
        let frames = self.contents(frames.start).take(frames.len());
        for _line in frames.flat_map(|it| it.chunks(CACHE_LINE).take(len / CACHE_LINE)) {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: every x86-64 CPU has SSE, and a prefetch changes nothing.
            unsafe {
                use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
                _mm_prefetch(_line.as_ptr().cast(), _MM_HINT_T0);
            }
        }
    }

    /// For each frame from the `first` on, whether its packet goes on in the next one.
    pub(super) fn continuations(&self, first: usize) -> impl Iterator<Item = bool> {
        (self.owned.iter().skip(first)).map(|frame| frame.options & libc::XDP_PKT_CONTD != 0)
    }

    /// Takes one frame from `spare` and has `fill` write `len` bytes to it.
    ///
    /// Does nothing and returns false if there is no spare frame or it is too small.
    pub(super) fn write(
        &mut self,
        spare: &mut Self,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        self.check(&spare.umem);
        let Some(frame) = spare.owned.last_mut() else {
            return false;
        };
        let Some(bytes) = self.umem.bytes(frame.addr, len) else {
            return false;
        };
        // SAFETY: the frame is of this UMEM, and its only owner is borrowed exclusively.
        fill(unsafe { &mut *bytes });
        frame.len = len as u32;
        self.owned.extend(spare.owned.pop());
        true
    }

    fn ring<Role, T>(&self, ring: Ring<T>) -> XskRing<Role, T> {
        let (umem, role) = (self.umem.clone(), PhantomData);
        XskRing { umem, ring, role }
    }

    fn check(&self, umem: &Arc<Umem>) {
        assert!(Arc::ptr_eq(&self.umem, umem), "frames of another UMEM");
    }
}

impl<Role, T: Entry> XskRing<Role, T> {
    /// The frames that one side has put on it, and the other has not yet taken.
    pub(super) fn waiting(&self) -> u32 {
        self.ring.len()
    }
}

impl<T: Entry> XskRing<ToKernel, T> {
    /// Hands over all of `frames`, or none if they do not fit. Returns how many.
    fn surrender(&mut self, frames: &mut Frames, entry: impl Fn(&xdp_desc) -> T) -> usize {
        frames.check(&self.umem);
        if !self.ring.produce(&frames.owned, entry) {
            return 0;
        }
        frames.owned.drain(..).len()
    }
}

impl FillRing {
    pub(super) fn fill(&mut self, frames: &mut Frames) {
        self.surrender(frames, |frame| frame.addr);
    }
}

impl XskRing<ToKernel> {
    pub(super) fn transmit(&mut self, frames: &mut Frames) -> usize {
        self.surrender(frames, |&frame| frame)
    }
}

impl XskRing<FromKernel> {
    pub(super) fn receive(&mut self, into: &mut Frames, most: usize) -> usize {
        into.check(&self.umem);
        self.ring.consume(most, &mut into.owned, |frame| frame)
    }
}

impl CompletionRing {
    pub(super) fn complete(&mut self, into: &mut Frames) -> usize {
        into.check(&self.umem);
        self.ring.consume(usize::MAX, &mut into.owned, empty_frame)
    }
}
