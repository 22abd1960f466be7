//! A stock quinn client, for HTTP/3 and the perf protocol.

use std::{
    net::{SocketAddr, UdpSocket},
    panic::Location,
    sync::Arc,
};

use bytes::{Buf, Bytes};
use h3::error::StreamError;
use http::{HeaderMap, Method, Request};
use quicpath_app::{Trust, perf};
use quicpath_lab::Host;
use quinn::{
    Connecting, Connection, Endpoint, TokioRuntime, TransportConfig,
    crypto::rustls::QuicClientConfig,
};

use super::{random_bytes, soon};

pub(crate) struct Client(pub(crate) Endpoint);

impl Client {
    pub(crate) fn on(host: &Host) -> Self {
        let runtime = Arc::new(TokioRuntime);
        Self(Endpoint::new(Default::default(), None, socket(host), runtime).unwrap())
    }

    pub(crate) fn change_port(&self, host: &Host) {
        self.0.rebind(socket(host)).unwrap();
    }

    pub(crate) fn dial(&self, server: SocketAddr, protocols: &[&[u8]]) -> Connecting {
        self.dial_with(server, protocols, TransportConfig::default())
    }

    pub(crate) fn dial_with(
        &self,
        server: SocketAddr,
        protocols: &[&[u8]],
        transport: TransportConfig,
    ) -> Connecting {
        let config = client_config(protocols, transport);
        self.0.connect_with(config, server, "localhost").unwrap()
    }

    /// An HTTP/3 connection on which the test writes the frames itself.
    pub(crate) fn dial_h3_with(
        &self,
        server: SocketAddr,
        transport: TransportConfig,
    ) -> Connecting {
        self.dial_with(server, &[b"h3"], transport)
    }

    pub(crate) async fn perf(&self, server: SocketAddr) -> Connection {
        soon(self.dial(server, &[perf::ALPN])).await.unwrap()
    }

    pub(crate) async fn http3(&self, server: SocketAddr) -> Http3 {
        Http3::over(soon(self.dial(server, &[b"h3"])).await.unwrap()).await
    }
}

pub(crate) fn client_config(
    protocols: &[&[u8]],
    transport: TransportConfig,
) -> quinn::ClientConfig {
    let mut tls = Trust::Anyone.client_config(b"").unwrap();
    tls.alpn_protocols = protocols.iter().map(|name| name.to_vec()).collect();
    let mut config = quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls).unwrap()));
    config.transport_config(transport.into());
    config
}

pub(crate) fn perf_config() -> quinn::ClientConfig {
    client_config(&[perf::ALPN], TransportConfig::default())
}

/// One request of the perf protocol, which must succeed soon.
#[track_caller]
pub(crate) fn transfer(
    connection: &Connection,
    upload: u64,
    download: u64,
) -> impl Future<Output = ()> {
    let (caller, request) = (
        Location::caller(),
        soon(perf::request(connection, upload, download)),
    );
    async move { (request.await).unwrap_or_else(|error| panic!("{error:?} at {caller}")) }
}

/// For a server that answers each stream with its own bytes.
pub(crate) async fn expect_echo(connection: &Connection, len: usize) {
    let ((mut send, mut receive), sent) = (connection.open_bi().await.unwrap(), random_bytes(len));
    let write = async {
        send.write_all(&sent).await.unwrap();
        send.finish().unwrap();
    };
    let ((), echo) = soon(async { tokio::join!(write, receive.read_to_end(len)) }).await;
    assert!(echo.unwrap() == sent, "the echo differs");
}

fn socket(host: &Host) -> UdpSocket {
    let _there = host.enter().unwrap();
    UdpSocket::bind("[::]:0").unwrap()
}

#[derive(Clone)]
pub(crate) struct Http3 {
    pub(crate) quic: Connection,
    requests: h3::client::SendRequest<h3_quinn::OpenStreams, Bytes>,
}

/// A response whose body is still to be read.
pub(crate) struct Reply {
    pub(crate) status: u16,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Vec<u8>,
    stream: h3::client::RequestStream<h3_quinn::BidiStream<Bytes>, Bytes>,
}

impl Http3 {
    pub(crate) async fn over(quic: Connection) -> Self {
        let transport = h3_quinn::Connection::new(quic.clone());
        let (mut driver, requests) = h3::client::new(transport).await.unwrap();
        tokio::spawn(async move { driver.wait_idle().await });
        Self { quic, requests }
    }

    pub(crate) async fn request(&self, method: Method, path: &str) -> Reply {
        self.request_with(method, path, &[]).await
    }

    pub(crate) async fn request_with(
        &self,
        method: Method,
        path: &str,
        headers: &[(&str, &str)],
    ) -> Reply {
        let request = Request::builder()
            .method(method)
            .uri(format!("https://localhost{path}"));
        let request = (headers.iter()).fold(request, |request, &(name, value)| {
            request.header(name, value)
        });
        let mut stream = self
            .requests
            .clone()
            .send_request(request.body(()).unwrap())
            .await
            .unwrap();
        // The server may have answered and stopped reading already.
        let _ = stream.finish().await;
        let (head, ()) = soon(stream.recv_response()).await.unwrap().into_parts();
        Reply {
            status: head.status.as_u16(),
            headers: head.headers,
            body: Vec::new(),
            stream,
        }
    }

    pub(crate) async fn get(&self, path: &str) -> Reply {
        let mut reply = self.request(Method::GET, path).await;
        reply.read_to(usize::MAX).await.unwrap();
        reply
    }

    /// A small request with a small reply.
    pub(crate) async fn ping(&self) {
        self.get("/missing").await;
    }

    /// Downloads `/file`, and makes each change when another share of it has come.
    pub(crate) async fn expect_file_despite(&self, contents: &[u8], changes: &[&dyn Fn()]) {
        let mut reply = self.request(Method::GET, "/file").await;
        for (done, change) in changes.iter().enumerate() {
            reply
                .read_to(contents.len() * (done + 1) / (changes.len() + 2))
                .await
                .unwrap();
            change();
        }
        reply.read_to(usize::MAX).await.unwrap();
        assert!(reply.body == contents, "the download differs");
    }

    /// Fails without printing megabytes.
    pub(crate) async fn expect_file(&self, contents: &[u8]) {
        assert!(
            self.get("/file").await.body == contents,
            "the download differs"
        );
    }
}

impl Reply {
    /// Reads until the body has at least `len` bytes, or ends.
    pub(crate) async fn read_to(&mut self, len: usize) -> Result<(), StreamError> {
        while self.body.len() < len {
            let Some(mut chunk) = soon(self.stream.recv_data()).await? else {
                break;
            };
            self.body
                .extend_from_slice(&chunk.copy_to_bytes(chunk.remaining()));
        }
        Ok(())
    }
}
