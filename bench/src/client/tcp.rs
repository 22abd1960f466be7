//! HTTP/1.1 over TLS and TCP, for responses that announce their length.

use std::{net::SocketAddr, sync::Arc};

use anyhow::{Context, Result, ensure};
use httparse::{EMPTY_HEADER, Response, Status};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt},
    net::{TcpSocket, TcpStream},
};
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::{Place, tls::server_name};

pub(super) const ALPN: &[u8] = b"http/1.1";

pub(super) struct Http1(TlsStream<TcpStream>);

impl Http1 {
    pub(super) async fn connect(place: &Place, tls: Arc<rustls::ClientConfig>) -> Result<Self> {
        let socket = {
            let _there = place.enter()?;
            match place.server {
                SocketAddr::V4(_) => TcpSocket::new_v4()?,
                SocketAddr::V6(_) => TcpSocket::new_v6()?,
            }
        };
        socket.set_nodelay(true)?;
        let stream = socket.connect(place.server).await?;
        Ok(Self(
            TlsConnector::from(tls)
                .connect(server_name(0).try_into()?, stream)
                .await?,
        ))
    }

    /// Returns the length of the body.
    pub(super) async fn get(&mut self, size: u64) -> Result<u64> {
        let request = format!("GET /{size} HTTP/1.1\r\nHost: {}\r\n\r\n", server_name(0));
        self.0.write_all(request.as_bytes()).await?;
        self.0.flush().await?;

        let mut headers = [EMPTY_HEADER; 32];
        let mut head = Response::new(&mut headers);
        let Status::Complete(head_len) = head.parse(self.0.fill_buf().await?)? else {
            anyhow::bail!("the first TLS record does not hold a whole response head");
        };
        ensure!(
            head.code == Some(200),
            "the server answered {:?}",
            head.code
        );
        let announced = head
            .headers
            .iter()
            .find(|header| header.name.eq_ignore_ascii_case("content-length"));
        let announced: u64 =
            str::from_utf8(announced.context("no Content-Length")?.value)?.parse()?;
        self.0.consume(head_len);

        let mut received = 0;
        while received < announced {
            let len = self.0.fill_buf().await?.len();
            ensure!(len > 0, "the server closed the connection");
            self.0.consume(len);
            received += len as u64;
        }
        Ok(received)
    }
}
