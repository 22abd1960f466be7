//! The way in: from the RX rings, the kernel socket and other workers, into a stack's sink.

use std::{
    io::{self, IoSliceMut},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    task::{Context, Waker},
    time::{Duration, Instant},
};

use super::{
    flows::Flows,
    gate::{Gate, Progress, Stage},
    parts::Admission,
    sink::Sink,
};
use crate::{
    bpf::rules::Rules,
    host::watcher::HostWatch,
    io::{device::Device, udp::socket::Intake},
    packet::{
        counters::LaneCounters,
        datagram::{Ecn, FrameSink, RecvMeta, retain_batches},
        headers::parse,
    },
};

const LINK_CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Receiver {
    local_addr: SocketAddr,
    admission: Option<Admission>,
    progress: Progress,
    /// `None` without AF_XDP.
    host: Option<Arc<HostWatch>>,
    last_link_check: Option<Instant>,
    /// Alike inputs take turns at being first, so that a busy one starves no other.
    first_ring: usize,
    is_inbox_first: bool,
    waker: Waker,
    counters: Arc<LaneCounters>,
}

impl Receiver {
    pub(super) fn new(
        local_addr: SocketAddr,
        admission: Option<Admission>,
        progress: Progress,
        host: Option<Arc<HostWatch>>,
        counters: Arc<LaneCounters>,
    ) -> Self {
        Self {
            local_addr,
            admission,
            progress,
            host,
            last_link_check: None,
            first_ring: 0,
            is_inbox_first: false,
            waker: Waker::noop().clone(),
            counters,
        }
    }

    pub(super) fn wake(&self) {
        self.waker.wake_by_ref();
    }

