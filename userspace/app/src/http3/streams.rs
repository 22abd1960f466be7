//! A client's streams as h3 reads and writes them, within the budget and on either engine.
//!
//! The plain streams of the library and of h3-quinn would copy all output, hide when quinn frees it,
//! let h3 buffer any input, and end unread streams with a code that HTTP/3 does not have.

use std::{
    pin::pin,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{Buf, Bytes};
use futures_util::FutureExt;
use h3::{
    error::Code,
    quic::{self, StreamErrorIncoming, StreamId, WriteBuf},
};
use quicpath::direct::h3::{ForBodies, Streams, read_error, stream_id, var_int, write_error};
use quinn::{ConnectionError, Dir, VarInt, WriteError};
use tokio::{runtime::Handle, task::spawn_local, time::timeout};

use super::{output::Output, priority::Writer};
use crate::{
    budget::{Account, Charge, Need, Resource},
    engine::{self, Connection, RecvStream as _, SendStream as _, Stoppable},
    input::Input,
};

const MAX_HELD_BYTES: usize = 64 << 10;
const MAX_PIECE_LEN: usize = 16 << 10;
/// h3 walks all pieces each time one is added, so even the smallest has a price.
const LEAST_COST: usize = 128;
/// The charge for a request or a connection covers this much.
const PREPAID_BYTES: usize = 2 << 10;

/// How much of a request's unwanted rest is read, and for how long, before the client is stopped.
const MAX_REST_LEN: usize = 1 << 20;
const REST_TIMEOUT: Duration = Duration::from_secs(10);
const REST_READER_MEMORY: u64 = 2 << 10;

/// The types of QPACK's encoder and decoder streams (RFC 9204, section 4.2).
const QPACK_STREAMS: [u8; 2] = [0x02, 0x03];

const HEADERS_FRAME: u8 = 0x01;
/// A connection's own charge covers headers of this length on each of its streams.
const USUAL_HEADERS_LEN: usize = 256;

type Polled<T> = Poll<Result<T, StreamErrorIncoming>>;

impl<C: Connection> ForBodies<Bytes> for SendStream<C> {
    type Stream = Self;

    fn for_bodies(self) -> Self {
        self
    }
}

impl<C: Connection> Streams for Output<C> {
    type Send = SendStream<C>;
    type Recv = RecvStream<C>;

    async fn accept_uni(&self) -> Result<Self::Recv, ConnectionError> {
        Ok(RecvStream::new(self.input.quic.accept_uni().await?, self))
    }

    async fn accept_bi(&self) -> Result<(Self::Send, Self::Recv), ConnectionError> {
        let (send, receive) = self.input.quic.accept_bi().await?;
        Ok((SendStream::new(send, self), RecvStream::new(receive, self)))
    }

    async fn open_uni(&self) -> Result<Self::Send, ConnectionError> {
        Ok(SendStream::new(self.input.quic.open_uni().await?, self))
    }

    async fn open_bi(&self) -> Result<(Self::Send, Self::Recv), ConnectionError> {
        let (send, receive) = self.input.quic.open_bi().await?;
        Ok((SendStream::new(send, self), RecvStream::new(receive, self)))
    }

    fn close(&self, code: VarInt, reason: &[u8]) {
        self.input.quic.close(code, reason);
    }
}

pub(crate) fn close_for_load(quic: &impl Connection, reason: &str) {
    quic.close(var_int(Code::H3_EXCESSIVE_LOAD), reason.as_bytes());
}

#[derive(Debug, thiserror::Error)]
#[error("a frame is too long, or in too many pieces")]
pub(super) struct LongFrame;

/// Limits what h3 holds of a stream, and reads on where h3 stops.
///
/// h3 buffers a frame whole, whatever length it declares, and for ever if it is malformed in
/// certain ways. So this counts the pieces that h3 has yet to drop, and trusts no parser.
pub(super) struct RecvStream<C: Connection> {
    /// `None` once it has ended, or another task reads it.
    stream: Option<C::RecvStream>,
    id: quinn::StreamId,
    input: Rc<Input<C>>,
    held: Arc<AtomicUsize>,
    paid: usize,
    charges: Vec<Charge>,
}

/// A copy, because quinn's own piece keeps the whole buffer that it arrived in.
struct Piece {
    bytes: Box<[u8]>,
    held: Arc<AtomicUsize>,
}

impl AsRef<[u8]> for Piece {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        (self.held).fetch_sub(self.bytes.len().max(LEAST_COST), Relaxed);
    }
}

