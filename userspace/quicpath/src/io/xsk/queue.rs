//! What the workers on one queue share: a UMEM's fill and completion rings.

use std::{
    os::fd::OwnedFd,
    sync::{Arc, Mutex, Weak},
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{
    frames::{CompletionRing, FillRing, Frames},
    layout::{FrameSize, Layout},
    watchdog::Sent,
};
use crate::{host::drivers::XskMode, packet::counters::QueueGauges, sync::lock};

/// The queues of one NIC that are bound at present.
pub(crate) type QueueList = Arc<Mutex<Vec<Weak<Queue>>>>;

pub(crate) struct Queue {
    /// The NIC's.
    pub(crate) number: u32,
    /// Any one of its sockets.
    socket: Arc<OwnedFd>,
    pub(super) on_huge_pages: bool,
    /// As the kernel confirmed it for every socket.
    pub(crate) mode: XskMode,
    layout: Layout,
    pub(super) frame_size: FrameSize,
    /// Taken once per batch. Only workers that share the queue, and `stats`, contend for it.
    shared: Mutex<Shared>,
}

struct Shared {
    fill: FillRing,
    completion: CompletionRing,
    just_completed: Frames,
    /// Each sender's frames that are back from the kernel, whoever reaped them.
    completed: Vec<Frames>,
    sent: Sent,
}

impl Queue {
    /// `frames` is the whole UMEM. Its first frames are for sending, one quota after another.
    pub(super) fn new(
        number: u32,
        socket: Arc<OwnedFd>,
        mut frames: Frames,
        (mut fill, completion): (FillRing, CompletionRing),
        layout: Layout,
        frame_size: FrameSize,
    ) -> Self {
        fill.fill(&mut frames.split_off(layout.rx_frames as usize));
        let mut completed: Vec<_> = (0..layout.tx_frames / layout.tx_ring)
            .map(|_| frames.split_off(layout.tx_ring as usize))
            .collect();
        completed.reverse();
        let shared = Shared {
            fill,
            completion,
            just_completed: frames,
            completed,
            sent: Sent::default(),
        };
        Self {
            number,
            socket,
            on_huge_pages: false,
            mode: XskMode::Copy,
            layout,
            frame_size,
            shared: Mutex::new(shared),
        }
    }

    pub(super) fn empty_frame_list(&self) -> Frames {
        lock(&self.shared).just_completed.split_off(0)
    }

    pub(super) fn refill(&self, frames: &mut Frames) {
        lock(&self.shared).fill.fill(frames);
    }

    /// Has a zero-copy driver look at the rings. It must have an XDP program, or Linux 6.1 may crash.
    pub(super) fn wake_driver(&self) {
        // Unlike a send, this also works for a socket without a TX ring.
        let socket = &mut [PollFd::new(&self.socket, PollFlags::IN)];
        let _ = poll(socket, Some(&Timespec::default()));
    }

    pub(super) fn sent(&self) -> Sent {
        let mut shared = lock(&self.shared);
        self.reap(&mut shared);
        shared.sent
    }

    /// Notes that `sender` has transmitted more frames, and returns those that have completed.
    pub(super) fn reclaim(&self, sender: usize, transmitted: usize, into: &mut Frames) {
        let mut shared = lock(&self.shared);
        shared.sent.transmitted += transmitted as u64;
        self.reap(&mut shared);
        into.take_all(&mut shared.completed[sender]);
    }

    /// At rest, the fill ring has all RX frames but those that the driver holds, and no TX frame
    /// is in flight.
    pub(crate) fn gauges(&self) -> QueueGauges {
        let mut shared = lock(&self.shared);
        self.reap(&mut shared);
        QueueGauges {
            rx_frames: self.layout.rx_frames.into(),
            rx_frames_in_fill_ring: shared.fill.waiting().into(),
            tx_frames: self.layout.tx_frames.into(),
            tx_frames_in_flight: shared.sent.in_flight(),
            zero_copy: (self.mode == XskMode::ZeroCopy).into(),
            huge_pages: self.on_huge_pages.into(),
        }
    }

    fn reap(&self, shared: &mut Shared) {
        let count = shared.completion.complete(&mut shared.just_completed);
        shared.sent.completed += count as u64;
        let quota_bits = (self.layout.tx_ring * self.frame_size.0).ilog2();
        (shared.just_completed).deal(&mut shared.completed, |address| address >> quota_bits);
    }
}
