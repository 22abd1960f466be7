//! One kernel socket, driven by system calls or by io_uring.

use std::{
    array,
    io::{self, IoSliceMut},
    mem,
    net::{SocketAddr, UdpSocket},
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, Once},
    task::{Context, Poll, ready},
};

use rustix::io::Errno;

use super::{
    batch::{SendQueue, Spacing, Train},
    bind::{dscp_of, set_quic_options},
    control::{Stage, describe_report},
    messages::{RECEIVE_SLOTS, Reader, ReceiveMessages, SendMessages},
    shortcut::Shortcut,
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

/// Of a reported frame: the headers, and enough of the payload to know it by.
const HEAD_LEN: usize = 128;

/// What a receive may take.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Intake {
    Everything,
    /// Only what io_uring has taken from the socket already. Another process reads it now.
    Leftovers,
}

/// What became of a send that has a mark.
///
/// With `SO_TIMESTAMPING` it comes back on the error queue as a frame: once for each device that it
/// enters, and once more when a driver has it. That takes no privilege. The frame is cut short.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Report<'a> {
    /// It has come to a device's tc filters and qdisc.
    Entered { device: u32, frame: &'a [u8] },
    /// A NIC's driver has it.
    Left { device: u32, frame: &'a [u8] },
    /// It exceeds the MTU.
    TooLong { mark: u64 },
    /// This one is told of sends without a mark too.
    Refused { peer: SocketAddr, mark: Option<u64> },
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
                messages: SendMessages::new(dscp_of(&self.udp)),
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
            failures: Vec::new(),
            report_messages: None,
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
    /// The reports that a send itself gave.
    failures: Vec<Report<'static>>,
    report_messages: Option<ReceiveMessages>,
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

    /// Another descriptor of the socket, for a watch of its own.
    pub(crate) fn duplicate(&self) -> io::Result<OwnedFd> {
        self.udp.as_fd().try_clone_to_owned()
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

    /// Whether the kernel has all that was pushed.
    pub(crate) fn is_empty(&self) -> bool {
        self.filling.is_empty() && self.sending.is_empty()
    }

    pub(crate) fn shortcut(&self) -> Option<Shortcut> {
        matches!(self.driver, Driver::Syscalls { .. })
            .then(|| Shortcut::new(&self.udp, self.counters.clone()))
    }

    /// Queues datagrams for the next flush. With a mark, [`Self::read_reports`] tells of them.
    pub(crate) fn push(&mut self, transmit: &Transmit<'_>, spacing: Spacing, mark: Option<u64>) {
        self.filling.push(transmit, spacing, mark);
    }

    /// If so, [`Self::read_reports`] must follow.
    pub(crate) fn has_failures(&self) -> bool {
        !self.failures.is_empty()
    }

    pub(crate) fn read_reports(&mut self, mut hear: impl FnMut(Report<'_>)) {
        for failure in self.failures.drain(..) {
            hear(failure);
        }
        let messages = self
            .report_messages
            .get_or_insert_with(ReceiveMessages::new);
        let (mut heads, mut stages) = ([[0; HEAD_LEN]; RECEIVE_SLOTS], [None; RECEIVE_SLOTS]);
        loop {
            let mut rows = heads.iter_mut();
            let mut buffers: [_; RECEIVE_SLOTS] =
                array::from_fn(|_| IoSliceMut::new(rows.next().map_or(&mut [], |row| row)));
            let describe = |_: &[u8], control: &[u8], len| describe_report(control).zip(Some(len));
            let flags = libc::MSG_ERRQUEUE;
            let count =
                messages.recvmmsg(self.udp.as_fd(), flags, &mut buffers, &mut stages, describe);
            let count = count.unwrap_or(0);
            for (head, stage) in heads.iter().zip(&stages[..count]) {
                let Some(((stage, device), len)) = *stage else {
                    continue;
                };
                let frame = &head[..len.min(HEAD_LEN)];
                hear(match stage {
                    Stage::Scheduled => Report::Entered { device, frame },
                    Stage::Sent => Report::Left { device, frame },
                });
            }
            if count < RECEIVE_SLOTS {
                return;
            }
        }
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
            self.counters.tx_socket_batches.add_shared(1);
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
                    counters.tx_socket.add_shared(datagrams);
                    counters.tx_socket_trains.add_shared(1);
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
                    self.failures
                        .extend(train.mark.map(|mark| Report::TooLong { mark }));
                    counters.drop_tx_too_long.add(datagrams);
                }
                Some(Err(errno)) => {
                    let (peer, mark) = (transmit.destination, train.mark);
                    self.failures.push(Report::Refused { peer, mark });
                    tracing::debug!("cannot send to {peer}: {errno}");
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

/// Faults that only the socket's owner can provoke, on each driver.
#[cfg(test)]
mod tests {
    use std::time::Duration;

    use quicpath_lab::Host;

    use super::*;
    use crate::io::{
        epoll::Epoll,
        udp::uring::{probe::UringFeatures, ring::UringMode},
    };

    fn copying(mode: UringMode) -> Option<UringFeatures> {
        Some(UringFeatures {
            polls_napi: false,
            mode,
            zero_copy_send: false,
        })
    }

    fn sender(epoll: &Arc<Epoll>, uring: Option<UringFeatures>) -> KernelSocket {
        let udp = UdpSocket::bind("127.0.0.1:0").unwrap();
        let uring = uring.map(|features| IdleUring::new(&udp, features).unwrap());
        let idle = IdleSocket::new(udp, uring).unwrap();
        idle.open(epoll.clone(), Arc::default()).unwrap()
    }

    fn train<'a>(receiver: &UdpSocket, contents: &'a [u8]) -> Transmit<'a> {
        receiver
            .set_read_timeout(Some(Duration::from_secs(30)))
            .unwrap();
        Transmit {
            destination: receiver.local_addr().unwrap(),
            ecn: None,
            contents,
            segment_size: Some(2),
            source: None,
        }
    }

    fn expect_datagrams(receiver: &UdpSocket, contents: &[u8]) {
        for expected in contents.chunks(2) {
            let mut datagram = [0; 100];
            let len = receiver.recv(&mut datagram).unwrap();
            assert_eq!(&datagram[..len], expected);
        }
    }

    fn flush(epoll: &Arc<Epoll>, socket: &mut KernelSocket) {
        while socket.flush() == Backlog::Left {
            epoll.block_on(|cx| socket.poll_unblocked(cx)).unwrap();
        }
    }

    #[test]
    fn a_train_that_gso_refuses_is_sent_again_unsegmented() {
        let (host, epoll) = (Host::new().unwrap(), Epoll::new());
        let _there = host.enter().unwrap();
        for mode in [
            None,
            copying(UringMode::Deferred),
            copying(UringMode::Cooperative),
            copying(UringMode::Polled),
        ] {
            let receiver = UdpSocket::bind("127.0.0.1:0").unwrap();
            let mut socket = sender(&epoll, mode);
            // More than fit the submission queue at once.
            let contents: Vec<u8> = (0..=255).chain([0]).collect();

            // From here on the kernel answers GSO with EINVAL.
            sys::set_option(&socket.udp, libc::SOL_SOCKET, libc::SO_NO_CHECK, [1]).unwrap();
            socket.push(&train(&receiver, &contents), Spacing::NONE, None);
            flush(&epoll, &mut socket);
            expect_datagrams(&receiver, &contents);
            assert_eq!(
                (
                    socket.counters.tx_unsegmented.get(),
                    socket.counters.tx_socket.get()
                ),
                (128, 129),
                "{mode:?}"
            );

            // EIO takes a route through IPsec, so its outcome is planted.
            socket
                .sending
                .push(&train(&receiver, b"abcde"), Spacing::NONE, None);
            socket.sending.trains[0].outcome = Some(Err(Errno::IO));
            socket.settle();
            flush(&epoll, &mut socket);
            expect_datagrams(&receiver, b"abcde");
            assert_eq!(socket.counters.drop_tx_refused.get(), 0);
        }
    }

    #[test]
    fn zero_copy_trains_that_fail_are_each_settled_once() {
        let (host, epoll) = (Host::new().unwrap(), Epoll::new());
        let _there = host.enter().unwrap();
        let receiver = UdpSocket::bind("127.0.0.1:0").unwrap();
        let mut socket = sender(
            &epoll,
            Some(UringFeatures {
                polls_napi: false,
                mode: UringMode::Cooperative,
                zero_copy_send: true,
            }),
        );
        sys::set_option(&socket.udp, libc::SOL_SOCKET, libc::SO_NO_CHECK, [1]).unwrap();
        let trains = Transmit {
            segment_size: Some(1000),
            ..train(&receiver, &[0; 128_000])
        };
        socket.push(&trains, Spacing::NONE, None);
        flush(&epoll, &mut socket);
        assert_eq!(
            (
                socket.counters.tx_unsegmented.get(),
                socket.counters.tx_socket.get()
            ),
            (128, 128)
        );
    }

    #[test]
    fn another_thread_leaves_a_deferred_rings_sends_to_its_owner() {
        let (host, epoll) = (Host::new().unwrap(), Epoll::new());
        let _there = host.enter().unwrap();
        let receiver = UdpSocket::bind("127.0.0.1:0").unwrap();
        let mut socket = sender(&epoll, copying(UringMode::Deferred));
        socket.push(&train(&receiver, b"abcd"), Spacing::NONE, None);
        std::thread::scope(|scope| _ = scope.spawn(|| assert_eq!(socket.flush(), Backlog::Left)));
        flush(&epoll, &mut socket);
        expect_datagrams(&receiver, b"abcd");
    }
}
