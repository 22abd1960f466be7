//! Limits how much of each incoming stream h3 holds. Everything else passes straight through.
//!
//! h3 buffers a frame whole, whatever length it declares, and for ever if it is malformed in
//! certain ways. So this counts the pieces that h3 has yet to drop, and trusts no parser.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use h3::{
    error::Code,
    quic::{self, ConnectionErrorIncoming, StreamErrorIncoming, StreamId, WriteBuf},
};
use quinn::VarInt;

const MAX_HELD_BYTES: usize = 64 * 1024;
/// h3 walks all pieces each time one is added, so even the smallest has a price.
const LEAST_COST: usize = 128;

type Polled<T, E = StreamErrorIncoming> = Poll<Result<T, E>>;

/// A connection, or its handle for opening streams.
pub(super) struct Guarded<T> {
    inner: T,
    quic: quinn::Connection,
}

pub(super) type Connection = Guarded<h3_quinn::Connection>;

pub(super) struct Stream<S> {
    inner: S,
    held: Arc<AtomicUsize>,
    quic: quinn::Connection,
}

struct Piece {
    bytes: Bytes,
    held: Arc<AtomicUsize>,
}

impl Piece {
    fn lend(bytes: Bytes, held: Arc<AtomicUsize>) -> Bytes {
        held.fetch_add(bytes.len().max(LEAST_COST), Relaxed);
        Bytes::from_owner(Self { bytes, held })
    }
}

impl AsRef<[u8]> for Piece {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        self.held
            .fetch_sub(self.bytes.len().max(LEAST_COST), Relaxed);
    }
}

impl Connection {
    pub(super) fn new(quic: quinn::Connection) -> Self {
        let inner = h3_quinn::Connection::new(quic.clone());
        Self { inner, quic }
    }
}

impl<T> Guarded<T> {
    fn guard<S>(&self, inner: S) -> Stream<S> {
        let quic = self.quic.clone();
        Stream {
            inner,
            held: Arc::default(),
            quic,
        }
    }
}

impl quic::Connection<Bytes> for Connection {
    type RecvStream = Stream<h3_quinn::RecvStream>;
    type OpenStreams = Guarded<h3_quinn::OpenStreams>;

    fn poll_accept_recv(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Polled<Self::RecvStream, ConnectionErrorIncoming> {
        let accepted = quic::Connection::<Bytes>::poll_accept_recv(&mut self.inner, cx);
        accepted.map_ok(|stream| self.guard(stream))
    }

    fn poll_accept_bidi(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Polled<Self::BidiStream, ConnectionErrorIncoming> {
        (self.inner.poll_accept_bidi(cx)).map_ok(|stream| self.guard(stream))
    }

    fn opener(&self) -> Self::OpenStreams {
        Guarded {
            inner: quic::Connection::<Bytes>::opener(&self.inner),
            quic: self.quic.clone(),
        }
    }
}

impl<T> quic::OpenStreams<Bytes> for Guarded<T>
where
    T: quic::OpenStreams<Bytes, BidiStream = h3_quinn::BidiStream<Bytes>>,
{
    type BidiStream = Stream<T::BidiStream>;
    type SendStream = T::SendStream;

    fn poll_open_bidi(&mut self, cx: &mut Context<'_>) -> Polled<Self::BidiStream> {
        (self.inner.poll_open_bidi(cx)).map_ok(|stream| self.guard(stream))
    }

    fn poll_open_send(&mut self, cx: &mut Context<'_>) -> Polled<Self::SendStream> {
        self.inner.poll_open_send(cx)
    }

    fn close(&mut self, code: Code, reason: &[u8]) {
        self.inner.close(code, reason);
    }
}

impl<S: quic::RecvStream<Buf = Bytes>> quic::RecvStream for Stream<S> {
    type Buf = Bytes;

    fn poll_data(&mut self, cx: &mut Context<'_>) -> Polled<Option<Bytes>> {
        const REASON: &str = "a frame is too long, or in too many pieces";
        if self.held.load(Relaxed) <= MAX_HELD_BYTES {
            let piece = ready!(self.inner.poll_data(cx))?;
            return Poll::Ready(Ok(piece.map(|bytes| Piece::lend(bytes, self.held.clone()))));
        }
        let code = VarInt::from_u64(Code::H3_EXCESSIVE_LOAD.value()).unwrap_or_default();
        self.quic.close(code, REASON.as_bytes());
        Poll::Ready(Err(StreamErrorIncoming::Unknown(REASON.into())))
    }

    fn stop_sending(&mut self, code: u64) {
        self.inner.stop_sending(code);
    }

    fn recv_id(&self) -> StreamId {
        self.inner.recv_id()
    }
}

impl<S: quic::SendStream<Bytes>> quic::SendStream<Bytes> for Stream<S> {
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Polled<()> {
        self.inner.poll_ready(cx)
    }

    fn send_data<T: Into<WriteBuf<Bytes>>>(&mut self, data: T) -> Result<(), StreamErrorIncoming> {
        self.inner.send_data(data)
    }

    fn poll_finish(&mut self, cx: &mut Context<'_>) -> Polled<()> {
        self.inner.poll_finish(cx)
    }

    fn reset(&mut self, code: u64) {
        self.inner.reset(code);
    }

    fn send_id(&self) -> StreamId {
        self.inner.send_id()
    }
}
