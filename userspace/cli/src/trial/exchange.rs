//! The trial's requests. They cost what the perf protocol's do, but carry a pattern in place of
//! zeros, and each end compares every byte that it receives.
//!
//! A request is a bidirectional stream: a [`Header`], the upload, and FIN. The server answers with
//! the download and FIN, or resets the stream if the upload was wrong.

use std::sync::{Arc, LazyLock};

use anyhow::Result;
use bytes::Bytes;
use quicpath_app::{
    Trust,
    engine::{Connection, RecvStream, SendStream},
    measure::stock,
};
use quinn::{
    ClientConfig, ReadError, ServerConfig, TransportConfig, VarInt,
    crypto::rustls::{QuicClientConfig, QuicServerConfig},
};
use rustls::version::TLS13;
use tokio::task::spawn_local;

/// A prime, so that a packet in the wrong place does not fit, and small enough to stay in the cache.
const PERIOD: usize = 262_139;
const WRONG_UPLOAD: VarInt = VarInt::from_u32(1);

static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut bytes = vec![0; PERIOD];
    fastrand::Rng::with_seed(0).fill(&mut bytes);
    bytes
});

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error("the client received other bytes than the server should have sent")]
    WrongDownload,
    #[error("the server received other bytes than the client sent")]
    WrongUpload,
    #[error(transparent)]
    Connection(#[from] quinn::ConnectionError),
    #[error(transparent)]
    Write(#[from] quinn::WriteError),
    #[error(transparent)]
    Read(#[from] ReadError),
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Header {
    /// Where both directions start in the pattern, so that one response cannot pass for another.
    pub(super) start: u32,
    pub(super) upload: u32,
    pub(super) download: u32,
}

impl Header {
    fn encode(self) -> [[u8; 4]; 3] {
        [self.start, self.upload, self.download].map(u32::to_be_bytes)
    }
}

/// The same for stock quinn and for every mode: quinn's defaults, and AES-128-GCM.
pub(super) fn server_config(protocol: &str) -> Result<ServerConfig> {
    let made = quicpath_app::self_signed("localhost")?;
    let mut tls = rustls::ServerConfig::builder_with_provider(stock::one_cipher().into())
        .with_protocol_versions(&[&TLS13])?
        .with_no_client_auth()
        .with_single_cert(vec![made.cert.into()], made.signing_key.into())?;
    tls.alpn_protocols = vec![protocol.into()];
    let mut config = ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls)?));
    config.transport_config(transport());
    Ok(config)
}

pub(super) fn client_config(protocol: &str) -> Result<ClientConfig> {
    // Only the pattern crosses, so nobody gains by posing as the server.
    let tls = Trust::Anyone.client_config(protocol.as_bytes())?;
    let mut config = ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls)?));
    config.transport_config(transport());
    Ok(config)
}

/// Connections idle while the other server is measured, and keep-alives would disturb that.
fn transport() -> Arc<TransportConfig> {
    let mut transport = TransportConfig::default();
    transport.max_idle_timeout(None);
    transport.into()
}

pub(super) async fn request(connection: &impl Connection, header: Header) -> Result<(), Error> {
    let (mut send, mut receive) = connection.open_bi().await?;
    send.write_all(header.encode().as_flattened()).await?;
    send_pattern(&mut send, Pattern::new(header.start, header.upload)).await?;
    match receive_pattern(&mut receive, Pattern::new(header.start, header.download)).await {
        Ok(true) => Ok(()),
        Ok(false) => Err(Error::WrongDownload),
        Err(ReadError::Reset(WRONG_UPLOAD)) => Err(Error::WrongUpload),
        Err(error) => Err(error.into()),
    }
}

/// Answers requests and echoes DATAGRAM frames, in local tasks, until the connection ends.
pub(super) async fn serve(connection: impl Connection) {
    spawn_local(echo(connection.clone()));
    while let Ok((send, receive)) = connection.accept_bi().await {
        // Whatever goes wrong with a stream is the client's to report.
        spawn_local(respond(send, receive));
    }
}

async fn echo(connection: impl Connection) -> Option<()> {
    loop {
        let datagram = connection.read_datagram().await.ok()?;
        connection.send_datagram(datagram).ok()?;
    }
}

