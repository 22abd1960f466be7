//! [h3](::h3)'s transport traits on the direct engine, under the names that h3-quinn has.
//!
//! ```no_run
//! # async fn serve(connection: quicpath::direct::Connection) -> Result<(), quicpath::BoxError> {
//! let transport = quicpath::direct::h3::Connection::new(connection);
//! let mut http = h3::server::Connection::<_, bytes::Bytes>::new(transport).await?;
//! while let Some(request) = http.accept().await? {
//!     let (_request, mut stream) = request.resolve_request().await?;
//!     stream.send_response(Default::default()).await?;
//!     stream.finish().await?;
//! }
//! # Ok(())
//! # }
//! ```
//!
//! A server that must meter or order what h3 reads and writes implements [`Streams`], and keeps the
//! rest of this module. `quicpath serve` does, on both engines.

use std::{
    pin::{Pin, pin},
    rc::Rc,
    sync::Arc,
    task::{Context, Poll, ready},
};

use ::h3::{
    error::Code,
    quic::{self, ConnectionErrorIncoming, StreamErrorIncoming, StreamId, WriteBuf},
};
use bytes::{Buf, Bytes};
use futures_util::{FutureExt, future::LocalBoxFuture};
use quinn::{ConnectionError, ReadError, VarInt, WriteError};

use super::{connection::Connection as Quic, recv_stream, send_stream};

type Polled<T, E = StreamErrorIncoming> = Poll<Result<T, E>>;

/// Where a [`Connection`] gets its streams. Each method is quinn's of the same name.
#[allow(missing_docs, reason = "quinn documents each of them")]
pub trait Streams: 'static {
    type Send;
    type Recv: quic::RecvStream;

    fn accept_uni(&self) -> impl Future<Output = Result<Self::Recv, ConnectionError>>;
    fn accept_bi(&self) -> impl Future<Output = Result<(Self::Send, Self::Recv), ConnectionError>>;
    fn open_uni(&self) -> impl Future<Output = Result<Self::Send, ConnectionError>>;
    fn open_bi(&self) -> impl Future<Output = Result<(Self::Send, Self::Recv), ConnectionError>>;
    fn close(&self, code: VarInt, reason: &[u8]);
}

/// A sending half, before it is known which type `B` h3 has for bodies.
pub trait ForBodies<B: Buf> {
    /// What h3 writes to.
    type Stream: quic::SendStream<B>;

    /// Makes that of it.
    fn for_bodies(self) -> Self::Stream;
}

impl Streams for Quic {
    type Send = send_stream::SendStream;
    type Recv = RecvStream;

    async fn accept_uni(&self) -> Result<RecvStream, ConnectionError> {
        self.accept_uni().await.map(RecvStream)
    }

    async fn accept_bi(&self) -> Result<(Self::Send, RecvStream), ConnectionError> {
        let (send, receive) = self.accept_bi().await?;
        Ok((send, RecvStream(receive)))
    }

    async fn open_uni(&self) -> Result<Self::Send, ConnectionError> {
        self.open_uni().await
    }

    async fn open_bi(&self) -> Result<(Self::Send, RecvStream), ConnectionError> {
        let (send, receive) = self.open_bi().await?;
        Ok((send, RecvStream(receive)))
    }

    fn close(&self, code: VarInt, reason: &[u8]) {
        self.close(code, reason);
    }
}

/// A connection for h3's client or server.
pub struct Connection<S: Streams = Quic> {
    streams: Rc<S>,
    accept_uni: Call<S::Recv>,
    accept_bi: Call<(S::Send, S::Recv)>,
    open_uni: Call<S::Send>,
    open_bi: Call<(S::Send, S::Recv)>,
}

/// What opens streams: another handle of the connection.
pub type OpenStreams = Connection;

/// A call that lasts from one poll to the next.
struct Call<T>(Option<LocalBoxFuture<'static, Result<T, ConnectionError>>>);

impl<T> Call<T> {
    fn poll<S, F: Future<Output = Result<T, ConnectionError>> + 'static>(
        &mut self,
        cx: &mut Context<'_>,
        streams: &Rc<S>,
        start: impl FnOnce(Rc<S>) -> F,
    ) -> Polled<T, ConnectionErrorIncoming> {
        let call = (self.0).get_or_insert_with(|| start(streams.clone()).boxed_local());
        let result = ready!(call.poll_unpin(cx));
        self.0 = None;
        Poll::Ready(result.map_err(connection_error))
    }
}

impl Connection {
    /// Wraps a connection that has negotiated `h3`.
    pub fn new(connection: Quic) -> Self {
        Self::with_streams(Rc::new(connection))
    }
}

