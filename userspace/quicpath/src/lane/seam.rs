//! The interface between the datapath and a QUIC stack.

use std::{
    any::Any,
    io,
    sync::Arc,
    task::{Context, Waker},
    time::Instant,
};

use super::{
    capture::Captured,
    parts::{FastPathParts, LaneParts},
    receiver::Receiver,
    sender::{Flushed, Refusal, Reservation, Sender},
    sink::Sink,
};
use crate::{
    bpf::steering::Steering,
    error::{During, Error},
    io::{
        device::{Device, Sockets},
        reactor::Reactor,
    },
    packet::{counters::LaneCounters, datagram::SendRequest},
};

/// One turn of whoever drives a lane:
///
/// 1. [`Self::receive`] datagrams into a sink, and give them to the stack.
/// 2. For each train (one GSO batch) that the stack has, [`Self::reserve`] room and commit the
///    train to it. Keep a train that is refused.
/// 3. [`Self::flush`]. If that has unblocked the lane, try the refused trains again.
/// 4. If the sink got nothing, sleep until a waker is woken or the time that the flush named.
///
/// None of these calls waits, and all their decisions go by the caller's time. Receiving and
/// flushing may use the same waker or one each. Dropping the lane sends what it can of what was
/// committed, and may wait a moment for io_uring.
pub(crate) struct Lane {
    device: Box<dyn Device>,
    receiver: Receiver,
    sender: Sender,
    fast_path: Option<FastPathParts>,
    /// The waker of the last flush, which is woken when new rings have come.
    flusher: Waker,
    reactor: Arc<dyn Reactor>,
    counters: Arc<LaneCounters>,
    /// The programs stay attached until the last lane is gone.
    _steering: Option<Arc<Steering>>,
    _companion: Option<Arc<dyn Any + Send + Sync>>,
}

impl Lane {
    /// On a single-threaded reactor, the lane belongs to the calling thread from here on.
    pub(crate) fn open(
        parts: LaneParts,
        reactor: Arc<dyn Reactor>,
        now: Instant,
    ) -> Result<Self, Error> {
        let (local_addr, counters) = (parts.socket.local_addr, parts.counters);
        let udp = parts.socket.open(reactor.clone(), counters.clone())?;
        let sockets = Sockets {
            udp,
            rx_rings: Vec::new(),
            tx_rings: Vec::new(),
        };
        let host = parts.fast_path.as_ref().map(|xdp| xdp.host.clone());
        let mut lane = Self {
            device: match parts.capture {
                Some(capture) => Box::new(Captured::new(
                    sockets,
                    capture,
                    local_addr,
                    counters.clone(),
                )),
                None => Box::new(sockets),
            },
            receiver: Receiver::new(
                local_addr,
                parts.admission,
                parts.progress,
                host,
                counters.clone(),
            ),
            sender: Sender::new(
                local_addr,
                parts.pacing,
                parts.fast_path.as_ref(),
                counters.clone(),
                now,
            ),
            fast_path: parts.fast_path,
            flusher: Waker::noop().clone(),
            reactor,
            counters,
            _steering: parts.steering,
            _companion: parts.companion,
        };
        lane.adopt_new_rings().during("watch an AF_XDP socket")?;
        Ok(lane)
    }

    /// Gives the sink what has arrived, as far as it has room. If it has room and gets nothing, `cx`
    /// is woken when there may be more.
    pub(crate) fn receive(
        &mut self,
        cx: &mut Context<'_>,
        now: Instant,
        sink: &mut impl Sink,
    ) -> io::Result<()> {
        (self.receiver).receive(cx, now, &mut *self.device, self.sender.flows(), sink)
    }

    /// Checks the peer's rate, and finds room for one train.
    ///
    /// Ask for what you expect to commit: the request decides between the TX ring and the
    /// kernel socket, and counts towards the peer's burst. Flush after a refusal too, since only a
    /// flush makes room.
    pub(crate) fn reserve(
        &mut self,
        now: Instant,
        request: SendRequest,
    ) -> Result<Reservation<'_>, Refusal> {
        (self.sender).reserve(now, &mut *self.device, request)
    }

    /// Sends what was committed, and says when to flush again. `cx` is woken if that is needed
    /// sooner: the socket has room again, or the lane has been sent new rings.
    pub(crate) fn flush(&mut self, cx: &mut Context<'_>, now: Instant) -> io::Result<Flushed> {
        let has_mail = (self.fast_path.as_ref()).is_some_and(|xdp| xdp.mailbox.has_mail());
        if has_mail || !self.flusher.will_wake(cx.waker()) {
            self.flusher.clone_from(cx.waker());
            self.adopt_new_rings()?;
        }
        self.sender
            .flush(cx, now, &mut *self.device, &*self.reactor)
    }

    /// Whether a send was refused for lack of room, and no flush has made room since.
    pub(crate) fn is_blocked(&self) -> bool {
        self.sender.is_blocked()
    }

    /// For busy polling: runs the NIC's driver once, and lends out the sockets to be spun on.
    pub(crate) fn busy_poll(&mut self) -> &mut Sockets {
        self.counters.busy_polls.add(1);
        let sockets = self.device.sockets();
        sockets.poll_drivers();
        sockets
    }

    /// Wakes whoever called [`Self::receive`] last.
    pub(crate) fn wake_receiver(&self) {
        self.receiver.wake();
    }

    /// Takes the rings in the mailbox, if there are any, in place of those that the lane has on
    /// the same NICs.
    fn adopt_new_rings(&mut self) -> io::Result<()> {
        let Some(xdp) = &self.fast_path else {
            return Ok(());
        };
        let (mail, mut lost) = xdp.mailbox.take(&self.flusher);
        if mail.is_empty() {
            return Ok(());
        }
        self.sender.flush_rings(&mut *self.device);
        let sockets = self.device.sockets();
        let is_replaced = |nic| mail.iter().any(|rings| rings.nic == nic);
        let old_rx = Vec::from_iter(sockets.rx_rings.extract_if(.., |it| is_replaced(it.rx.nic)));
        let old_tx = Vec::from_iter(sockets.tx_rings.extract_if(.., |it| is_replaced(it.nic)));
        let mut new_rx = Vec::new();
        for rings in mail {
            new_rx.extend(rings.rx);
            sockets.tx_rings.extend(rings.tx);
        }
        let all_rx = sockets.rx_rings.iter().map(|ring| &ring.rx).chain(&new_rx);
        (xdp.drops).watch(
            all_rx.map(|ring| Arc::downgrade(&ring.fd)).collect(),
            &self.counters,
        );
        lost += old_rx.into_iter().map(|ring| ring.rx.close()).sum::<u64>();
        lost += old_tx
            .into_iter()
            .map(|mut ring| ring.unsent())
            .sum::<u64>();
        self.counters.drop_rings_replaced.add(lost);
        let watched = new_rx.into_iter().try_for_each(|ring| {
            (ring.watch(&*self.reactor)).map(|ring| sockets.rx_rings.push(ring))
        });
        self.sender.rings_changed(sockets);
        watched?;
        self.wake_receiver();
        Ok(())
    }
}

impl Drop for Lane {
    /// What a socket has accepted still leaves, such as a last CONNECTION_CLOSE.
    fn drop(&mut self) {
        self.sender.flush_finally(&mut *self.device);
    }
}
