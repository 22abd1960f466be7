//! The server's side of one HTTP/3 connection.

mod guard;

use std::{
    pin::pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use anyhow::Result;
use bytes::Bytes;
use h3::{error::Code, server::RequestResolver};
use tokio::{task::JoinSet, time::timeout};

use crate::{Tally, access::Entry, site::Site};

pub(crate) const MAX_HEADER_BYTES: u64 = 32 * 1024;
pub(crate) const REQUEST_PATIENCE: Duration = Duration::from_secs(30);
/// How long a client may take over one chunk of a body, and keep its file open meanwhile.
pub(crate) const CHUNK_PATIENCE: Duration = Duration::from_secs(120);
const PROBE_PATIENCE: Duration = Duration::from_secs(30);

/// A file server reads only headers, so it need not buffer what quinn would allow an upload.
pub(crate) fn transport() -> quinn::TransportConfig {
    let mut transport = quinn::TransportConfig::default();
    transport
        .stream_receive_window((128u32 << 10).into())
        .receive_window((1u32 << 20).into())
        .max_concurrent_uni_streams(16u32.into())
        .datagram_receive_buffer_size(None);
    transport
}

pub(crate) async fn serve(
    quic: quinn::Connection,
    stopping: impl Future<Output = ()>,
    site: Arc<Site>,
    tally: Arc<Tally>,
) -> Result<()> {
    let mut connection = h3::server::builder()
        .max_field_section_size(MAX_HEADER_BYTES)
        .build(guard::Connection::new(quic.clone()))
        .await?;
    let (mut requests, mut stopping, mut is_stopping) = (JoinSet::new(), pin!(stopping), false);
    while !(is_stopping && requests.is_empty()) {
        tokio::select! {
            accepted = connection.accept() => match accepted {
                Ok(Some(request)) => {
                    tally.requests.fetch_add(1, Relaxed);
                    requests.spawn(respond(request, site.clone(), quic.clone()));
                }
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
    // Not acknowledgements, and not probes for long: a peer can call both forth for ever.
    let data_and_probes = || {
        let frames = quic.stats().frame_tx;
        (frames.stream, frames.ping + frames.immediate_ack)
    };
    let mut last_data = Instant::now();
    while last_data.elapsed() < PROBE_PATIENCE {
        let before = data_and_probes();
        let silence = (quic.rtt() * 8).max(Duration::from_millis(500));
        let is_closed = timeout(silence, quic.closed()).await.is_ok();
        match data_and_probes() {
            after if is_closed || after == before => return,
            after if after.0 != before.0 => last_data = Instant::now(),
            _ => {}
        }
    }
}

async fn respond(
    request: RequestResolver<guard::Connection, Bytes>,
    site: Arc<Site>,
    quic: quinn::Connection,
) -> Result<()> {
    let (request, mut stream) = timeout(REQUEST_PATIENCE, request.resolve_request()).await??;
    let (head, mut body) = site.respond(&request).await.into_parts();
    let mut logged = Entry::new(|| quic.remote_address(), &request, head.status);
    let sent = async {
        timeout(
            CHUNK_PATIENCE,
            stream.send_response(http::Response::from_parts(head, ())),
        )
        .await??;
        while let Some(chunk) = body.next_chunk().await? {
            let len = chunk.len() as u64;
            timeout(CHUNK_PATIENCE, stream.send_data(chunk)).await??;
            logged.iter_mut().for_each(|entry| entry.bytes += len);
        }
        logged.iter_mut().for_each(|entry| entry.is_complete = true);
        Ok(timeout(CHUNK_PATIENCE, stream.finish()).await??)
    };
    // A clean end would pass a cut-off file for a whole one.
    sent.await
        .inspect_err(|_| stream.stop_stream(Code::H3_INTERNAL_ERROR))
}
