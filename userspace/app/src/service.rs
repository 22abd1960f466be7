//! Accepts connections, and gives each to the protocol that it asked for.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Result, bail};
use futures_util::FutureExt;
use quinn::{Connecting, Incoming, ServerConfig, TransportConfig, crypto::rustls::HandshakeData};
use tokio::{
    sync::oneshot,
    time::{Instant, timeout_at},
};

use crate::{
    Tally,
    admission::{Admission, Gauge, Verdict, count},
    certificate::Certificate,
    digest, fetch, http3, perf,
    qlog::Qlog,
    site::Site,
    tls,
};

const DEFAULT_MAX_CONNECTIONS: u64 = 65_536;
pub(crate) const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(20);

/// What a [`Service`] offers.
#[derive(Debug, Default)]
pub struct Settings {
    /// The folder to serve, or else a built-in page.
    pub root: Option<PathBuf>,
    /// A certificate chain and its key, or else a self-signed certificate.
    pub identity: Option<(PathBuf, PathBuf)>,
    /// Whether the perf and digest protocols are served.
    pub perf: bool,
    /// Whether names that start with a dot are served.
    pub dot_files: bool,
    /// For all workers together.
    pub max_connections: Option<u64>,
    /// Whether every client must prove its address, and not only under pressure.
    pub always_retries: bool,
    /// The folder for qlog files.
    pub qlog: Option<PathBuf>,
}

/// A file server, and optionally a perf server.
#[derive(Clone)]
pub struct Service(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) site: Arc<Site>,
    pub(crate) tcp_tls: Arc<rustls::ServerConfig>,
    certificate: Arc<Certificate>,
    config: ServerConfig,
    admission: Admission,
    perf: bool,
    qlog: Option<Qlog>,
}

impl Service {
    /// Opens the root and reads the certificate.
    pub fn new(settings: Settings) -> Result<Self> {
        let site = Arc::new(Site::open(settings.root.as_deref(), settings.dot_files)?);
        let certificate = Arc::new(Certificate::load(settings.identity)?);
        let mut protocols = vec![fetch::ALPN];
        if settings.perf {
            protocols.extend([perf::ALPN, digest::ALPN]);
        }
        let (mut config, tcp_tls) = tls::server_configs(certificate.clone(), &protocols)?;
        config.transport_config(transport(settings.perf).into());
        // They wait only until the worker's next turn.
        config
            .max_incoming(4096)
            .incoming_buffer_size(64 << 10)
            .incoming_buffer_size_total(16 << 20);
        Ok(Self(Arc::new(Shared {
            admission: Admission {
                max_connections: settings.max_connections.unwrap_or(DEFAULT_MAX_CONNECTIONS),
                always_retries: settings.always_retries,
                open: Gauge::default(),
            },
            qlog: settings.qlog.map(Qlog::new).transpose()?,
            perf: settings.perf,
            tcp_tls: tcp_tls.into(),
            site,
            certificate,
            config,
        })))
    }

    /// The configuration for its endpoints.
    pub fn config(&self) -> ServerConfig {
        self.0.config.clone()
    }

    /// Reads the certificate and key again. After an error the old ones stay in service.
    pub fn reload(&self) -> Result<()> {
        self.0.certificate.reload()
    }

    /// Refuses a client, sends it a Retry, or serves it in a task of its own. That winds down when
    /// `leaving` resolves.
    pub fn admit(
        &self,
        incoming: Incoming,
        tally: &Arc<Tally>,
        leaving: impl Future<Output = ()> + Send + 'static,
    ) {
        match self
            .0
            .admission
            .judge(incoming.remote_address_validated(), tally)
        {
            Verdict::Refuse => {
                count(&tally.connections_refused);
                incoming.refuse();
            }
            Verdict::Retry => {
                count(&tally.retries_sent);
                // It fails only for a validated address.
                let _ = incoming.retry();
            }
            Verdict::Accept => self.accept(incoming, tally.clone(), leaving),
        }
    }

    fn accept(
        &self,
        incoming: Incoming,
        tally: Arc<Tally>,
        leaving: impl Future<Output = ()> + Send + 'static,
    ) {
        let peer = incoming.remote_address();
        let accepted = match self
            .0
            .qlog
            .as_ref()
            .and_then(|qlog| qlog.stream(incoming.orig_dst_cid()))
        {
            None => incoming.accept(),
            stream => {
                let (mut config, mut transport) = (self.config(), transport(self.0.perf));
                transport.qlog_stream(stream);
                config.transport_config(transport.into());
                incoming.accept_with(config.into())
            }
        };
        let failed = move |error: anyhow::Error| {
            tracing::debug!("connection from {peer} failed: {:?}", error.to_string())
        };
        let connecting = match accepted {
            Ok(connecting) => connecting,
            Err(error) => {
                count(&tally.handshakes_failed);
                return failed(error.into());
            }
        };
        count(&tally.connections_accepted);
        let places = (
            self.0.admission.open.raise(),
            tally.connections_open.raise(),
        );
        let conversation = converse(
            connecting,
            tally.handshakes_open.raise(),
            leaving,
            self.0.site.clone(),
            tally,
        );
        tokio::spawn(conversation.map(move |ended| {
            drop(places);
            ended.unwrap_or_else(failed);
        }));
    }
}

fn transport(perf: bool) -> TransportConfig {
    match perf {
        true => TransportConfig::default(),
        false => http3::transport(),
    }
}

/// Serving starts before the handshake ends, to answer 0-RTT. It is a task of its own, so that
/// `leaving` is not polled for each request.
async fn converse(
    mut connecting: Connecting,
    handshaking: impl Send,
    leaving: impl Future<Output = ()>,
    site: Arc<Site>,
    tally: Arc<Tally>,
) -> Result<()> {
    let deadline = Instant::now() + HANDSHAKE_PATIENCE;
    let hello = timeout_at(deadline, connecting.handshake_data()).await;
    let hello = hello
        .ok()
        .and_then(|data| data.ok()?.downcast::<HandshakeData>().ok());
    let (Some(hello), Ok((connection, handshake))) = (hello, connecting.into_0rtt()) else {
        count(&tally.handshakes_failed);
        bail!("no acceptable ClientHello came");
    };
    let (protocol, (dismissal, dismissed)) = (hello.protocol.as_deref(), oneshot::channel::<()>());
    let mut serving = match protocol {
        Some(perf::ALPN) => tokio::spawn(perf::serve(connection.clone()).map(Ok)),
        Some(digest::ALPN) => tokio::spawn(digest::serve(connection.clone()).map(Ok)),
        _ => tokio::spawn(http3::serve(
            connection.clone(),
            dismissed.map(drop),
            site,
            tally.clone(),
        )),
    };
    if timeout_at(deadline, handshake).await.is_err() {
        connection.close(0u32.into(), b"the handshake took too long");
    }
    if connection
        .close_reason()
        .is_some_and(|reason| !matches!(reason, quinn::ConnectionError::ApplicationClosed(_)))
    {
        count(&tally.handshakes_failed);
    }
    drop(handshaking);
    tokio::select! {
        ended = &mut serving => return ended?,
        () = leaving => drop(dismissal),
    }
    // Only an HTTP/3 client can be told to finish.
    if protocol != Some(fetch::ALPN) {
        connection.close(0u32.into(), b"shutting down");
    }
    serving.await?
}