    /// `flows` is told of what comes by the kernel socket.
    pub(super) fn receive(
        &mut self,
        cx: &mut Context<'_>,
        now: Instant,
        device: &mut dyn Device,
        flows: Option<&mut Flows>,
        sink: &mut impl Sink,
    ) -> io::Result<()> {
        self.waker.clone_from(cx.waker());
        let codec = match &self.admission {
            Some(admission) if self.progress.has_reached(Stage::Draining) => {
                admission.exchange.codec()
            }
            _ => return self.read_inputs(cx, now, device, flows, sink),
        };
        let mut gate = Gate {
            sink,
            codec,
            dropped: 0,
        };
        self.read_inputs(cx, now, device, flows, &mut gate)?;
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
        flows: Option<&mut Flows>,
        sink: &mut impl Sink,
    ) -> io::Result<()> {
        let room = sink.room();
        if room == 0 {
            return Ok(());
        }
        let Some(flows) = flows else {
            return self.read_kernel(cx, now, device, None, sink);
        };
        let others_wait = if flows.read_order.must_yield(now) {
            self.read_kernel(cx, now, device, Some(flows), sink)?;
            self.read_rings(cx, device, sink)?;
            // A socket that is never empty must not hold the rings up for ever.
            resume_rings(device);
            false
        } else {
            self.read_in_order(cx, now, device, flows, sink)?
        };
        flows.read_order.end_turn(now, others_wait);
        if sink.room() == room && device.sockets().has_frames() {
            // A ring that had to wait has registered no waker, and the caller may have got nothing.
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
        device: &mut dyn Device,
        flows: &mut Flows,
        sink: &mut impl Sink,
    ) -> io::Result<bool> {
        self.read_rings(cx, device, sink)?;
        let sockets = device.sockets();
        let is_awaited = sockets.rx_rings.iter().any(|ring| ring.rx.awaits_socket);
        if is_awaited {
            sockets.udp.expect_datagrams();
        } else if sink.room() == 0 || sockets.has_frames() {
            return Ok(true);
        }
        self.read_kernel(cx, now, device, Some(flows), sink)?;
        if is_awaited {
            if device.sockets().udp.has_more() {
                return Ok(true);
            }
            resume_rings(device);
            self.read_rings(cx, device, sink)?;
        }
        Ok(false)
    }

    fn read_rings(
        &mut self,
        cx: &mut Context<'_>,
        device: &mut dyn Device,
        sink: &mut impl Sink,
    ) -> io::Result<()> {
        let rings = device.sockets().rx_rings.len();
        self.first_ring = (self.first_ring + 1) % rings.max(1);
        for ring in (self.first_ring..rings).chain(0..self.first_ring) {
            if sink.room() > 0 {
                self.read_ring(cx, device, ring, sink)?;
            }
        }
        Ok(())
    }

    /// The kernel socket, and the datagrams that other workers or a newer process have passed on.
    fn read_kernel(
        &mut self,
        cx: &mut Context<'_>,
        now: Instant,
        device: &mut dyn Device,
        mut flows: Option<&mut Flows>,
        sink: &mut impl Sink,
    ) -> io::Result<()> {
        self.is_inbox_first ^= true;
        for is_inbox in [self.is_inbox_first, !self.is_inbox_first] {
            if sink.room() == 0 {
                break;
            }
            sink.lend(|buffers, metas| {
                let filled = if is_inbox {
                    self.read_inbox(cx, buffers, metas)
                } else {
                    self.read_socket(cx, now, device, buffers, metas)?
                };
                if let Some(flows) = &mut flows {
                    for (buffer, meta) in buffers.iter().zip(&metas[..filled]) {
                        flows.hear(now, meta, &buffer[..meta.len]);
                    }
                }
                Ok(filled)
            })?;
        }
        Ok(())
    }

    /// Their flows have leases, and XDP has chosen the worker, so all of these are kept.
    fn read_ring(
        &self,
        cx: &mut Context<'_>,
        device: &mut dyn Device,
        ring: usize,
        sink: &mut impl Sink,
    ) -> io::Result<()> {
        let mut parser = FrameParser {
            sink,
            maps_ipv4: self.local_addr.is_ipv6(),
            has_kept: false,
            frames: 0,
            bytes: 0,
            counters: &self.counters,
        };
        device.receive_frames(cx, ring, &mut parser)?;
        self.counters.rx_xsk.add(parser.frames);
        self.counters.rx_bytes.add(parser.bytes);
        if parser.frames > 0 && !parser.has_kept {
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
        if metas.iter().any(|meta| !meta.is_from_this_host()) {
            self.check_for_new_queues(now);
        }
        let rules = self
            .admission
            .as_ref()
            .and_then(|admission| admission.sources.rules());
        let kept = retain_batches(buffers, metas, |batch, meta| {
            self.admit(now, batch, meta, rules.as_deref())
        });
        if kept == 0 {
            // No waker was registered, and the socket may have more.
            cx.waker().wake_by_ref();
        }
        Ok(kept)
    }

    /// How many bytes at the front of the batch are for this lane, if any of it is.
    fn admit(
        &mut self,
        now: Instant,
        batch: &mut [u8],
        meta: &RecvMeta,
        rules: Option<&Rules>,
    ) -> Option<usize> {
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
        match &mut self.admission {
            Some(Admission { exchange, .. }) if meta.len > 0 => {
                Some(exchange.forward_misrouted(now, batch, meta, &self.counters))
                    .filter(|&len| len > 0)
            }
            _ => Some(meta.len),
        }
    }

    /// Packets that come by the kernel socket may be on a queue that is new.
    fn check_for_new_queues(&mut self, now: Instant) {
        if let Some(host) = &self.host
            && self
                .last_link_check
                .is_none_or(|last| now >= last + LINK_CHECK_INTERVAL)
        {
            self.last_link_check = Some(now);
            host.recheck_nics();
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

fn resume_rings(device: &mut dyn Device) {
    for ring in &mut device.sockets().rx_rings {
        ring.rx.resume();
    }
}

/// Takes the headers off each frame, and gives the datagram to the sink.
struct FrameParser<'a, S> {
    sink: &'a mut S,
    /// A dual-stack socket reports IPv4 addresses as mapped ones.
    maps_ipv4: bool,
    has_kept: bool,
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
        self.has_kept = true;
        self.sink.push(meta, datagram.payload);
    }
}

/// Linux delivers an IPv6 packet from `::ffff:127.0.0.1`, which would pass for a local client.
fn poses_as_ipv4(meta: &RecvMeta) -> bool {
    let is_ipv4 = |ip: IpAddr| ip.to_canonical().is_ipv4();
    is_ipv4(meta.source.ip()) && meta.destination.is_some_and(|ip| !is_ipv4(ip))
}
