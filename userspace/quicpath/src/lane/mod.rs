//! A lane is one worker's share of one listening address: all that lies behind one QUIC endpoint.
//!
//! This file moves its packets, in and then out. The others decide. Nothing here or below knows a
//! QUIC stack or an async runtime.

pub(crate) mod flows;
mod lease;
pub(crate) mod misrouted;
mod order;
pub(crate) mod pacing;
pub(crate) mod parts;
pub(crate) mod router;
#[cfg(all(test, feature = "xdp"))]
mod tests;
mod witnesses;

use std::{
    any::Any,
    io::{self, IoSliceMut},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    task::{Context, Waker},
    time::{Duration, Instant},
};

use self::{
    flows::Flows,
    lease::Path,
    pacing::Pacer,
    parts::{Admission, LaneParts, Progress, Stage},
    router::{Choice, OffRing, Router, Way},
};
use crate::{
    bpf::steering::Steering,
    error::{During, Error},
    host::{clock::monotonic_epoch, devices::MAX_NICS},
    io::{
        device::Device,
        reactor::Reactor,
        udp::{batch::Spacing, shortcut::Shortcut, socket::Intake},
    },
    packet::{
        cid::{CidCodec, Claim},
        counters::LaneCounters,
        datagram::{Backlog, MAX_SEGMENTS, RecvMeta, Sink, Transmit, retain_batches},
    },
};

const FASTEST_RETRY: Duration = Duration::from_millis(1);
/// A dead link costs a few wake-ups a second.
const SLOWEST_RETRY: Duration = Duration::from_millis(250);

/// All that a QUIC stack gets of the datapath. One turn of whoever drives it:
///
/// 1. [`Self::receive`] datagrams into a sink, and give them to the stack.
/// 2. [`Self::send`] each train that the stack has. One that is refused stays with its connection.
/// 3. [`Self::flush`]. If that has unblocked the lane, try the refused trains again.
/// 4. If the sink got nothing, sleep until a waker is woken or the time that the flush named.
///
/// None of these calls waits, and all their decisions go by the caller's time. Receiving and
/// flushing may use the same waker or one each.
pub(crate) struct Lane {
    pub(crate) local_addr: SocketAddr,
    pub(crate) may_fragment: bool,
    pub(crate) pacer: Pacer,
    pub(crate) progress: Progress,
    pub(crate) counters: Arc<LaneCounters>,
    device: Device,
    admission: Option<Admission>,
    /// `None` without AF_XDP.
    router: Option<Router>,
    /// The socket and the inbox take turns at being first, so that a busy one does not starve the other.
    is_inbox_first: bool,
    /// Whether this receive has found an input that was not empty, and so has registered no waker.
    has_read: bool,
    /// A bit for each TX ring that has refused a send.
    rings_refused: u32,
    socket_refused: bool,
    /// The TX rings' count of datagrams when they last made progress, and when that was.
    ring_progress: (u64, Instant),
    /// Of the last receive and the last flush. New rings wake the second, which wakes the first.
    receiver: Waker,
    flusher: Waker,
    /// The programs stay attached until the last lane is gone.
    _steering: Option<Arc<Steering>>,
    _companion: Option<Arc<dyn Any + Send + Sync>>,
}

/// Why there is no room for a send.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Refusal {
    /// The TX ring or the socket is full. A flush will tell when that has passed.
    Full,
    /// The peer is over its rate for this long.
    OverRate(Duration),
}

/// What a flush leaves to its caller.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Flushed {
    /// When to flush again. Nothing signals that the TX ring's frames are back.
    pub(crate) retry_at: Option<Instant>,
    /// Whether the sends that were refused as [`Refusal::Full`] should be tried again now.
    pub(crate) has_unblocked: bool,
}

