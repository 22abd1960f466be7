//! Drives a kernel socket with io_uring: one multishot receive, and a turn's sends in one call.

use std::{
    io::{self, IoSliceMut},
    net::UdpSocket,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    task::{Context, Poll, Waker, ready},
    thread::{self, ThreadId},
    time::Duration,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
};

use super::{
    probe::{UringFeatures, explain_uring_failure},
    ring::{Ring, UringMode},
};
use crate::{
    error::Error,
    fallback::{Extent, FallbackKind, Fallbacks, announce},
    host::sys,
    io::{
        reactor::{Interest, Reactor, Watch},
        udp::{
            batch::SendQueue,
            control::describe_received,
            messages::{Reader, SendMessages},
        },
    },
    packet::{
        counters::LaneCounters,
        datagram::{RecvMeta, copy_truncating},
    },
};

/// From this length on, a GRO batch is read with `recvmmsg`. The ring receives into buffers of its
/// own, and for an upload that extra copy costs more than the ring saves: it does 0.95× the work
/// per CPU of stock quinn.
const LONG_BATCH: usize = 8 * 1024;
/// Reads without a long batch, after which the multishot receive takes over again.
const BULK_READS: u32 = 32;
const ENTRIES: u32 = 128;

/// A ring that no thread owns yet. It is made early, so that a failure can still fall back.
pub(crate) struct IdleUring {
    ring: Ring,
    features: UringFeatures,
    /// Where to note that it could not be opened. `None` if that is an error.
    fallbacks: Option<Fallbacks>,
}

impl IdleUring {
    pub(crate) fn new(socket: &UdpSocket, features: UringFeatures) -> Result<Self, Error> {
        let ring =
            Ring::new(socket.as_fd(), features.mode, ENTRIES).map_err(explain_uring_failure)?;
        Ok(Self {
            ring,
            features,
            fallbacks: None,
        })
    }

    pub(crate) fn with_fallback(self, fallbacks: Option<Fallbacks>) -> Self {
        Self { fallbacks, ..self }
    }

    /// `None` if it fails, and the socket may do without.
    pub(crate) fn open(
        mut self,
        socket: &UdpSocket,
        reactor: Arc<dyn Reactor>,
        counters: Arc<LaneCounters>,
    ) -> Result<Option<Uring>, Error> {
        let fallbacks = self.fallbacks.take();
        let opened = Uring::open(self, socket, reactor, counters).map_err(explain_uring_failure);
        match (opened, fallbacks) {
            (Err(cause), Some(fallbacks)) => {
                let consequence = "not using io_uring, which failed on a socket's runtime";
                fallbacks.follow(FallbackKind::Uring, consequence, Extent::Part, Err(cause));
                Ok(None)
            }
            (opened, _) => opened.map(Some),
        }
    }
}

pub(crate) struct Uring {
    /// Whether `recvmmsg` does all the receiving. A multishot receive is run by the thread that
    /// armed it, which is costly or impossible once the lane has moved to another.
    only_sends: bool,
    /// The socket if [`Self::watches_socket`], and otherwise the ring.
    watched: Arc<OwnedFd>,
    /// Receiving and flushing each have a watch, since one holds only one waker. The second is
    /// needed only when sends outlast their submission.
    receiver_watch: Box<dyn Watch>,
    sender_watch: Option<Box<dyn Watch>>,
    /// Either of them may collect the other's completions, and then wakes it.
    receiver: Option<Waker>,
    sender: Option<Waker>,
    is_ring_late: bool,
    has_napi: bool,
    bulk_reader: Reader,
    bulk_reads_left: u32,
    lone_train: SendMessages,
    ring: Ring,
    features: UringFeatures,
    /// The only thread that may enter a deferred ring.
    owner: ThreadId,
    reactor: Arc<dyn Reactor>,
    counters: Arc<LaneCounters>,
}

