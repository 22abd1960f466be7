//! Lets a client check that an upload arrived intact, which the perf protocol cannot.
//!
//! A request is a bidirectional stream. The response is the SHA-256 of all that came on it.

use std::sync::Arc;

use aws_lc_rs::digest::{Context, SHA256};
use quinn::{RecvStream, SendStream};

use crate::{
    budget::{Need, Resource},
    input::Input,
};

/// The protocol's name in the TLS handshake.
pub const ALPN: &[u8] = b"quicpath-sha256";

const REQUEST_MEMORY: u64 = 2 << 10;

/// Answers requests until the connection ends.
pub(crate) async fn serve(input: Arc<Input>) {
    input.expect_uploads();
    while let Ok((send, receive)) = input.quic.accept_bi().await {
        // Whatever goes wrong with a stream is the client's to report.
        tokio::spawn(respond(send, receive, input.clone()));
    }
}

async fn respond(mut send: SendStream, mut receive: RecvStream, input: Arc<Input>) -> Option<()> {
    let _charge = (input.account).take(Resource::Memory, REQUEST_MEMORY, Need::Essential)?;
    let mut digest = Context::new(&SHA256);
    while let Some(chunk) = receive.read_chunk(usize::MAX, true).await.ok()? {
        input.note_read(1, chunk.bytes.len());
        digest.update(&chunk.bytes);
    }
    send.write_all(digest.finish().as_ref()).await.ok()?;
    send.finish().ok()
}
