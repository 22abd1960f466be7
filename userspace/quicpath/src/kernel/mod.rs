//! A worker's kernel UDP socket: the slow path beside AF_XDP, and the whole datapath without it.

mod batch;
mod bind;
mod control;
mod messages;
mod syscalls;

use std::{
    io::{self, IoSliceMut},
    mem,
    net::UdpSocket,
    sync::{Arc, Once},
    task::{Context, Poll, ready},
};

use quinn::udp::{RecvMeta, Transmit, UdpSocketState};
use rustix::io::Errno;
use tokio::io::{Interest, unix::AsyncFd};

pub(crate) use batch::{MAX_SEGMENTS, datagram_count, segment_size};
pub(crate) use bind::{Listener, check_buffers, raise_buffers};

use crate::{stats::LaneCounters, sys};
use batch::{Batch, Train};
use syscalls::Syscalls;

/// Is offered what the firewall refused, and says whether it will send that some other way.
pub(crate) type Rescue<'a> = &'a mut dyn FnMut(&Transmit<'_>) -> bool;

pub(crate) struct KernelSocket {
    driver: Syscalls,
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
        UdpSocketState::new(socket.into())
    }

    /// Registers with the current tokio runtime.
    pub(crate) fn open(socket: Arc<UdpSocket>, state: UdpSocketState) -> io::Result<Self> {
        Ok(Self {
            duplicate: Arc::new(socket.try_clone()?),
            driver: Syscalls::new(socket, state)?,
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
    ) -> io::Result<usize> {
        self.driver.poll_receive(cx, buffers, metas)
    }

    pub(crate) fn has_room(&self) -> bool {
        !self.filling.is_full()
    }

    /// Queues datagrams for the next flush.
    pub(crate) fn push(&mut self, transmit: &Transmit<'_>) {
        self.filling.push(transmit);
    }

    /// Whether nothing that this socket sent still waits in a qdisc or a driver.
    pub(crate) fn is_drained(&self) -> bool {
        !self.is_full && sys::socket_memory(&self.duplicate).is_ok_and(|memory| memory.unsent == 0)
    }

    /// Sends what can be sent without waiting, and returns whether that was everything.
    pub(crate) fn flush(&mut self, counters: &LaneCounters, rescue: Rescue<'_>) -> bool {
        while !self.is_full {
            if self.sending.is_empty() {
                mem::swap(&mut self.sending, &mut self.filling);
            }
            if self.sending.is_empty() {
                return true;
            }
            counters.tx_socket_calls.add(1);
            self.driver.send(&mut self.sending);
            self.settle(counters, rescue);
        }
        false
    }

    /// Waits until a flush that could not send everything can go on.
    pub(crate) fn poll_unblocked(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let writable = match &mut self.writable {
            Some(writable) => writable,
            none => none.insert(sys::watch(self.duplicate.clone(), Interest::WRITABLE)?),
        };
        drop(ready!(writable.poll_write_ready(cx))?);
        (self.writable, self.is_full) = (None, false);
        Poll::Ready(Ok(()))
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
                }
                None | Some(Err(Errno::AGAIN | Errno::INTR)) => {
                    self.is_full |= train.outcome == Some(Err(Errno::AGAIN));
                    self.unsettled.push(train.retry());
                }
                // Whether GSO works depends on the route, so it is never turned off for good. An
                // MTU probe may also have shorter datagrams behind it, which do fit.
                Some(Err(errno @ (Errno::IO | Errno::INVAL | Errno::MSGSIZE))) if datagrams > 1 => {
                    static ANNOUNCED: Once = Once::new();
                    if errno == Errno::IO {
                        ANNOUNCED.call_once(|| tracing::warn!(
                            "a route or device refuses GSO, so its datagrams are sent one by one; \
                             check that `ethtool -k` shows tx-checksumming on"
                        ));
                    }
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
