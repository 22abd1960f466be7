//! The client's side of one HTTP/3 connection.

use anyhow::{Result, ensure};
use bytes::{Buf, Bytes};
use h3::{
    client::{RequestStream, SendRequest},
    quic::OpenStreams,
};
use http::{Request, Uri, header, response::Parts};

use crate::engine::Connection;

/// The protocol's name in the TLS handshake.
pub const ALPN: &[u8] = b"h3";
const MAX_EMPTY_FRAMES: usize = 4096;
const MAX_HEADER_BYTES: u64 = 256 * 1024;

/// Makes requests. The connection closes when the last clone is dropped.
#[derive(Clone)]
pub struct Fetcher<C: Connection = quinn::Connection>(SendRequest<C::Opener, Bytes>);

/// A response whose body is still to be read.
pub struct Response<C: Connection = quinn::Connection> {
    /// The status and the headers.
    pub head: Parts,
    stream: RequestStream<<C::Opener as OpenStreams<Bytes>>::BidiStream, Bytes>,
    received: u64,
}

impl<C: Connection> Fetcher<C> {
    /// Starts HTTP/3 on a connection that negotiated [`ALPN`].
    pub async fn new(connection: C) -> Result<Self> {
        let mut builder = h3::client::builder();
        builder.max_field_section_size(MAX_HEADER_BYTES);
        Ok(Self(connection.start_http3(builder).await?))
    }

    /// Sends a GET, and waits for the head of the final response.
    pub async fn get(&mut self, uri: Uri) -> Result<Response<C>> {
        let request = Request::get(uri).header(header::USER_AGENT, "quicpath");
        let mut stream = self.0.send_request(request.body(())?).await?;
        // The server may have answered and stopped reading already.
        let _ = stream.finish().await;
        loop {
            let (head, ()) = stream.recv_response().await?.into_parts();
            if !head.status.is_informational() {
                return Ok(Response {
                    head,
                    stream,
                    received: 0,
                });
            }
        }
    }
}

impl<C: Connection> Response<C> {
    /// The length of the body, if the server gave it.
    pub fn announced_len(&self) -> Option<u64> {
        let value = self.head.headers.get(header::CONTENT_LENGTH)?;
        value.to_str().ok()?.parse().ok()
    }

    /// A body of another length than announced is an error (RFC 9114 §4.1.2).
    pub async fn next_chunk(&mut self) -> Result<Option<Bytes>> {
        // h3 reports an empty DATA frame as it does the end, but only the end repeats for ever.
        for _ in 0..MAX_EMPTY_FRAMES {
            if let Some(mut chunk) = self.stream.recv_data().await? {
                self.received += chunk.remaining() as u64;
                return Ok(Some(chunk.copy_to_bytes(chunk.remaining())));
            }
            if self.announced_len() == Some(self.received) {
                break;
            }
        }
        let (received, announced) = (self.received, self.announced_len().unwrap_or(self.received));
        ensure!(
            received == announced,
            "the server announced {announced} bytes and sent {received}"
        );
        Ok(None)
    }
}