async fn respond(mut send: impl SendStream, mut receive: impl RecvStream) -> Option<()> {
    let mut words = [[0; _]; _];
    receive.read_exact(words.as_flattened_mut()).await.ok()?;
    let [start, upload, download] = words.map(u32::from_be_bytes);
    let [upload, download] = [upload, download].map(|len| Pattern::new(start, len));
    if !receive_pattern(&mut receive, upload).await.ok()? {
        return send.reset(WRONG_UPLOAD).ok();
    }
    send_pattern(&mut send, download).await.ok()
}

async fn send_pattern(
    send: &mut impl SendStream,
    mut pattern: Pattern,
) -> Result<(), quinn::WriteError> {
    while let Some(piece) = pattern.take(PERIOD) {
        send.write_chunk(Bytes::from_static(piece)).await?;
    }
    Ok(send.finish()?)
}

/// Reads to the stream's end, and returns whether that was the pattern, no more and no less.
async fn receive_pattern(
    receive: &mut impl RecvStream,
    mut pattern: Pattern,
) -> Result<bool, ReadError> {
    let (mut chunks, mut is_right) = ([const { Bytes::new() }; 16], true);
    while let Some(count) = receive.read_chunks(&mut chunks).await? {
        for chunk in chunks[..count].iter_mut().map(std::mem::take) {
            is_right &= pattern.continues_with(&chunk);
        }
    }
    Ok(is_right && pattern.left == 0)
}

/// What remains of a stretch of the endlessly repeated [`PATTERN`].
struct Pattern {
    at: usize,
    left: usize,
}

impl Pattern {
    fn new(start: u32, len: u32) -> Self {
        Self {
            at: start as usize % PERIOD,
            left: len as usize,
        }
    }

    fn take(&mut self, most: usize) -> Option<&'static [u8]> {
        let len = most.min(self.left).min(PERIOD - self.at);
        let piece = &PATTERN[self.at..][..len];
        (self.at, self.left) = ((self.at + len) % PERIOD, self.left - len);
        (len > 0).then_some(piece)
    }

    fn continues_with(&mut self, mut bytes: &[u8]) -> bool {
        while let Some(piece) = self.take(bytes.len()) {
            let Some(rest) = bytes.strip_prefix(piece) else {
                return false;
            };
            bytes = rest;
        }
        bytes.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use quinn::Endpoint;

    use super::*;

    const HEADER: Header = Header {
        start: u32::MAX,
        upload: 600_000,
        download: 600_000,
    };

    /// The client's end and the server's.
    async fn connect() -> Result<(quinn::Connection, quinn::Connection)> {
        let endpoint = Endpoint::server(server_config("test")?, (Ipv4Addr::LOCALHOST, 0).into())?;
        let address = endpoint.local_addr()?;
        let dialling = endpoint.connect_with(client_config("test")?, address, "localhost")?;
        let accepting = async { endpoint.accept().await.unwrap().await };
        Ok(tokio::try_join!(dialling, accepting)?)
    }

    /// With one bit flipped, two packets swapped, a byte too few and a byte too many.
    fn wrong_bodies() -> [Vec<u8>; 4] {
        let repeated = PATTERN.iter().cycle().skip(HEADER.start as usize % PERIOD);
        let right = Vec::from_iter(repeated.take(600_000).copied());
        let (mut flipped, mut swapped) = (right.clone(), right.clone());
        flipped[599_999] ^= 1;
        swapped[300_000..302_400].rotate_left(1200);
        let long = [&right[..], &[0]].concat();
        [flipped, swapped, right[..599_999].into(), long]
    }

    #[test]
    fn the_server_takes_only_the_right_upload() {
        crate::block_on(async {
            let (client, server) = connect().await?;
            spawn_local(serve(server));
            request(&client, HEADER).await?;
            for body in wrong_bodies() {
                let (mut send, mut receive) = client.open_bi().await?;
                send.write_all(HEADER.encode().as_flattened()).await?;
                send.write_all(&body).await?;
                send.finish()?;
                let answer = receive.read(&mut [0]).await;
                assert_eq!(answer, Err(ReadError::Reset(WRONG_UPLOAD)));
            }
            Ok(())
        })
        .unwrap();
    }

    #[tokio::test]
    async fn the_client_takes_no_wrong_download() {
        let (client, server) = connect().await.unwrap();
        for body in wrong_bodies() {
            let answer = async {
                let (mut send, mut receive) = server.accept_bi().await.unwrap();
                receive.read_to_end(1 << 20).await.unwrap();
                send.write_all(&body).await.unwrap();
            };
            let (result, ()) = tokio::join!(request(&client, HEADER), answer);
            assert!(matches!(result, Err(Error::WrongDownload)), "{result:?}");
        }
    }
}
