//! Receiving and sending on one AF_XDP socket.

use std::{io, os::fd::OwnedFd, sync::Arc, task::Context};

use rustix::{
    io::Errno,
    net::{RecvFlags, SendFlags, recv, send},
};

use super::{
    frames::{Frames, FromKernel, ToKernel, XskRing},
    layout::RX_BATCH,
    queue::Queue,
};
use crate::{
    host::drivers::XskMode,
    io::reactor::{Interest, Reactor, Watch},
    packet::{
        counters::LaneCounters,
        datagram::{Backlog, FrameSink, MAX_SEGMENTS},
        headers::follows_the_kernel,
    },
};

/// Fetching this much of each frame of a batch, and all of the next one, gives an upload 1.04 times
/// the work per CPU.
const HEAD_LEN: usize = 128;

pub(crate) struct RxRing {
    pub(crate) fd: Arc<OwnedFd>,
    /// The position of its NIC.
    pub(crate) nic: usize,
    ring: XskRing<FromKernel>,
    /// `None` until a lane has the ring.
    readable: Option<Box<dyn Watch>>,
    queue: Arc<Queue>,
    in_hand: Frames,
    /// How many of those the sink has had.
    passed_on: usize,
    /// How many of them came before the kernel socket was last emptied for their sake.
    cleared: usize,
    /// Whether the next one must wait for that.
    pub(crate) awaits_socket: bool,
    /// Whether the next frame is a further piece of a packet.
    is_in_packet: bool,
}

impl RxRing {
    pub(super) fn new(
        fd: Arc<OwnedFd>,
        nic: usize,
        ring: XskRing<FromKernel>,
        queue: Arc<Queue>,
    ) -> Self {
        Self {
            in_hand: queue.empty_frame_list(),
            readable: None,
            passed_on: 0,
            cleared: 0,
            awaits_socket: false,
            is_in_packet: false,
            fd,
            nic,
            ring,
            queue,
        }
    }

    pub(crate) fn watch(&mut self, reactor: &dyn Reactor) -> io::Result<()> {
        self.readable = Some(reactor.watch(self.fd.clone(), Interest::Readable)?);
        Ok(())
    }

    /// Returns how many frames were still unread.
    pub(crate) fn close(mut self) -> u64 {
        self.clear()
    }

    /// Makes it as new, and returns how many frames were still unread.
    pub(super) fn clear(&mut self) -> u64 {
        while self.ring.receive(&mut self.in_hand, RX_BATCH as usize) > 0 {}
        let unread = self.in_hand.len() - self.passed_on;
        self.queue.refill(&mut self.in_hand);
        (self.readable, self.passed_on, self.cleared) = (None, 0, 0);
        (self.awaits_socket, self.is_in_packet) = (false, false);
        unread as u64
    }

    /// The kernel socket has been emptied, so no frame in hand would overtake a datagram there.
    pub(crate) fn resume(&mut self) {
        (self.cleared, self.awaits_socket) = (self.in_hand.len(), false);
    }

    /// Passes on a batch, up to a frame that follows the kernel. False if there was none.
    fn receive(&mut self, sink: &mut impl FrameSink) -> bool {
        while !self.awaits_socket {
            let (first, room) = (self.passed_on, sink.room());
            if first == self.in_hand.len() {
                let most = room.min((RX_BATCH as usize).saturating_sub(first));
                self.ring.receive(&mut self.in_hand, most);
                self.in_hand.prefetch(first..first + most, HEAD_LEN);
            }
            let frames = self
                .in_hand
                .contents(first)
                .zip(self.in_hand.continuations(first));
            for (frame, goes_on) in frames.take(room) {
                if !self.is_in_packet && follows_the_kernel(frame) && self.passed_on >= self.cleared
                {
                    self.awaits_socket = true;
                    break;
                }
                let next = self.passed_on + 1;
                self.in_hand.prefetch(next..next + 1, usize::MAX);
                // ice splits a packet that outgrows its buffers. XDP has not checked the later pieces,
                // so they must not be read as frames. The sink counts an empty one as malformed.
                let is_piece = std::mem::replace(&mut self.is_in_packet, goes_on) || goes_on;
                sink.push(if is_piece { &[] } else { frame });
                self.passed_on += 1;
            }
            if self.passed_on == first {
                break;
            }
        }
        if self.in_hand.len() == 0 {
            return false;
        }
        if self.passed_on == self.in_hand.len() {
            self.queue.refill(&mut self.in_hand);
            (self.passed_on, self.cleared) = (0, 0);
        }
        true
    }

    /// Either passes on a batch, or [waits for the socket](Self::awaits_socket), or has `cx` woken
    /// for the next. `sink` must have room.
    pub(crate) fn poll_receive(
        &mut self,
        cx: &mut Context<'_>,
        sink: &mut impl FrameSink,
    ) -> io::Result<()> {
        // After an event it looks again: a frame may have come since it last did.
        while !self.receive(sink)
            && let Some(readable) = &mut self.readable
            && readable.poll_event(cx)?.is_ready()
        {}
        Ok(())
    }

    pub(crate) fn has_frames(&self) -> bool {
        self.passed_on < self.in_hand.len() || self.ring.waiting() > 0
    }

    /// With `SO_BUSY_POLL`, this runs the driver's poll routine once.
    pub(crate) fn poll_driver(&self) {
        // If the link is down, there is nothing to poll.
        let _ = recv(&self.fd, &mut [0; 0], RecvFlags::DONTWAIT);
    }
}