impl<C: Connection> RecvStream<C> {
    fn new(stream: C::RecvStream, output: &Output<C>) -> Self {
        Self {
            id: stream.id(),
            stream: Some(stream),
            input: output.input.clone(),
            held: Arc::default(),
            paid: PREPAID_BYTES,
            charges: Vec::new(),
        }
    }

    fn lend(&mut self, bytes: &[u8]) -> Result<Bytes, StreamErrorIncoming> {
        let cost = bytes.len().max(LEAST_COST);
        let held = self.held.fetch_add(cost, Relaxed) + cost;
        let piece = Piece {
            bytes: bytes.into(),
            held: self.held.clone(),
        };
        if held > self.paid {
            let more = held.next_power_of_two() - self.paid;
            // Twice, for what h3 and the allocator add to each piece.
            let charge =
                (self.input.account).take(Resource::Memory, 2 * more as u64, Need::Essential);
            let full = || StreamErrorIncoming::Unknown("there is no memory for it".into());
            self.charges.push(charge.ok_or_else(full)?);
            self.paid += more;
        }
        Ok(Bytes::from_owner(piece))
    }
}

impl<C: Connection> quic::RecvStream for RecvStream<C> {
    type Buf = Bytes;

    fn poll_data(&mut self, cx: &mut Context<'_>) -> Polled<Option<Bytes>> {
        if self.held.load(Relaxed) > MAX_HELD_BYTES {
            // A request can fail alone, but a connection cannot go on without its control stream.
            if self.id.dir() == Dir::Uni {
                self.input.account.note_long_frame();
                close_for_load(&self.input.quic, &LongFrame.to_string());
            }
            return Poll::Ready(Err(StreamErrorIncoming::Unknown(LongFrame.into())));
        }
        let Some(stream) = &mut self.stream else {
            return Poll::Ready(Ok(None));
        };
        let read = ready!(pin!(stream.read_chunk(MAX_PIECE_LEN, true)).poll(cx));
        let Ok(Some(chunk)) = read else {
            self.stream = None;
            return Poll::Ready(read.map(|_| None).map_err(read_error));
        };
        self.input.note_read(1, chunk.bytes.len());
        // h3 never reads these past their type, so they would use up the connection's window.
        if (self.id.dir(), chunk.offset) == (Dir::Uni, 0)
            && (chunk.bytes.first()).is_some_and(|kind| QPACK_STREAMS.contains(kind))
            && let Some(mut stream) = self.stream.take()
        {
            let input = self.input.clone();
            spawn_local(async move { discard(&mut stream, usize::MAX, &input).await });
        }
        Poll::Ready(self.lend(&chunk.bytes).map(Some))
    }

    fn stop_sending(&mut self, code: u64) {
        if let Some(mut stream) = self.stream.take() {
            let _ = stream.stop(var_int(code));
        }
    }

    fn recv_id(&self) -> StreamId {
        stream_id(self.id)
    }
}

/// quinn would send STOP_SENDING with code 0 for a stream whose FIN was not read, and clients take
/// that for a failed request. So the rest is read, and only a long or slow one is stopped, with the
/// code of RFC 9114, section 4.1.
impl<C: Connection> Drop for RecvStream<C> {
    fn drop(&mut self) {
        let Some(stream) = self.stream.take() else {
            return;
        };
        let mut rest = Rest(stream);
        if discard(&mut rest.0, MAX_REST_LEN, &self.input)
            .now_or_never()
            .is_some()
        {
            return;
        }
        let input = self.input.clone();
        let charge = (input.account).take(Resource::Memory, REST_READER_MEMORY, Need::Speed);
        if let (Some(charge), Ok(_runtime)) = (charge, Handle::try_current()) {
            spawn_local(async move {
                let _ = timeout(REST_TIMEOUT, discard(&mut rest.0, MAX_REST_LEN, &input)).await;
                drop((rest, charge));
            });
        }
    }
}

