//! The way out: reserve room on the TX ring or the kernel socket, commit datagrams to it, flush.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    task::Context,
    time::{Duration, Instant},
};

use super::{
    pacing::{Pacer, Pacing},
    parts::FastPathParts,
    rescue::RescueQueue,
    router::{OffRing, Router, Way},
};
use crate::{
    host::{clock::monotonic_epoch, routes::query::NoHop},
    io::{
        device::{Device, Sockets},
        reactor::Reactor,
        udp::batch::Spacing,
        xsk::rings::TxRing,
    },
    packet::{
        counters::LaneCounters,
        datagram::{Backlog, Ecn, MAX_SEGMENTS, SendRequest, Transmit},
        headers::{Headers, NextHop},
    },
};

const FASTEST_RETRY: Duration = Duration::from_millis(1);
/// A dead link costs a few wake-ups a second.
const SLOWEST_RETRY: Duration = Duration::from_millis(250);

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

/// Room for one train to one peer. Dropping it sends nothing.
pub(crate) struct Reservation<'a> {
    sender: &'a mut Sender,
    device: &'a mut dyn Device,
    destination: SocketAddr,
    source: Option<IpAddr>,
    way: Way,
    spacing: Spacing,
}

pub(super) struct Sender {
    local_addr: SocketAddr,
    pacer: Pacer,
    /// While the lane has a TX ring.
    router: Option<Router>,
    has_fast_path: bool,
    rescued: RescueQueue,
    ring_refused: bool,
    socket_refused: bool,
    /// The TX ring's count of datagrams when it last made progress, and when that was.
    ring_progress: (u64, Instant),
    /// The latest time that the caller gave.
    now: Instant,
    counters: Arc<LaneCounters>,
}

impl Sender {
    pub(super) fn new(
        local_addr: SocketAddr,
        pacing: Pacing,
        fast_path: Option<&FastPathParts>,
        counters: Arc<LaneCounters>,
        now: Instant,
    ) -> Self {
        Self {
            local_addr,
            pacer: Pacer::new(pacing, monotonic_epoch()),
            router: None,
            has_fast_path: fast_path.is_some(),
            rescued: RescueQueue::default(),
            ring_refused: false,
            socket_refused: false,
            ring_progress: (0, now),
            now,
            counters,
        }
    }

    pub(super) fn router(&mut self) -> Option<&mut Router> {
        self.router.as_mut()
    }

    pub(super) fn is_blocked(&self) -> bool {
        self.ring_refused || self.socket_refused
    }

    pub(super) fn reserve<'a>(
        &'a mut self,
        now: Instant,
        device: &'a mut dyn Device,
        request: SendRequest,
    ) -> Result<Reservation<'a>, Refusal> {
        self.now = now;
        let SendRequest {
            destination,
            source,
            datagrams,
            ..
        } = request;
        let spacing = self.pacer.plan(destination, now).map_err(|wait| {
            self.counters.tx_over_rate.add(1);
            Refusal::OverRate(wait)
        })?;
        if self.pacer.starts_new_burst(destination, datagrams) {
            self.flush_socket(device);
            self.flush_ring(device);
        }
        let way = self.choose_way(device, request);
        let (has_room, refused) = match way {
            Way::Ring(_) => (
                self.reserve_frames(device, datagrams),
                &mut self.ring_refused,
            ),
            Way::Socket(_) => (device.sockets().udp.has_room(), &mut self.socket_refused),
        };
        if !has_room {
            *refused = true;
            self.counters.tx_blocked.add(1);
            return Err(Refusal::Full);
        }
        Ok(Reservation {
            sender: self,
            device,
            destination,
            source,
            way,
            spacing,
        })
    }

    fn choose_way(&mut self, device: &mut dyn Device, request: SendRequest) -> Way {
        let Some(router) = &mut self.router else {
            return Way::Socket(OffRing::Peer);
        };
        let socket_is_drained = || device.sockets().udp.is_drained();
        let choice = router.choose(self.now, request, socket_is_drained);
        if choice.has_changed {
            // What is queued the other way leaves first, to keep the peer's packets in order.
            match choice.way {
                Way::Socket(_) => self.flush_ring(device),
                Way::Ring(_) => self.flush_socket(device),
            };
        }
        choice.way
    }

    fn reserve_frames(&self, device: &mut dyn Device, count: usize) -> bool {
        (device.sockets().tx_ring.as_mut()).is_some_and(|ring| ring.reserve(count, &self.counters))
    }
}

