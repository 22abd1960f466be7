//! The client that every contender faces: stock quinn.

use std::{net::Ipv4Addr, sync::Arc};

use anyhow::Result;
use quicpath_lab::{Host, SERVER_V4};
use quinn::{
    ClientConfig, Connection, Endpoint, EndpointConfig, TokioRuntime,
    crypto::rustls::QuicClientConfig,
};

use crate::{
    identity::{Identity, SERVER_NAME},
    scenario::Scenario,
    stock,
};

pub(crate) struct Client {
    pub(crate) connections: Vec<Connection>,
    last_endpoint: Endpoint,
}

impl Client {
    pub(crate) async fn connect(
        host: &Host,
        identity: &Identity,
        scenario: Scenario,
    ) -> Result<Self> {
        let config = config(identity)?;
        let new_endpoint = || {
            let _there = host.enter()?;
            let socket = stock::socket((Ipv4Addr::UNSPECIFIED, 0).into())?;
            let mut endpoint = Endpoint::new(
                EndpointConfig::default(),
                None,
                socket,
                Arc::new(TokioRuntime),
            )?;
            endpoint.set_default_client_config(config.clone());
            anyhow::Ok(endpoint)
        };
        let mut client = Self {
            connections: Vec::new(),
            last_endpoint: new_endpoint()?,
        };
        for _ in 0..scenario.connections() {
            client.connections.push(client.reconnect().await?);
            // With a shared socket, replies to several connections can merge into one train.
            if scenario != Scenario::RpcProxy {
                client.last_endpoint = new_endpoint()?;
            }
        }
        Ok(client)
    }

    /// One more connection, which resumes the TLS session.
    pub(crate) async fn reconnect(&self) -> Result<Connection> {
        Ok(self
            .last_endpoint
            .connect((SERVER_V4, stock::PORT).into(), SERVER_NAME)?
            .await?)
    }
}

fn config(identity: &Identity) -> Result<ClientConfig> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add(identity.certificate.clone())?;
    let mut tls = rustls::ClientConfig::builder_with_provider(stock::provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    tls.alpn_protocols = vec![quicpath_perf::ALPN.into()];
    Ok(ClientConfig::new(Arc::new(QuicClientConfig::try_from(
        tls,
    )?)))
}
