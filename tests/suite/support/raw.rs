//! Plain datagrams through quinn's socket trait, on quicpath or on a kernel socket.

use std::{
    collections::VecDeque,
    future::poll_fn,
    io::{ErrorKind, IoSliceMut},
    iter::zip,
    net::{IpAddr, SocketAddr, UdpSocket},
    sync::Arc,
    task::Poll,
};

use quicpath::{Backend, Builder, Monitor, Socket, Stats};
use quicpath_lab::{Host, Lab};
use quinn::{
    AsyncUdpSocket, Runtime, TokioRuntime,
    udp::{BATCH_SIZE, EcnCodepoint, RecvMeta, Transmit},
};
use tokio::task::JoinHandle;

use super::{V4, eventually, noq_socket::NoqSocket, soon, total};

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Datagram {
    /// The source of a received datagram, and the destination of one to send.
    pub(crate) peer: SocketAddr,
    pub(crate) local: Option<IpAddr>,
    pub(crate) ecn: Option<EcnCodepoint>,
    pub(crate) payload: Vec<u8>,
}

impl Datagram {
    pub(crate) fn to(peer: SocketAddr, payload: impl Into<Vec<u8>>) -> Self {
        Self {
            peer,
            local: None,
            ecn: None,
            payload: payload.into(),
        }
    }

    pub(crate) fn reply(&self, payload: impl Into<Vec<u8>>) -> Self {
        Self {
            payload: payload.into(),
            ..self.clone()
        }
    }
}

/// 100 bytes with a short header. They differ from others at both ends, as a QUIC packet does.
pub(crate) fn numbered(number: u64) -> Vec<u8> {
    let number = number.to_be_bytes();
    [&[0x40; 14][..], &number, &[0; 70], &number].concat()
}

impl Drop for Raw {
    /// The counters tell where the datagrams of a failed test went.
    fn drop(&mut self) {
        if std::thread::panicking()
            && let Some(Ok(stats)) = self.monitor.as_ref().map(Monitor::stats)
        {
            for counters in [stats.steering]
                .iter()
                .chain(&stats.workers)
                .chain(&stats.queues)
            {
                eprintln!(
                    "{:?}",
                    Vec::from_iter(counters.iter().filter(|&(_, count)| count > 0))
                );
            }
        }
    }
}

/// One end of an exchange of plain datagrams: a kernel socket, or the sockets of quicpath's workers.
pub(crate) struct Raw {
    /// The worker's that received last, which is the one that sends.
    pub(crate) socket: Arc<dyn AsyncUdpSocket>,
    workers: Vec<Arc<dyn AsyncUdpSocket>>,
    pub(crate) monitor: Option<Monitor>,
    /// As many buffers as quinn reads with.
    storage: Vec<u8>,
    received: VecDeque<Datagram>,
}

