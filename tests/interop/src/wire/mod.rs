//! Decrypts what the relay recorded, so that no check takes a client's or the server's word.

mod frames;
mod header;
mod keys;
mod reader;
mod tls;

use std::{collections::HashMap, net::SocketAddr};

use quinn_udp::EcnCodepoint;

pub(crate) use frames::Frame;
pub(crate) use header::{Kind, Sealed, VERSION_1, VERSION_2, split};
pub(crate) use keys::{CHACHA20_POLY1305, from_hex};

use keys::Keys;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Side {
    Client,
    Server,
}

impl Side {
    pub(crate) fn other(self) -> Self {
        match self {
            Self::Client => Self::Server,
            Self::Server => Self::Client,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fate {
    Delivered,
    Dropped,
    Corrupted,
}

/// A datagram as its sender made it.
pub(crate) struct Datagram {
    pub(crate) sender: Side,
    /// The client's address as the server sees it.
    pub(crate) path: SocketAddr,
    pub(crate) ecn: Option<EcnCodepoint>,
    pub(crate) bytes: Vec<u8>,
    pub(crate) fate: Fate,
}

pub(crate) struct Packet<'a> {
    pub(crate) datagram: &'a Datagram,
    pub(crate) kind: Kind,
    pub(crate) destination: &'a [u8],
    pub(crate) number: u64,
    pub(crate) key_phase: usize,
    pub(crate) frames: Vec<Frame>,
}

impl Packet<'_> {
    /// The request streams that it has data of, and whether that is their last.
    pub(crate) fn requests(&self) -> impl Iterator<Item = (u64, bool)> {
        self.frames.iter().filter_map(|frame| match *frame {
            Frame::Stream { id, is_last, .. } if id % 4 == 0 => Some((id, is_last)),
            _ => None,
        })
    }

    pub(crate) fn has_request_data(&self) -> bool {
        self.requests().next().is_some()
    }

    pub(crate) fn acknowledges(&self, number: u64) -> bool {
        self.frames.iter().any(|frame| {
            matches!(frame, Frame::Ack { ranges, .. } if ranges.iter().any(|r| r.contains(&number)))
        })
    }
}

#[derive(Default)]
pub(crate) struct Connection<'a> {
    /// The Initial packets, then the others, each in the order of their sending.
    pub(crate) packets: Vec<Packet<'a>>,
    keys: HashMap<(Side, Kind), Keys>,
    id_lengths: HashMap<Side, usize>,
}

/// The connections that carried a response. `key_log` is in the format of `SSLKEYLOGFILE`.
pub(crate) fn decrypt<'a>(datagrams: &'a [Datagram], key_log: &str) -> Vec<Connection<'a>> {
    let packets = || (datagrams.iter()).flat_map(|all| split(&all.bytes).map(move |it| (all, it)));
    let mut connections: Vec<Connection<'a>> = Vec::new();
    // The hellos come first: 0-RTT packets are sent before the server names their cipher.
    for (datagram, packet) in packets().filter(|(_, packet)| packet.kind == Kind::Initial) {
        if !offer(&mut connections, datagram, &packet) && datagram.sender == Side::Client {
            let mut connection = Connection::starting_with(packet.destination);
            if connection.take(datagram, &packet).is_some() {
                connections.push(connection);
            }
        }
    }
    connections.retain_mut(|connection| connection.learn_secrets(key_log).is_some());
    for (datagram, packet) in packets().filter(|(_, packet)| packet.kind != Kind::Initial) {
        offer(&mut connections, datagram, &packet);
    }
    connections.retain(|it| (it.sent(Side::Server, Kind::OneRtt)).any(Packet::has_request_data));
    connections
}

/// A packet belongs to the connection whose keys open it, whatever its addresses and IDs.
fn offer<'a>(to: &mut [Connection<'a>], datagram: &'a Datagram, packet: &Sealed<'a>) -> bool {
    (to.iter_mut()).any(|connection| connection.take(datagram, packet).is_some())
}

impl<'a> Connection<'a> {
    pub(crate) fn sent(&self, sender: Side, kind: Kind) -> impl Iterator<Item = &Packet<'a>> {
        (self.packets.iter()).filter(move |it| it.datagram.sender == sender && it.kind == kind)
    }

    pub(crate) fn server_hello(&self) -> Option<tls::ServerHello> {
        tls::server_hello(&self.crypto_stream(Side::Server, Kind::Initial))
    }

    pub(crate) fn accepts_early_data(&self) -> bool {
        tls::accepts_early_data(&self.crypto_stream(Side::Server, Kind::Handshake)) == Some(true)
    }

    fn starting_with(first_id: &[u8]) -> Self {
        let keys = |side| Some(((side, Kind::Initial), Keys::initial(first_id, side)?));
        Self {
            keys: [Side::Client, Side::Server]
                .into_iter()
                .filter_map(keys)
                .collect(),
            ..Self::default()
        }
    }

    fn take(&mut self, datagram: &'a Datagram, packet: &Sealed<'a>) -> Option<()> {
        let (sender, kind) = (datagram.sender, packet.kind);
        let (destination, rest) = match kind {
            Kind::OneRtt => {
                (packet.rest).split_at_checked(*self.id_lengths.get(&sender.other())?)?
            }
            _ => (packet.destination, packet.rest),
        };
        let keys = self.keys.get_mut(&(sender, kind))?;
        let opened = keys.open(packet.bytes, packet.bytes.len() - rest.len())?;
        self.id_lengths.entry(sender).or_insert(packet.source.len());
        self.packets.push(Packet {
            datagram,
            kind,
            destination,
            number: opened.number,
            key_phase: opened.key_phase,
            frames: frames::parse(&opened.payload),
        });
        Some(())
    }

    fn learn_secrets(&mut self, key_log: &str) -> Option<()> {
        let suite = self.server_hello()?.suite;
        let client_hello = self.crypto_stream(Side::Client, Kind::Initial);
        let random = tls::client_random(&client_hello)?;
        for line in key_log.lines() {
            let [label, owner, secret] = Vec::from_iter(line.split_whitespace())[..] else {
                continue;
            };
            let purpose = match label {
                _ if from_hex(owner).as_deref() != Some(random) => continue,
                "CLIENT_EARLY_TRAFFIC_SECRET" => (Side::Client, Kind::ZeroRtt),
                "CLIENT_HANDSHAKE_TRAFFIC_SECRET" => (Side::Client, Kind::Handshake),
                "SERVER_HANDSHAKE_TRAFFIC_SECRET" => (Side::Server, Kind::Handshake),
                "CLIENT_TRAFFIC_SECRET_0" => (Side::Client, Kind::OneRtt),
                "SERVER_TRAFFIC_SECRET_0" => (Side::Server, Kind::OneRtt),
                _ => continue,
            };
            (self.keys).insert(purpose, Keys::new(suite, from_hex(secret)?)?);
        }
        Some(())
    }

    fn crypto_stream(&self, sender: Side, kind: Kind) -> Vec<u8> {
        let mut stream = Vec::new();
        for frame in self.sent(sender, kind).flat_map(|packet| &packet.frames) {
            if let Frame::Crypto { offset, data } = frame {
                let end = offset + data.len();
                stream.resize(end.max(stream.len()), 0);
                stream[*offset..end].copy_from_slice(data);
            }
        }
        stream
    }
}
