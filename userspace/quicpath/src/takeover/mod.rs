//! Hands the ports to a new process without losing a connection.
//!
//! The new process inherits the kernel sockets and the secret. The old one lets go of the queues,
//! shares its BPF link, and serves through those sockets while the new one binds. Only once the new one
//! serves does the old one stop reading. Its datagrams, told apart by the generation in their ID,
//! are then forwarded to it. It goes on sending by the sockets itself.

pub(crate) mod envelope;
pub(crate) mod generations;
pub(crate) mod handover;
pub(crate) mod identity;
pub(crate) mod key_file;
pub(crate) mod keys;
pub(crate) mod predecessor;
pub(crate) mod protocol;