impl Raw {
    pub(crate) fn plain(host: &Host, address: &str) -> Self {
        let _there = host.enter().unwrap();
        let socket = UdpSocket::bind(address).unwrap();
        rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket, 16 << 20).unwrap();
        Self::over(vec![TokioRuntime.wrap_udp_socket(socket).unwrap()], None)
    }

    pub(crate) fn quicpath(host: &Host, builder: Builder) -> Self {
        Self::with_workers(host, builder, 1)
    }

    /// A server and a client that have [met](Self::meet) over IPv4, and a datagram to reply to.
    pub(crate) async fn pair(lab: &Lab, builder: Builder) -> (Self, Self, Datagram) {
        let mut server = Self::quicpath(&lab.server, builder);
        let mut client = Self::plain(&lab.client, "0.0.0.0:0");
        let hello = server.meet(&mut client, V4).await;
        (server, client, hello)
    }

    pub(crate) fn with_workers(host: &Host, builder: Builder, workers: usize) -> Self {
        Self::opened_by(host, builder, workers, |socket| socket.open().unwrap().0)
    }

    pub(crate) fn through_noq(host: &Host, builder: Builder, workers: usize) -> Self {
        let open = |socket: Socket| Arc::new(NoqSocket::new(socket.open_noq().unwrap().0)) as _;
        Self::opened_by(host, builder, workers, open)
    }

    fn opened_by(
        host: &Host,
        builder: Builder,
        workers: usize,
        open: fn(Socket) -> Arc<dyn AsyncUdpSocket>,
    ) -> Self {
        let _there = host.enter().unwrap();
        let datapath = builder.workers(workers).junk_rate(None).bind().unwrap();
        let monitor = datapath.monitor();
        let sockets = datapath.into_sockets().unwrap().into_iter();
        Self::over(sockets.map(open).collect(), Some(monitor))
    }

    fn over(workers: Vec<Arc<dyn AsyncUdpSocket>>, monitor: Option<Monitor>) -> Self {
        Self {
            socket: workers[0].clone(),
            workers,
            monitor,
            storage: vec![0; BATCH_SIZE << 16],
            received: VecDeque::new(),
        }
    }

    pub(crate) fn count(&self, name: &str) -> u64 {
        total(self.monitor.as_ref().unwrap(), name)
    }

    pub(crate) fn stats(&self) -> Stats {
        self.monitor.as_ref().unwrap().stats().unwrap()
    }

    pub(crate) async fn await_count(&self, name: &str, count: u64) {
        eventually(name, || self.count(name) >= count).await;
        assert_eq!(self.count(name), count, "{name}");
    }

    pub(crate) async fn send(&self, datagram: &Datagram) {
        self.send_train(datagram, None).await;
    }

    /// Waits only if the socket is full, as quinn does.
    pub(crate) async fn send_train(&self, datagram: &Datagram, segment_size: Option<usize>) {
        let transmit = Transmit {
            destination: datagram.peer,
            ecn: datagram.ecn,
            contents: &datagram.payload,
            segment_size,
            src_ip: datagram.local,
        };
        let mut poller = self.socket.clone().create_io_poller();
        while let Err(error) = self.socket.try_send(&transmit) {
            assert_eq!(error.kind(), ErrorKind::WouldBlock);
            soon(poll_fn(|cx| poller.as_mut().poll_writable(cx)))
                .await
                .unwrap();
        }
    }

    pub(crate) async fn receive(&mut self) -> Datagram {
        while self.received.is_empty() {
            let mut metas = [RecvMeta::default(); BATCH_SIZE];
            let mut buffers: Vec<_> = self
                .storage
                .chunks_mut(1 << 16)
                .map(IoSliceMut::new)
                .collect();
            let count = soon(poll_fn(|cx| {
                for worker in &self.workers {
                    if let Poll::Ready(count) = worker.poll_recv(cx, &mut buffers, &mut metas) {
                        self.socket = worker.clone();
                        return Poll::Ready(count);
                    }
                }
                Poll::Pending
            }))
            .await
            .unwrap();
            for (meta, buffer) in metas.iter().zip(&buffers).take(count) {
                let payloads = buffer[..meta.len].chunks(meta.stride.max(1));
                let empty = (meta.len == 0).then_some(&[][..]);
                self.received
                    .extend(payloads.chain(empty).map(|payload| Datagram {
                        peer: meta.addr,
                        local: meta.dst_ip,
                        ecn: meta.ecn,
                        payload: payload.into(),
                    }));
            }
        }
        self.received.pop_front().unwrap()
    }

    /// Exchanges datagrams until the flow has its leases both ways, or once without AF_XDP. Returns
    /// one from the client, to reply to.
    pub(crate) async fn meet(&mut self, client: &mut Self, address: SocketAddr) -> Datagram {
        self.meet_as(0x40, client, address).await
    }

    /// The first byte of the connection ID picks the worker.
    pub(crate) async fn meet_as(
        &mut self,
        id: u8,
        client: &mut Self,
        address: SocketAddr,
    ) -> Datagram {
        let mut hello = [0x40; 30];
        hello[1] = id;
        if self.monitor.is_none() || self.stats().backend != Backend::Xdp {
            return self.echo(client, address, hello).await;
        }
        let on_rings = |raw: &Self| ["rx_xsk", "tx_ring"].map(|name| raw.count(name));
        soon(async {
            loop {
                // Observed packets are told apart by their first 32 and their last 8 bytes.
                let unique = [&hello[..22], &fastrand::u64(..).to_be_bytes()].concat();
                let before = on_rings(self);
                let request = self.echo(client, address, unique).await;
                if zip(on_rings(self), before).all(|(now, before)| now > before) {
                    return request.reply(hello);
                }
                // No pause, since a lease allows only a multiple of the rate that earned it.
                tokio::task::yield_now().await;
            }
        })
        .await
    }

    async fn echo(
        &mut self,
        client: &mut Self,
        address: SocketAddr,
        payload: impl Into<Vec<u8>>,
    ) -> Datagram {
        client.send(&Datagram::to(address, payload)).await;
        let request = self.receive().await;
        self.send(&request).await;
        client.receive().await;
        request
    }
}

/// A middlebox that tampers with what one client sends.
pub(crate) struct Relay {
    /// What the client dials, on the relay's own host.
    pub(crate) address: SocketAddr,
    task: JoinHandle<()>,
}

impl Relay {
    /// For each of the client's datagrams, `tamper` returns the trains to send instead. The
    /// datagrams of a train are of one size, and leave as one GSO batch.
    pub(crate) fn new(
        host: &Host,
        server: SocketAddr,
        mut tamper: impl FnMut(Vec<u8>) -> Vec<Vec<Vec<u8>>> + Send + 'static,
    ) -> Self {
        let (mut front, mut back) = (
            Raw::plain(host, "127.0.0.1:0"),
            Raw::plain(host, "0.0.0.0:0"),
        );
        let address = front.socket.local_addr().unwrap();
        let task = tokio::spawn(async move {
            let mut client = address;
            loop {
                tokio::select! {
                    request = front.receive() => {
                        client = request.peer;
                        for train in tamper(request.payload) {
                            let size = (train.len() > 1).then(|| train[0].len());
                            back.send_train(&Datagram::to(server, train.concat()), size).await;
                        }
                    }
                    reply = back.receive() => front.send(&Datagram::to(client, reply.payload)).await,
                }
            }
        });
        Self { address, task }
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.task.abort();
    }
}
