//! The way in: from the RX rings, the kernel socket and other workers, into a stack's sink.

use std::{
    io::{self, IoSliceMut},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    task::{Context, Waker},
    time::{Duration, Instant},
};

use super::{
    gate::{Gate, Progress, Stage},
    parts::Admission,
    router::Router,
    sink::Sink,
};
use crate::{
    bpf::rules::Rules,
    host::routes::resolver::Resolver,
    io::{device::Device, udp::socket::Intake},
    packet::{
        counters::LaneCounters,
        datagram::{Ecn, FrameSink, RecvMeta, retain_batches},
        headers::parse,
    },
};

const LINK_CHECK_INTERVAL: Duration = Duration::from_secs(1);

enum Input {
    Socket,
    /// Datagrams that other workers, or a newer process, have passed on.
    Inbox,
    RxRing(usize),
}

impl Input {
    const BESIDE_RINGS: usize = 2;

    fn numbered(number: usize) -> Self {
        match number {
            0 => Self::Socket,
            1 => Self::Inbox,
            _ => Self::RxRing(number - Self::BESIDE_RINGS),
        }
    }
}

pub(super) struct Receiver {
    local_addr: SocketAddr,
    admission: Option<Admission>,
    progress: Progress,
    /// `None` without AF_XDP.
    resolver: Option<Arc<Resolver>>,
    last_link_check: Option<Instant>,
    first_input: usize,
    waker: Waker,
    counters: Arc<LaneCounters>,
}

impl Receiver {
    pub(super) fn new(
        local_addr: SocketAddr,
        admission: Option<Admission>,
        progress: Progress,
        resolver: Option<Arc<Resolver>>,
        counters: Arc<LaneCounters>,
    ) -> Self {
        Self {
            local_addr,
            admission,
            progress,
            resolver,
            last_link_check: None,
            first_input: 0,
            waker: Waker::noop().clone(),
            counters,
        }
    }

    pub(super) fn wake(&self) {
        self.waker.wake_by_ref();
    }

    /// The router is told how each peer was heard, because replies go back the same way.
    pub(super) fn receive(
        &mut self,
        cx: &mut Context<'_>,
        now: Instant,
        device: &mut dyn Device,
        router: Option<&mut Router>,
        sink: &mut impl Sink,
    ) -> io::Result<()> {
        self.waker.clone_from(cx.waker());
        let codec = match &self.admission {
            Some(admission) if self.progress.has_reached(Stage::Draining) => {
                admission.exchange.codec()
            }
            _ => return self.read_inputs(cx, now, device, router, sink),
        };
        let mut gate = Gate {
            sink,
            codec,
            dropped: 0,
        };
        self.read_inputs(cx, now, device, router, &mut gate)?;
        if gate.dropped > 0 {
            self.counters.drop_rx_draining.add(gate.dropped);
            // The input that had them has registered no waker.
            cx.waker().wake_by_ref();
        }
        Ok(())
    }

    fn read_inputs(
        &mut self,
        cx: &mut Context<'_>,
        now: Instant,
        device: &mut dyn Device,
        mut router: Option<&mut Router>,
        sink: &mut impl Sink,
    ) -> io::Result<()> {
        if sink.room() == 0 {
            return Ok(());
        }
        // Each input takes its turn at being first, so that a busy one starves no other.
        let inputs = Input::BESIDE_RINGS + device.sockets().rx_rings.len();
        self.first_input = (self.first_input + 1) % inputs;
        for input in (self.first_input..inputs).chain(0..self.first_input) {
            if sink.room() == 0 {
                break;
            }
            let router = router.as_deref_mut();
            match Input::numbered(input) {
                Input::RxRing(ring) => self.read_ring(cx, device, ring, router, sink)?,
                Input::Socket => sink.lend(|buffers, metas| {
                    let filled = self.read_socket(cx, now, device, buffers, metas)?;
                    note_heard_by_socket(router, &metas[..filled]);
                    Ok(filled)
                })?,
                Input::Inbox => sink.lend(|buffers, metas| {
                    let filled = self.read_inbox(cx, buffers, metas);
                    note_heard_by_socket(router, &metas[..filled]);
                    Ok(filled)
                })?,
            }
        }
        Ok(())
    }

    /// The XDP program has checked the sources and chosen the worker, so all of these are kept.
    fn read_ring(
        &self,
        cx: &mut Context<'_>,
        device: &mut dyn Device,
        ring: usize,
        router: Option<&mut Router>,
        sink: &mut impl Sink,
    ) -> io::Result<()> {
        let mut parser = FrameParser {
            sink,
            router,
            maps_ipv4: self.local_addr.is_ipv6(),
            last_peer: None,
            frames: 0,
            bytes: 0,
            counters: &self.counters,
        };
        device.receive_frames(cx, ring, &mut parser)?;
        self.counters.rx_xsk.add(parser.frames);
        self.counters.rx_bytes.add(parser.bytes);
        if parser.frames > 0 && parser.last_peer.is_none() {
            // None was kept, and no waker was registered. The ring may have more.
            cx.waker().wake_by_ref();
        }
        Ok(())
    }

