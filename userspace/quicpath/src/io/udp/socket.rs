//! One kernel socket, driven by system calls or by io_uring.

#[cfg(test)]
mod tests;

use std::{
    io::{self, IoSliceMut},
    mem,
    net::{SocketAddr, UdpSocket},
    os::fd::AsFd,
    sync::{Arc, Once},
    task::{Context, Poll, ready},
};

use rustix::io::Errno;

use super::{
    batch::{SendQueue, Spacing, Train},
    bind::set_quic_options,
    messages::SendMessages,
    reader::Reader,
    reports::{Report, Reports},
    uring::driver::{IdleUring, Uring},
};
use crate::{
    error::{During, Error},
    fallback::announce,
    host::sys,
    io::reactor::{Interest, Reactor, Watch},
    packet::{
        counters::LaneCounters,
        datagram::{Backlog, RecvMeta, Transmit},
    },
};

/// What a receive may take.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Intake {
    Everything,
    /// Only what io_uring has taken from the socket already. Another process reads it now.
    Leftovers,
}

/// A socket that no thread serves yet.
pub(crate) struct IdleSocket {
    pub(crate) udp: Arc<UdpSocket>,
    pub(crate) local_addr: SocketAddr,
    pub(crate) may_fragment: bool,
    uring: Option<IdleUring>,
}

impl IdleSocket {
    /// Sets the options now, so that the datagrams that come before it is opened have them too.
    pub(crate) fn new(udp: UdpSocket, uring: Option<IdleUring>) -> io::Result<Self> {
        Ok(Self {
            local_addr: udp.local_addr()?,
            may_fragment: set_quic_options(&udp)?,
            udp: Arc::new(udp),
            uring,
        })
    }

    pub(crate) fn open(
        self,
        reactor: Arc<dyn Reactor>,
        counters: Arc<LaneCounters>,
    ) -> Result<KernelSocket, Error> {
        let uring = match self.uring {
            Some(idle) => idle.open(&self.udp, reactor.clone(), counters.clone())?,
            None => None,
        };
        let driver = match uring {
            Some(uring) => Driver::Uring(Box::new(uring)),
            None => Driver::Syscalls {
                readable: (reactor.watch(self.udp.clone(), Interest::Readable))
                    .during("watch a UDP socket")?,
                reader: Reader::new(),
                messages: SendMessages::default(),
            },
        };
        Ok(KernelSocket {
            driver,
            duplicate: Arc::new(self.udp.try_clone().during("duplicate a UDP socket")?),
            udp: self.udp,
            writable: None,
            is_full: false,
            filling: SendQueue::default(),
            sending: SendQueue::default(),
            unsettled: Vec::new(),
            reports: Reports::default(),
            reactor,
            counters,
        })
    }
}

enum Driver {
    Syscalls {
        readable: Box<dyn Watch>,
        reader: Reader,
        messages: SendMessages,
    },
    Uring(Box<Uring>),
}

/// To send: [`Self::push`] while it [has room](Self::has_room), then [`Self::flush`]. If that
/// leaves a backlog, [`Self::poll_unblocked`] tells when to flush again.
pub(crate) struct KernelSocket {
    driver: Driver,
    udp: Arc<UdpSocket>,
    /// A duplicate, so that it can be watched for room apart from the driver's own watch.
    duplicate: Arc<UdpSocket>,
    /// Only while the socket is full: a standing watch would cost a wake-up for each packet sent.
    writable: Option<Box<dyn Watch>>,
    is_full: bool,
    filling: SendQueue,
    sending: SendQueue,
    unsettled: Vec<Train>,
    reports: Reports,
    reactor: Arc<dyn Reactor>,
    counters: Arc<LaneCounters>,
}

impl KernelSocket {
    /// Fills some of the buffers, or returns zero and has `cx` woken when it can.
    pub(crate) fn poll_receive(
        &mut self,
        cx: &mut Context<'_>,
        intake: Intake,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
    ) -> io::Result<usize> {
        match (&mut self.driver, intake) {
            (
                Driver::Syscalls {
                    readable, reader, ..
                },
                Intake::Everything,
            ) => reader.poll_receive(cx, self.udp.as_fd(), &mut **readable, buffers, metas),
            (Driver::Syscalls { .. }, Intake::Leftovers) => Ok(0),
            (Driver::Uring(uring), Intake::Everything) => uring.poll_receive(cx, buffers, metas),
            (Driver::Uring(uring), Intake::Leftovers) => uring.poll_leftovers(cx, buffers, metas),
        }
    }

