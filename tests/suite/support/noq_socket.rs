//! noq's socket traits behind quinn's, so that the same tests drive both front ends.

use std::{
    io::{self, IoSliceMut},
    net::SocketAddr,
    pin::Pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker, ready},
};

use futures_util::task::AtomicWaker;
use quinn::{AsyncUdpSocket, UdpPoller, udp};

/// For one sender at a time.
#[derive(Debug)]
pub(super) struct NoqSocket {
    sender: Mutex<Pin<Box<dyn noq::UdpSender>>>,
    socket: Mutex<Box<dyn noq::AsyncUdpSocket>>,
    room: Arc<Room>,
}

/// Is set only by a wake-up from noq's sender, so a lost one hangs the test.
#[derive(Debug, Default)]
struct Room(AtomicBool, AtomicWaker);

impl Wake for Room {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
        self.1.wake();
    }
}

#[derive(Debug)]
struct Poller(Arc<Room>);

impl UdpPoller for Poller {
    fn poll_writable(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.0.1.register(cx.waker());
        if self.0.0.swap(false, SeqCst) {
            Poll::Ready(Ok(()))
        } else {
            Poll::Pending
        }
    }
}

impl NoqSocket {
    pub(super) fn new(socket: Box<dyn noq::AsyncUdpSocket>) -> Self {
        Self {
            sender: socket.create_sender().into(),
            socket: socket.into(),
            room: Arc::default(),
        }
    }
}

impl AsyncUdpSocket for NoqSocket {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(Poller(self.room.clone()))
    }

    fn try_send(&self, transmit: &udp::Transmit) -> io::Result<()> {
        let transmit = noq::udp::Transmit {
            destination: transmit.destination,
            ecn: transmit
                .ecn
                .and_then(|ecn| noq::udp::EcnCodepoint::from_bits(ecn as u8)),
            contents: transmit.contents,
            segment_size: transmit.segment_size,
            src_ip: transmit.src_ip,
        };
        let (waker, mut sender) = (Waker::from(self.room.clone()), self.sender.lock().unwrap());
        match sender
            .as_mut()
            .poll_send(&transmit, &mut Context::from_waker(&waker))
        {
            Poll::Ready(result) => result,
            Poll::Pending => Err(io::ErrorKind::WouldBlock.into()),
        }
    }

    fn poll_recv(
        &self,
        cx: &mut Context,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [udp::RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let mut theirs = vec![noq::udp::RecvMeta::default(); metas.len()];
        let count = ready!(
            self.socket
                .lock()
                .unwrap()
                .poll_recv(cx, buffers, &mut theirs)
        )?;
        for (meta, theirs) in metas.iter_mut().zip(theirs) {
            *meta = udp::RecvMeta {
                addr: theirs.addr,
                len: theirs.len,
                stride: theirs.stride,
                ecn: theirs
                    .ecn
                    .and_then(|ecn| udp::EcnCodepoint::from_bits(ecn as u8)),
                dst_ip: theirs.dst_ip,
            };
        }
        Poll::Ready(Ok(count))
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.lock().unwrap().local_addr()
    }
}
