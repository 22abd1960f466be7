//! Joins quinn to rustls. It holds the ClientHello back until the group can be chosen, seals the
//! session tickets on their way out, and carries the connection's [`Slot`].
//!
//! After the handshake it lets go of rustls's connection, whose buffers and record keys QUIC has
//! no use for. Key updates need only the secrets.

use std::{any::Any, sync::Arc};

use anyhow::{Context, Result};
use quinn::{
    ConnectionId, Side,
    crypto::{
        self, ExportKeyingMaterialError, HeaderKey, KeyPair, Keys, PacketKey, ServerConfig,
        UnsupportedVersion,
        rustls::{HandshakeData, QuicServerConfig},
    },
};
use quinn_proto::{TransportError, TransportErrorCode, transport_parameters::TransportParameters};
use rustls::{
    AlertDescription, CipherSuite,
    quic::{KeyChange, Secrets, ServerConnection, Suite, Version},
};

use super::{ByGroup, LONGEST_HELLO, packet_keys::for_quinn};
use crate::{lifetime::Slot, sessions::Sessions, tls_reader::Reader};

const CLIENT_HELLO: usize = 1;

pub(super) struct Config {
    configs: ByGroup<rustls::ServerConfig>,
    sessions: Arc<Sessions>,
    /// For what comes before a session: the first packet's keys, and Retry.
    stock: QuicServerConfig,
    initial_suite: Suite,
}

impl Config {
    pub(super) fn new(
        configs: ByGroup<rustls::ServerConfig>,
        sessions: Arc<Sessions>,
    ) -> Result<Self> {
        let mut suites = configs.any().crypto_provider().cipher_suites.iter();
        let initial_suite = suites
            .find(|suite| suite.suite() == CipherSuite::TLS13_AES_128_GCM_SHA256)
            .and_then(|suite| suite.tls13()?.quic_suite())
            .context("the TLS library lacks AES-128-GCM, which QUIC requires")?;
        Ok(Self {
            stock: configs.any().clone().try_into()?,
            configs,
            sessions,
            initial_suite,
        })
    }
}

impl ServerConfig for Config {
    /// These keep the padding: quinn works out how much it may answer from the opened packet.
    fn initial_keys(&self, version: u32, id: &ConnectionId) -> Result<Keys, UnsupportedVersion> {
        self.stock.initial_keys(version, id)
    }

    fn retry_tag(&self, version: u32, first_id: &ConnectionId, packet: &[u8]) -> [u8; 16] {
        self.stock.retry_tag(version, first_id, packet)
    }

    fn start_session(
        self: Arc<Self>,
        version: u32,
        parameters: &TransportParameters,
    ) -> Box<dyn crypto::Session> {
        let mut encoded = Vec::new();
        parameters.write(&mut encoded);
        Box::new(Session {
            stage: Stage::AwaitingHello {
                parameters: encoded,
                hello: Vec::new(),
            },
            // `initial_keys` has refused any version that quinn does not know.
            version: match version {
                0xff00_001d..=0xff00_0020 => Version::V1Draft,
                _ => Version::V1,
            },
            has_announced_hello: false,
            next_secrets: None,
            config: self,
            slot: Arc::default(),
        })
    }
}

struct Session {
    stage: Stage,
    version: Version,
    has_announced_hello: bool,
    next_secrets: Option<Secrets>,
    config: Arc<Config>,
    slot: Arc<Slot>,
}

enum Stage {
    AwaitingHello {
        parameters: Vec<u8>,
        /// As much as has come.
        hello: Vec<u8>,
    },
    Handshaking(Box<ServerConnection>),
    Established {
        protocol: Option<Vec<u8>>,
    },
}

impl Session {
    fn tls(&self) -> Option<&ServerConnection> {
        match &self.stage {
            Stage::Handshaking(tls) => Some(tls),
            _ => None,
        }
    }

