//! One lane's sockets: the kernel socket, which is always there, and the AF_XDP rings, which come
//! and go with their NICs. Nothing else can reach them, so a capture sees every packet.

use std::{
    io::{self, IoSliceMut},
    mem,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    task::{Context, Waker},
    time::{Duration, Instant},
};

use super::{
    capture::{Capture, Tap},
    reactor::{Interest, Reactor, Watch},
    udp::{
        batch::Spacing,
        shortcut::Shortcut,
        socket::{IdleSocket, Intake, KernelSocket, Report},
    },
    xsk::{
        drops::RingDrops,
        mailbox::Mailbox,
        rings::{RxRing, TxRing},
    },
};
use crate::{
    error::Error,
    packet::{
        counters::LaneCounters,
        datagram::{Backlog, Ecn, FrameSink, RecvMeta, Sink, Transmit},
        headers::{Headers, NextHop, parse},
    },
};

/// For this long, a spinning worker's timers and other sockets go unnoticed.
const SPIN: Duration = Duration::from_micros(20);

pub(crate) struct Device {
    socket: KernelSocket,
    /// One for each queue that the lane reads.
    rx_rings: Vec<RxRing>,
    /// They take turns at being first, so that a busy one starves no other.
    first_rx_ring: usize,
    /// One for each NIC that it can send on.
    tx_rings: Vec<TxRing>,
    /// They keep their sockets open, so they go when a ring does.
    send_watches: Option<Vec<Box<dyn Watch>>>,
    tap: Option<Tap>,
    local_addr: SocketAddr,
    reactor: Arc<dyn Reactor>,
    counters: Arc<LaneCounters>,
}

impl Device {
    pub(crate) fn open(
        socket: IdleSocket,
        capture: Option<Arc<Capture>>,
        reactor: Arc<dyn Reactor>,
        counters: Arc<LaneCounters>,
    ) -> Result<Self, Error> {
        let local_addr = socket.local_addr;
        Ok(Self {
            socket: socket.open(reactor.clone(), counters.clone())?,
            rx_rings: Vec::new(),
            first_rx_ring: 0,
            tx_rings: Vec::new(),
            send_watches: None,
            tap: capture.map(|capture| Tap {
                capture,
                local_addr,
                counters: counters.clone(),
            }),
            local_addr,
            reactor,
            counters,
        })
    }

    /// Takes the rings in the mailbox in place of those on the same NICs, and has `waker` woken by
    /// later ones. Returns whether there were any.
    pub(crate) fn adopt_rings(
        &mut self,
        mailbox: &Mailbox,
        drops: &RingDrops,
        waker: &Waker,
    ) -> io::Result<bool> {
        let (mut mail, mut lost) = mailbox.take(waker);
        if mail.is_empty() {
            return Ok(false);
        }
        for ring in mail.iter_mut().flat_map(|rings| &mut rings.rx) {
            ring.watch(&*self.reactor)?;
        }
        self.flush_rings();
        self.send_watches = None;
        let is_replaced = |nic| mail.iter().any(|rings| rings.nic == nic);
        let old_rx = Vec::from_iter(self.rx_rings.extract_if(.., |it| is_replaced(it.nic)));
        let old_tx = self.tx_rings.extract_if(.., |it| is_replaced(it.nic));
        lost += old_tx.map(|ring| ring.unsent()).sum::<u64>();
        for rings in mail {
            self.rx_rings.extend(rings.rx);
            self.tx_rings.extend(rings.tx);
        }
        let sockets = self.rx_rings.iter().map(|ring| Arc::downgrade(&ring.fd));
        drops.watch(sockets.collect(), &self.counters);
        lost += old_rx.into_iter().map(RxRing::close).sum::<u64>();
        self.counters.drop_rings_replaced.add(lost);
        Ok(true)
    }

    pub(crate) fn return_rings(&mut self, mailbox: &Mailbox) {
        self.flush_rings();
        self.send_watches = None;
        mailbox.put_back(mem::take(&mut self.rx_rings), mem::take(&mut self.tx_rings));
    }
}

