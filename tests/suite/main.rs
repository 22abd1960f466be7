//! quicpath against the real kernel, in labs of its own. Run with `cargo xtask test`.

mod benchmark;
mod changes;
mod clients;
mod configuration;
mod conformance;
mod containers;
mod direct;
mod doctor;
mod fallback;
mod files;
mod guest;
mod held;
mod hook;
mod host_rules;
mod http3;
mod inspection;
mod library;
mod manual;
mod monitoring;
mod observing;
mod operations;
mod priorities;
mod start_up;
mod steering;
mod stored_files;
mod support;
mod trial;
mod upgrade;

/// How datagrams move, below QUIC.
mod datapath {
    mod allocations;
    mod frames;
    mod host;
    mod leases;
    mod pacing;
    mod polling;
    mod rings;
    mod uring;
}

/// What `quicpath serve` does for its clients, and what it keeps from them.
mod server {
    mod capture;
    mod datagrams;
    mod defence;
    mod handshakes;
    mod limits;
    mod streams;
    mod transfers;
}
