//! Checks that the server's host still gets and sends its own full-size packets.
//!
//! In zero-copy mode the NIC writes every packet into quicpath's frames, the host's too. QUIC would
//! hide some faults of that, since it finds a smaller MTU and sends again what was lost.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, Result, bail};
use futures_util::{StreamExt, TryStreamExt, stream};
use quicpath_app::measure::stock;
use rustix::net::sockopt;
use tokio::{net::UdpSocket, time::timeout};

/// Each has another hash, so that together they reach the NIC's queues.
const PORTS: usize = 128;
const PORTS_AT_ONCE: usize = 16;
/// A long probe is lost for its length if so many short ones, each sent right after it, came back.
const SHORT_ECHOES: usize = 8;
const SHORT: &[u8] = b"short";
const RESEND_AFTER: Duration = Duration::from_millis(200);
/// What is tried if the path does not carry the MTU of its ends.
const COMMON_MTUS: [u32; 3] = [1500, 1400, 1280];
const JUMBO_MTU: u32 = 9000;

#[derive(Clone, Copy)]
pub(super) struct HostCheck {
    echo: SocketAddr,
    /// With the IP header.
    pub(super) packet_len: u32,
}

impl HostCheck {
    /// Finds the longest packet that the path carries while no mode runs.
    pub(super) async fn calibrate(echo: SocketAddr, servers_mtu: Option<u32>) -> Result<Self> {
        let socket = open(echo)?;
        let own_mtu = match echo {
            SocketAddr::V4(_) => sockopt::ip_mtu(&socket),
            SocketAddr::V6(_) => sockopt::ipv6_mtu(&socket),
        }?;
        let mtu = own_mtu.min(servers_mtu.unwrap_or(JUMBO_MTU));
        let smaller = COMMON_MTUS.into_iter().filter(|&common| common < mtu);
        for packet_len in [mtu].into_iter().chain(smaller) {
            let check = Self { echo, packet_len };
            if check.is_echoed(&socket).await? {
                return Ok(check);
            }
        }
        bail!("short packets come back, but none that is long enough for QUIC")
    }

    /// Goes on for as long as nothing at all comes back, so it also waits for a link to come up.
    pub(super) async fn run(self) -> Result<()> {
        let probe = async |_| {
            if !self.is_echoed(&open(self.echo)?).await? {
                bail!(
                    "the host loses its own packets of {} bytes, while short ones pass",
                    self.packet_len
                );
            }
            Ok(())
        };
        let probes = stream::iter(0..PORTS).map(probe);
        probes.buffer_unordered(PORTS_AT_ONCE).try_collect().await
    }

    /// No clock decides this, so a slow host cannot fail it.
    async fn is_echoed(self, socket: &UdpSocket) -> Result<bool> {
        let headers = if self.echo.is_ipv4() { 20 + 8 } else { 40 + 8 };
        let mut long = vec![0; self.packet_len.saturating_sub(headers) as usize];
        fastrand::fill(&mut long);
        let (mut buffer, mut short_echoes) = (vec![0; long.len() + SHORT.len()], 0);
        while short_echoes < SHORT_ECHOES {
            // While a link is down, sending fails, and an ICMP error may fail a receive.
            let _ = socket.send(&long).await;
            let _ = socket.send(SHORT).await;
            let next_echo = async {
                loop {
                    if let Ok(len) = socket.recv(&mut buffer).await {
                        return len;
                    }
                }
            };
            match timeout(RESEND_AFTER, next_echo).await {
                Ok(len) if buffer[..len] == long => return Ok(true),
                Ok(len) if buffer[..len] == *SHORT => short_echoes += 1,
                Ok(_) => bail!("one of the host's own packets came back changed"),
                Err(_) => {}
            }
        }
        Ok(false)
    }
}

fn open(echo: SocketAddr) -> Result<UdpSocket> {
    let open = || {
        let socket = stock::towards(echo)?;
        socket.connect(echo)?;
        UdpSocket::from_std(socket)
    };
    open().context("cannot open a UDP socket on the second host")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An echo on loopback that sends back what `change` leaves of each payload.
    async fn echo(change: fn(&mut Vec<u8>) -> bool) -> SocketAddr {
        let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        let address = socket.local_addr().unwrap();
        tokio::spawn(async move {
            loop {
                let mut payload = Vec::with_capacity(10_000);
                let (_, source) = socket.recv_buf_from(&mut payload).await.unwrap();
                if change(&mut payload) {
                    socket.send_to(&payload, source).await.unwrap();
                }
            }
        });
        address
    }

    async fn verdict(change: fn(&mut Vec<u8>) -> bool) -> Result<(), String> {
        let check = HostCheck {
            echo: echo(change).await,
            packet_len: 1500,
        };
        check.run().await.map_err(|error| error.to_string())
    }

    #[tokio::test]
    async fn long_packets_must_come_back_whole() {
        assert_eq!(verdict(|_| true).await, Ok(()));
        let lost = verdict(|payload| payload.len() < 1472).await;
        assert!(lost.unwrap_err().contains("1500"));
        let cut = verdict(|payload| {
            payload.truncate(1000);
            true
        });
        assert!(!cut.await.unwrap_err().contains("1500"));
    }

    #[tokio::test]
    async fn a_narrow_path_lowers_the_size() {
        let narrow = echo(|payload| payload.len() <= 1420).await;
        let check = HostCheck::calibrate(narrow, Some(9000)).await.unwrap();
        assert_eq!(check.packet_len, 1400);
    }
}
