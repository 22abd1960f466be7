//! Stands between quinn and rustls. It holds the ClientHello back until the group can be chosen,
//! seals the session tickets on their way out, and carries the connection's [`Slot`].

use std::{any::Any, sync::Arc};

use quinn::{
    ConnectionId, Side,
    crypto::{
        self, ExportKeyingMaterialError, HeaderKey, KeyPair, Keys, PacketKey, ServerConfig,
        UnsupportedVersion, rustls::QuicServerConfig,
    },
};
use quinn_proto::{TransportError, transport_parameters::TransportParameters};

use super::{ByGroup, LONGEST_HELLO};
use crate::tls_reader::Reader;
use crate::{lifetime::Slot, sessions::Sessions};

const CLIENT_HELLO: usize = 1;

pub(super) struct Config {
    pub(super) configs: ByGroup<QuicServerConfig>,
    pub(super) sessions: Arc<Sessions>,
}

impl ServerConfig for Config {
    fn initial_keys(&self, version: u32, id: &ConnectionId) -> Result<Keys, UnsupportedVersion> {
        self.configs.any().initial_keys(version, id)
    }

    fn retry_tag(&self, version: u32, first_id: &ConnectionId, packet: &[u8]) -> [u8; 16] {
        self.configs.any().retry_tag(version, first_id, packet)
    }

    fn start_session(
        self: Arc<Self>,
        version: u32,
        parameters: &TransportParameters,
    ) -> Box<dyn crypto::Session> {
        Box::new(Session {
            tls: (self.configs.any().clone()).start_session(version, parameters),
            opening: Some(Box::new(Opening {
                version,
                parameters: *parameters,
                hello: Vec::new(),
            })),
            config: self,
            slot: Arc::default(),
        })
    }
}

struct Session {
    /// Until `opening` is gone, a stand-in that has read nothing.
    tls: Box<dyn crypto::Session>,
    opening: Option<Box<Opening>>,
    config: Arc<Config>,
    slot: Arc<Slot>,
}

struct Opening {
    version: u32,
    parameters: TransportParameters,
    /// As much as has come.
    hello: Vec<u8>,
}

impl Opening {
    /// Whether the ClientHello is whole, or will never be.
    fn is_over(&self) -> bool {
        let mut message = Reader(&self.hello);
        let (Some(kind), Some(length)) = (message.number(1), message.number(3)) else {
            return false;
        };
        kind != CLIENT_HELLO || length > LONGEST_HELLO || length <= message.0.len()
    }
}

impl crypto::Session for Session {
    fn read_handshake(&mut self, bytes: &[u8]) -> Result<bool, TransportError> {
        let Some(mut opening) = self.opening.take() else {
            let has_hello = self.tls.read_handshake(bytes)?;
            if !self.tls.is_handshaking() {
                self.slot.establish();
            }
            return Ok(has_hello);
        };
        opening.hello.extend_from_slice(bytes);
        if !opening.is_over() {
            self.opening = Some(opening);
            return Ok(false);
        }
        let config = self.config.configs.choose(&opening.hello).clone();
        self.tls = config.start_session(opening.version, &opening.parameters);
        self.tls.read_handshake(&opening.hello)
    }

    fn write_handshake(&mut self, out: &mut Vec<u8>) -> Option<Keys> {
        let start = out.len();
        let keys = self.tls.write_handshake(out);
        if !self.tls.is_handshaking()
            && let Some(sealed) = self.config.sessions.seal_tickets(&out[start..])
        {
            out.splice(start.., sealed);
        }
        keys
    }

    fn initial_keys(&self, id: &ConnectionId, side: Side) -> Keys {
        self.tls.initial_keys(id, side)
    }

    fn handshake_data(&self) -> Option<Box<dyn Any>> {
        self.tls.handshake_data()
    }

    /// Our clients have no certificates, so this way out of the session is free.
    fn peer_identity(&self) -> Option<Box<dyn Any>> {
        Some(Box::new(self.slot.clone()))
    }

    fn early_crypto(&self) -> Option<(Box<dyn HeaderKey>, Box<dyn PacketKey>)> {
        self.tls.early_crypto()
    }

    fn early_data_accepted(&self) -> Option<bool> {
        self.tls.early_data_accepted()
    }

    fn is_handshaking(&self) -> bool {
        self.tls.is_handshaking()
    }

    fn transport_parameters(&self) -> Result<Option<TransportParameters>, TransportError> {
        self.tls.transport_parameters()
    }

    fn next_1rtt_keys(&mut self) -> Option<KeyPair<Box<dyn PacketKey>>> {
        self.tls.next_1rtt_keys()
    }

    fn is_valid_retry(&self, first_id: &ConnectionId, header: &[u8], payload: &[u8]) -> bool {
        self.tls.is_valid_retry(first_id, header, payload)
    }

    fn export_keying_material(
        &self,
        output: &mut [u8],
        label: &[u8],
        context: &[u8],
    ) -> Result<(), ExportKeyingMaterialError> {
        self.tls.export_keying_material(output, label, context)
    }
}
