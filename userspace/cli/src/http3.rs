//! One HTTP/3 connection.

use std::{pin::pin, sync::Arc, time::Duration};

use anyhow::Result;
use bytes::Bytes;
use h3::{error::Code, server::RequestResolver};
use quicpath::Worker;
use tokio::task::JoinSet;

use crate::site::Site;

pub(crate) const ALPN: &[u8] = b"h3";
const MAX_HEADER_BYTES: u64 = 32 * 1024;

pub(crate) async fn serve(quic: quinn::Connection, worker: Worker, site: Arc<Site>) -> Result<()> {
    let mut connection = h3::server::builder()
        .max_field_section_size(MAX_HEADER_BYTES)
        .build(h3_quinn::Connection::new(quic.clone()))
        .await?;
    let (mut requests, mut stopping, mut is_stopping) =
        (JoinSet::new(), pin!(worker.stopping()), false);
    while !(is_stopping && requests.is_empty()) {
        tokio::select! {
            accepted = connection.accept() => match accepted {
                Ok(Some(request)) => _ = requests.spawn(respond(request, site.clone())),
                Ok(None) => break,
                Err(error) if error.is_h3_no_error() => return Ok(()),
                Err(error) => return Err(error.into()),
            },
            Some(ended) = requests.join_next() => {
                if let Err(error) = ended? {
                    tracing::debug!("request from {} failed: {:?}", quic.remote_address(), error.to_string());
                }
            }
            () = &mut stopping, if !is_stopping => {
                // GOAWAY names the first request that is not served: the one after the last.
                connection.shutdown(1).await?;
                is_stopping = true;
            }
        }
    }
    linger(&quic).await;
    Ok(())
}

/// Closing discards what the peer has not acknowledged, and h3 cannot tell when it has. quinn
/// keeps sending until then, so this waits for it to fall silent, or for the peer to close.
async fn linger(quic: &quinn::Connection) {
    loop {
        let sent = quic.stats().udp_tx.datagrams;
        let silence = (quic.rtt() * 8).max(Duration::from_millis(500));
        let is_closed = tokio::time::timeout(silence, quic.closed()).await.is_ok();
        if is_closed || quic.stats().udp_tx.datagrams == sent {
            return;
        }
    }
}

async fn respond(
    request: RequestResolver<h3_quinn::Connection, Bytes>,
    site: Arc<Site>,
) -> Result<()> {
    let (request, mut stream) = request.resolve_request().await?;
    let (head, mut body) = site.respond(&request).await.into_parts();
    stream
        .send_response(http::Response::from_parts(head, ()))
        .await?;
    loop {
        match body.next_chunk().await {
            Ok(Some(chunk)) => stream.send_data(chunk).await?,
            Ok(None) => return Ok(stream.finish().await?),
            Err(error) => {
                // A clean end would pass a cut-off file for a whole one.
                stream.stop_stream(Code::H3_INTERNAL_ERROR);
                return Err(error.into());
            }
        }
    }
}
