//! Drives a kernel socket with io_uring: one multishot receive, and a turn's sends in one call.

mod buffers;
mod bulk;
mod probe;
mod ring;

use std::{
    io::{self, IoSliceMut},
    net::UdpSocket,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    task::{Context, Poll, Waker, ready},
    thread::{self, ThreadId},
    time::Duration,
};

use quinn::udp::{RecvMeta, UdpSocketState};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
};
use tokio::{
    io::{Interest, unix::AsyncFd},
    runtime::{Handle, RuntimeFlavor},
};

pub(crate) use probe::Features;
pub(crate) use ring::Mode;

use super::{batch::Batch, control, copy_truncating, messages::Messages};
use crate::{Error, stats::LaneCounters, sys};
use bulk::BulkReader;
use ring::Ring;

const ENTRIES: u32 = 128;

/// A ring that no thread owns yet. It is made early, so that a failure can still fall back.
pub(crate) struct IdleRing {
    ring: Ring,
    features: Features,
}

impl IdleRing {
    pub(crate) fn new(socket: &UdpSocket, features: Features) -> Result<Self, Error> {
        let ring = Ring::new(socket.as_fd(), features.mode, ENTRIES).map_err(probe::explain)?;
        Ok(Self { ring, features })
    }
}

pub(super) struct Uring {
    /// The receiver and the flush task each have a watch, since one holds only one waker. The
    /// second is needed only when sends outlast their submission.
    receiver_watch: AsyncFd<Arc<OwnedFd>>,
    sender_watch: Option<AsyncFd<Arc<OwnedFd>>>,
    /// Either of them may collect the other's completions, and then wakes it.
    receiver: Option<Waker>,
    sender: Option<Waker>,
    is_ring_late: bool,
    /// Only where `receiver_watch` is on the socket.
    bulk: Option<BulkReader>,
    lone: Messages,
    ring: Ring,
    /// The only thread that may enter the ring, if there is such a rule.
    owner: Option<ThreadId>,
    zero_copy_send: bool,
}

impl Uring {
    pub(super) fn open(
        idle: IdleRing,
        socket: &UdpSocket,
        state: UdpSocketState,
    ) -> io::Result<Self> {
        let IdleRing {
            mut ring,
            mut features,
        } = idle;
        let tasks_migrate = Handle::current().runtime_flavor() != RuntimeFlavor::CurrentThread;
        if tasks_migrate && features.mode == Mode::Deferred {
            features.mode = Mode::Cooperative;
            ring = Ring::new(socket.as_fd(), features.mode, ENTRIES)?;
        }
        ring.enable()?;
        Ok(Self {
            // Deferred work does not wake epoll on the ring, and wakes an eventfd only after an RCU
            // grace period. But it leaves the datagrams in the socket, so that can be watched.
            receiver_watch: match features.mode {
                Mode::Deferred => watch(socket)?,
                _ => watch(&ring)?,
            },
            sender_watch: None,
            receiver: None,
            sender: None,
            is_ring_late: false,
            bulk: (features.mode == Mode::Deferred).then(|| BulkReader::new(state)),
            lone: Messages::default(),
            ring,
            owner: (features.mode == Mode::Deferred).then(|| thread::current().id()),
            zero_copy_send: features.zero_copy_send,
        })
    }

    pub(super) fn is_usable_from_this_thread(&self) -> bool {
        thread_local!(static THIS_THREAD: ThreadId = thread::current().id());
        self.owner
            .is_none_or(|owner| THIS_THREAD.with(|&this| this == owner))
    }

    pub(super) fn poll_receive(
        &mut self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
        counters: &LaneCounters,
    ) -> io::Result<usize> {
        // What the ring has taken from the socket is older than what is still there.
        let filled = match &mut self.bulk {
            Some(bulk) if bulk.is_active() && !self.ring.has_received() => {
                self.ring.cancel_receive();
                self.receiver = self.ring.is_armed().then(|| cx.waker().clone());
                bulk.poll_receive(cx, &self.receiver_watch, buffers, metas)?
            }
            _ => self.poll_buffers(cx, buffers, metas, counters)?,
        };
        if let Some(bulk) = self.bulk.as_mut().filter(|_| filled > 0) {
            bulk.observe(&metas[..filled]);
        }
        Ok(filled)
    }

    fn poll_buffers(
        &mut self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
        counters: &LaneCounters,
    ) -> io::Result<usize> {
        if !self.ring.has_received() && !self.poll_ring(cx, counters)? {
            return Ok(0);
        }
        let filled = self.take_received(buffers, metas, counters);
        if filled == 0 {
            cx.waker().wake_by_ref();
        }
        Ok(filled)
    }

    pub(super) fn poll_leftovers(
        &mut self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
        counters: &LaneCounters,
    ) -> io::Result<usize> {
        if self.ring.is_armed() {
            self.ring.cancel_receive();
            self.ring.note_signal();
            self.drive(counters)?;
            cx.waker().wake_by_ref();
        }
        Ok(self.take_received(buffers, metas, counters))
    }

