//! A QUIC client that stops listening after its handshake, and sends packets one by one as a test
//! shapes them. Its clock stands still, so it never sends anything again.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use quicpath_lab::Host;
use quinn_proto::{
    Connection, DatagramEvent, Dir, Endpoint, StreamId, TransportConfig, congestion::CubicConfig,
};
use tokio::time::timeout;

use super::{Datagram, Raw, client, soon};

const FULL_DATAGRAM: usize = 1400;

pub(crate) struct DeafClient {
    connection: Connection,
    socket: Raw,
    server: SocketAddr,
    now: Instant,
}

impl DeafClient {
    /// If it `pads`, each packet fills a datagram.
    pub(crate) async fn connect(
        host: &Host,
        server: SocketAddr,
        protocols: &[&[u8]],
        pads: bool,
    ) -> Self {
        let (mut transport, mut cubic) = (TransportConfig::default(), CubicConfig::default());
        cubic.initial_window(1 << 40);
        (transport.congestion_controller_factory(Arc::new(cubic)))
            .mtu_discovery_config(None)
            .pad_to_mtu(pads);
        let (config, now) = (client::client_config(protocols, transport), Instant::now());
        let mut endpoint = Endpoint::new(Default::default(), None, false, None);
        let (_, connection) = endpoint.connect(now, config, server, "localhost").unwrap();
        let mut client = Self {
            connection,
            socket: Raw::plain(host, "0.0.0.0:0"),
            server,
            now,
        };
        soon(async {
            while client.connection.stats().frame_rx.handshake_done == 0 {
                while let Some(packet) = client.next_packet() {
                    client.socket.send(&Datagram::to(server, packet)).await;
                }
                let waiting = timeout(Duration::from_millis(100), client.socket.receive()).await;
                client.now = Instant::now();
                client.connection.handle_timeout(client.now);
                let Ok(reply) = waiting else { continue };
                let bytes = reply.payload[..].into();
                let event = endpoint.handle(client.now, server, None, None, bytes, &mut Vec::new());
                if let Some(DatagramEvent::ConnectionEvent(_, event)) = event {
                    client.connection.handle_event(event);
                }
            }
        })
        .await;
        while let Some(packet) = client.next_packet() {
            client.socket.send(&Datagram::to(server, packet)).await;
        }
        client
    }

    pub(crate) fn open(&mut self) -> StreamId {
        self.connection.streams().open(Dir::Bi).unwrap()
    }

    /// The packet that carries `bytes` and nothing else.
    pub(crate) fn packet_with(&mut self, stream: StreamId, bytes: &[u8]) -> Vec<u8> {
        self.connection.send_stream(stream).write(bytes).unwrap();
        self.next_packet().unwrap()
    }

    pub(crate) async fn send_alone(&self, packet: Vec<u8>) {
        self.socket.send(&Datagram::to(self.server, packet)).await;
    }

    /// Sends it as the last of a GSO train of 44 datagrams, of which the others do not decrypt.
    pub(crate) async fn send_in_train(&self, packet: Vec<u8>) {
        let mut filler = packet.clone();
        filler.resize(FULL_DATAGRAM, 0);
        let train = Datagram::to(self.server, [filler.repeat(43), packet].concat());
        self.socket.send_train(&train, Some(FULL_DATAGRAM)).await;
    }

    /// Sends it at the end of one datagram of 60 KB, behind a Handshake packet that does not decrypt.
    pub(crate) async fn send_in_long_datagram(&self, packet: Vec<u8>) {
        let (id, no_source_id, len) = (&packet[1..13], [0], (2 << 30 | 60_000u32).to_be_bytes());
        let header = [&[0xe0, 0, 0, 0, 1, 12], id, &no_source_id, &len].concat();
        let datagram = [header, vec![0; 60_000], packet].concat();
        self.socket.send(&Datagram::to(self.server, datagram)).await;
    }

    fn next_packet(&mut self) -> Option<Vec<u8>> {
        let mut packet = Vec::new();
        let transmit = self.connection.poll_transmit(self.now, 1, &mut packet);
        transmit.map(|_| packet)
    }
}