    fn read_socket(
        &mut self,
        cx: &mut Context<'_>,
        now: Instant,
        device: &mut dyn Device,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
    ) -> io::Result<usize> {
        let intake = match &self.admission {
            Some(admission) if admission.exchange.is_retired() => Intake::Leftovers,
            _ => Intake::Everything,
        };
        let received = device.receive_datagrams(cx, intake, buffers, metas)?;
        if received == 0 {
            return Ok(0);
        }
        let metas = &mut metas[..received];
        (self.counters.rx_socket).add(metas.iter().map(RecvMeta::datagram_count).sum());
        (self.counters.rx_bytes).add(metas.iter().map(|meta| meta.len as u64).sum());
        if metas.iter().any(|meta| !is_from_this_host(meta)) {
            self.check_for_new_queues(now);
        }
        let rules = self
            .admission
            .as_ref()
            .and_then(|admission| admission.sources.rules());
        let kept = retain_batches(buffers, metas, |batch, meta| {
            self.admit(batch, meta, rules.as_deref())
        });
        if kept == 0 {
            // No waker was registered, and the socket may have more.
            cx.waker().wake_by_ref();
        }
        Ok(kept)
    }

    /// How many bytes at the front of the batch are for this lane, if any of it is.
    fn admit(&self, batch: &mut [u8], meta: &RecvMeta, rules: Option<&Rules>) -> Option<usize> {
        if poses_as_ipv4(meta) {
            self.counters
                .drop_rx_mapped_source
                .add(meta.datagram_count());
            return None;
        }
        if rules.is_some_and(|rules| !rules.admits(meta.source.ip())) {
            self.counters.drop_rx_denied.add(meta.datagram_count());
            return None;
        }
        match &self.admission {
            Some(Admission { exchange, .. }) if meta.len > 0 => {
                Some(exchange.forward_misrouted(batch, meta, &self.counters)).filter(|&len| len > 0)
            }
            _ => Some(meta.len),
        }
    }

    /// Packets that come by the kernel socket may be on a queue that is new.
    fn check_for_new_queues(&mut self, now: Instant) {
        if let Some(resolver) = &self.resolver
            && self
                .last_link_check
                .is_none_or(|last| now >= last + LINK_CHECK_INTERVAL)
        {
            self.last_link_check = Some(now);
            resolver.recheck_link();
        }
    }

    fn read_inbox(
        &mut self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
    ) -> usize {
        match &mut self.admission {
            Some(Admission { exchange, .. }) => {
                exchange.poll_receive(cx, buffers, metas, &self.counters)
            }
            None => 0,
        }
    }
}

/// Takes the headers off each frame, and gives the datagram to the sink.
struct FrameParser<'a, S> {
    sink: &'a mut S,
    router: Option<&'a mut Router>,
    /// A dual-stack socket reports IPv4 addresses as mapped ones.
    maps_ipv4: bool,
    last_peer: Option<SocketAddr>,
    frames: u64,
    bytes: u64,
    counters: &'a LaneCounters,
}

impl<S: Sink> FrameSink for FrameParser<'_, S> {
    fn room(&self) -> usize {
        self.sink.room()
    }

    fn push(&mut self, frame: &[u8]) {
        self.frames += 1;
        let Ok(datagram) = parse(frame) else {
            return self.counters.drop_rx_malformed.add(1);
        };
        self.bytes += datagram.payload.len() as u64;
        let as_reported = |ip| match ip {
            IpAddr::V4(ip) if self.maps_ipv4 => ip.to_ipv6_mapped().into(),
            ip => ip,
        };
        let meta = RecvMeta {
            source: SocketAddr::new(as_reported(datagram.source.ip()), datagram.source.port()),
            destination: Some(as_reported(datagram.destination)),
            ecn: Ecn::from_bits(datagram.traffic_class),
            len: datagram.payload.len(),
            stride: datagram.payload.len(),
        };
        if self.last_peer != Some(meta.source) {
            self.last_peer = Some(meta.source);
            if let Some(router) = &mut self.router {
                router.heard_by_xsk(meta.source);
            }
        }
        self.sink.push(meta, datagram.payload);
    }
}

fn note_heard_by_socket(router: Option<&mut Router>, metas: &[RecvMeta]) {
    if let Some(router) = router {
        for meta in metas {
            router.heard_by_socket(meta.source);
        }
    }
}

/// Linux delivers an IPv6 packet from `::ffff:127.0.0.1`, which would pass for a local client.
fn poses_as_ipv4(meta: &RecvMeta) -> bool {
    let is_ipv4 = |ip: IpAddr| ip.to_canonical().is_ipv4();
    is_ipv4(meta.source.ip()) && meta.destination.is_some_and(|ip| !is_ipv4(ip))
}

/// Such a datagram never passes XDP, so it says nothing about the NIC.
fn is_from_this_host(meta: &RecvMeta) -> bool {
    let source = meta.source.ip().to_canonical();
    source.is_loopback() || meta.destination.map(|ip| ip.to_canonical()) == Some(source)
}
