//! A worker's kernel UDP socket: the slow path beside AF_XDP, and the whole datapath without it.

mod batch;
mod bind;
mod control;
mod messages;
mod syscalls;
#[cfg(test)]
mod tests;
mod uring;

use std::{
    io::{self, IoSliceMut},
    mem,
    net::UdpSocket,
    sync::{Arc, Once},
    task::{Context, Poll, ready},
};

use quinn::udp::{RecvMeta, Transmit, UdpSocketState};
use rustix::{io::Errno, net::sockopt};
use tokio::io::{Interest, unix::AsyncFd};

pub(crate) use batch::{MAX_SEGMENTS, Spacing, TRAIN_SPAN, datagram_count, segment_size};
pub(crate) use bind::{Listener, check_buffers, raise_buffers};
pub(crate) use uring::{Features, IdleRing, Mode};

use crate::{stats::LaneCounters, sys};
use batch::{Batch, Train};
use syscalls::Syscalls;
use uring::Uring;

/// Is offered what the firewall refused, and says whether it will send that some other way.
pub(crate) type Rescue<'a> = &'a mut dyn FnMut(&Transmit<'_>) -> bool;

enum Driver {
    Syscalls(Syscalls),
    Uring(Box<Uring>),
}

pub(crate) struct KernelSocket {
    driver: Driver,
    /// A ring holds the socket by itself, but the counters are read through this.
    _socket: Arc<UdpSocket>,
    /// A duplicate, so that it can be watched for room apart from the driver's own watch.
    duplicate: Arc<UdpSocket>,
    /// Only while the socket is full: a standing watch would cost a wake-up for each packet sent.
    writable: Option<AsyncFd<Arc<UdpSocket>>>,
    is_full: bool,
    filling: Batch,
    sending: Batch,
    unsettled: Vec<Train>,
}

impl KernelSocket {
    /// Turns on GRO, ECN and destination addresses, before any datagram can come without them.
    pub(crate) fn prepare(socket: &UdpSocket) -> io::Result<UdpSocketState> {
        // Without it, IPv6 cannot answer from an address that only a `local` route makes the host's.
        if socket.local_addr()?.is_ipv6() {
            sockopt::set_ipv6_freebind(socket, true)?;
        }
        UdpSocketState::new(socket.into())
    }

    /// Registers with the current tokio runtime.
    pub(crate) fn open(
        socket: Arc<UdpSocket>,
        state: UdpSocketState,
        ring: Option<IdleRing>,
    ) -> io::Result<Self> {
        Ok(Self {
            duplicate: Arc::new(socket.try_clone()?),
            driver: match ring {
                Some(ring) => Driver::Uring(Box::new(Uring::open(ring, &socket, state)?)),
                None => Driver::Syscalls(Syscalls::new(socket.clone(), state)?),
            },
            _socket: socket,
            writable: None,
            is_full: false,
            filling: Batch::default(),
            sending: Batch::default(),
            unsettled: Vec::new(),
        })
    }

    /// Fills some of the buffers, or returns zero and has `cx` woken when it can.
    pub(crate) fn poll_receive(
        &mut self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
        counters: &LaneCounters,
    ) -> io::Result<usize> {
        match &mut self.driver {
            Driver::Syscalls(driver) => driver.poll_receive(cx, buffers, metas),
            Driver::Uring(driver) => driver.poll_receive(cx, buffers, metas, counters),
        }
    }

    /// Takes nothing more from the socket, and passes on what a ring has taken already.
    pub(crate) fn poll_leftovers(
        &mut self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
        counters: &LaneCounters,
    ) -> io::Result<usize> {
        match &mut self.driver {
            Driver::Syscalls(_) => Ok(0),
            Driver::Uring(driver) => driver.poll_leftovers(cx, buffers, metas, counters),
        }
    }

    pub(crate) fn has_ring(&self) -> bool {
        matches!(self.driver, Driver::Uring(_))
    }

    /// Makes no system call.
    pub(crate) fn ring_has_work(&mut self) -> bool {
        match &mut self.driver {
            Driver::Uring(driver) => driver.has_work(),
            Driver::Syscalls(_) => false,
        }
    }

    pub(crate) fn has_room(&self) -> bool {
        !self.filling.is_full()
    }

    /// Queues datagrams for the next flush.
    pub(crate) fn push(&mut self, transmit: &Transmit<'_>, spacing: Spacing) {
        self.filling.push(transmit, spacing);
    }

    /// Whether nothing that this socket sent still waits in a qdisc or a driver.
    pub(crate) fn is_drained(&self) -> bool {
        !self.is_full && sys::socket_memory(&self.duplicate).is_ok_and(|memory| memory.unsent == 0)
    }

    /// Sends what can be sent without waiting, and returns whether that was everything.
    pub(crate) fn flush(&mut self, counters: &LaneCounters, rescue: Rescue<'_>) -> bool {
        while !self.is_full {
            if !matches!(&self.driver, Driver::Uring(driver) if driver.holds_batch()) {
                if self.sending.is_empty() {
                    mem::swap(&mut self.sending, &mut self.filling);
                }
                if self.sending.is_empty() {
                    return true;
                }
            }
            match &mut self.driver {
                Driver::Syscalls(driver) => driver.send(&mut self.sending),
                Driver::Uring(driver) => {
                    if !(driver.is_usable_from_this_thread()
                        && driver.send(&mut self.sending, counters))
                    {
                        break;
                    }
                }
            }
            counters.tx_socket_batches.add(1);
            self.settle(counters, rescue);
        }
        false
    }

    /// Waits until a flush that could not send everything can go on.
    pub(crate) fn poll_unblocked(
        &mut self,
        cx: &mut Context<'_>,
        counters: &LaneCounters,
    ) -> Poll<io::Result<()>> {
        if let (Driver::Uring(driver), false) = (&mut self.driver, self.is_full) {
            return driver.poll_sent(cx, counters);
        }
        let writable = match &mut self.writable {
            Some(writable) => writable,
            none => none.insert(sys::watch(self.duplicate.clone(), Interest::WRITABLE)?),
        };
        drop(ready!(writable.poll_write_ready(cx))?);
        (self.writable, self.is_full) = (None, false);
        Poll::Ready(Ok(()))
    }

    /// Blocks briefly for sends that a ring has in flight, so that one more flush can follow.
    pub(crate) fn await_sends(&mut self) {
        if let Driver::Uring(driver) = &mut self.driver {
            driver.await_sends();
        }
    }

    /// Counts each train's outcome, and keeps the trains that are to be sent again.
    fn settle(&mut self, counters: &LaneCounters, rescue: Rescue<'_>) {
        for train in &self.sending.trains {
            let transmit = self.sending.transmit(train);
            let datagrams = datagram_count(&transmit) as u64;
            match train.outcome {
                Some(Ok(())) => {
                    counters.tx_socket.add(datagrams);
                    counters.tx_socket_trains.add(1);
                    if train.was_refused_whole {
                        announce_refused_gso();
                    }
                }
                None | Some(Err(Errno::AGAIN | Errno::INTR | Errno::CANCELED)) => {
                    self.is_full |= train.outcome == Some(Err(Errno::AGAIN));
                    self.unsettled.push(train.retry());
                }
                // Whether GSO works depends on the route, so it is never turned off for good. An
                // MTU probe may also have shorter datagrams behind it, which do fit.
                Some(Err(Errno::IO | Errno::INVAL | Errno::MSGSIZE)) if datagrams > 1 => {
                    counters.tx_unsegmented.add(datagrams);
                    self.unsettled.extend(train.uncouple());
                }
                Some(Err(Errno::PERM)) if rescue(&transmit) => counters.tx_rescued.add(datagrams),
                Some(Err(Errno::MSGSIZE)) => counters.drop_tx_too_long.add(datagrams),
                Some(Err(errno)) => {
                    tracing::debug!("cannot send to {}: {errno}", transmit.destination);
                    counters.drop_tx_refused.add(datagrams);
                }
            }
        }
        self.sending.keep(&mut self.unsettled);
    }
}

/// Only a datagram that gets through alone shows that GSO was the reason for its train's refusal.
#[cold]
fn announce_refused_gso() {
    static ANNOUNCED: Once = Once::new();
    ANNOUNCED.call_once(|| {
        tracing::warn!(
            "a route or device refuses GSO, so its datagrams are sent one by one; \
             check that `ethtool -k` shows tx-checksumming on"
        );
    });
}

/// As a socket does with a datagram that is longer than the buffer.
pub(crate) fn copy_truncating(buffer: &mut [u8], bytes: &[u8]) -> usize {
    let len = bytes.len().min(buffer.len());
    buffer[..len].copy_from_slice(&bytes[..len]);
    len
}
