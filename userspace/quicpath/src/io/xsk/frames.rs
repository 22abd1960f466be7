//! UMEM frames and the four rings: all of the `unsafe` code of AF_XDP.
//!
//! A frame has one owner at a time: the kernel, or one [`Frames`].
//!
//! ```text
//! receive:  Frames ─ fill ─▶ kernel ─ receive ─▶ Frames
//! send:     Frames ─ transmit ─▶ kernel ─ complete ─▶ Frames
//! ```
//!
//! xsk-rs's descriptors are `Copy`, so none leaves this module. Each is made once, by
//! [`Frames::allocate`], and from then on only moves. A frame's bytes can be reached only through
//! a borrow of the `Frames` that owns it, which rules out handing it on meanwhile.

#![allow(unsafe_code)]

use std::{
    ffi::CString,
    io,
    num::NonZeroU32,
    os::fd::{AsRawFd, BorrowedFd, OwnedFd},
    sync::Arc,
};

use rustix::io::{FdFlags, fcntl_setfd};
use xsk_rs::{
    CompQueue, FillQueue, FrameDesc, RxQueue, Socket, TxQueue, Umem,
    config::{Interface, SocketConfig, UmemConfig},
};

use crate::error::root_cause;

/// Frames of one UMEM that user space owns.
pub(super) struct Frames {
    umem: Arc<Umem>,
    owned: Vec<FrameDesc>,
}

/// A ring, with the UMEM whose frames it carries.
pub(super) struct XskRing<T> {
    umem: Arc<Umem>,
    ring: T,
}

pub(super) struct BoundSocket {
    /// A duplicate, which can be polled and queried without borrowing a ring.
    pub(super) fd: Arc<OwnedFd>,
    pub(super) rx: XskRing<RxQueue>,
    pub(super) tx: XskRing<TxQueue>,
    /// Only a UMEM's first socket brings these.
    pub(super) shared: Option<(XskRing<FillQueue>, XskRing<CompQueue>)>,
}

impl Frames {
    /// A new UMEM and all of its frames, in the order of their addresses.
    pub(super) fn allocate(
        config: UmemConfig,
        count: NonZeroU32,
        huge_pages: bool,
    ) -> io::Result<Self> {
        let (umem, owned) =
            Umem::new(config, count, huge_pages).map_err(|error| root_cause(&error))?;
        let umem = Arc::new(umem);
        Ok(Self { umem, owned })
    }

