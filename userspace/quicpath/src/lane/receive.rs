//! The receive path: AF_XDP rings, the kernel socket and strays, into quinn's buffers.

use std::{
    io::{self, IoSliceMut},
    net::{IpAddr, SocketAddr},
    task::Context,
};

use quinn::udp::{EcnCodepoint, RecvMeta};

use super::{Lane, peers::Peers, strays::datagrams_in};
use crate::{
    Sources, arrivals,
    capture::Capture,
    kernel::{MAX_SEGMENTS, copy_truncating},
    naps,
    stats::LaneCounters,
    wire,
    xsk::FrameSink,
};

impl Lane {
    /// Returns how many buffers it filled. If none, `cx` is woken when there is more.
    pub(super) fn poll_receive(
        &mut self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
    ) -> io::Result<usize> {
        self.receiver.clone_from(cx.waker());
        let slots = buffers.len().min(metas.len());
        let sources = self.xsks.len() + 2;
        // Each source takes its turn at being first, so that a busy one starves no other.
        self.first_source = (self.first_source + 1) % sources;
        let mut filled = 0;
        for source in (self.first_source..sources).chain(0..self.first_source) {
            let (buffers, metas) = (&mut buffers[filled..slots], &mut metas[filled..slots]);
            filled += match source {
                _ if buffers.is_empty() => break,
                0 => self.poll_socket(cx, buffers, metas)?,
                1 => self.poll_strays(cx, buffers, metas),
                xsk => self.poll_xsk(xsk - 2, cx, buffers, metas)?,
            };
        }
        naps::observe(&metas[..filled]);
        if filled > 0 {
            arrivals::announce();
            if let Some(traffic) = &self.traffic {
                traffic.send_replace(());
            }
        }
        Ok(filled)
    }

    fn poll_socket(
        &mut self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
    ) -> io::Result<usize> {
        let mut filled = match &self.strays {
            Some(strays) if strays.relatives.is_retired() => {
                self.socket
                    .poll_leftovers(cx, buffers, metas, &self.counters)?
            }
            _ => self
                .socket
                .poll_receive(cx, buffers, metas, &self.counters)?,
        };
        if filled == 0 {
            return Ok(0);
        }
        (self.counters.rx_socket).add(metas[..filled].iter().map(datagrams_in).sum());
        if let Some(wiring) = &mut self.wiring {
            wiring.doubt_link();
        }
        let rules = self.sources.as_ref().and_then(Sources::rules);
        filled = retain(buffers, &mut metas[..filled], |batch, meta| {
            if let Some(capture) = &self.capture {
                let local = (
                    meta.dst_ip.unwrap_or(self.local_addr.ip()),
                    self.local_addr.port(),
                );
                let payloads = batch.chunks(meta.stride.max(1));
                capture.datagrams(
                    [meta.addr, local.into()],
                    meta.ecn,
                    payloads,
                    &self.counters,
                );
            }
            match &self.strays {
                _ if poses_as_ipv4(meta) => {
                    self.counters.drop_rx_mapped_source.add(datagrams_in(meta));
                    None
                }
                _ if rules
                    .as_ref()
                    .is_some_and(|rules| !rules.admits(meta.addr.ip())) =>
                {
                    self.counters.drop_rx_denied.add(datagrams_in(meta));
                    None
                }
                Some(strays) if meta.len > 0 => {
                    Some(strays.sift(batch, meta, &self.counters)).filter(|&len| len > 0)
                }
                _ => Some(meta.len),
            }
        });
        if filled == 0 {
            // None was kept. The socket may have more, and is not being watched.
            cx.waker().wake_by_ref();
        }
        self.heard_by_socket(&metas[..filled]);
        Ok(filled)
    }

    fn poll_strays(
        &mut self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
    ) -> usize {
        let strays = self.strays.as_mut();
        let filled = strays.map_or(0, |strays| {
            strays.poll_receive(cx, buffers, metas, &self.counters)
        });
        self.heard_by_socket(&metas[..filled]);
        filled
    }