impl<S: Streams> Connection<S> {
    /// Gives h3 your own streams in place of the plain ones.
    pub fn with_streams(streams: Rc<S>) -> Self {
        Self {
            streams,
            accept_uni: Call(None),
            accept_bi: Call(None),
            open_uni: Call(None),
            open_bi: Call(None),
        }
    }
}

impl<S: Streams> Clone for Connection<S> {
    fn clone(&self) -> Self {
        Self::with_streams(self.streams.clone())
    }
}

impl<B: Buf, S: Streams<Send: ForBodies<B>>> quic::Connection<B> for Connection<S> {
    type RecvStream = S::Recv;
    type OpenStreams = Self;

    fn poll_accept_recv(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Polled<S::Recv, ConnectionErrorIncoming> {
        (self.accept_uni).poll(cx, &self.streams, async |it: Rc<S>| it.accept_uni().await)
    }

    fn poll_accept_bidi(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Polled<Self::BidiStream, ConnectionErrorIncoming> {
        (self.accept_bi)
            .poll(cx, &self.streams, async |it: Rc<S>| it.accept_bi().await)
            .map_ok(join)
    }

    fn opener(&self) -> Self {
        self.clone()
    }
}

impl<B: Buf, S: Streams<Send: ForBodies<B>>> quic::OpenStreams<B> for Connection<S> {
    type BidiStream = Halves<Self::SendStream, S::Recv>;
    type SendStream = <S::Send as ForBodies<B>>::Stream;

    fn poll_open_bidi(&mut self, cx: &mut Context<'_>) -> Polled<Self::BidiStream> {
        (self.open_bi)
            .poll(cx, &self.streams, async |it: Rc<S>| it.open_bi().await)
            .map_ok(join)
            .map_err(connection_lost)
    }

    fn poll_open_send(&mut self, cx: &mut Context<'_>) -> Polled<Self::SendStream> {
        (self.open_uni)
            .poll(cx, &self.streams, async |it: Rc<S>| it.open_uni().await)
            .map_ok(ForBodies::for_bodies)
            .map_err(connection_lost)
    }

    fn close(&mut self, code: Code, reason: &[u8]) {
        self.streams.close(var_int(code), reason);
    }
}

/// The receiving half of a stream.
pub struct RecvStream(recv_stream::RecvStream);

impl quic::RecvStream for RecvStream {
    type Buf = Bytes;

    fn poll_data(&mut self, cx: &mut Context<'_>) -> Polled<Option<Bytes>> {
        let read = pin!(self.0.read_chunk(usize::MAX, true)).poll(cx);
        read.map_ok(|chunk| Some(chunk?.bytes)).map_err(read_error)
    }

    fn stop_sending(&mut self, code: u64) {
        let _ = self.0.stop(var_int(code));
    }

    fn recv_id(&self) -> StreamId {
        stream_id(self.0.id())
    }
}

/// The sending half of a stream.
pub struct SendStream<B: Buf> {
    stream: send_stream::SendStream,
    /// What is yet to be written of a frame.
    frame: Option<WriteBuf<B>>,
}

impl<B: Buf> ForBodies<B> for send_stream::SendStream {
    type Stream = SendStream<B>;

    fn for_bodies(self) -> SendStream<B> {
        SendStream {
            stream: self,
            frame: None,
        }
    }
}

fn write_some(
    stream: &mut send_stream::SendStream,
    cx: &mut Context<'_>,
    bytes: &mut impl Buf,
) -> Polled<usize> {
    let len = ready!(Pin::new(stream).poll_write(cx, bytes.chunk())).map_err(write_error)?;
    bytes.advance(len);
    Poll::Ready(Ok(len))
}

impl<B: Buf> quic::SendStream<B> for SendStream<B> {
    fn send_data<T: Into<WriteBuf<B>>>(&mut self, data: T) -> Result<(), StreamErrorIncoming> {
        if self.frame.is_some() {
            return Err(StreamErrorIncoming::Unknown("a frame is unfinished".into()));
        }
        self.frame = Some(data.into());
        Ok(())
    }

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Polled<()> {
        while let Some(frame) = self.frame.as_mut().filter(|frame| frame.has_remaining()) {
            ready!(write_some(&mut self.stream, cx, frame))?;
        }
        self.frame = None;
        Poll::Ready(Ok(()))
    }

    fn poll_finish(&mut self, cx: &mut Context<'_>) -> Polled<()> {
        ready!(self.poll_ready(cx))?;
        Poll::Ready((self.stream.finish()).map_err(|error| write_error(error.into())))
    }

    fn reset(&mut self, code: u64) {
        let _ = self.stream.reset(var_int(code));
    }

    fn send_id(&self) -> StreamId {
        stream_id(self.stream.id())
    }
}

impl<B: Buf> quic::SendStreamUnframed<B> for SendStream<B> {
    fn poll_send<D: Buf>(&mut self, cx: &mut Context<'_>, bytes: &mut D) -> Polled<usize> {
        ready!(quic::SendStream::poll_ready(self, cx))?;
        write_some(&mut self.stream, cx, bytes)
    }
}

/// A stream in both directions.
pub type BidiStream<B> = Halves<SendStream<B>, RecvStream>;

/// Any two halves, joined to one stream.
pub struct Halves<S, R> {
    send: S,
    receive: R,
}

fn join<B: Buf, S: ForBodies<B>, R>((send, receive): (S, R)) -> Halves<S::Stream, R> {
    let send = send.for_bodies();
    Halves { send, receive }
}

impl<B: Buf, S: quic::SendStream<B>, R: quic::RecvStream> quic::BidiStream<B> for Halves<S, R> {
    type SendStream = S;
    type RecvStream = R;

    fn split(self) -> (S, R) {
        (self.send, self.receive)
    }
}

impl<S, R: quic::RecvStream> quic::RecvStream for Halves<S, R> {
    type Buf = R::Buf;

    fn poll_data(&mut self, cx: &mut Context<'_>) -> Polled<Option<R::Buf>> {
        self.receive.poll_data(cx)
    }

    fn stop_sending(&mut self, code: u64) {
        self.receive.stop_sending(code);
    }

    fn recv_id(&self) -> StreamId {
        self.receive.recv_id()
    }
}

impl<B: Buf, S: quic::SendStream<B>, R> quic::SendStream<B> for Halves<S, R> {
    fn send_data<T: Into<WriteBuf<B>>>(&mut self, data: T) -> Result<(), StreamErrorIncoming> {
        self.send.send_data(data)
    }

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Polled<()> {
        self.send.poll_ready(cx)
    }

    fn poll_finish(&mut self, cx: &mut Context<'_>) -> Polled<()> {
        self.send.poll_finish(cx)
    }

    fn reset(&mut self, code: u64) {
        self.send.reset(code);
    }

    fn send_id(&self) -> StreamId {
        self.send.send_id()
    }
}

impl<B: Buf, S: quic::SendStreamUnframed<B>, R> quic::SendStreamUnframed<B> for Halves<S, R> {
    fn poll_send<D: Buf>(&mut self, cx: &mut Context<'_>, bytes: &mut D) -> Polled<usize> {
        self.send.poll_send(cx, bytes)
    }
}

/// One of h3's error codes, as quinn takes it.
pub fn var_int(code: impl Into<u64>) -> VarInt {
    VarInt::from_u64(code.into()).unwrap_or(VarInt::MAX)
}

/// A stream's ID, as h3 takes it.
pub fn stream_id(id: quinn::StreamId) -> StreamId {
    StreamId::try_from(u64::from(id)).expect("both crates take any 62 bits")
}

/// A failed read, as h3 takes it.
pub fn read_error(error: ReadError) -> StreamErrorIncoming {
    match error {
        ReadError::Reset(code) => terminated(code),
        ReadError::ConnectionLost(error) => connection_lost(connection_error(error)),
        other => StreamErrorIncoming::Unknown(other.into()),
    }
}

/// A failed write, as h3 takes it.
pub fn write_error(error: WriteError) -> StreamErrorIncoming {
    match error {
        WriteError::Stopped(code) => terminated(code),
        WriteError::ConnectionLost(error) => connection_lost(connection_error(error)),
        other => StreamErrorIncoming::Unknown(other.into()),
    }
}

fn terminated(code: VarInt) -> StreamErrorIncoming {
    let error_code = code.into();
    StreamErrorIncoming::StreamTerminated { error_code }
}

fn connection_lost(connection_error: ConnectionErrorIncoming) -> StreamErrorIncoming {
    StreamErrorIncoming::ConnectionErrorIncoming { connection_error }
}

fn connection_error(error: ConnectionError) -> ConnectionErrorIncoming {
    match error {
        ConnectionError::ApplicationClosed(close) => ConnectionErrorIncoming::ApplicationClose {
            error_code: close.error_code.into(),
        },
        ConnectionError::TimedOut => ConnectionErrorIncoming::Timeout,
        other => ConnectionErrorIncoming::Undefined(Arc::new(other)),
    }
}
