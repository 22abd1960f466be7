//! A QUIC echo server. `diff echo_on_quinn.rs echo_on_quicpath.rs` shows the move to quicpath.

use std::{error::Error, sync::Arc};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let made = rcgen::generate_simple_self_signed(["localhost".into()])?;
    let (chain, key) = (vec![made.cert.into()], made.signing_key.into());
    let config = quinn::ServerConfig::with_single_cert(chain, key)?;
    let address = std::env::args().nth(1);
    let address = address.ok_or("give an address and a port")?;
    let socket = std::net::UdpSocket::bind(&address)?;
    let (endpoint_config, runtime) = (Default::default(), Arc::new(quinn::TokioRuntime));

    let endpoint = quicpath::endpoint(endpoint_config, Some(config), socket, runtime)?;
    println!("ready on {address}");
    while let Some(incoming) = endpoint.accept().await {
        tokio::spawn(echo(incoming));
    }
    Ok(())
}

async fn echo(incoming: quinn::Incoming) -> Result<()> {
    let connection = incoming.await?;
    loop {
        let (mut send, mut receive) = connection.accept_bi().await?;
        tokio::io::copy(&mut receive, &mut send).await?;
        send.finish()?;
    }
}
