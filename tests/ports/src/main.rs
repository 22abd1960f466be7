//! A server and a busy client for each crate that ships none, on its public API.

mod hickory;
mod libp2p;
mod salvo;
mod tls;
mod traffic;
mod web_transport;
mod zenoh;

use std::{env, net::SocketAddr};

use anyhow::{Result, bail};

#[tokio::main]
async fn main() -> Result<()> {
    tracing_subscriber::fmt::init();
    // The ports together turn on two providers, so rustls would choose none.
    _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let args = Vec::from_iter(env::args());
    let [_, role, name, address] = &args[..] else {
        bail!("usage: driver serve|ask NAME ADDRESS");
    };
    let address: SocketAddr = address.parse()?;
    match (role.as_str(), name.as_str()) {
        ("serve", "hickory") => hickory::serve(address).await,
        ("ask", "hickory") => hickory::ask(address).await,
        ("serve", "libp2p") => libp2p::serve(address).await,
        ("ask", "libp2p") => libp2p::ask(address).await,
        ("serve", "salvo") => salvo::serve(address).await,
        ("ask", "salvo") => salvo::ask(address).await,
        ("serve", "zenoh") => zenoh::serve(address).await,
        ("ask", "zenoh") => zenoh::ask(address).await,
        ("ask", "web-transport") => web_transport::ask_for_echoes(address).await,
        ("serve", "wtransport") => web_transport::serve_acks(address).await,
        ("ask", "wtransport") => web_transport::ask_for_acks(address).await,
        _ => bail!("there is no driver to {role} {name}"),
    }
}
