//! Accepts connections, and gives each to the protocol that it asked for.

use std::{path::Path, sync::Arc};

use anyhow::Result;
use quinn::{Connection, Incoming, ServerConfig, crypto::rustls::HandshakeData};

use crate::{fetch, http3, perf, site::Site, tls};

/// A file server, and optionally a perf server.
#[derive(Clone)]
pub struct Service {
    site: Arc<Site>,
    config: ServerConfig,
}

impl Service {
    /// `identity` is a certificate chain and its key. The defaults are a built-in page and a
    /// self-signed certificate.
    pub fn new(root: Option<&Path>, identity: Option<(&Path, &Path)>, perf: bool) -> Result<Self> {
        let site = Arc::new(Site::open(root)?);
        let mut protocols = vec![fetch::ALPN];
        protocols.extend(perf.then_some(perf::ALPN));
        let mut config = tls::server_config(identity, &protocols)?;
        if !perf {
            config.transport_config(http3::transport().into());
        }
        Ok(Self { site, config })
    }

    /// The configuration for its endpoints.
    pub fn config(&self) -> ServerConfig {
        self.config.clone()
    }

    /// Serves a connection in a task of its own, which winds down when `stopping` resolves.
    pub fn spawn(&self, incoming: Incoming, stopping: impl Future<Output = ()> + Send + 'static) {
        let (peer, site) = (incoming.remote_address(), self.site.clone());
        tokio::spawn(async move {
            if let Err(error) = converse(incoming, stopping, site).await {
                tracing::debug!("connection from {peer} failed: {:?}", error.to_string());
            }
        });
    }
}

async fn converse(
    incoming: Incoming,
    stopping: impl Future<Output = ()>,
    site: Arc<Site>,
) -> Result<()> {
    let connection = incoming.await?;
    if !speaks_perf(&connection) {
        return Box::pin(http3::serve(connection, stopping, site)).await;
    }
    // A perf client has no way to be told to finish.
    tokio::select! {
        // In a task of its own, so that `stopping` is not polled for each request.
        _ = tokio::spawn(perf::serve(connection.clone())) => {}
        () = stopping => connection.close(0u32.into(), b"shutting down"),
    }
    Ok(())
}

fn speaks_perf(connection: &Connection) -> bool {
    let handshake = connection
        .handshake_data()
        .and_then(|data| data.downcast::<HandshakeData>().ok());
    handshake.and_then(|data| data.protocol).as_deref() == Some(perf::ALPN)
}