impl Lane {
    /// On a single-threaded reactor, the lane belongs to the calling thread from here on.
    pub(crate) fn open(
        parts: LaneParts,
        reactor: Arc<dyn Reactor>,
        now: Instant,
    ) -> Result<Self, Error> {
        let local_addr = parts.socket.local_addr;
        let mut lane = Self {
            local_addr,
            may_fragment: parts.socket.may_fragment,
            pacer: Pacer::new(parts.pacing, monotonic_epoch()),
            progress: parts.progress,
            counters: parts.counters.clone(),
            device: Device::open(parts.socket, parts.capture, reactor, parts.counters)?,
            admission: parts.admission,
            router: (parts.fast_path).map(|xdp| Router::new(xdp, local_addr, now)),
            is_inbox_first: false,
            has_read: false,
            rings_refused: 0,
            socket_refused: false,
            ring_progress: (0, now),
            receiver: Waker::noop().clone(),
            flusher: Waker::noop().clone(),
            _steering: parts.steering,
            _companion: parts.companion,
        };
        lane.adopt_new_rings().during("watch an AF_XDP socket")?;
        Ok(lane)
    }

    /// Has `remind` called, on any thread, when the lane is to let go of rings. It should call
    /// [`Self::adopt_new_rings`], in case nobody drives the lane: no other can bind a queue until then.
    pub(crate) fn on_recall(&self, remind: impl Fn() + Send + Sync + 'static) {
        if let Some(router) = &self.router {
            router.mailbox.on_recall(Arc::new(remind));
        }
    }

    pub(crate) fn adopt_new_rings(&mut self) -> io::Result<()> {
        if let Some(router) = &mut self.router
            && (self.device).adopt_rings(&router.mailbox, &router.drops, &self.flusher)?
        {
            router.rings_changed(self.device.tx_rings(), self.pacer.pacing);
            self.wake_receiver();
        }
        Ok(())
    }
}

/// A seat's rings are for its next endpoint. Any other lane's close with its mailbox.
impl Drop for Lane {
    fn drop(&mut self) {
        if let Some(router) = &self.router {
            self.device.return_rings(&router.mailbox);
        }
    }
}

/// The way in.
impl Lane {
    /// Gives the sink what has arrived, as far as it has room. If it has room and gets nothing, `cx`
    /// is woken when there may be more.
    pub(crate) fn receive(
        &mut self,
        cx: &mut Context<'_>,
        now: Instant,
        sink: &mut impl Sink,
    ) -> io::Result<()> {
        self.receiver.clone_from(cx.waker());
        self.has_read = false;
        let room = sink.room();
        if room == 0 {
            return Ok(());
        }
        let others_wait = match self.flows().map(|flows| flows.read_order.must_yield(now)) {
            Some(false) => self.read_in_order(cx, now, sink)?,
            // The kernel socket has waited long enough, or there are no rings.
            Some(true) | None => {
                self.read_kernel(cx, now, sink)?;
                self.has_read |= self.device.read_rings(cx, sink)?;
                // A socket that is never empty must not hold the rings up for ever.
                self.device.resume_rings();
                false
            }
        };
        if let Some(flows) = self.flows() {
            flows.read_order.end_turn(now, others_wait);
        }
        // All that was read may have been dropped, or a ring may have had to wait.
        if sink.room() == room && (self.has_read || self.device.has_frames()) {
            cx.waker().wake_by_ref();
        }
        Ok(())
    }

    /// A flow that has left the rings has older frames there. One that returns has older datagrams
    /// in the socket, and its first frame says so. Returns whether an input had to wait for another.
    fn read_in_order(
        &mut self,
        cx: &mut Context<'_>,
        now: Instant,
        sink: &mut impl Sink,
    ) -> io::Result<bool> {
        self.has_read |= self.device.read_rings(cx, sink)?;
        let is_awaited = self.device.rings_await_socket();
        if is_awaited {
            self.device.expect_datagrams();
        } else if sink.room() == 0 || self.device.has_frames() {
            return Ok(true);
        }
        self.read_kernel(cx, now, sink)?;
        if is_awaited {
            if self.device.socket().has_more() {
                return Ok(true);
            }
            self.device.resume_rings();
            self.has_read |= self.device.read_rings(cx, sink)?;
        }
        Ok(false)
    }

