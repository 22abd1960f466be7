//! Key exchange, the choice of protocol, and resumption.