    /// Binds a socket that uses the UMEM of these frames.
    pub(super) fn bind(
        &self,
        config: SocketConfig,
        interface: &str,
        queue: u32,
    ) -> io::Result<BoundSocket> {
        let inhibit = xsk_rs::config::LibxdpFlags::XSK_LIBXDP_FLAGS_INHIBIT_PROG_LOAD;
        assert!(config.libxdp_flags().contains(inhibit));
        // libxdp reads 15 bytes of any name. The kernel ignores what follows a colon.
        let mut name = Vec::from(interface);
        name.resize(name.len().max(libc::IFNAMSIZ - 1), b':');
        let interface = Interface::new(CString::new(name)?);
        // SAFETY: sockets may share a UMEM and a queue as long as libxdp loads no program of its
        // own, which it would detach once for each of them.
        let bound = unsafe { Socket::new(config, &self.umem, &interface, queue) };
        let (tx, rx, shared) = bound.map_err(|error| root_cause(&error))?;
        // SAFETY: `rx` keeps the descriptor open, and outlives this borrow.
        let fd = unsafe { BorrowedFd::borrow_raw(rx.fd().as_raw_fd()) };
        // libxdp leaves it inheritable, and a child process would keep the queue busy.
        fcntl_setfd(fd, FdFlags::CLOEXEC)?;
        Ok(BoundSocket {
            fd: Arc::new(fd.try_clone_to_owned()?),
            rx: self.ring(rx),
            tx: self.ring(tx),
            shared: shared.map(|(fill, completion)| (self.ring(fill), self.ring(completion))),
        })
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
            let owner = &mut owners[pick(frame.addr())];
            owner.check(&self.umem);
            owner.owned.push(frame);
        }
    }

    /// The contents of the frames from the `first` on.
    pub(super) fn contents(&self, first: usize) -> impl Iterator<Item = &[u8]> {
        // SAFETY: the frame is of this UMEM, and stays ours for as long as `self` is borrowed.
        (self.owned.iter().skip(first)).map(|frame| unsafe { self.umem.data(frame) }.contents())
    }

    /// For each frame from the `first` on, whether its packet goes on in the next one.
    pub(super) fn continuations(&self, first: usize) -> impl Iterator<Item = bool> {
        (self.owned.iter().skip(first)).map(|frame| frame.options() & libc::XDP_PKT_CONTD != 0)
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
        // SAFETY: the frame is of this UMEM, and its only owner is borrowed exclusively.
        let mut data = unsafe { self.umem.data_mut(frame) };
        data.cursor().set_pos(len);
        if data.contents().len() != len {
            return false;
        }
        fill(data.contents_mut());
        self.owned.extend(spare.owned.pop());
        true
    }

    fn ring<T>(&self, ring: T) -> XskRing<T> {
        let umem = self.umem.clone();
        XskRing { umem, ring }
    }

    fn check(&self, umem: &Arc<Umem>) {
        assert!(Arc::ptr_eq(&self.umem, umem), "frames of another UMEM");
    }

    /// Appends the descriptors that `consume` writes, and says how many it wrote.
    fn adopt(&mut self, most: usize, consume: impl FnOnce(&mut [FrameDesc]) -> usize) -> usize {
        let before = self.len();
        self.owned.resize(before + most, FrameDesc::default());
        let count = consume(&mut self.owned[before..]);
        self.owned.truncate(before + count);
        count
    }

    /// Forgets the descriptors that `produce` takes from the front, and says how many it took.
    fn surrender(&mut self, produce: impl FnOnce(&[FrameDesc]) -> usize) -> usize {
        let count = produce(&self.owned);
        self.owned.drain(..count);
        count
    }
}

impl XskRing<FillQueue> {
    /// Hands over all of `frames`, or none if they do not fit.
    pub(super) fn fill(&mut self, frames: &mut Frames) {
        frames.check(&self.umem);
        // SAFETY: the frames are of this ring's UMEM, and those it takes are forgotten.
        frames.surrender(|owned| unsafe { self.ring.produce(owned) });
    }

    pub(super) fn free_slots(&mut self) -> u32 {
        self.ring.nb_free_exact()
    }
}

impl XskRing<RxQueue> {
    pub(super) fn has_frames(&mut self) -> bool {
        self.ring.nb_avail(1) > 0
    }

    pub(super) fn receive(&mut self, into: &mut Frames, most: usize) -> usize {
        into.check(&self.umem);
        let ready = self.ring.nb_avail(most as u32) as usize;
        // SAFETY: the kernel gives up these frames, which are of the same UMEM as `into`.
        into.adopt(ready, |slots| unsafe { self.ring.consume(slots) })
    }
}

impl XskRing<TxQueue> {
    /// Hands over all of `frames`, or none if they do not fit.
    pub(super) fn transmit(&mut self, frames: &mut Frames) -> usize {
        frames.check(&self.umem);
        // SAFETY: the frames are of this ring's UMEM, and those it takes are forgotten.
        frames.surrender(|owned| unsafe { self.ring.produce(owned) })
    }

    pub(super) fn free_slots(&mut self) -> u32 {
        self.ring.nb_free_exact()
    }
}

impl XskRing<CompQueue> {
    pub(super) fn complete(&mut self, into: &mut Frames) -> usize {
        into.check(&self.umem);
        let ready = self.ring.nb_avail_exact() as usize;
        // SAFETY: the kernel gives up these frames, which are of the same UMEM as `into`.
        into.adopt(ready, |slots| unsafe { self.ring.consume(slots) })
    }
}