    /// The kernel socket, and the datagrams that other workers or a newer process have passed on.
    fn read_kernel(
        &mut self,
        cx: &mut Context<'_>,
        now: Instant,
        sink: &mut impl Sink,
    ) -> io::Result<()> {
        self.is_inbox_first ^= true;
        for is_inbox in [self.is_inbox_first, !self.is_inbox_first] {
            if sink.room() == 0 || (is_inbox && self.admission.is_none()) {
                continue;
            }
            sink.lend(|buffers, metas| {
                let filled = match &mut self.admission {
                    Some(it) if is_inbox => {
                        it.exchange.poll_receive(cx, buffers, metas, &self.counters)
                    }
                    _ => self.read_socket(cx, now, buffers, metas)?,
                };
                self.has_read |= filled > 0;
                if let Some(flows) = self.flows() {
                    for (buffer, meta) in buffers.iter().zip(&metas[..filled]) {
                        flows.hear(now, meta, &buffer[..meta.len]);
                    }
                }
                Ok(match &self.admission {
                    Some(admission) if self.progress.has_reached(Stage::Draining) => {
                        let codec = admission.exchange.codec();
                        retain_batches(buffers, &mut metas[..filled], |batch, meta| {
                            self.drop_first_packets(&codec, batch, meta)
                        })
                    }
                    _ => filled,
                })
            })?;
        }
        Ok(())
    }

    /// Keeps the datagrams that are let in and are for this worker, and passes on those of others.
    fn read_socket(
        &mut self,
        cx: &mut Context<'_>,
        now: Instant,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
    ) -> io::Result<usize> {
        let intake = match &self.admission {
            Some(admission) if admission.exchange.is_retired() => Intake::Leftovers,
            _ => Intake::Everything,
        };
        let received = self.device.read_socket(cx, intake, buffers, metas)?;
        if received == 0 {
            return Ok(0);
        }
        self.has_read = true;
        let (metas, counters) = (&mut metas[..received], &*self.counters);
        if let Some(router) = &mut self.router
            && !metas.iter().all(RecvMeta::is_from_this_host)
        {
            router.look_for_new_queues(now);
        }
        let rules = self.admission.as_ref().and_then(|it| it.sources.rules());
        Ok(retain_batches(buffers, metas, |batch, meta| {
            if poses_as_ipv4(meta) {
                counters.drop_rx_mapped_source.add(meta.datagram_count());
                return None;
            }
            if rules
                .as_ref()
                .is_some_and(|it| !it.admits(meta.source.ip()))
            {
                counters.drop_rx_denied.add(meta.datagram_count());
                return None;
            }
            match &mut self.admission {
                Some(Admission { exchange, .. }) if meta.len > 0 => {
                    Some(exchange.forward_misrouted(now, batch, meta, counters))
                        .filter(|&len| len > 0)
                }
                _ => Some(meta.len),
            }
        }))
    }

    /// Keeps new clients out while the lane drains, whatever its stack has been told since. A handshake
    /// that is under way goes on, because its client now uses our ID. The rings have no long headers.
    fn drop_first_packets(
        &self,
        codec: &CidCodec,
        batch: &mut [u8],
        meta: &RecvMeta,
    ) -> Option<usize> {
        let (stride, mut kept) = (meta.stride.max(1), 0);
        for start in (0..batch.len()).step_by(stride) {
            let end = batch.len().min(start + stride);
            if let Claim::FirstPacket(_) = codec.claim(&batch[start..end]) {
                self.counters.drop_rx_draining.add(1);
            } else {
                batch.copy_within(start..end, kept);
                kept += end - start;
            }
        }
        (kept > 0 || batch.is_empty()).then_some(kept)
    }

    /// Whether the last receive may have left datagrams in the kernel socket. io_uring does not tell.
    pub(crate) fn has_more(&self) -> bool {
        self.device.socket().has_more()
    }

