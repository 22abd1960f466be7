//! A perf server on msquic.

#[allow(unsafe_code)]
mod configuration;
#[allow(unsafe_code)]
mod connection;
#[allow(unsafe_code)]
mod datagrams;
#[allow(unsafe_code)]
mod library;
#[allow(unsafe_code)]
mod request;

use std::{
    net::{Ipv4Addr, SocketAddr},
    thread,
};

use anyhow::{Context, Result};
use clap::Parser;
use msquic::{ExecutionProfile, Listener, ListenerEvent, Registration, RegistrationConfig};
use peer_common::Flags;

/// Answers the QUIC perf protocol with msquic
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    flags: Flags,
}

fn main() -> Result<()> {
    let Args { flags } = Args::parse();
    library::configure(flags.workers.get())?;
    // `MaxThroughput` would add a second thread to each worker.
    let profile = RegistrationConfig::new().set_execution_profile(ExecutionProfile::LowLatency);
    let registration = Registration::new(&profile)?;

    let configuration = configuration::open(&registration, &flags)?;
    let listener = Listener::open(&registration, move |_, event| match event {
        ListenerEvent::NewConnection { connection, .. } => {
            connection::accept(&connection, &configuration)
        }
        ListenerEvent::StopComplete { .. } => Ok(()),
    })?;
    let address = SocketAddr::from((Ipv4Addr::UNSPECIFIED, flags.port));
    (listener.start(&configuration::protocols(), Some(&address.into())))
        .with_context(|| format!("cannot bind UDP port {}; choose another --port", flags.port))?;
    library::enlarge_socket_buffers()?;

    let (version, workers) = (library::version()?, flags.workers);
    println!("ready backend=msquic version={version} workers={workers}");
    loop {
        thread::park();
    }
}
