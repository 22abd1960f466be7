//! The TLS and transport settings of an endpoint.

use std::{fs, path::Path, time::SystemTime};

use anyhow::{Context, Result, anyhow};
use peer_common::{
    ALPN, CONCURRENT_STREAMS, CONNECTION_WINDOW, FAN_OUT_ALPN, Flags, IDLE_TIMEOUT, STREAM_WINDOW,
};
use rustix::rand::{GetRandomFlags, getrandom};
use s2n_quic::{
    Server,
    provider::{congestion_controller::Cubic, io, limits::Limits, tls},
};

use crate::{datagrams, perf};

/// The IPv4 packet that holds 1452 bytes of UDP payload.
pub(crate) const MAX_MTU: u16 = 1480;

/// What all endpoints share, so that any of them can resume a session.
pub(crate) struct Identity {
    certificate: String,
    key: String,
    ticket_key: [u8; 32],
}

impl Identity {
    pub(crate) fn load(certificate: &Path, key: &Path) -> Result<Self> {
        let read = |file: &Path| {
            fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))
        };
        let mut ticket_key = [0; _];
        getrandom(&mut ticket_key, GetRandomFlags::empty())?;
        Ok(Self {
            certificate: read(certificate)?,
            key: read(key)?,
            ticket_key,
        })
    }

    fn tls(&self) -> Result<tls::default::Server> {
        let mut tls = tls::default::Server::builder()
            .with_certificate(self.certificate.as_str(), self.key.as_str())
            .context("--cert and --key must be a matching pair of PEM files")?
            .with_application_protocols([ALPN, FAN_OUT_ALPN])?;
        tls.config_mut()
            .enable_session_tickets(true)?
            .add_session_ticket_key(b"perf", &self.ticket_key, SystemTime::now())?;
        Ok(tls.build()?)
    }
}

/// Starts an endpoint on the current runtime.
pub(crate) fn start(io: impl io::Provider, identity: &Identity, flags: &Flags) -> Result<()> {
    let limits = Limits::new()
        .with_bidirectional_remote_data_window(STREAM_WINDOW.into())?
        .with_data_window(CONNECTION_WINDOW.into())?
        .with_max_open_remote_bidirectional_streams(CONCURRENT_STREAMS.into())?
        .with_max_idle_timeout(IDLE_TIMEOUT)?
        .with_max_handshake_duration(IDLE_TIMEOUT)?;
    let builder = Server::builder()
        .with_io(io)?
        .with_tls(identity.tls()?)?
        .with_limits(limits)?
        .with_congestion_controller(Cubic::default())?;
    let started = if flags.datagrams {
        builder.with_datagram(datagrams::provider()?)?.start()
    } else {
        builder.start()
    };
    let mut server = started.map_err(|error| anyhow!("cannot start the endpoint: {error}"))?;
    let has_datagrams = flags.datagrams;
    tokio::spawn(async move {
        while let Some(connection) = server.accept().await {
            if has_datagrams {
                tokio::spawn(datagrams::serve(connection.handle()));
            }
            tokio::spawn(perf::serve(connection));
        }
    });
    Ok(())
}
