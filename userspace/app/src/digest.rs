//! Lets a client check that an upload arrived intact, which the perf protocol cannot.
//!
//! A request is a bidirectional stream. The response is the SHA-256 of all that came on it.

use std::rc::Rc;

use aws_lc_rs::digest::{Context, SHA256};
use tokio::task::spawn_local;

use crate::{
    budget::{Need, Resource},
    engine::{Connection, RecvStream, SendStream},
    input::Input,
};

/// The protocol's name in the TLS handshake.
pub const ALPN: &[u8] = b"quicpath-sha256";

const REQUEST_MEMORY: u64 = 2 << 10;

/// Answers requests until the connection ends.
pub(crate) async fn serve(input: Rc<Input<impl Connection>>) {
    input.expect_uploads();
    while let Ok((send, receive)) = input.quic.accept_bi().await {
        // Whatever goes wrong with a stream is the client's to report.
        spawn_local(respond(send, receive, input.clone()));
    }
}

async fn respond<C: Connection>(
    mut send: C::SendStream,
    mut receive: C::RecvStream,
    input: Rc<Input<C>>,
) -> Option<()> {
    let _charge = (input.account).take(Resource::Memory, REQUEST_MEMORY, Need::Essential)?;
    let mut digest = Context::new(&SHA256);
    while let Some(chunk) = receive.read_chunk(usize::MAX, true).await.ok()? {
        input.note_read(1, chunk.bytes.len());
        digest.update(&chunk.bytes);
    }
    send.write_all(digest.finish().as_ref()).await.ok()?;
    send.finish().ok()
}