    /// While the lane has rings.
    fn flows(&mut self) -> Option<&mut Flows> {
        let router = self.router.as_mut().filter(|_| self.device.has_rings())?;
        Some(&mut router.flows)
    }

    /// One short spell of busy polling. Returns whether something has arrived.
    pub(crate) fn spin(&mut self) -> bool {
        self.device.spin()
    }

    /// Wakes whoever called [`Self::receive`] last.
    pub(crate) fn wake_receiver(&self) {
        self.receiver.wake_by_ref();
    }
}

/// Linux delivers an IPv6 packet from `::ffff:127.0.0.1`, which would pass for a local client.
fn poses_as_ipv4(meta: &RecvMeta) -> bool {
    let is_ipv4 = |ip: IpAddr| ip.to_canonical().is_ipv4();
    is_ipv4(meta.source.ip()) && meta.destination.is_some_and(|ip| !is_ipv4(ip))
}

/// The way out.
impl Lane {
    /// Queues all of a train for the next flush, or none. Flush after a refusal too, since only a
    /// flush makes room. A train has at most [`MAX_SEGMENTS`] datagrams.
    pub(crate) fn send(&mut self, now: Instant, train: &Transmit<'_>) -> Result<(), Refusal> {
        let peer = train.destination;
        let spacing = self.pacer.plan(peer, now).map_err(|wait| {
            self.counters.tx_over_rate.add(1);
            Refusal::OverRate(wait)
        })?;
        if self.pacer.starts_new_burst(peer, train.datagram_count()) {
            self.send_now(now);
        }
        match self.find_way(now, train) {
            Ok(Way::Ring(Path { ring, hop })) => {
                if !self.device.send_by_ring(ring, &hop, train) {
                    return self.refuse(Some(ring));
                }
            }
            Ok(Way::Socket(_)) if !self.device.socket().has_room() => return self.refuse(None),
            Ok(Way::Socket(reason)) => self.send_by_socket(now, train, spacing, reason),
            Err(ring) => return self.refuse(Some(ring)),
        }
        self.pacer.charge(peer, spacing, train.contents.len());
        Ok(())
    }

    /// Sends what is queued, as far as that goes. A [flush](Self::flush) must still follow.
    pub(crate) fn send_now(&mut self, now: Instant) {
        self.flush_socket(now);
        self.device.flush_rings();
    }

    /// A way past the lane, if that has nothing to decide. It is for while the lane
    /// [is empty](Self::is_empty), or a train would overtake earlier ones.
    pub(crate) fn shortcut(&self) -> Option<Shortcut> {
        let decides = self.router.is_some() || self.pacer.pacing.max_rate.is_some();
        self.device.shortcut().filter(|_| !decides)
    }

    /// While this is wanted, each send wakes a thread that sleeps in the event loop.
    pub(crate) fn watch_sends(&mut self, is_wanted: bool) {
        self.device.watch_sends(is_wanted);
    }

    /// Whether nothing waits for the kernel socket.
    pub(crate) fn is_empty(&self) -> bool {
        self.device.socket().is_empty()
    }

    /// Notes which TX ring is full, or else that the socket is.
    fn refuse(&mut self, ring: Option<usize>) -> Result<(), Refusal> {
        match ring {
            Some(ring) => self.rings_refused |= 1 << ring,
            None => self.socket_refused = true,
        }
        self.counters.tx_blocked.add(1);
        Err(Refusal::Full)
    }

    /// If the flow changes its way, its earlier datagrams leave first. The error is a TX ring that
    /// still has some.
    fn find_way(&mut self, now: Instant, train: &Transmit<'_>) -> Result<Way, usize> {
        let Some(router) = &mut self.router else {
            return Ok(Way::Socket(OffRing::NoLease));
        };
        let mut choice = router.choose(now, train, &self.device);
        if let Choice::AwaitRing(_) = choice {
            self.device.flush_rings();
            choice = router.choose(now, train, &self.device);
        }
        match choice {
            Choice::Now(way) => Ok(way),
            Choice::AfterSocket(way) => {
                self.flush_socket(now);
                Ok(way)
            }
            Choice::AfterRings(way) => {
                self.device.flush_rings();
                Ok(way)
            }
            Choice::AwaitRing(ring) => Err(ring),
        }
    }

