//! One HTTP/3 request, from its first byte to the end of its response.

use std::{future::poll_fn, rc::Rc, sync::Arc, time::Duration};

use anyhow::{Result, bail};
use bytes::Bytes;
use h3::{
    error::{Code, StreamError},
    frame::FrameStreamError,
    proto::frame::Frame,
    quic::{SendStream, StreamErrorIncoming},
};
use http::StatusCode;
use tokio::time::timeout;

use super::{
    MAX_HEADER_BYTES,
    output::{Output, Response},
    priority::Rank,
    receive::LongFrame,
    transport,
};
use crate::{Tally, access::Entry, engine::Connection, site::Site, tally::count};

pub(crate) const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) type Resolver<C> = h3::server::RequestResolver<transport::Connection<C>, Bytes>;

/// Resets a request whose headers were not read.
///
/// h3 forgets a stream only if it has been given the stream's headers, and would otherwise remember
/// its ID until the connection ends. So it gets an empty list of them.
pub(super) fn abandon(mut request: Resolver<impl Connection>, code: Code) {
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

pub(super) async fn respond<C: Connection>(
    mut request: Resolver<C>,
    mut response: Response<C>,
    output: Rc<Output<C>>,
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
