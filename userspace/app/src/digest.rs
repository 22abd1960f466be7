//! Lets a client check that an upload arrived intact, which the perf protocol cannot.
//!
//! A request is a bidirectional stream. The response is the SHA-256 of all that came on it.

use aws_lc_rs::digest::{Context, SHA256};
use quinn::{Connection, RecvStream, SendStream};

/// The protocol's name in the TLS handshake.
pub const ALPN: &[u8] = b"quicpath-sha256";

/// Answers requests until the connection ends.
pub(crate) async fn serve(connection: Connection) {
    while let Ok((send, receive)) = connection.accept_bi().await {
        // Whatever goes wrong with a stream is the client's to report.
        tokio::spawn(respond(send, receive));
    }
}

async fn respond(mut send: SendStream, mut receive: RecvStream) -> Option<()> {
    let mut digest = Context::new(&SHA256);
    while let Some(chunk) = receive.read_chunk(usize::MAX, true).await.ok()? {
        digest.update(&chunk.bytes);
    }
    send.write_all(digest.finish().as_ref()).await.ok()?;
    send.finish().ok()
}
