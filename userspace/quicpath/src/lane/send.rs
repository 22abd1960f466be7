//! The send path: queue, then flush.

use std::{
    io,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use quinn::udp::Transmit;
use rustix::time::{ClockId, clock_gettime};

use super::{
    Lane,
    backpressure::Refusal,
    peers::{Reason, Way},
    ring_sender::RingSender,
};
use crate::{
    kernel::{Spacing, datagram_count, segment_size},
    route::NoHop,
    wire::NextHop,
};

/// What the flush task is to wait for next.
pub(super) enum Flushed {
    /// A send, or room in the kernel socket. Both wake it.
    Waiting,
    /// Time: nothing signals that a ring has drained or that frames have completed.
    Stalled,
}

impl Lane {
    /// Queues all of the datagrams, or none.
    pub(super) fn send(&mut self, transmit: &Transmit<'_>) -> Result<(), Refusal> {
        let (peer, datagrams) = (transmit.destination, datagram_count(transmit));
        let spacing = self.pacer.plan(peer, monotonic_time).map_err(|wait| {
            self.counters.tx_over_rate.add(1);
            Refusal::OverRate(wait)
        })?;
        if self.pacer.starts_new_burst(peer, datagrams) {
            self.flush_socket();
            self.flush_ring();
        }
        let is_queued = match self.choose(transmit) {
            Way::Ring(hop) => self.push_to_ring(transmit, &hop),
            Way::Socket(reason) => self.push_to_socket(transmit, spacing, reason),
        };
        // A refusal wakes the task too, because only that releases the connection.
        if self.gather.add(datagrams) {
            self.flush_task.wake_by_ref();
        }
        if !is_queued {
            self.counters.tx_blocked.add(1);
            return Err(Refusal::Full);
        }
        self.pacer.charge(peer, spacing, transmit.contents.len());
        Ok(())
    }

    fn choose(&mut self, transmit: &Transmit<'_>) -> Way {
        let Some(ring) = &mut self.ring else {
            return Way::Socket(Reason::Peer);
        };
        let (way, has_changed) = ring.choose(transmit, Instant::now(), || self.socket.is_drained());
        // What is queued the other way leaves first, to keep the peer's packets in order.
        match way {
            Way::Socket(_) if has_changed => _ = ring.flush(&self.counters),
            Way::Ring(_) if has_changed => _ = self.flush_socket(),
            _ => {}
        }
        way
    }

    fn push_to_ring(&mut self, transmit: &Transmit<'_>, hop: &NextHop) -> bool {
        let is_queued =
            (self.ring.as_mut()).is_some_and(|ring| ring.push(hop, transmit, &self.counters));
        self.parked.ring_refused |= !is_queued;
        is_queued
    }

    fn push_to_socket(
        &mut self,
        transmit: &Transmit<'_>,
        spacing: Spacing,
        reason: Reason,
    ) -> bool {
        if !self.socket.has_room() {
            self.parked.socket_refused = true;
            return false;
        }
        self.socket.push(transmit, spacing);
        if let Some(capture) = &self.capture {
            let source = transmit.src_ip.unwrap_or(self.local_addr.ip());
            let path = [
                (source, self.local_addr.port()).into(),
                transmit.destination,
            ];
            let payloads = transmit.contents.chunks(segment_size(transmit).max(1));
            capture.datagrams(path, transmit.ecn, payloads, &self.counters);
        }
        if self.wiring.is_some() {
            let counter = match reason {
                Reason::Peer => &self.counters.off_ring_peer,
                Reason::NoHop(NoHop::Unresolved) => &self.counters.off_ring_no_next_hop,
                Reason::NoHop(NoHop::OtherRoute) => &self.counters.off_ring_other_route,
                Reason::Trains => &self.counters.off_ring_trains,
            };
            counter.add(datagram_count(transmit) as u64);
        }
        if !self.socket.has_room() {
            self.flush_socket();
        }
        true
    }

    /// Both return whether nothing is left to send that way.
    pub(super) fn flush_socket(&mut self) -> bool {
        let ring = &mut self.ring;
        let mut rescue =
            |refused: &Transmit<'_>| ring.as_mut().is_some_and(|ring| ring.rescue(refused));
        let is_done = self.socket.flush(&self.counters, &mut rescue);
        if let Some(ring) = ring.as_mut().filter(|ring| ring.has_rescued()) {
            ring.flush(&self.counters);
        }
        is_done
    }

    pub(super) fn flush_ring(&mut self) -> bool {
        (self.ring.as_mut()).is_none_or(|ring| ring.flush(&self.counters))
    }

    /// One turn of the flush task.
    pub(super) fn poll_flush(&mut self, cx: &mut Context<'_>) -> io::Result<Flushed> {
        if !self.flush_task.will_wake(cx.waker()) || self.has_mail() {
            self.flush_task.clone_from(cx.waker());
            self.rewire()?;
        }
        if self.gather.wants_more(Instant::now) {
            // To the back of the run queue. tokio's `yield_now` would also cost an epoll call.
            cx.waker().wake_by_ref();
            return Ok(Flushed::Waiting);
        }
        self.pacer.flushed();
        while !self.flush_socket() {
            match self.socket.poll_unblocked(cx, &self.counters) {
                Poll::Ready(result) => result?,
                Poll::Pending => break,
            }
        }
        let ring_is_done = self.flush_ring();
        let ring_has_room = self.ring.as_mut().is_none_or(RingSender::is_worth_retrying);
        self.parked.review(ring_has_room, self.socket.has_room());
        Ok(match ring_is_done && !self.parked.ring_refused {
            true => Flushed::Waiting,
            false => Flushed::Stalled,
        })
    }
}

/// The clock of `SO_TXTIME`, which an `Instant` does not reveal.
fn monotonic_time() -> Duration {
    clock_gettime(ClockId::Monotonic)
        .try_into()
        .unwrap_or_default()
}