impl Reservation<'_> {
    /// Queues the datagrams for the next flush. There must be no more than were reserved.
    pub(crate) fn commit(self, contents: &[u8], segment_size: Option<usize>, ecn: Option<Ecn>) {
        let Self {
            sender,
            device,
            destination,
            source,
            way,
            spacing,
        } = self;
        let transmit = Transmit {
            destination,
            source,
            ecn,
            contents,
            segment_size,
        };
        match way {
            Way::Ring(hop) => sender.write_frames(device, &transmit, &hop),
            Way::Socket(reason) => sender.queue_on_socket(device, &transmit, spacing, reason),
        }
        sender.counters.tx_bytes.add(contents.len() as u64);
        sender.pacer.charge(destination, spacing, contents.len());
    }
}

impl Sender {
    /// Copies each datagram into a frame of its own, behind its headers.
    fn write_frames(&self, device: &mut dyn Device, transmit: &Transmit<'_>, hop: &NextHop) {
        let (port, ecn) = (self.local_addr.port(), Ecn::bits(transmit.ecn));
        let Some(headers) = Headers::new(hop, port, transmit.destination, ecn) else {
            return self
                .counters
                .drop_tx_refused
                .add(transmit.datagram_count() as u64);
        };
        let (size, mut rest) = (transmit.segment_size(), transmit.contents);
        for _ in 0..transmit.datagram_count() {
            let payload;
            (payload, rest) = rest.split_at(size.min(rest.len()));
            let fits_link = headers.packet_len(payload.len()) <= usize::from(hop.mtu);
            let mut fill = |frame: &mut [u8]| headers.write(frame, payload);
            if fits_link && device.send_frame(headers.frame_len(payload.len()), &mut fill) {
                self.counters.tx_ring.add(1);
            } else {
                self.counters.drop_tx_too_long.add(1);
            }
        }
    }

    fn queue_on_socket(
        &mut self,
        device: &mut dyn Device,
        transmit: &Transmit<'_>,
        spacing: Spacing,
        reason: OffRing,
    ) {
        device.send_datagrams(transmit, spacing);
        if self.has_fast_path {
            let counter = match reason {
                OffRing::Peer => &self.counters.off_ring_peer,
                OffRing::NoHop(NoHop::Unresolved) => &self.counters.off_ring_no_next_hop,
                OffRing::NoHop(NoHop::OtherRoute) => &self.counters.off_ring_other_route,
                OffRing::Trains => &self.counters.off_ring_trains,
                OffRing::TooLong => &self.counters.off_ring_too_long,
            };
            counter.add(transmit.datagram_count() as u64);
        }
        if !device.sockets().udp.has_room() {
            self.flush_socket(device);
        }
    }