struct Rest<S: engine::RecvStream>(S);

impl<S: engine::RecvStream> Drop for Rest<S> {
    fn drop(&mut self) {
        // It does nothing to a stream that was read to its end.
        let _ = self.0.stop(var_int(Code::H3_NO_ERROR));
    }
}

async fn discard<C: Connection>(stream: &mut C::RecvStream, mut left: usize, input: &Input<C>) {
    while left > 0 {
        let Ok(Some(chunk)) = stream.read_chunk(left, true).await else {
            return;
        };
        input.note_read(1, chunk.bytes.len());
        left -= chunk.bytes.len();
    }
}

/// Writes h3's frames without copying them, so that a payload is dropped exactly when quinn has no
/// more use for it.
pub(super) struct SendStream<C: Connection> {
    stream: C::SendStream,
    writer: Writer,
    account: Account,
    /// What quinn has yet to take of a frame's header and payload.
    frame: [Bytes; 2],
}

/// A frame that was read up to its payload.
struct Payload {
    frame: WriteBuf<Bytes>,
    _charge: Option<Charge>,
}

impl AsRef<[u8]> for Payload {
    fn as_ref(&self) -> &[u8] {
        self.frame.chunk()
    }
}

impl<C: Connection> SendStream<C> {
    fn new(stream: C::SendStream, output: &Output<C>) -> Self {
        Self {
            stream,
            writer: Writer::new(output.write_queue.clone()),
            account: output.input.account.clone(),
            frame: Default::default(),
        }
    }

    fn is_writing(&self) -> bool {
        self.frame.iter().any(|part| !part.is_empty())
    }
}

impl<C: Connection> quic::SendStream<Bytes> for SendStream<C> {
    fn send_data<T: Into<WriteBuf<Bytes>>>(&mut self, data: T) -> Result<(), StreamErrorIncoming> {
        if self.is_writing() {
            return Err(StreamErrorIncoming::Unknown("a frame is unfinished".into()));
        }
        let mut frame = data.into();
        let header = frame.copy_to_bytes(frame.chunk().len());
        let is_head = header.first() == Some(&HEADERS_FRAME);
        if is_head && let Some(rank) = self.writer.adopt_rank(self.send_id()) {
            // A stream that is closed says so at the write.
            let _ = self.stream.set_priority(rank.stream_priority());
        }
        // A redirect repeats the request's query, and may stay in quinn after the request has ended.
        let mut charge = None;
        if is_head && frame.remaining() > USUAL_HEADERS_LEN {
            let len = frame.remaining() as u64;
            let full = || StreamErrorIncoming::Unknown("there is no memory for its headers".into());
            charge =
                Some((self.account.take(Resource::Memory, len, Need::Essential)).ok_or_else(full)?);
        }
        self.frame = [
            header,
            Bytes::from_owner(Payload {
                frame,
                _charge: charge,
            }),
        ];
        Ok(())
    }

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Polled<()> {
        while self.is_writing() {
            let write =
                |cx: &mut Context<'_>| pin!(self.stream.write_chunks(&mut self.frame)).poll(cx);
            let written = self.writer.poll(cx, write);
            // While the connection's window is full, quinn does not tell a writer that it was stopped.
            if written.is_pending()
                && let Some(Ok(Some(code))) = self.stream.stopped().now_or_never()
            {
                return Poll::Ready(Err(write_error(WriteError::Stopped(code))));
            }
            ready!(written).map_err(write_error)?;
        }
        self.frame = Default::default();
        self.writer.leave_queue();
        Poll::Ready(Ok(()))
    }

    fn poll_finish(&mut self, _: &mut Context<'_>) -> Polled<()> {
        Poll::Ready((self.stream.finish()).map_err(|error| write_error(error.into())))
    }

    fn reset(&mut self, code: u64) {
        let _ = self.stream.reset(var_int(code));
    }

    fn send_id(&self) -> StreamId {
        stream_id(self.stream.id())
    }
}