impl Uring {
    fn open(
        idle: IdleUring,
        socket: &UdpSocket,
        reactor: Arc<dyn Reactor>,
        counters: Arc<LaneCounters>,
    ) -> io::Result<Self> {
        let IdleUring {
            mut ring,
            mut features,
            ..
        } = idle;
        let may_move = !reactor.is_single_threaded();
        let only_sends = may_move && !features.needs_multishot();
        if features.mode == UringMode::Deferred && may_move {
            features.mode = UringMode::Cooperative;
            // First, because both count against the limit on locked memory.
            drop(ring);
            ring = Ring::new(socket.as_fd(), features.mode, ENTRIES)?;
        }
        ring.enable()?;
        if features.polls_napi {
            ring.register_napi()?;
        }
        // Deferred work does not wake epoll on the ring, and wakes an eventfd only after an RCU
        // grace period. But it leaves the datagrams in the socket, so that can be watched.
        let watched = if only_sends || features.mode == UringMode::Deferred {
            duplicate(socket)?
        } else {
            duplicate(&ring)?
        };
        Ok(Self {
            only_sends,
            receiver_watch: reactor.watch(watched.clone(), Interest::Readable)?,
            watched,
            sender_watch: None,
            receiver: None,
            sender: None,
            is_ring_late: false,
            has_napi: false,
            bulk_reader: Reader::new(),
            bulk_reads_left: 0,
            lone_train: SendMessages::default(),
            ring,
            features,
            owner: thread::current().id(),
            reactor,
            counters,
        })
    }

    fn watches_socket(&self) -> bool {
        self.only_sends || self.features.mode == UringMode::Deferred
    }

    pub(crate) fn receives(&self) -> bool {
        !self.only_sends
    }

    pub(crate) fn is_usable_from_this_thread(&self) -> bool {
        thread_local!(static THIS_THREAD: ThreadId = thread::current().id());
        self.features.mode != UringMode::Deferred || THIS_THREAD.with(|&this| this == self.owner)
    }

    pub(crate) fn poll_receive(
        &mut self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
    ) -> io::Result<usize> {
        // What the ring has taken from the socket is older than what is still there.
        let filled = if (self.only_sends || self.bulk_reads_left > 0) && !self.ring.has_received() {
            self.ring.cancel_receive();
            self.receiver = self.ring.is_armed().then(|| cx.waker().clone());
            let (socket, readable) = (self.watched.as_fd(), &mut *self.receiver_watch);
            self.bulk_reader
                .poll_receive(cx, socket, readable, buffers, metas)?
        } else {
            self.poll_buffers(cx, buffers, metas)?
        };
        if filled > 0 && self.features.mode == UringMode::Deferred {
            self.bulk_reader.has_more |= self.bulk_reads_left == 0;
            self.bulk_reads_left = if metas[..filled].iter().any(|meta| meta.len >= LONG_BATCH) {
                BULK_READS
            } else {
                self.bulk_reads_left.saturating_sub(1)
            };
        }
        Ok(filled)
    }

    fn poll_buffers(
        &mut self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
    ) -> io::Result<usize> {
        if !self.ring.has_received() && !self.poll_ring(cx)? {
            return Ok(0);
        }
        let filled = self.take_received(buffers, metas);
        if filled == 0 {
            cx.waker().wake_by_ref();
        }
        Ok(filled)
    }

    pub(crate) fn poll_leftovers(
        &mut self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
    ) -> io::Result<usize> {
        if self.ring.is_armed() {
            self.ring.cancel_receive();
            self.ring.note_signal();
            self.drive()?;
            cx.waker().wake_by_ref();
        }
        Ok(self.take_received(buffers, metas))
    }