    /// Has the next receive ask the kernel, even if the event loop has seen nothing yet.
    pub(crate) fn expect_datagrams(&mut self) {
        if let Driver::Syscalls { reader, .. } = &mut self.driver {
            reader.has_more = true;
        }
    }

    /// Whether the last receive may have left some.
    pub(crate) fn has_more(&self) -> bool {
        matches!(&self.driver, Driver::Syscalls { reader, .. } if reader.has_more)
    }

    pub(crate) fn receives_by_uring(&self) -> bool {
        matches!(&self.driver, Driver::Uring(uring) if uring.receives())
    }

    pub(crate) fn poll_driver(&mut self) {
        if let Driver::Uring(uring) = &mut self.driver {
            uring.poll_driver(&self.udp);
        }
    }

    /// Makes no system call.
    pub(crate) fn uring_has_work(&mut self) -> bool {
        match &mut self.driver {
            Driver::Uring(uring) => uring.has_work(),
            Driver::Syscalls { .. } => false,
        }
    }

    /// Whether the kernel has refused the last send for lack of room.
    pub(crate) fn is_full(&self) -> bool {
        self.is_full
    }

    pub(crate) fn has_room(&self) -> bool {
        !self.filling.is_full()
    }

    /// Queues datagrams for the next flush. With a mark, [`Self::read_reports`] tells of them.
    pub(crate) fn push(&mut self, transmit: &Transmit<'_>, spacing: Spacing, mark: Option<u64>) {
        self.filling.push(transmit, spacing, mark);
    }

    pub(crate) fn read_reports(&mut self, hear: &mut dyn FnMut(Report<'_>)) {
        self.reports.read(self.udp.as_fd(), hear);
    }

    /// Whether nothing that this socket sent still waits in a qdisc or a driver.
    pub(crate) fn is_drained(&self) -> bool {
        !self.is_full && sys::socket_memory(&self.udp).is_ok_and(|memory| memory.unsent == 0)
    }

    /// Sends what can be sent without waiting.
    pub(crate) fn flush(&mut self) -> Backlog {
        while !self.is_full {
            if !matches!(&self.driver, Driver::Uring(uring) if uring.holds_sends()) {
                if self.sending.is_empty() {
                    mem::swap(&mut self.sending, &mut self.filling);
                }
                if self.sending.is_empty() {
                    return Backlog::Empty;
                }
            }
            match &mut self.driver {
                Driver::Syscalls { messages, .. } => {
                    messages.sendmmsg(self.udp.as_fd(), &mut self.sending)
                }
                Driver::Uring(uring) => {
                    if !(uring.is_usable_from_this_thread() && uring.send(&mut self.sending)) {
                        break;
                    }
                }
            }
            self.counters.tx_socket_batches.add(1);
            self.settle();
        }
        Backlog::Left
    }

    /// Waits until a flush that could not send everything can go on.
    pub(crate) fn poll_unblocked(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if let Driver::Uring(uring) = &mut self.driver
            && !self.is_full
        {
            return uring.poll_sent(cx);
        }
        let writable = match &mut self.writable {
            Some(writable) => writable,
            none => none.insert(
                self.reactor
                    .watch(self.duplicate.clone(), Interest::Writable)?,
            ),
        };
        ready!(writable.poll_event(cx))?;
        (self.writable, self.is_full) = (None, false);
        Poll::Ready(Ok(()))
    }

    /// Blocks briefly for sends that io_uring has in flight, so that one more flush can follow.
    pub(crate) fn await_sends(&mut self) {
        if let Driver::Uring(uring) = &mut self.driver {
            uring.await_sends();
        }
    }

    /// Counts each train's outcome, and keeps the trains that are to be sent again.
    fn settle(&mut self) {
        let counters = &self.counters;
        for train in &self.sending.trains {
            let transmit = self.sending.transmit(train);
            let datagrams = transmit.datagram_count() as u64;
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
                    self.unsettled.extend(train.split());
                }
                Some(Err(Errno::MSGSIZE)) => {
                    (self.reports.failures).extend(train.mark.map(|mark| Report::TooLong { mark }));
                    counters.drop_tx_too_long.add(datagrams);
                }
                Some(Err(errno)) => {
                    (self.reports.failures).extend(train.mark.map(|mark| Report::Refused { mark }));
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
        announce(
            "a route or device refuses GSO, so its datagrams are sent one by one; \
             check that `ethtool -k` shows tx-checksumming on",
        );
    });
}
