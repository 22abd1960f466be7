//! The client that every contender faces: stock quinn, with a socket for each connection.

use std::{net::Ipv4Addr, sync::Arc};

use anyhow::Result;
use quicpath_lab::{Host, SERVER_V4};
use quinn::{ClientConfig, Connection, crypto::rustls::QuicClientConfig};

use crate::{
    identity::{Identity, SERVER_NAME},
    stock,
};

/// Sharing a socket would let a server merge its replies to several connections into one train.
pub(crate) async fn connect(
    host: &Host,
    identity: &Identity,
    count: usize,
) -> Result<Vec<Connection>> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add(identity.certificate.clone())?;
    let mut tls = rustls::ClientConfig::builder_with_provider(stock::provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    tls.alpn_protocols = vec![quicpath_perf::ALPN.into()];
    let config = ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls)?));

    let mut connections = Vec::new();
    for _ in 0..count {
        let endpoint = {
            let _there = host.enter()?;
            stock::endpoint((Ipv4Addr::UNSPECIFIED, 0).into(), None)?
        };
        let server = (SERVER_V4, stock::PORT).into();
        connections.push(
            endpoint
                .connect_with(config.clone(), server, SERVER_NAME)?
                .await?,
        );
    }
    Ok(connections)
}