    #[expect(
        deprecated,
        reason = "quinn does not tell which packet space the bytes came in"
    )]
    fn feed(&mut self, bytes: &[u8]) -> Result<(), TransportError> {
        match &mut self.stage {
            Stage::AwaitingHello { parameters, hello } => {
                hello.extend_from_slice(bytes);
                if !is_over(hello) {
                    return Ok(());
                }
                let (parameters, hello) = (std::mem::take(parameters), std::mem::take(hello));
                let config = self.config.configs.choose(&hello).clone();
                let tls = ServerConnection::new(config, self.version, parameters)
                    .map_err(|error| failure(Some(AlertDescription::InternalError), error))?;
                self.stage = Stage::Handshaking(Box::new(tls));
                self.feed(&hello)
            }
            Stage::Handshaking(tls) => {
                (tls.read_hs(bytes)).map_err(|error| failure(tls.alert(), error))
            }
            // RFC 9001 forbids all that a client could send now: sections 4.4 and 6.
            Stage::Established { .. } => Err(failure(
                Some(AlertDescription::UnexpectedMessage),
                "a TLS message came after the handshake",
            )),
        }
    }
}

impl crypto::Session for Session {
    /// True once: when rustls has read the first ClientHello.
    fn read_handshake(&mut self, bytes: &[u8]) -> Result<bool, TransportError> {
        self.feed(bytes)?;
        if !self.is_handshaking() {
            self.slot.establish();
        }
        let has_read_hello = self.tls().is_some_and(|tls| {
            tls.alpn_protocol().is_some() || tls.server_name().is_some() || !tls.is_handshaking()
        });
        Ok(has_read_hello && !std::mem::replace(&mut self.has_announced_hello, true))
    }

    fn write_handshake(&mut self, out: &mut Vec<u8>) -> Option<Keys> {
        let Stage::Handshaking(tls) = &mut self.stage else {
            return None;
        };
        let start = out.len();
        match tls.write_hs(out) {
            Some(KeyChange::Handshake { keys }) => Some(for_quinn(keys)),
            Some(KeyChange::OneRtt { keys, next }) => {
                self.next_secrets = Some(next);
                Some(for_quinn(keys))
            }
            None if tls.is_handshaking() => None,
            None => {
                if let Some(sealed) = self.config.sessions.seal_tickets(&out[start..]) {
                    out.splice(start.., sealed);
                }
                let protocol = tls.alpn_protocol().map(Vec::from);
                self.stage = Stage::Established { protocol };
                None
            }
        }
    }

    fn initial_keys(&self, id: &ConnectionId, side: Side) -> Keys {
        for_quinn((self.config.initial_suite).keys(id, side.into(), self.version))
    }

    /// The server answers to any name, so it keeps none.
    fn handshake_data(&self) -> Option<Box<dyn Any>> {
        let protocol = match &self.stage {
            Stage::Handshaking(tls) if self.has_announced_hello => {
                tls.alpn_protocol().map(Vec::from)
            }
            Stage::Established { protocol } => protocol.clone(),
            _ => return None,
        };
        Some(Box::new(HandshakeData {
            protocol,
            server_name: None,
        }))
    }

    /// Our clients have no certificates, so this way out of the session is free.
    fn peer_identity(&self) -> Option<Box<dyn Any>> {
        Some(Box::new(self.slot.clone()))
    }

    fn early_crypto(&self) -> Option<(Box<dyn HeaderKey>, Box<dyn PacketKey>)> {
        let keys = self.tls()?.zero_rtt_keys()?;
        Some((Box::new(keys.header), Box::new(keys.packet)))
    }

    /// quinn asks only a client.
    fn early_data_accepted(&self) -> Option<bool> {
        None
    }

    fn is_handshaking(&self) -> bool {
        match &self.stage {
            Stage::AwaitingHello { .. } => true,
            Stage::Handshaking(tls) => tls.is_handshaking(),
            Stage::Established { .. } => false,
        }
    }

    /// quinn asks right after the ClientHello.
    fn transport_parameters(&self) -> Result<Option<TransportParameters>, TransportError> {
        let encoded = self.tls().and_then(|tls| tls.quic_transport_parameters());
        let read = |mut encoded| TransportParameters::read(Side::Server, &mut encoded);
        Ok(encoded.map(read).transpose()?)
    }

    fn next_1rtt_keys(&mut self) -> Option<KeyPair<Box<dyn PacketKey>>> {
        let keys = self.next_secrets.as_mut()?.next_packet_keys();
        Some(KeyPair {
            local: Box::new(keys.local),
            remote: Box::new(keys.remote),
        })
    }

