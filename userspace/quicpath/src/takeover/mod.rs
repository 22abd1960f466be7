//! Hands the ports to a new process without losing a connection.
//!
//! The new process inherits the kernel sockets and the secret. The old one lets go of the queues,
//! shares its BPF link, and serves through those sockets while the new one binds. Only one of the two
//! reads the sockets: the old one, until the new one has said that it is ready and has committed.
//! The old one's datagrams, told apart by the generation in their ID, are then forwarded to it. It
//! goes on sending by the sockets itself.
//!
//! Until the commit, the new process may end or stall anywhere. The old one puts its own programs
//! back only once the channel has closed, since a stalled process could wake and replace them again.

mod envelope;
mod generations;
pub(crate) mod handover;
pub(crate) mod identity;
pub(crate) mod key_file;
pub(crate) mod keys;
pub(crate) mod names;
pub(crate) mod predecessor;
mod protocol;
