//! The server's side of one HTTP/3 connection, and of each of its requests.

mod output;
mod priority;
mod streams;

use std::{
    future::poll_fn,
    pin::pin,
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use bytes::Bytes;
use h3::{
    error::{Code, StreamError},
    frame::{FrameStream, FrameStreamError},
    proto::frame::Frame,
    quic::{SendStream as _, StreamErrorIncoming},
    stream::BufRecvStream,
};
use http::StatusCode;
use quicpath::direct::h3::{Connection as Transport, var_int};
use tokio::{task::JoinSet, time::timeout};

use crate::{
    access::Entry,
    engine::{Connection, RecvStream, SendStream},
    input::Input,
    site::{MAX_HEADER_BYTES, REQUEST_TIMEOUT, Site},
    tally::{Tally, count},
};
use output::{Output, Response};
use priority::Rank;
use streams::LongFrame;
pub(crate) use streams::close_for_load;

const PROBE_TIMEOUT: Duration = Duration::from_secs(30);

type Resolver<C> = h3::server::RequestResolver<Transport<Output<C>>, Bytes>;

/// Answers requests until the client or `stopping` ends that, and then finishes those that it took.
pub(crate) async fn serve(
    input: Rc<Input<impl Connection>>,
    stopping: impl Future<Output = ()>,
    site: Arc<Site>,
    tally: Arc<Tally>,
) -> Result<()> {
    let (quic, output) = (&input.quic, Output::new(input.clone()));
    let mut connection = h3::server::builder()
        .max_field_section_size(MAX_HEADER_BYTES)
        .build(Transport::with_streams(output.clone()))
        .await?;
    let (mut requests, mut stopping) = (JoinSet::new(), pin!(stopping));
    let report = |ended: Result<()>| {
        if let Err(error) = ended {
            let peer = quic.remote_address();
            tracing::debug!("request from {peer} failed: {:?}", error.to_string());
        }
    };
    loop {
        let accepted = tokio::select! {
            // h3's `accept` would answer a client's GOAWAY with one that disowns the last request.
            accepted = poll_fn(|cx| connection.poll_accept_request_stream(cx)) => accepted,
            Some(ended) = requests.join_next() => {
                report(ended?);
                continue;
            }
            () = &mut stopping => break,
        };
        let stream = match accepted {
            Ok(Some(stream)) => FrameStream::new(BufRecvStream::new(stream)),
            Ok(None) => break,
            Err(error) => return unless_graceful(error),
        };
        let request = connection.create_resolver(stream);
        connection.inner.send_grease_frame = false;
        count(&tally.requests);
        if let Some(response) = output.begin() {
            requests.spawn_local(respond(request, response, site.clone(), tally.clone()));
        } else {
            count(&tally.requests_rejected);
            abandon(request, Code::H3_REQUEST_REJECTED);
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
    let code = var_int(Code::H3_REQUEST_REJECTED);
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

/// One request, from its first byte to the end of its response.
async fn respond<C: Connection>(
    mut request: Resolver<C>,
    mut response: Response<C>,
    site: Arc<Site>,
    tally: Arc<Tally>,
) -> Result<()> {
    let first_frame = poll_fn(|cx| request.frame_stream.poll_next(cx));
    let resolved = match timeout(REQUEST_TIMEOUT, first_frame).await {
        Ok(Err(FrameStreamError::Quic(StreamErrorIncoming::Unknown(error))))
            if error.is::<LongFrame>() =>
        {
            request.accept_with_frame(Ok(Some(Frame::Headers(too_many_fields()))))?
        }
        Ok(Err(FrameStreamError::Quic(StreamErrorIncoming::Unknown(error)))) => {
            count(&tally.requests_rejected);
            abandon(request, Code::H3_REQUEST_REJECTED);
            bail!("{error}");
        }
        Err(_) | Ok(Ok(None) | Err(FrameStreamError::Quic(_))) => {
            abandon(request, Code::H3_REQUEST_INCOMPLETE);
            bail!("its headers did not come");
        }
        // Anything but headers ends the connection.
        Ok(frame) => request.accept_with_frame(frame)?,
    };
    let responses = &tally.details.responses;
    let (request, stream) =
        (timeout(REQUEST_TIMEOUT, resolved.resolve()).await?).inspect_err(|error| {
            // h3 gives this response itself.
            if matches!(error, StreamError::HeaderTooBig { .. }) {
                responses.count(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE);
            }
        })?;
    // Dropping the other half reads the rest of the request.
    let (mut stream, _) = stream.split();

    let output = response.output.clone();
    let input = &output.input;
    let (reply, _charge) = site.respond(&request, &input.account).await;
    let (head, mut body) = reply.into_parts();
    responses.count(head.status);
    let mut logged = Entry::new(|| input.quic.remote_address(), &request, head.status);
    let rank = Rank::of(request.headers(), stream.send_id().index());
    drop(request);
    let send = async {
        let head = http::Response::from_parts(head, ());
        response.set_rank(stream.send_id(), rank);
        stream.send_response(head).await?;
        while let Some(chunk) = response.next_chunk(&mut body).await? {
            let len = chunk.len() as u64;
            stream.send_data(chunk).await?;
            responses.add_bytes(len);
            if let Some(entry) = &mut logged {
                entry.bytes += len;
            }
        }
        if let Some(entry) = &mut logged {
            entry.is_complete = true;
        }
        anyhow::Ok(stream.finish().await?)
    };
    let (error, code) = match output.unless_stalled(send).await {
        Ok(Ok(())) => return Ok(()),
        Ok(Err(error)) if error.is::<StreamError>() => (error, Code::H3_REQUEST_CANCELLED),
        Ok(Err(error)) => (error, Code::H3_INTERNAL_ERROR),
        Err(stalled) => (stalled.into(), Code::H3_REQUEST_CANCELLED),
    };
    // A clean end would pass a cut-off file for a whole one.
    stream.stop_stream(code);
    Err(error)
}

/// Resets a request whose headers were not read.
///
/// h3 forgets a stream only if it has been given the stream's headers, and would otherwise remember
/// its ID until the connection ends. So it gets an empty list of them.
fn abandon(mut request: Resolver<impl Connection>, code: Code) {
    const NO_FIELDS: Bytes = Bytes::from_static(&[0, 0]);
    request.frame_stream.reset(code.value());
    let _ = request.accept_with_frame(Ok(Some(Frame::Headers(NO_FIELDS))));
}

/// Stands in for headers that are too long to hold, so that h3 answers them with its own 431.
fn too_many_fields() -> Bytes {
    // An entry of QPACK's static table. Each field counts for 32 bytes and more.
    const ACCEPT_ANYTHING: u8 = 0xdd;
    let mut fields = vec![0, 0];
    fields.resize(2 + MAX_HEADER_BYTES as usize / 32, ACCEPT_ANYTHING);
    fields.into()
}
