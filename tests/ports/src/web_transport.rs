//! Clients for the example servers of the WebTransport crates, with a stream for each request,
//! and a server that needs no change to wtransport.

use std::net::SocketAddr;

use anyhow::Result;
use tokio::io::AsyncReadExt;
use url::Url;
use wtransport::{Identity, ServerConfig, endpoint::IncomingSessionFuture};

use crate::{
    tls,
    traffic::{self, REQUEST_LEN},
};

pub(crate) async fn ask_for_echoes(address: SocketAddr) -> Result<()> {
    let builder = web_transport_quinn::ClientBuilder::new().dangerous();
    let client = builder.with_no_certificate_verification()?;
    let url = Url::parse(&format!("https://{address}"))?;
    let session = client.connect(url).await?;
    traffic::repeat(async |text| {
        let (mut request, mut reply) = session.open_bi().await?;
        request.write_all(text).await?;
        request.finish()?;
        traffic::expect(&reply.read_to_end(REQUEST_LEN).await?[..], text)
    })
    .await
}

pub(crate) async fn ask_for_acks(address: SocketAddr) -> Result<()> {
    let builder = wtransport::ClientConfig::builder().with_bind_default();
    let client = wtransport::Endpoint::client(builder.with_no_cert_validation().build())?;
    let session = client.connect(format!("https://{address}")).await?;
    traffic::repeat(async |text| {
        let (mut request, mut replies) = session.open_bi().await?.await?;
        request.write_all(text).await?;
        let mut reply = String::new();
        replies.read_to_string(&mut reply).await?;
        traffic::expect(reply.as_str(), "ACK")
    })
    .await
}

pub(crate) async fn serve_acks(address: SocketAddr) -> Result<()> {
    let identity = Identity::load_pemfiles(tls::CERTIFICATE, tls::KEY).await?;
    let builder = ServerConfig::builder().with_bind_address(address);
    let config = builder.with_identity(identity).build();
    let endpoint = quicpath::server(config.quic_config().clone(), address)?;
    while let Some(incoming) = endpoint.accept().await {
        tokio::spawn(acknowledge(incoming));
    }
    Ok(())
}

async fn acknowledge(incoming: quinn::Incoming) -> Result<()> {
    let request = IncomingSessionFuture::with_quic_incoming(incoming).await?;
    let session = request.accept().await?;
    loop {
        let (mut reply, mut request) = session.accept_bi().await?;
        request.read(&mut [0; REQUEST_LEN]).await?;
        reply.write_all(b"ACK").await?;
    }
}