    fn take_received(&mut self, buffers: &mut [IoSliceMut<'_>], metas: &mut [RecvMeta]) -> usize {
        let mut filled = 0;
        while let (Some(buffer), Some(meta)) = (buffers.get_mut(filled), metas.get_mut(filled)) {
            let taken = self.ring.take_received(|message| {
                let message = message?;
                let len = copy_truncating(buffer, message.payload_data());
                describe_received(message.name_data(), message.control_data(), len)
            });
            match taken {
                Some(Some(received)) => (*meta, filled) = (received, filled + 1),
                Some(None) => self.counters.drop_rx_malformed.add(1),
                None => break,
            }
        }
        filled
    }

    /// Returns whether something was received. If not, `cx` is woken when that may have changed.
    fn poll_ring(&mut self, cx: &mut Context<'_>) -> io::Result<bool> {
        let mut is_expected = std::mem::take(&mut self.is_ring_late);
        while self.receiver_watch.poll_event(cx)?.is_ready() {
            is_expected = true;
        }
        if is_expected {
            self.ring.note_signal();
        }
        // All buffers are with the kernel here, so a receive that ran out of them can go on.
        if self.ring.arm_receive()? {
            self.counters.uring_receives_armed.add(1);
        }
        self.receiver = None;
        self.drive()?;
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

    /// Runs the NIC's driver once. The kernel does that only for a caller that waits.
    pub(crate) fn poll_driver(&mut self, socket: &UdpSocket) {
        if !self.features.polls_napi || self.features.mode == UringMode::Polled {
            return;
        }
        self.has_napi = self.has_napi || sys::has_napi(socket);
        if self.has_napi && self.is_usable_from_this_thread() {
            // An error that lasts comes up again in `poll_receive`.
            let _ = self.ring.wait(Duration::from_micros(1));
            let _ = self.drive();
        }
    }

    pub(crate) fn has_work(&mut self) -> bool {
        self.ring.note_signal();
        self.ring.must_be_driven() || self.ring.has_completions()
    }

    fn is_readable(&self) -> bool {
        let watched = &mut [PollFd::new(&self.watched, PollFlags::IN)];
        poll(watched, Some(&Timespec::default())) == Ok(1)
    }

    /// Whether earlier sends have yet to come back through [`Self::send`].
    pub(crate) fn holds_sends(&self) -> bool {
        self.ring.holds_sends()
    }

    /// Returns whether the trains are back, with outcomes. If not, `sends` is an empty stand-in.
    pub(crate) fn send(&mut self, sends: &mut SendQueue) -> bool {
        if !self.ring.holds_sends() {
            // A ring saves no call on a lone train, and costs more.
            if self.watches_socket() && sends.trains.len() == 1 {
                self.lone_train.sendmmsg(self.watched.as_fd(), sends);
                return true;
            }
            self.ring.start_sends(sends, self.features.zero_copy_send);
        }
        // An error that lasts comes up again in `poll_sent`.
        let _ = self.drive();
        let is_back = self.ring.finish_sends(sends);
        if is_back && self.features.zero_copy_send {
            self.give_up_zero_copy_if_refused(sends);
        }
        is_back
    }

    pub(crate) fn poll_sent(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.is_usable_from_this_thread() {
            return Poll::Ready(Err(io::Error::other(
                "the socket left the thread that opened it",
            )));
        }
        loop {
            self.sender = None;
            self.drive()?;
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
                none => none.insert(
                    self.reactor
                        .watch(duplicate(&self.ring)?, Interest::Readable)?,
                ),
            };
            ready!(watch.poll_event(cx))?;
            self.ring.note_signal();
        }
    }

    pub(crate) fn await_sends(&mut self) {
        while self.ring.is_sending()
            && matches!(self.ring.wait(Duration::from_millis(100)), Ok(false))
        {}
    }

    fn drive(&mut self) -> io::Result<()> {
        self.counters.uring_enters.add(self.ring.drive()?.into());
        let receiver_has_work = self.ring.has_received() || !self.ring.is_armed();
        let sender_has_work = !self.ring.is_sending();
        let wakers = [
            self.receiver.take_if(|_| receiver_has_work),
            self.sender.take_if(|_| sender_has_work),
        ];
        for waker in wakers.into_iter().flatten() {
            waker.wake();
        }
        Ok(())
    }

    fn give_up_zero_copy_if_refused(&mut self, sends: &mut SendQueue) {
        for train in &mut sends.trains {
            if let Some(Err(errno @ (Errno::NOMEM | Errno::NOBUFS | Errno::OPNOTSUPP))) =
                train.outcome
            {
                train.outcome = None;
                if std::mem::take(&mut self.features.zero_copy_send) {
                    announce(format_args!(
                        "zero-copy sends are refused ({errno}), so this worker copies; raise `ulimit -l`"
                    ));
                }
            }
        }
    }
}

fn duplicate(fd: impl AsFd) -> io::Result<Arc<OwnedFd>> {
    Ok(Arc::new(fd.as_fd().try_clone_to_owned()?))
}