    fn send_by_socket(
        &mut self,
        now: Instant,
        train: &Transmit<'_>,
        spacing: Spacing,
        reason: OffRing,
    ) {
        let mut mark = None;
        if let Some(router) = &mut self.router {
            let counter = match reason {
                OffRing::NoLease => &self.counters.off_ring_no_lease,
                OffRing::Young => &self.counters.off_ring_observed,
                OffRing::Observed => {
                    mark = router.witness(now, train);
                    &self.counters.off_ring_observed
                }
                OffRing::Refused => &self.counters.off_ring_refused,
                OffRing::Trains => &self.counters.off_ring_trains,
                OffRing::TooLong => &self.counters.off_ring_too_long,
            };
            counter.add(train.datagram_count() as u64);
        }
        self.device.send_by_socket(train, spacing, mark);
        if !self.device.socket().has_room() {
            self.flush_socket(now);
        }
    }

    /// Sends what is queued, and says when to flush again. `cx` is woken if that is needed sooner:
    /// the socket has room again, or the lane has been sent new rings.
    pub(crate) fn flush(&mut self, cx: &mut Context<'_>, now: Instant) -> io::Result<Flushed> {
        let has_mail = self.router.as_ref().is_some_and(|it| it.mailbox.has_mail());
        if has_mail || !self.flusher.will_wake(cx.waker()) {
            self.flusher.clone_from(cx.waker());
            self.adopt_new_rings()?;
        }
        self.pacer.end_burst();
        while self.flush_socket(now) == Backlog::Left && self.device.poll_socket_unblocked(cx)? {}
        let ring_backlog = self.device.flush_rings();
        // After a change of paths, a refused peer may have left a dead link.
        let paths_changed =
            (self.router.as_mut()).is_some_and(|router| router.review(now, &mut self.device));

        let refused = self.rings_refused;
        let refusing = || (0..MAX_NICS).filter(|ring| refused >> ring & 1 == 1);
        let has_room = |ring: usize| {
            (self.device.tx_rings().get(ring)).is_none_or(|ring| ring.spare() >= MAX_SEGMENTS)
        };
        let has_unblocked = refusing().any(|ring| paths_changed || has_room(ring))
            || (self.socket_refused && self.device.socket().has_room());
        if has_unblocked {
            // Sends for a way that is still full are simply refused again.
            (self.rings_refused, self.socket_refused) = (0, false);
        } else {
            for ring in refusing() {
                self.device.watch_draining(cx, ring);
            }
        }
        let is_stalled = ring_backlog == Backlog::Left || self.rings_refused != 0;
        Ok(Flushed {
            retry_at: is_stalled.then(|| self.next_retry(now)),
            has_unblocked,
        })
    }

    fn flush_socket(&mut self, now: Instant) -> Backlog {
        let backlog = self.device.flush_socket();
        // A late report, even an earlier process's, would end each wait for room at once.
        let is_due = self.device.socket().is_full() || self.device.socket().has_failures();
        match &mut self.router {
            Some(router) if is_due || router.awaits_reports() => {
                router.read_reports(now, &mut self.device);
            }
            None if is_due => self.device.read_reports(|_| {}),
            _ => {}
        }
        backlog
    }

    /// The longer the TX rings take nothing, the less often they are tried.
    fn next_retry(&mut self, now: Instant) -> Instant {
        let sent = self.counters.tx_ring.get();
        if sent != self.ring_progress.0 {
            self.ring_progress = (sent, now);
        }
        now + ((now - self.ring_progress.1) / 4).clamp(FASTEST_RETRY, SLOWEST_RETRY)
    }

    /// Whether a send was refused for lack of room, and no flush has made room since.
    pub(crate) fn is_blocked(&self) -> bool {
        self.rings_refused != 0 || self.socket_refused
    }
}
