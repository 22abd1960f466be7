//! Echoes on one stream of libp2p's QUIC transport.

use std::{future::poll_fn, net::SocketAddr};

use anyhow::{Result, bail};
use futures::{AsyncReadExt, AsyncWriteExt, StreamExt, io};
use libp2p_core::{
    Endpoint, Multiaddr, Transport,
    multiaddr::Protocol,
    muxing::StreamMuxerExt,
    transport::{Boxed, DialOpts, ListenerId, PortUse, TransportEvent},
};
use libp2p_identity::{Keypair, PeerId};
use libp2p_quic::{Config, Connection};

use crate::traffic::{self, REQUEST_LEN};

fn transport() -> Boxed<(PeerId, Connection)> {
    libp2p_quic::tokio::Transport::new(Config::new(&Keypair::generate_ed25519())).boxed()
}

fn multiaddr(address: SocketAddr) -> Multiaddr {
    let udp = Multiaddr::from(address.ip()).with(Protocol::Udp(address.port()));
    udp.with(Protocol::QuicV1)
}

pub(crate) async fn serve(address: SocketAddr) -> Result<()> {
    let mut transport = transport();
    transport.listen_on(ListenerId::next(), multiaddr(address))?;
    while let Some(event) = transport.next().await {
        if let TransportEvent::Incoming { upgrade, .. } = event {
            tokio::spawn(async {
                let (_, mut connection) = upgrade.await?;
                let stream = poll_fn(|cx| connection.poll_inbound_unpin(cx)).await?;
                let (requests, mut replies) = stream.split();
                anyhow::Ok(io::copy(requests, &mut replies).await?)
            });
        }
    }
    bail!("the transport has ended")
}

pub(crate) async fn ask(address: SocketAddr) -> Result<()> {
    let options = DialOpts {
        role: Endpoint::Dialer,
        port_use: PortUse::Reuse,
    };
    let mut transport = transport();
    let (_, mut connection) = transport.dial(multiaddr(address), options)?.await?;
    let mut stream = poll_fn(|cx| connection.poll_outbound_unpin(cx)).await?;
    traffic::repeat(async |text| {
        let mut reply = [0; REQUEST_LEN];
        stream.write_all(text).await?;
        stream.read_exact(&mut reply).await?;
        traffic::expect(&reply[..], text)
    })
    .await
}
