//! A WebTransport server that echoes streams and datagrams. `webtransport.html` is its client.
//!
//! Step 1: one call makes the endpoint, and a crate that knows nothing of quicpath takes it.

use anyhow::Result;
use quicpath_examples::Args;
use web_transport_quinn::{ALPN, RecvStream, Request, SendStream, Server};

#[tokio::main]
async fn main() -> Result<()> {
    let args = Args::read()?;
    let endpoint = quicpath::server(args.server_config(ALPN)?, args.address)?;
    println!("ready on {}", endpoint.local_addr()?);

    let mut server = Server::new(endpoint);
    while let Some(request) = server.accept().await {
        tokio::spawn(echo_session(request));
    }
    Ok(())
}

async fn echo_session(request: Request) -> Result<()> {
    let session = request.ok().await?;
    loop {
        tokio::select! {
            streams = session.accept_bi() => drop(tokio::spawn(echo_stream(streams?))),
            datagram = session.read_datagram() => session.send_datagram(datagram?)?,
        }
    }
}

async fn echo_stream((mut send, mut receive): (SendStream, RecvStream)) -> Result<()> {
    tokio::io::copy(&mut receive, &mut send).await?;
    Ok(send.finish()?)
}
