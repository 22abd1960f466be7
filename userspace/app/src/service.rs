//! The server's settings, and what its workers share.

use std::{path::PathBuf, sync::Arc};

use anyhow::Result;
use quinn::{ConnectionId, ServerConfig, TransportConfig};

use crate::{
    Budget,
    admission::Admission,
    certificate::Certificate,
    congestion,
    datagrams::{self, Hall},
    digest, fetch, input, perf,
    qlog::Qlog,
    site::Site,
    tls,
};

/// What a [`Service`] offers.
#[derive(Debug, Default)]
pub struct Settings {
    /// The folder to serve, or else a built-in page.
    pub root: Option<PathBuf>,
    /// A certificate chain and its key, or else a self-signed certificate.
    pub identity: Option<(PathBuf, PathBuf)>,
    /// Whether the perf, fan-out and digest protocols are served.
    pub perf: bool,
    /// Whether names that start with a dot are served.
    pub dot_files: bool,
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
    pub(crate) tcp_tls: tls::TcpTls,
    certificate: Arc<Certificate>,
    config: ServerConfig,
    pub(crate) admission: Admission,
    pub(crate) perf: bool,
    pub(crate) hall: Arc<Hall>,
    qlog: Option<Qlog>,
}

impl Service {
    /// Opens the root and reads the certificate.
    pub fn new(settings: Settings) -> Result<Self> {
        let site = Arc::new(Site::open(settings.root.as_deref(), settings.dot_files)?);
        let certificate = Arc::new(Certificate::load(settings.identity)?);
        let mut protocols = vec![fetch::ALPN];
        if settings.perf {
            protocols.extend([perf::ALPN, datagrams::FAN_OUT_ALPN, digest::ALPN]);
        }
        let (mut config, tcp_tls) = tls::server_configs(certificate.clone(), &protocols)?;
        config.transport_config(transport(settings.perf).into());
        // They wait only until the worker next accepts.
        config
            .max_incoming(4096)
            .incoming_buffer_size(64 << 10)
            .incoming_buffer_size_total(16 << 20);
        Ok(Self(Arc::new(Shared {
            admission: Admission {
                budget: Budget::default(),
                always_retries: settings.always_retries,
            },
            qlog: settings.qlog.map(Qlog::new).transpose()?,
            perf: settings.perf,
            hall: Arc::default(),
            tcp_tls,
            site,
            certificate,
            config,
        })))
    }

    /// The configuration for its endpoints.
    pub fn config(&self) -> ServerConfig {
        self.0.config.clone()
    }

    /// What its clients may hold.
    pub fn budget(&self) -> &Budget {
        &self.0.admission.budget
    }

    /// Looks the root's path up again, which may lead elsewhere by now. After an error the old
    /// folder stays in service.
    pub fn reopen_root(&self) -> Result<()> {
        self.0.site.reopen()
    }

    /// Reads the certificate and key again. After an error the old ones stay in service.
    pub fn reload(&self) -> Result<()> {
        self.0.certificate.reload()
    }

    /// When the chain in service expires, in seconds since 1970.
    pub fn certificate_expiry(&self) -> Option<u64> {
        Some(self.0.certificate.expiry()?.as_secs())
    }

    /// The configuration for one connection, if it gets a qlog file.
    pub(crate) fn config_with_qlog(&self, id: ConnectionId) -> Option<ServerConfig> {
        let stream = self.0.qlog.as_ref()?.stream(id)?;
        let (mut config, mut transport) = (self.config(), transport(self.0.perf));
        transport.qlog_stream(Some(stream));
        config.transport_config(transport.into());
        Some(config)
    }
}

fn transport(perf: bool) -> TransportConfig {
    let mut transport = TransportConfig::default();
    transport
        .congestion_controller_factory(Arc::new(congestion::Factory::default()))
        .receive_window(input::FIRST_WINDOW.into())
        // HTTP/3 needs three. With more than twelve, quinn starts with a table of twice the size.
        .max_concurrent_uni_streams(8u32.into())
        .datagram_receive_buffer_size(perf.then_some(datagrams::RECEIVE_BUFFER_LEN))
        .datagram_send_buffer_size(datagrams::SEND_BUFFER_LEN);
    if !perf {
        // A file server reads only headers, so it need not allow what quinn would for an upload.
        transport.stream_receive_window((128u32 << 10).into());
    }
    transport
}