    pub(super) fn flush(
        &mut self,
        cx: &mut Context<'_>,
        now: Instant,
        device: &mut dyn Device,
        reactor: &dyn Reactor,
    ) -> io::Result<Flushed> {
        self.now = now;
        self.pacer.end_burst();
        while self.flush_socket(device) == Backlog::Left {
            if device.sockets().udp.poll_unblocked(cx)?.is_pending() {
                break;
            }
        }
        let ring_backlog = self.flush_ring(device);

        let Sockets { udp, tx_ring, .. } = device.sockets();
        // After a change of routes, a refused peer may have left a dead link for the socket.
        let routes_changed = self.router.as_mut().is_some_and(Router::routes_changed);
        let ring_has_room = tx_ring
            .as_ref()
            .is_none_or(|ring| ring.spare() >= MAX_SEGMENTS);
        let has_unblocked = (self.ring_refused && (ring_has_room || routes_changed))
            || (self.socket_refused && udp.has_room());
        if has_unblocked {
            // Sends for a way that is still full are simply refused again.
            (self.ring_refused, self.socket_refused) = (false, false);
        }
        if self.ring_refused
            && let Some(ring) = tx_ring
        {
            // The timer does as well, only later.
            let _ = ring.watch_draining(cx, reactor);
        }
        let is_stalled = ring_backlog == Backlog::Left || self.ring_refused;
        Ok(Flushed {
            retry_at: is_stalled.then(|| self.next_retry()),
            has_unblocked,
        })
    }

    /// The longer the TX ring takes nothing, the less often it is tried.
    fn next_retry(&mut self) -> Instant {
        let sent = self.counters.tx_ring.get() + self.counters.tx_rescued.get();
        if sent != self.ring_progress.0 {
            self.ring_progress = (sent, self.now);
        }
        self.now + ((self.now - self.ring_progress.1) / 4).clamp(FASTEST_RETRY, SLOWEST_RETRY)
    }

    fn flush_socket(&mut self, device: &mut dyn Device) -> Backlog {
        let backlog = device.sockets().udp.flush(&mut |refused| {
            (self.router.as_mut()).is_some_and(|router| router.keep_on_ring(refused.destination))
                && self.rescued.push(refused, self.now)
        });
        if !self.rescued.is_empty() {
            self.flush_ring(device);
        }
        backlog
    }

    fn flush_ring(&mut self, device: &mut dyn Device) -> Backlog {
        if !self.rescued.is_empty() {
            self.resend_rescued(device);
        }
        match device
            .sockets()
            .tx_ring
            .as_mut()
            .map(|ring| ring.flush(&self.counters))
        {
            Some(Backlog::Empty) | None if self.rescued.is_empty() => Backlog::Empty,
            _ => Backlog::Left,
        }
    }

    /// Puts on the TX ring what the firewall refused the socket.
    fn resend_rescued(&mut self, device: &mut dyn Device) {
        let (mut rescued, now) = (std::mem::take(&mut self.rescued), self.now);
        let expired = rescued.resend(now, |transmit| {
            let request = transmit.request();
            if let Some(router) = &mut self.router
                && let Way::Ring(hop) = router.choose(now, request, || false).way
                && self.reserve_frames(device, request.datagrams)
            {
                self.write_frames(device, transmit, &hop);
                return true;
            }
            false
        });
        self.counters.drop_tx_refused.add(expired);
        self.rescued = rescued;
    }

    /// Returns how many datagrams could not leave by the old ring any more.
    pub(super) fn replace_ring(
        &mut self,
        device: &mut dyn Device,
        ring: Option<TxRing>,
        xdp: &FastPathParts,
    ) -> u64 {
        self.flush_ring(device);
        self.router = ring.as_ref().map(|ring| {
            let shortest_train =
                xdp.tx
                    .shortest_train(ring.mode, ring.nic_segments, self.pacer.pacing);
            Router::new(
                xdp.resolver.clone(),
                self.local_addr,
                shortest_train,
                ring.frame_capacity(),
            )
        });
        let old = std::mem::replace(&mut device.sockets().tx_ring, ring);
        old.map_or(0, |mut old| old.unsent()) + self.rescued.clear()
    }

    /// The last flush, which may wait a moment for io_uring.
    pub(super) fn flush_finally(&mut self, device: &mut dyn Device) {
        if self.flush_socket(device) == Backlog::Left {
            device.sockets().udp.await_sends();
            self.flush_socket(device);
        }
        self.flush_ring(device);
    }
}
