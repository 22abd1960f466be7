//! The direct engine, through the library's API.

mod connections;
mod differential;
mod endpoints;
mod streams;

use std::sync::Arc;

use quicpath::{
    Backend, Builder,
    direct::{Connection, Endpoint},
};
use quicpath_app::perf::ALPN;
use quicpath_lab::Lab;
use quinn::{ClientConfig, ServerConfig, TransportConfig};

use crate::support::*;

fn server(lab: &Lab, builder: Builder, config: ServerConfig) -> Endpoint {
    let _there = lab.server.enter().unwrap();
    let datapath = builder.workers(1).bind().unwrap();
    Endpoint::new(datapath.into_sockets().unwrap().remove(0), Some(config)).unwrap()
}

fn client(lab: &Lab) -> Endpoint {
    let _there = lab.client.enter().unwrap();
    let builder = Builder::new().dial_from(std::net::Ipv6Addr::UNSPECIFIED.into());
    let mut endpoint = builder.bind().unwrap().into_direct_client().unwrap();
    endpoint.set_default_client_config(perf_config());
    endpoint
}

/// Two direct endpoints in a lab.
struct Pair {
    client: Endpoint,
    server: Endpoint,
    lab: Lab,
}

impl Pair {
    fn new() -> Self {
        Self::with(server_config())
    }

    fn with_transport(change: impl FnOnce(&mut TransportConfig)) -> Self {
        let (mut config, mut transport) = (server_config(), TransportConfig::default());
        change(&mut transport);
        config.transport_config(Arc::new(transport));
        Self::with(config)
    }

    fn with(config: ServerConfig) -> Self {
        let lab = lab();
        Self {
            server: server(&lab, xdp(), config),
            client: client(&lab),
            lab,
        }
    }

    /// The client's end and the server's.
    async fn connect(&self) -> (Connection, Connection) {
        self.connect_with(perf_config()).await
    }

    async fn connect_with(&self, config: ClientConfig) -> (Connection, Connection) {
        let dialling = self.client.connect_with(config, V4, "localhost").unwrap();
        let accepting = async { self.server.accept().await.unwrap().await };
        soon(async { tokio::try_join!(dialling, accepting) })
            .await
            .unwrap()
    }
}

/// Sends a few bytes each way.
async fn expect_alive(client: &Connection, server: &Connection) {
    for (from, to) in [(client, server), (server, client)] {
        from.open_uni()
            .await
            .unwrap()
            .write_all(b"alive")
            .await
            .unwrap();
        let mut stream = soon(to.accept_uni()).await.unwrap();
        assert_eq!(soon(stream.read_to_end(5)).await.unwrap(), b"alive");
    }
}
