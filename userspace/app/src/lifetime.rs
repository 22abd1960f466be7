//! Keeps a connection's account open for as long as quinn keeps the connection's memory.
//!
//! That outlasts our last handle by three probe time-outs, which a client can stretch to minutes,
//! and quinn does not announce the end. But it drops the TLS session then, so the session carries
//! the account.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use crate::{budget::Account, engine::Connection};

/// What a TLS session shares with the task that serves its connection.
#[derive(Default)]
pub(crate) struct Slot {
    account: OnceLock<Account>,
    is_established: AtomicBool,
}

impl Slot {
    /// `None` if the session is not one of ours.
    pub(crate) fn fill(connection: &impl Connection, account: Account) -> Option<Arc<Self>> {
        let slot = *connection.peer_identity()?.downcast::<Arc<Self>>().ok()?;
        slot.account.get_or_init(|| account);
        Some(slot)
    }

    pub(crate) fn establish(&self) {
        self.is_established.store(true, Relaxed);
    }

    /// Whether the client has finished the TLS handshake, which proves its address. quinn cannot
    /// tell that from a forged close in an Initial packet, once the connection has ended.
    pub(crate) fn is_established(&self) -> bool {
        self.is_established.load(Relaxed)
    }
}