    fn poll_xsk(
        &mut self,
        index: usize,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
    ) -> io::Result<usize> {
        let mut sink = Coalescer {
            buffers,
            metas,
            filled: 0,
            frames: 0,
            maps_ipv4: self.local_addr.is_ipv6(),
            peers: self.ring.as_mut().map(|ring| &mut ring.peers),
            capture: self.capture.as_deref(),
            counters: &self.counters,
        };
        self.xsks[index].poll_receive(cx, &mut sink)?;
        self.counters.rx_xsk.add(sink.frames);
        if sink.filled == 0 && sink.frames > 0 {
            cx.waker().wake_by_ref();
        }
        Ok(sink.filled)
    }

    fn heard_by_socket(&mut self, metas: &[RecvMeta]) {
        if let Some(ring) = &mut self.ring {
            metas
                .iter()
                .for_each(|meta| ring.peers.heard_by_socket(meta.addr));
        }
    }
}

/// Linux delivers an IPv6 packet from `::ffff:127.0.0.1`, which would pass for a local client.
fn poses_as_ipv4(meta: &RecvMeta) -> bool {
    let is_ipv4 = |ip: IpAddr| ip.to_canonical().is_ipv4();
    is_ipv4(meta.addr.ip()) && meta.dst_ip.is_some_and(|ip| !is_ipv4(ip))
}

/// Keeps as much of each batch as `keep` says, closes the gaps, and returns how many are left.
pub(super) fn retain(
    buffers: &mut [IoSliceMut<'_>],
    metas: &mut [RecvMeta],
    mut keep: impl FnMut(&mut [u8], &RecvMeta) -> Option<usize>,
) -> usize {
    let mut kept = 0;
    for index in 0..metas.len() {
        let meta = metas[index];
        let Some(mut len) = keep(&mut buffers[index][..meta.len], &meta) else {
            continue;
        };
        if let Ok([to, from]) = buffers.get_disjoint_mut([kept, index]) {
            len = copy_truncating(to, &from[..len]);
        }
        metas[kept] = RecvMeta { len, ..meta };
        kept += 1;
    }
    kept
}

/// Copies frames into buffers as GRO would: one flow's datagrams of equal size share a buffer,
/// and with it one of quinn's allocations.
struct Coalescer<'a, 'b> {
    buffers: &'a mut [IoSliceMut<'b>],
    metas: &'a mut [RecvMeta],
    filled: usize,
    frames: u64,
    /// A dual-stack socket reports IPv4 addresses as mapped ones.
    maps_ipv4: bool,
    peers: Option<&'a mut Peers>,
    capture: Option<&'a Capture>,
    counters: &'a LaneCounters,
}

impl FrameSink for Coalescer<'_, '_> {
    fn room(&self) -> usize {
        self.buffers.len() - self.filled
    }

    fn push(&mut self, frame: &[u8]) {
        self.frames += 1;
        if let Some(capture) = self.capture {
            capture.frame(frame, self.counters);
        }
        let Ok(datagram) = wire::parse(frame) else {
            return self.counters.drop_rx_malformed.add(1);
        };
        let as_reported = |ip| match ip {
            IpAddr::V4(ip) if self.maps_ipv4 => ip.to_ipv6_mapped().into(),
            ip => ip,
        };
        let mut meta = RecvMeta {
            addr: SocketAddr::new(as_reported(datagram.source.ip()), datagram.source.port()),
            len: datagram.payload.len(),
            stride: datagram.payload.len(),
            ecn: EcnCodepoint::from_bits(datagram.traffic_class),
            dst_ip: Some(as_reported(datagram.destination)),
        };
        if let Some(last) = self.filled.checked_sub(1)
            && continues(&self.metas[last], &meta)
            && let Some(room) = self.buffers[last].get_mut(self.metas[last].len..)
            && let Some(room) = room.get_mut(..meta.len)
        {
            room.copy_from_slice(datagram.payload);
            self.metas[last].len += meta.len;
            return;
        }
        if let Some(peers) = &mut self.peers {
            peers.heard_by_xsk(meta.addr);
        }
        meta.len = copy_truncating(&mut self.buffers[self.filled], datagram.payload);
        self.metas[self.filled] = meta;
        self.filled += 1;
    }
}

fn continues(batch: &RecvMeta, next: &RecvMeta) -> bool {
    (batch.addr, batch.dst_ip, batch.ecn) == (next.addr, next.dst_ip, next.ecn)
        && (1..=batch.stride).contains(&next.len)
        && batch.len.is_multiple_of(batch.stride)
        && batch.len < batch.stride * MAX_SEGMENTS
}