/// The way in.
impl Device {
    /// Gives the sink a batch from each RX ring. Returns whether there was any frame. A ring that
    /// had none has `cx` woken, unless it [awaits the socket](Self::rings_await_socket).
    pub(crate) fn read_rings(
        &mut self,
        cx: &mut Context<'_>,
        sink: &mut impl Sink,
    ) -> io::Result<bool> {
        let mut parser = FrameParser {
            sink,
            maps_ipv4: self.local_addr.is_ipv6(),
            frames: 0,
            bytes: 0,
            tap: self.tap.as_ref(),
            counters: &self.counters,
        };
        self.first_rx_ring = (self.first_rx_ring + 1) % self.rx_rings.len().max(1);
        let (last, first) = self.rx_rings.split_at_mut(self.first_rx_ring);
        for ring in first.iter_mut().chain(last) {
            if parser.room() > 0 {
                ring.poll_receive(cx, &mut parser)?;
            }
        }
        self.counters.rx_xsk.add(parser.frames);
        self.counters.rx_bytes.add(parser.bytes);
        Ok(parser.frames > 0)
    }

    /// Fills some of the buffers from the kernel socket, or returns zero and has `cx` woken.
    pub(crate) fn read_socket(
        &mut self,
        cx: &mut Context<'_>,
        intake: Intake,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
    ) -> io::Result<usize> {
        let filled = self.socket.poll_receive(cx, intake, buffers, metas)?;
        for (buffer, meta) in buffers.iter().zip(&metas[..filled]) {
            self.counters.rx_socket.add(meta.datagram_count());
            self.counters.rx_bytes.add(meta.len as u64);
            if let Some(tap) = &self.tap {
                tap.received(meta, &buffer[..meta.len]);
            }
        }
        Ok(filled)
    }

    pub(crate) fn has_rings(&self) -> bool {
        !self.rx_rings.is_empty()
    }

    pub(crate) fn has_frames(&self) -> bool {
        self.rx_rings.iter().any(RxRing::has_frames)
    }

    /// Whether a ring has stopped at a frame whose flow may have older datagrams in the socket.
    pub(crate) fn rings_await_socket(&self) -> bool {
        self.rx_rings.iter().any(|ring| ring.awaits_socket)
    }

    /// Has the next read of the socket ask the kernel, even if the event loop has seen nothing yet.
    pub(crate) fn expect_datagrams(&mut self) {
        self.socket.expect_datagrams();
    }

    pub(crate) fn resume_rings(&mut self) {
        for ring in &mut self.rx_rings {
            ring.resume();
        }
    }

    /// One spell of busy polling: runs the NIC's driver, and returns whether something arrives soon.
    ///
    /// Reading the rings' indices notices that before epoll does. It takes the median latency to
    /// 0.92× on AF_XDP, and to 0.94× on io_uring.
    pub(crate) fn spin(&mut self) -> bool {
        self.counters.busy_polls.add(1);
        self.socket.poll_driver();
        for ring in &self.rx_rings {
            ring.poll_driver();
        }
        let start = Instant::now();
        while (self.has_rings() || self.socket.receives_by_uring()) && start.elapsed() < SPIN {
            if self.has_frames() || self.socket.uring_has_work() {
                return true;
            }
        }
        false
    }
}

/// Takes the headers off each frame. Its flow has a lease and XDP has chosen the worker, so the
/// datagram needs no further check.
struct FrameParser<'a, S> {
    sink: &'a mut S,
    /// A dual-stack socket reports IPv4 addresses as mapped ones.
    maps_ipv4: bool,
    frames: u64,
    bytes: u64,
    tap: Option<&'a Tap>,
    counters: &'a LaneCounters,
}

impl<S: Sink> FrameSink for FrameParser<'_, S> {
    fn room(&self) -> usize {
        self.sink.room()
    }

    fn push(&mut self, frame: &[u8]) {
        self.frames += 1;
        if let Some(tap) = self.tap {
            tap.frame(frame);
        }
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
            device: 0,
            ecn: Ecn::from_bits(datagram.traffic_class),
            len: datagram.payload.len(),
            stride: datagram.payload.len(),
        };
        self.sink.push(meta, datagram.payload);
    }
}