    /// Only a client receives a Retry.
    fn is_valid_retry(&self, _: &ConnectionId, _: &[u8], _: &[u8]) -> bool {
        false
    }

    /// None of our protocols asks for it, so the secret is not kept.
    fn export_keying_material(
        &self,
        _: &mut [u8],
        _: &[u8],
        _: &[u8],
    ) -> Result<(), ExportKeyingMaterialError> {
        Err(ExportKeyingMaterialError)
    }
}

/// Whether the ClientHello is whole, or will never be.
fn is_over(hello: &[u8]) -> bool {
    let mut message = Reader(hello);
    let (Some(kind), Some(length)) = (message.number(1), message.number(3)) else {
        return false;
    };
    kind != CLIENT_HELLO || length > LONGEST_HELLO || length <= message.0.len()
}

fn failure(alert: Option<AlertDescription>, reason: impl ToString) -> TransportError {
    TransportError {
        code: alert.map_or(TransportErrorCode::PROTOCOL_VIOLATION, |alert| {
            TransportErrorCode::crypto(alert.into())
        }),
        frame: None,
        reason: reason.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use bytes::BytesMut;
    use quinn::crypto::{ClientConfig, rustls::QuicClientConfig};

    use super::*;
    use crate::{Trust, certificate::Certificate, tls::server_configs};

    fn config() -> Arc<dyn ServerConfig> {
        let certificate = Certificate::load(None).unwrap().into();
        server_configs(certificate, &[b"h3"]).unwrap().0.crypto
    }

    /// A client's session and the server's, after their handshake.
    fn established() -> [Box<dyn crypto::Session>; 2] {
        let parameters = TransportParameters::read(Side::Client, &mut &[][..]).unwrap();
        let client = QuicClientConfig::try_from(Trust::Anyone.client_config(b"h3").unwrap());
        let client = Arc::new(client.unwrap()).start_session(1, "localhost", &parameters);
        let mut ends = [client.unwrap(), config().start_session(1, &parameters)];
        for from in [0, 1, 0, 1] {
            for _packet_space in 0..3 {
                let mut flight = Vec::new();
                ends[from].write_handshake(&mut flight);
                if !flight.is_empty() {
                    ends[1 - from].read_handshake(&flight).unwrap();
                }
            }
        }
        assert!(ends.iter().all(|end| !end.is_handshaking()));
        ends
    }

    #[test]
    fn after_the_handshake_the_protocol_is_known_and_keys_keep_changing() {
        let [mut client, mut server] = established();
        let hello = server.handshake_data().unwrap().downcast::<HandshakeData>();
        assert_eq!(hello.unwrap().protocol.unwrap(), b"h3");
        for _ in 0..3 {
            let [theirs, ours] = [&mut client, &mut server].map(|it| it.next_1rtt_keys().unwrap());
            for (from, to) in [(theirs.local, ours.remote), (ours.local, theirs.remote)] {
                let mut packet = BytesMut::from(&[7; 20][..]);
                from.encrypt(1, &mut packet, 0);
                assert!(to.decrypt(1, &[], &mut packet).is_ok());
                assert_eq!(packet[..], [7; 4]);
            }
        }
    }

    #[test]
    fn padding_is_cut_from_every_initial_but_the_first() {
        let id = ConnectionId::new(&[7; 8]);
        let [client, server] = established();
        let opened_len = |keys: Keys| {
            let mut packet = BytesMut::zeroed(1216);
            let sealer = client.initial_keys(&id, Side::Client).packet.local;
            sealer.encrypt(0, &mut packet, 0);
            assert!(keys.packet.remote.decrypt(0, &[], &mut packet).is_ok());
            packet.len()
        };
        assert_eq!(opened_len(config().initial_keys(1, &id).unwrap()), 1200);
        assert_eq!(opened_len(server.initial_keys(&id, Side::Server)), 1);
    }

    /// RFC 9001, section 6.
    #[test]
    fn a_key_update_message_is_error_0x010a() {
        let [_, mut server] = established();
        let error = server.read_handshake(&[24, 0, 0, 1, 0]).unwrap_err();
        assert_eq!(u64::from(error.code), 0x010a);
    }
}
