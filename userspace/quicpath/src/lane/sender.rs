//! The way out: reserve room on the TX ring or the kernel socket, commit datagrams to it, flush.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    task::Context,
    time::{Duration, Instant},
};

use super::{
    flows::Flows,
    lease::Path,
    pacing::{Pacer, Pacing},
    parts::FastPathParts,
    router::{Choice, OffRing, Router, Way},
};
use crate::{
    host::{clock::monotonic_epoch, devices::MAX_NICS},
    io::{
        device::{Device, Sockets},
        reactor::Reactor,
        udp::batch::Spacing,
        xsk::rings::TxRing,
    },
    packet::{
        counters::LaneCounters,
        datagram::{Backlog, Ecn, MAX_SEGMENTS, SendRequest, Transmit},
        headers::Headers,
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
    /// `None` without AF_XDP.
    router: Option<Router>,
    /// A bit for each TX ring that has refused a send.
    rings_refused: u32,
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
            router: fast_path.map(|xdp| {
                Router::new(
                    xdp.leasing.clone(),
                    xdp.host.clone(),
                    xdp.tx,
                    local_addr,
                    now,
                )
            }),
            rings_refused: 0,
            socket_refused: false,
            ring_progress: (0, now),
            now,
            counters,
        }
    }

    /// While the lane has rings.
    pub(super) fn flows(&mut self) -> Option<&mut Flows> {
        Some(&mut self.router.as_mut().filter(|it| it.has_rings)?.flows)
    }

    pub(super) fn is_blocked(&self) -> bool {
        self.rings_refused != 0 || self.socket_refused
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
            self.flush_rings(device);
        }
        let Some(way) = self.find_room(device, request) else {
            self.counters.tx_blocked.add(1);
            return Err(Refusal::Full);
        };
        Ok(Reservation {
            sender: self,
            device,
            destination,
            source,
            way,
            spacing,
        })
    }

    fn find_room(&mut self, device: &mut dyn Device, request: SendRequest) -> Option<Way> {
        let mut choice = self.choose(device, request);
        if let Choice::AwaitRing(_) = choice {
            self.flush_rings(device);
            choice = self.choose(device, request);
        }
        let way = match choice {
            Choice::Now(way) => way,
            Choice::AfterSocket(way) => {
                self.flush_socket(device);
                way
            }
            Choice::AfterRings(way) => {
                self.flush_rings(device);
                way
            }
            Choice::AwaitRing(ring) => {
                self.rings_refused |= 1 << ring;
                return None;
            }
        };
        let Sockets { udp, tx_rings, .. } = device.sockets();
        match way {
            Way::Ring(Path { ring, .. })
                if !tx_rings[ring].reserve(request.datagrams, &self.counters) =>
            {
                self.rings_refused |= 1 << ring;
            }
            Way::Socket(_) if !udp.has_room() => self.socket_refused = true,
            _ => return Some(way),
        }
        None
    }

    fn choose(&mut self, device: &mut dyn Device, request: SendRequest) -> Choice {
        match &mut self.router {
            Some(router) => router.choose(self.now, request, device.sockets()),
            None => Choice::Now(Way::Socket(OffRing::NoLease)),
        }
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
            Way::Ring(path) => sender.write_frames(device, &transmit, &path),
            Way::Socket(reason) => sender.queue_on_socket(device, &transmit, spacing, reason),
        }
        sender.counters.tx_bytes.add(contents.len() as u64);
        sender.pacer.charge(destination, spacing, contents.len());
    }
}

impl Sender {
    /// Copies each datagram into a frame of its own, behind its headers.
    fn write_frames(&self, device: &mut dyn Device, transmit: &Transmit<'_>, path: &Path) {
        let Path { ring, hop } = path;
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
            if fits_link && device.send_frame(*ring, headers.frame_len(payload.len()), &mut fill) {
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
        let observer = self.router.as_mut().filter(|_| reason == OffRing::Observed);
        let mark = observer.and_then(|router| router.witness(self.now, transmit));
        device.send_datagrams(transmit, spacing, mark);
        if self.router.is_some() {
            let counter = match reason {
                OffRing::NoLease => &self.counters.off_ring_no_lease,
                OffRing::Observed => &self.counters.off_ring_observed,
                OffRing::Refused => &self.counters.off_ring_refused,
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
        let ring_backlog = self.flush_rings(device);
        // After a change of paths, a refused peer may have left a dead link.
        let paths_changed = self.router.as_mut().is_some_and(|router| {
            router.review(now, device.sockets());
            router.paths_changed()
        });

        let Sockets { udp, tx_rings, .. } = device.sockets();
        let refused = self.rings_refused;
        let has_refused = |ring: usize| refused >> ring & 1 == 1;
        let has_room = |ring| {
            tx_rings
                .get(ring)
                .is_none_or(|it: &TxRing| it.spare() >= MAX_SEGMENTS)
        };
        let has_unblocked = (0..MAX_NICS)
            .any(|ring| has_refused(ring) && (paths_changed || has_room(ring)))
            || (self.socket_refused && udp.has_room());
        if has_unblocked {
            // Sends for a way that is still full are simply refused again.
            (self.rings_refused, self.socket_refused) = (0, false);
        }
        for (_, ring) in (0..)
            .zip(tx_rings)
            .filter(|&(ring, _)| !has_unblocked && has_refused(ring))
        {
            // The timer does as well, only later.
            let _ = ring.watch_draining(cx, reactor);
        }
        let is_stalled = ring_backlog == Backlog::Left || self.rings_refused != 0;
        Ok(Flushed {
            retry_at: is_stalled.then(|| self.next_retry()),
            has_unblocked,
        })
    }

    /// The longer the TX ring takes nothing, the less often it is tried.
    fn next_retry(&mut self) -> Instant {
        let sent = self.counters.tx_ring.get();
        if sent != self.ring_progress.0 {
            self.ring_progress = (sent, self.now);
        }
        self.now + ((self.now - self.ring_progress.1) / 4).clamp(FASTEST_RETRY, SLOWEST_RETRY)
    }

    fn flush_socket(&mut self, device: &mut dyn Device) -> Backlog {
        let sockets = device.sockets();
        let backlog = sockets.udp.flush();
        // A late report, even an earlier process's, would end each wait for room at once.
        let is_full = sockets.udp.is_full();
        match &mut self.router {
            Some(router) if is_full || router.awaits_reports() => {
                router.read_reports(self.now, sockets)
            }
            None if is_full => sockets.udp.read_reports(&mut |_| {}),
            _ => {}
        }
        backlog
    }

    pub(super) fn flush_rings(&mut self, device: &mut dyn Device) -> Backlog {
        let mut backlog = Backlog::Empty;
        for ring in &mut device.sockets().tx_rings {
            if ring.flush(&self.counters) == Backlog::Left {
                backlog = Backlog::Left;
            }
        }
        backlog
    }

    pub(super) fn rings_changed(&mut self, sockets: &Sockets) {
        if let Some(router) = &mut self.router {
            router.rings_changed(sockets, self.pacer.pacing);
        }
    }

    /// The last flush, which may wait a moment for io_uring.
    pub(super) fn flush_finally(&mut self, device: &mut dyn Device) {
        if self.flush_socket(device) == Backlog::Left {
            device.sockets().udp.await_sends();
            self.flush_socket(device);
        }
        self.flush_rings(device);
    }
}
