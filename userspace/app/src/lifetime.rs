//! Keeps a connection's account open for as long as quinn keeps the connection's memory.
//!
//! That outlasts our last handle by three probe time-outs, which a client can stretch to minutes,
//! and quinn does not announce the end. But it drops the TLS session then, so the session carries
//! the account.

use std::{
    any::Any,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use quinn::{
    ConnectionId, Side,
    crypto::{
        ExportKeyingMaterialError, HeaderKey, KeyPair, Keys, PacketKey, ServerConfig, Session,
        UnsupportedVersion,
    },
};
use quinn_proto::{TransportError, transport_parameters::TransportParameters};

use crate::budget::Account;

#[derive(Default)]
pub(crate) struct Slot {
    account: OnceLock<Account>,
    is_established: AtomicBool,
}

impl Slot {
    /// Whether the client has finished the TLS handshake, which proves its address. quinn cannot
    /// tell that from a forged close in an Initial packet, once the connection has ended.
    pub(crate) fn is_established(&self) -> bool {
        self.is_established.load(Relaxed)
    }
}

/// Gives each session of `config` a place for an account.
pub(crate) fn prepare(config: &mut quinn::ServerConfig) {
    config.crypto = Arc::new(WithSlots(config.crypto.clone()));
}

/// `None` if the endpoint's configuration was not prepared.
pub(crate) fn attach(account: Account, connection: &quinn::Connection) -> Option<Arc<Slot>> {
    let slot = *connection.peer_identity()?.downcast::<Arc<Slot>>().ok()?;
    slot.account.get_or_init(|| account);
    Some(slot)
}

struct WithSlots(Arc<dyn ServerConfig>);

impl ServerConfig for WithSlots {
    fn initial_keys(&self, version: u32, id: &ConnectionId) -> Result<Keys, UnsupportedVersion> {
        self.0.initial_keys(version, id)
    }

    fn retry_tag(&self, version: u32, id: &ConnectionId, packet: &[u8]) -> [u8; 16] {
        self.0.retry_tag(version, id, packet)
    }

    fn start_session(self: Arc<Self>, version: u32, own: &TransportParameters) -> Box<dyn Session> {
        Box::new(WithSlot {
            tls: self.0.clone().start_session(version, own),
            slot: Arc::default(),
        })
    }
}

struct WithSlot {
    tls: Box<dyn Session>,
    slot: Arc<Slot>,
}

impl Session for WithSlot {
    /// Our clients have no certificates, so this way out of the session is free.
    fn peer_identity(&self) -> Option<Box<dyn Any>> {
        Some(Box::new(self.slot.clone()))
    }

    fn initial_keys(&self, id: &ConnectionId, side: Side) -> Keys {
        self.tls.initial_keys(id, side)
    }

    fn handshake_data(&self) -> Option<Box<dyn Any>> {
        self.tls.handshake_data()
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

    fn read_handshake(&mut self, bytes: &[u8]) -> Result<bool, TransportError> {
        let has_hello = self.tls.read_handshake(bytes)?;
        (self.slot.is_established).store(!self.tls.is_handshaking(), Relaxed);
        Ok(has_hello)
    }

    fn transport_parameters(&self) -> Result<Option<TransportParameters>, TransportError> {
        self.tls.transport_parameters()
    }

    fn write_handshake(&mut self, bytes: &mut Vec<u8>) -> Option<Keys> {
        self.tls.write_handshake(bytes)
    }

    fn next_1rtt_keys(&mut self) -> Option<KeyPair<Box<dyn PacketKey>>> {
        self.tls.next_1rtt_keys()
    }

    fn is_valid_retry(&self, id: &ConnectionId, header: &[u8], payload: &[u8]) -> bool {
        self.tls.is_valid_retry(id, header, payload)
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
