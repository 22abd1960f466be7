//! The QUIC perf protocol (draft-banks-quic-performance), on any quinn connection.
//!
//! A request is a bidirectional stream: the size of the response as eight big-endian bytes, any
//! upload, and FIN. The server then sends that many bytes and FIN.

use bytes::Bytes;
use quinn::{Connection, RecvStream, SendStream};

/// The protocol's name in the TLS handshake.
pub const ALPN: &[u8] = b"perf";

static FILLER: [u8; 1 << 20] = [0; _];

/// Why a request did not complete.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No stream could be opened.
    #[error(transparent)]
    Connection(#[from] quinn::ConnectionError),
    /// Sending failed.
    #[error(transparent)]
    Write(#[from] quinn::WriteError),
    /// Receiving failed.
    #[error(transparent)]
    Read(#[from] quinn::ReadError),
    /// The response was not of the size asked for.
    #[error("asked for {asked} bytes and got {got}")]
    #[allow(missing_docs, reason = "the message describes the fields")]
    WrongSize { asked: u64, got: u64 },
}

/// Answers requests until the connection ends.
pub async fn serve(connection: Connection) {
    while let Ok((send, receive)) = connection.accept_bi().await {
        // Whatever goes wrong with a stream is the client's to report.
        tokio::spawn(respond(send, receive));
    }
}

/// Sends `upload` bytes, then receives `download` bytes.
pub async fn request(connection: &Connection, upload: u64, download: u64) -> Result<(), Error> {
    let (mut send, mut receive) = connection.open_bi().await?;
    send.write_all(&download.to_be_bytes()).await?;
    fill(&mut send, upload).await?;
    match drain(&mut receive).await? {
        got if got == download => Ok(()),
        got => Err(Error::WrongSize {
            asked: download,
            got,
        }),
    }
}

async fn respond(mut send: SendStream, mut receive: RecvStream) -> Option<()> {
    let mut size = [0; 8];
    receive.read_exact(&mut size).await.ok()?;
    drain(&mut receive).await.ok()?;
    fill(&mut send, u64::from_be_bytes(size)).await.ok()
}

async fn fill(send: &mut SendStream, mut left: u64) -> Result<(), quinn::WriteError> {
    while left > 0 {
        let len = left.min(FILLER.len() as u64);
        send.write_chunk(Bytes::from_static(&FILLER[..len as usize]))
            .await?;
        left -= len;
    }
    Ok(send.finish()?)
}

async fn drain(receive: &mut RecvStream) -> Result<u64, quinn::ReadError> {
    let (mut chunks, mut total) = ([const { Bytes::new() }; 16], 0);
    while let Some(count) = receive.read_chunks(&mut chunks).await? {
        let taken = chunks[..count].iter_mut().map(std::mem::take);
        total += taken.map(|chunk| chunk.len() as u64).sum::<u64>();
    }
    Ok(total)
}