/// The way out. A datagram that is taken here waits, on a ring or for the socket, only for a flush.
impl Device {
    /// Copies each datagram into a frame of its own, behind its headers. False if the ring has too
    /// few frames for them all.
    pub(crate) fn send_by_ring(
        &mut self,
        ring: usize,
        hop: &NextHop,
        train: &Transmit<'_>,
    ) -> bool {
        let (ring, counters) = (&mut self.tx_rings[ring], &*self.counters);
        let (port, datagrams) = (self.local_addr.port(), train.datagram_count());
        if !ring.reserve(datagrams, counters) {
            return false;
        }
        counters.tx_bytes.add(train.contents.len() as u64);
        let Some(headers) = Headers::new(hop, port, train.destination, Ecn::bits(train.ecn)) else {
            counters.drop_tx_refused.add(datagrams as u64);
            return true;
        };
        let (size, mut rest) = (train.segment_size(), train.contents);
        for _ in 0..datagrams {
            let payload;
            (payload, rest) = rest.split_at(size.min(rest.len()));
            let fits_link = headers.packet_len(payload.len()) <= usize::from(hop.mtu);
            let fill = |frame: &mut [u8]| {
                headers.write(frame, payload);
                if let Some(tap) = &self.tap {
                    tap.frame(frame);
                }
            };
            if fits_link && ring.write(headers.frame_len(payload.len()), fill) {
                counters.tx_ring.add(1);
            } else {
                counters.drop_tx_too_long.add(1);
            }
        }
        true
    }

    /// The socket must have room. With a mark, [`Self::read_reports`] tells what became of the train.
    pub(crate) fn send_by_socket(
        &mut self,
        train: &Transmit<'_>,
        spacing: Spacing,
        mark: Option<u64>,
    ) {
        self.socket.push(train, spacing, mark);
        (self.counters.tx_bytes).add_shared(train.contents.len() as u64);
        if let Some(tap) = &self.tap {
            tap.sent(train);
        }
    }

    /// `None` during a capture, which must see every packet.
    pub(crate) fn shortcut(&self) -> Option<Shortcut> {
        self.socket.shortcut().filter(|_| self.tap.is_none())
    }

    pub(crate) fn flush_rings(&mut self) -> Backlog {
        let backlogs = (self.tx_rings.iter_mut()).map(|ring| ring.flush(&self.counters));
        backlogs.max().unwrap_or(Backlog::Empty)
    }

    pub(crate) fn flush_socket(&mut self) -> Backlog {
        self.socket.flush()
    }

    /// Whether a flush of the socket that left a backlog can go on. If not, `cx` is woken when it can.
    pub(crate) fn poll_socket_unblocked(&mut self, cx: &mut Context<'_>) -> io::Result<bool> {
        Ok(self.socket.poll_unblocked(cx)?.is_ready())
    }

    /// Has `cx` woken when a full ring has room again, where the kernel can tell.
    pub(crate) fn watch_draining(&mut self, cx: &mut Context<'_>, ring: usize) {
        if let Some(ring) = self.tx_rings.get_mut(ring) {
            // The caller's timer does as well, only later.
            let _ = ring.watch_draining(cx, &*self.reactor);
        }
    }

    /// Nobody waits for these watches, so one that cannot be had costs only speed.
    pub(crate) fn watch_sends(&mut self, is_wanted: bool) {
        if is_wanted == self.send_watches.is_some() {
            return;
        }
        self.send_watches = is_wanted.then(|| {
            let rings = self.tx_rings.iter().map(TxRing::duplicate);
            let watch = |fd| self.reactor.watch(Arc::new(fd), Interest::Writable);
            let duplicates = rings.chain([self.socket.duplicate()]);
            duplicates.flat_map(|fd| fd.and_then(watch)).collect()
        });
    }

    pub(crate) fn read_reports(&mut self, hear: impl FnMut(Report<'_>)) {
        self.socket.read_reports(hear);
    }

    /// For questions only: a shared borrow can neither send nor receive.
    pub(crate) fn socket(&self) -> &KernelSocket {
        &self.socket
    }

    /// As [`Self::socket`].
    pub(crate) fn tx_rings(&self) -> &[TxRing] {
        &self.tx_rings
    }
}

impl Drop for Device {
    /// What was taken still leaves, such as a last CONNECTION_CLOSE. That may wait a moment for io_uring.
    fn drop(&mut self) {
        if self.socket.flush() == Backlog::Left {
            self.socket.await_sends();
            self.socket.flush();
        }
        self.flush_rings();
    }
}