/// [`Self::reserve`] frames, [`Self::write`] each, and later [`Self::flush`] them all.
pub(crate) struct TxRing {
    pub(super) fd: Arc<OwnedFd>,
    /// The position of its NIC, and the kernel's index for that.
    pub(crate) nic: usize,
    pub(crate) interface: u32,
    /// How many it has ever been given.
    pub(crate) frames_given: u64,
    pub(super) ring: XskRing<ToKernel>,
    /// How many frames are this sender's. Its ring has room for them all.
    pub(super) quota: u32,
    pub(crate) mode: XskMode,
    /// Whether the NIC would cut the kernel socket's trains into datagrams.
    pub(crate) nic_segments: bool,
    /// The driver has refused the latest kick.
    pub(super) is_kick_owed: bool,
    /// Only while sends wait for frames: a standing watch would cost a wake-up for each batch.
    pub(super) writable: Option<Box<dyn Watch>>,
    pub(super) queue: Arc<Queue>,
    /// Which of the queue's quotas is this socket's.
    pub(super) sender: usize,
    /// Used last in, first out, so that the frames stay in the cache.
    pub(super) spare: Frames,
    pub(super) written: Frames,
}

impl TxRing {
    pub(crate) fn spare(&self) -> usize {
        self.spare.len()
    }

    pub(crate) fn frame_capacity(&self) -> u16 {
        self.queue.frame_size.capacity()
    }

    /// Whether `count` calls of [`Self::write`] will find a frame.
    pub(crate) fn reserve(&mut self, count: usize, counters: &LaneCounters) -> bool {
        if self.spare.len() < count {
            self.flush(counters);
        }
        self.spare.len() >= count
    }

    /// Queues a frame for the next flush. False if `len` exceeds a frame.
    pub(crate) fn write(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        let is_written = self.written.write(&mut self.spare, len, fill);
        self.frames_given += u64::from(is_written);
        is_written
    }

    /// The backlog is what will not leave without another flush.
    pub(crate) fn flush(&mut self, counters: &LaneCounters) -> Backlog {
        let transmitted = self.ring.transmit(&mut self.written);
        let backlog = match self.mode {
            XskMode::Copy => self.send_by_kicks(counters),
            XskMode::ZeroCopy => self.wake_driver(transmitted, counters),
        };
        if self.spare.len() < self.quota as usize {
            self.queue
                .reclaim(self.sender, transmitted, &mut self.spare);
        }
        if self.spare.len() >= MAX_SEGMENTS {
            self.writable = None;
        }
        if self.written.len() == 0 {
            backlog
        } else {
            Backlog::Left
        }
    }

    /// In copy mode, each kick sends some frames before it returns.
    fn send_by_kicks(&mut self, counters: &LaneCounters) -> Backlog {
        const FRAMES_PER_KICK: u32 = 32;
        let mut waiting = self.ring.waiting();
        // Before Linux 6.17, the ring shows no progress until the kernel has sent all that it had.
        let mut unseen_kicks = waiting.div_ceil(FRAMES_PER_KICK);
        while waiting > 0 {
            // EBUSY says that the device dropped a frame, and EAGAIN that more wait.
            let outcome = self.kick(counters);
            if outcome == Err(Errno::BUSY) {
                counters.drop_tx_device.add(1);
            }
            if std::mem::replace(&mut waiting, self.ring.waiting()) == waiting {
                // A dead link takes nothing.
                if outcome != Err(Errno::AGAIN) || unseen_kicks == 0 {
                    return Backlog::Left;
                }
                unseen_kicks -= 1;
            }
        }
        Backlog::Empty
    }

    /// In zero-copy mode, one kick has the driver drain the whole ring in its own time. ice and i40e
    /// report the last completions only when they are woken again.
    fn wake_driver(&mut self, transmitted: usize, counters: &LaneCounters) -> Backlog {
        if transmitted > 0 || self.is_kick_owed || self.spare.len() < MAX_SEGMENTS {
            self.is_kick_owed = self.kick(counters).is_err();
        }
        if self.is_kick_owed && self.ring.waiting() > 0 {
            Backlog::Left
        } else {
            Backlog::Empty
        }
    }

    fn kick(&self, counters: &LaneCounters) -> Result<usize, Errno> {
        counters.tx_ring_kicks.add(1);
        send(&self.fd, &[], SendFlags::DONTWAIT)
    }

    /// Has `cx` woken once a zero-copy driver has drained a full ring by half. At 10 Gbit/s the rest
    /// would be gone before a timer fired. The long first ring of a shared queue wakes it sooner.
    pub(crate) fn watch_draining(
        &mut self,
        cx: &mut Context<'_>,
        reactor: &dyn Reactor,
    ) -> io::Result<()> {
        if self.mode == XskMode::Copy || self.ring.waiting() <= self.quota / 2 {
            self.writable = None;
            return Ok(());
        }
        let writable = match self.writable.take() {
            Some(writable) => writable,
            None => reactor.watch(Arc::new(self.duplicate()?), Interest::Writable)?,
        };
        if self.writable.insert(writable).poll_event(cx)?.is_ready() {
            cx.waker().wake_by_ref();
        }
        Ok(())
    }

    /// For a watch of its own, since the socket is watched for packets too.
    pub(crate) fn duplicate(&self) -> io::Result<OwnedFd> {
        self.fd.try_clone()
    }

    /// The frames that would be lost if the ring were dropped now.
    pub(crate) fn unsent(&self) -> u64 {
        u64::from(self.ring.waiting()) + self.written.len() as u64
    }

    /// How many of [`Self::frames_given`] the driver has.
    pub(crate) fn frames_taken(&self) -> u64 {
        self.frames_given.saturating_sub(self.unsent())
    }
}
