//! HTTP/3 requests, each answered with its own path.

use std::{
    io::Read,
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
};

use anyhow::Result;
use bytes::Buf;
use quinn::crypto::rustls::QuicClientConfig;
use salvo_core::{
    conn::rustls::{Keycert, RustlsConfig},
    hyper,
    prelude::*,
};

use crate::{tls, traffic};

#[handler]
async fn echo(request: &mut Request) -> String {
    request.param("text").unwrap_or_default()
}

pub(crate) async fn serve(address: SocketAddr) -> Result<()> {
    let identity = (Keycert::new().cert_from_path(tls::CERTIFICATE)?).key_from_path(tls::KEY)?;
    let listener = QuinnListener::new(RustlsConfig::new(identity), address);
    let server = Server::new(listener.try_bind().await?);
    let router = Router::with_path("{text}").get(echo);
    Ok(server.try_serve(router).await?)
}

pub(crate) async fn ask(address: SocketAddr) -> Result<()> {
    let config =
        quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls::client("h3")?)?));
    let endpoint = quinn::Endpoint::client((Ipv4Addr::UNSPECIFIED, 0).into())?;
    let quic = (endpoint.connect_with(config, address, tls::SERVER_NAME)?).await?;
    let (mut control, mut client) =
        salvo_http3::client::new(salvo_http3::quinn::Connection::new(quic)).await?;
    tokio::spawn(async move { control.wait_idle().await });
    traffic::repeat(async |text| {
        let url = format!("https://{}/{}", tls::SERVER_NAME, str::from_utf8(text)?);
        let request = hyper::Request::get(url).body(())?;
        let mut stream = client.send_request(request).await?;
        stream.finish().await?;
        traffic::expect(&stream.recv_response().await?.status(), &StatusCode::OK)?;
        let mut reply = Vec::new();
        while let Some(part) = stream.recv_data().await? {
            part.reader().read_to_end(&mut reply)?;
        }
        traffic::expect(&reply[..], text)
    })
    .await
}
