//! Finds a firewall before a trial begins, while its token can still be used again.
//!
//! The server names its UDP ports, and echoes on them. In each round the client sends a datagram to
//! every port that it has not heard, and then tells over TCP whether it has heard them all, which the
//! server acknowledges. So a server that is only slow is not taken for a firewall.

use std::{io, net::SocketAddr, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use futures_util::future::select_all;
use quicpath_app::measure::stock;
use tokio::{
    net::{TcpStream, UdpSocket},
    time::timeout,
};

use super::{
    contender::cannot_listen,
    protocol::{self, PATIENCE, Reply, in_time, with_port},
};

/// For stock quinn, the mode being tried, and the check of the host's own traffic.
pub(super) const UDP_PORTS: u16 = 3;
const ROUNDS: usize = 15;
const ROUND_TIME: Duration = Duration::from_millis(200);

type Each<T> = [T; UDP_PORTS as usize];

/// What a firewall must let in, for a server on this TCP port.
pub(super) fn needed(port: u16) -> String {
    let last = port.saturating_add(UDP_PORTS - 1);
    format!("TCP port {port} and UDP ports {port} to {last}")
}

/// The server's side. Returns when the client has reached every port.
pub(super) async fn offer(stream: &mut TcpStream, addresses: Each<SocketAddr>) -> Result<()> {
    let peer = protocol::canonical(stream.peer_addr()?).ip();
    let open = |address| -> Result<_> {
        let socket = stock::listen(address, Some(peer)).map_err(cannot_listen(address))?;
        Ok((socket.local_addr()?.port(), UdpSocket::try_from(socket)?))
    };
    let (ports, sockets): (Vec<_>, Vec<_>) = match addresses.into_iter().map(open).collect() {
        Ok(opened) => opened,
        Err(error) => {
            protocol::send_reply(stream, Err::<(), _>(anyhow!("{error:#}"))).await?;
            return Err(error);
        }
    };
    let rounds = async {
        protocol::send_reply(stream, Ok(&ports)).await?;
        while !protocol::receive::<bool>(stream).await? {
            protocol::send(stream, &()).await?;
        }
        Ok(())
    };
    let echoes = select_all(sockets.into_iter().map(|it| Box::pin(echo_for_ever(it))));
    tokio::select! {
        biased;
        (error, ..) = echoes => Err(error).context("cannot echo the second host's probes"),
        ended = in_time(PATIENCE, rounds) => ended.map_err(|_| {
            anyhow!("the second host left before it had reached the UDP ports {ports:?}; see the message there, and whether the firewall has them open")
        }),
    }
}

/// The client's side.
pub(super) async fn probe(stream: &mut TcpStream, server: SocketAddr) -> Result<()> {
    let lost = |_| anyhow!("the server left before the trial began; see the message there");
    let ports: Reply<Each<u16>> =
        (in_time(PATIENCE, protocol::receive(stream)).await).map_err(lost)?;
    let mut unheard =
        Vec::from(ports.map_err(|it| anyhow!("the server cannot start the trial: {it:?}"))?);
    let socket = (stock::towards(server).and_then(UdpSocket::from_std))
        .context("cannot open a UDP socket on the second host")?;
    for _ in 0..ROUNDS {
        for &port in &unheard {
            let _ = socket.send_to(&[0], with_port(server, port)).await;
        }
        let hear = async {
            while !unheard.is_empty() {
                if let Ok((_, source)) = socket.recv_from(&mut [0]).await {
                    unheard.retain(|&port| port != source.port());
                }
            }
        };
        let has_heard_all = timeout(ROUND_TIME, hear).await.is_ok();
        protocol::send(stream, &has_heard_all).await.map_err(lost)?;
        if has_heard_all {
            return Ok(());
        }
        (in_time(PATIENCE, protocol::receive::<()>(stream)).await).map_err(lost)?;
    }
    bail!(
        "the UDP ports {unheard:?} of {} do not answer; open them in the firewall, and run this command again with the same token",
        server.ip()
    )
}

/// In a trial it stands for the host's other services: its packets pass XDP by, and take the kernel's stack.
pub(super) async fn echo_for_ever(socket: UdpSocket) -> io::Error {
    let mut buffer = vec![0; u16::MAX.into()];
    loop {
        match socket.recv_from(&mut buffer).await {
            // It fails while the link is down, and the client then tries again.
            Ok((len, source)) => _ = socket.send_to(&buffer[..len], source).await,
            Err(error) => return error,
        }
    }
}