    fn take_received(
        &mut self,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
        counters: &LaneCounters,
    ) -> usize {
        let mut filled = 0;
        while let (Some(buffer), Some(meta)) = (buffers.get_mut(filled), metas.get_mut(filled)) {
            let taken = self.ring.take_received(|message| {
                let message = message?;
                let len = copy_truncating(buffer, message.payload_data());
                control::describe_received(message.name_data(), message.control_data(), len)
            });
            match taken {
                Some(Some(received)) => (*meta, filled) = (received, filled + 1),
                Some(None) => counters.drop_rx_malformed.add(1),
                None => break,
            }
        }
        filled
    }

    /// Returns whether something was received. If not, `cx` is woken when that may have changed.
    fn poll_ring(&mut self, cx: &mut Context<'_>, counters: &LaneCounters) -> io::Result<bool> {
        let mut is_expected = std::mem::take(&mut self.is_ring_late);
        while let Poll::Ready(ready) = self.receiver_watch.poll_read_ready(cx) {
            ready?.clear_ready();
            is_expected = true;
        }
        if is_expected {
            self.ring.note_signal();
        }
        // All buffers are with the kernel here, so a receive that ran out of them can go on.
        if self.ring.arm_receive()? {
            counters.uring_receives_armed.add(1);
        }
        self.receiver = None;
        self.drive(counters)?;
        if self.ring.has_received() {
            return Ok(true);
        }
        // The socket may tell epoll of a datagram a moment before it tells the ring.
        self.is_ring_late = is_expected && self.is_readable();
        if self.is_ring_late || !self.ring.is_armed() || self.ring.must_be_driven() {
            cx.waker().wake_by_ref();
        }
        self.receiver = Some(cx.waker().clone());
        Ok(false)
    }

    pub(super) fn has_work(&mut self) -> bool {
        self.ring.note_signal();
        self.ring.must_be_driven() || self.ring.has_completions()
    }

    fn is_readable(&self) -> bool {
        let watched = &mut [PollFd::new(&self.receiver_watch, PollFlags::IN)];
        poll(watched, Some(&Timespec::default())) == Ok(1)
    }

    /// Whether an earlier batch has yet to come back through [`Self::send`].
    pub(super) fn holds_batch(&self) -> bool {
        self.ring.holds_batch()
    }

    /// Returns whether the batch is back, with outcomes. If not, `batch` is an empty stand-in.
    pub(super) fn send(&mut self, batch: &mut Batch, counters: &LaneCounters) -> bool {
        if !self.ring.holds_batch() {
            // A ring saves no call on a lone train, and costs more. This mode watches the socket.
            if self.bulk.is_some() && batch.trains.len() == 1 {
                self.lone.sendmmsg(self.receiver_watch.as_fd(), batch);
                return true;
            }
            self.ring.start_sends(batch, self.zero_copy_send);
        }
        // An error that lasts comes up again in `poll_sent`.
        let _ = self.drive(counters);
        let is_back = self.ring.finish_sends(batch);
        if is_back && self.zero_copy_send {
            self.give_up_zero_copy_if_refused(batch);
        }
        is_back
    }

    pub(super) fn poll_sent(
        &mut self,
        cx: &mut Context<'_>,
        counters: &LaneCounters,
    ) -> Poll<io::Result<()>> {
        if !self.is_usable_from_this_thread() {
            return Poll::Ready(Err(io::Error::other(
                "the socket left the thread that opened it",
            )));
        }
        loop {
            self.sender = None;
            self.drive(counters)?;
            if !self.ring.is_sending() {
                return Poll::Ready(Ok(()));
            }
            if self.ring.must_be_driven() {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            self.sender = Some(cx.waker().clone());
            let watch = match &mut self.sender_watch {
                Some(watch) => watch,
                none => none.insert(watch(&self.ring)?),
            };
            ready!(watch.poll_read_ready(cx))?.clear_ready();
            self.ring.note_signal();
        }
    }

    pub(super) fn await_sends(&mut self) {
        while self.ring.is_sending()
            && matches!(self.ring.wait(Duration::from_millis(100)), Ok(false))
        {}
    }

    fn drive(&mut self, counters: &LaneCounters) -> io::Result<()> {
        counters.uring_enters.add(self.ring.drive()?.into());
        let receiver_has_work = self.ring.has_received() || !self.ring.is_armed();
        let sender_has_work = !self.ring.is_sending();
        let wakers = [
            self.receiver.take_if(|_| receiver_has_work),
            self.sender.take_if(|_| sender_has_work),
        ];
        wakers.into_iter().flatten().for_each(Waker::wake);
        Ok(())
    }

    fn give_up_zero_copy_if_refused(&mut self, batch: &mut Batch) {
        for train in &mut batch.trains {
            if let Some(Err(errno @ (Errno::NOMEM | Errno::NOBUFS | Errno::OPNOTSUPP))) =
                train.outcome
            {
                train.outcome = None;
                if std::mem::take(&mut self.zero_copy_send) {
                    tracing::warn!(
                        "zero-copy sends are refused ({errno}), so this worker copies; raise `ulimit -l`"
                    );
                }
            }
        }
    }
}

fn watch(source: impl AsFd) -> io::Result<AsyncFd<Arc<OwnedFd>>> {
    sys::watch(
        Arc::new(source.as_fd().try_clone_to_owned()?),
        Interest::READABLE,
    )
}
