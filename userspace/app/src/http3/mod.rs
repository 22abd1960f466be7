//! The server's side of one HTTP/3 connection.

mod convert;
mod output;
mod priority;
mod receive;
mod request;
mod send;
mod transport;
mod write_queue;

use std::{
    future::poll_fn,
    pin::pin,
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use h3::{error::Code, frame::FrameStream, stream::BufRecvStream};
use tokio::{task::JoinSet, time::timeout};

use crate::{
    Tally,
    engine::{Connection, RecvStream, SendStream},
    input::Input,
    site::Site,
    tally::count,
};
use output::Output;
pub(crate) use output::STALL_TIMEOUT;
pub(crate) use request::REQUEST_TIMEOUT;
use write_queue::WriteQueue;

pub(crate) const MAX_HEADER_BYTES: u64 = 32 * 1024;
const PROBE_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) fn close_for_load(quic: &impl Connection, reason: &str) {
    let code = convert::var_int(Code::H3_EXCESSIVE_LOAD.value());
    quic.close(code, reason.as_bytes());
}

pub(crate) async fn serve(
    input: Rc<Input<impl Connection>>,
    stopping: impl Future<Output = ()>,
    site: Arc<Site>,
    tally: Arc<Tally>,
) -> Result<()> {
    let (quic, write_queue) = (&input.quic, Arc::<WriteQueue>::default());
    let output = Output::new(input.clone(), write_queue.clone());
    let mut connection = h3::server::builder()
        .max_field_section_size(MAX_HEADER_BYTES)
        .build(transport::Connection::new(input.clone(), write_queue))
        .await?;
    let (mut requests, mut stopping) = (JoinSet::new(), pin!(stopping));
    let report = |ended: Result<()>| {
        if let Err(error) = ended {
            let peer = quic.remote_address();
            tracing::debug!("request from {peer} failed: {:?}", error.to_string());
        }
    };
    loop {
        tokio::select! {
            // h3's `accept` would answer a client's GOAWAY with one that disowns the last request.
            accepted = poll_fn(|cx| connection.poll_accept_request_stream(cx)) => match accepted {
                Ok(Some(stream)) => {
                    let request = connection.create_resolver(FrameStream::new(BufRecvStream::new(stream)));
                    connection.inner.send_grease_frame = false;
                    count(&tally.requests);
                    if let Some(response) = output.begin() {
                        requests.spawn_local(request::respond(request, response, output.clone(), site.clone(), tally.clone()));
                    } else {
                        count(&tally.requests_rejected);
                        request::abandon(request, Code::H3_REQUEST_REJECTED);
                    }
                }
                Ok(None) => break,
                Err(error) => return unless_graceful(error),
            },
            Some(ended) = requests.join_next() => report(ended?),
            () = &mut stopping => break,
        }
    }
    let say_goodbye = async {
        // GOAWAY names the first request that is not served: the one after the last.
        connection.shutdown(1).await?;
        loop {
            poll_fn(|cx| connection.inner.poll_control(cx)).await?;
        }
    };
    let finish = async {
        while let Some(ended) = requests.join_next().await {
            report(ended?);
        }
        linger(quic).await;
        Ok(())
    };
    tokio::select! {
        biased;
        Err::<(), _>(error) = say_goodbye => unless_graceful(error),
        () = reject_requests(quic, &tally) => Ok(()),
        finished = finish => finished,
    }
}

fn unless_graceful(error: h3::error::ConnectionError) -> Result<()> {
    if error.is_h3_no_error() {
        Ok(())
    } else {
        Err(error.into())
    }
}

/// Streams are accepted in order, so those after GOAWAY have its ID or a higher one. h3 would serve
/// the one with that very ID, which the client takes as unserved and may repeat elsewhere.
async fn reject_requests(quic: &impl Connection, tally: &Tally) {
    let code = convert::var_int(Code::H3_REQUEST_REJECTED.value());
    while let Ok((mut send, mut receive)) = quic.accept_bi().await {
        count(&tally.requests);
        count(&tally.requests_rejected);
        let _ = (send.reset(code), receive.stop(code));
    }
}

/// Closing discards what the peer has not acknowledged, and h3 cannot tell when it has. quinn
/// keeps sending until then, so this waits for it to fall silent, or for the peer to close.
async fn linger(quic: &impl Connection) {
    // Not acknowledgements, and not probes for long: a peer can call both forth for ever.
    let data_and_probes = || {
        let frames = quic.stats().frame_tx;
        (frames.stream, frames.ping + frames.immediate_ack)
    };
    let mut last_data = Instant::now();
    while last_data.elapsed() < PROBE_TIMEOUT {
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
