//! A device that shows the capture all that passes through it.

use std::{
    io::{self, IoSliceMut},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    task::Context,
};

use super::pcapng::{Capture, CapturedOn};
use crate::{
    io::{
        device::{Device, Sockets},
        udp::{batch::Spacing, socket::Intake},
    },
    packet::{
        counters::LaneCounters,
        datagram::{Ecn, FrameSink, RecvMeta, Transmit},
        headers::{Headers, NextHop},
    },
};

pub(super) struct Captured<D> {
    device: D,
    tap: Tap,
}

impl<D> Captured<D> {
    pub(super) fn new(
        device: D,
        capture: Arc<Capture>,
        local_addr: SocketAddr,
        counters: Arc<LaneCounters>,
    ) -> Self {
        let tap = Tap {
            capture,
            local_addr,
            counters,
        };
        Self { device, tap }
    }
}

impl<D: Device> Device for Captured<D> {
    fn sockets(&mut self) -> &mut Sockets {
        self.device.sockets()
    }

    fn receive_frames(
        &mut self,
        cx: &mut Context<'_>,
        ring: usize,
        sink: &mut dyn FrameSink,
    ) -> io::Result<()> {
        let tap = &self.tap;
        self.device
            .receive_frames(cx, ring, &mut TappedSink { sink, tap })
    }

    fn receive_datagrams(
        &mut self,
        cx: &mut Context<'_>,
        intake: Intake,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
    ) -> io::Result<usize> {
        let filled = self.device.receive_datagrams(cx, intake, buffers, metas)?;
        for (buffer, meta) in buffers.iter().zip(&metas[..filled]) {
            let payloads = buffer[..meta.len].chunks(meta.stride.max(1));
            self.tap.datagrams(
                meta.source,
                self.tap.local(meta.destination),
                meta.ecn,
                payloads,
            );
        }
        Ok(filled)
    }

    fn send_frame(&mut self, ring: usize, len: usize, fill: &mut dyn FnMut(&mut [u8])) -> bool {
        self.device.send_frame(ring, len, &mut |frame| {
            fill(frame);
            self.tap.frame(frame);
        })
    }

    fn send_datagrams(&mut self, transmit: &Transmit<'_>, spacing: Spacing, mark: Option<u64>) {
        self.device.send_datagrams(transmit, spacing, mark);
        let payloads = transmit.contents.chunks(transmit.segment_size());
        self.tap.datagrams(
            self.tap.local(transmit.source),
            transmit.destination,
            transmit.ecn,
            payloads,
        );
    }
}

struct TappedSink<'a> {
    sink: &'a mut dyn FrameSink,
    tap: &'a Tap,
}

impl FrameSink for TappedSink<'_> {
    fn room(&self) -> usize {
        self.sink.room()
    }

    fn push(&mut self, frame: &[u8]) {
        self.tap.frame(frame);
        self.sink.push(frame);
    }
}

struct Tap {
    capture: Arc<Capture>,
    local_addr: SocketAddr,
    counters: Arc<LaneCounters>,
}

impl Tap {
    fn local(&self, ip: Option<IpAddr>) -> SocketAddr {
        (ip.unwrap_or(self.local_addr.ip()), self.local_addr.port()).into()
    }

    fn frame(&self, frame: &[u8]) {
        self.capture
            .queue(CapturedOn::Xsk, frame.into(), &self.counters);
    }

    /// The kernel socket's real headers are not seen. The ones made up here have no MACs.
    fn datagrams<'a>(
        &self,
        from: SocketAddr,
        to: SocketAddr,
        ecn: Option<Ecn>,
        payloads: impl Iterator<Item = &'a [u8]>,
    ) {
        let hop = NextHop {
            mac: [0; 6],
            source_mac: [0; 6],
            vlan: None,
            source: in_family_of(to, from),
            hop_limit: 64,
            dscp_bits: 0,
            flow_label: 0,
            mtu: u16::MAX,
        };
        let destination = (in_family_of(from, to), to.port()).into();
        let headers = Headers::new(&hop, from.port(), destination, Ecn::bits(ecn));
        for payload in payloads {
            let Some(headers) = &headers else {
                self.counters.drop_capture.add(1);
                continue;
            };
            let mut frame = vec![0; headers.frame_len(payload.len())];
            headers.write(&mut frame, payload);
            self.capture
                .queue(CapturedOn::Socket, frame, &self.counters);
        }
    }
}

/// A wildcard's family need not be its peer's.
fn in_family_of(peer: SocketAddr, address: SocketAddr) -> IpAddr {
    match (address.ip().to_canonical(), peer.ip().to_canonical()) {
        (IpAddr::V6(Ipv6Addr::UNSPECIFIED), IpAddr::V4(_)) => Ipv4Addr::UNSPECIFIED.into(),
        (ip, _) => ip,
    }
}
