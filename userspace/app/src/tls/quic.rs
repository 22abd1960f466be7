//! Joins quinn to rustls. It holds the ClientHello back until the group can be chosen, seals the
//! session tickets on their way out, and carries the connection's [`Slot`].
//!
//! After the handshake it lets go of rustls's connection, whose buffers and record keys QUIC has
//! no use for. Key updates need only the secrets.

use std::{
    any::Any,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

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

use super::{
    hello::{ByGroup, is_over},
    padding::TrimmingKey,
    sessions::Sessions,
};
use crate::budget::Account;

/// What a TLS session shares with the task that serves its connection.
///
/// The account must stay open for as long as quinn keeps the connection's memory. That outlasts our
/// last handle by three probe time-outs, which a client can stretch to minutes, and quinn does not
/// announce the end. But it drops the session then.
#[derive(Default)]
pub(crate) struct Slot {
    account: OnceLock<Account>,
    is_established: AtomicBool,
}

impl Slot {
    /// `None` if the session is not one of ours.
    pub(crate) fn fill(peer_identity: Option<Box<dyn Any>>, account: Account) -> Option<Arc<Self>> {
        let slot = *peer_identity?.downcast::<Arc<Self>>().ok()?;
        slot.account.get_or_init(|| account);
        Some(slot)
    }

    /// Whether the client has finished the TLS handshake, which proves its address. quinn cannot
    /// tell that from a forged close in an Initial packet, once the connection has ended.
    pub(crate) fn is_established(&self) -> bool {
        self.is_established.load(Relaxed)
    }
}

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
            self.slot.is_established.store(true, Relaxed);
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

fn for_quinn(keys: rustls::quic::Keys) -> Keys {
    Keys {
        header: KeyPair {
            local: Box::new(keys.local.header),
            remote: Box::new(keys.remote.header),
        },
        packet: KeyPair {
            local: Box::new(keys.local.packet),
            remote: Box::new(TrimmingKey(keys.remote.packet)),
        },
    }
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
