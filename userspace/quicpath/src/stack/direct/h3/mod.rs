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

mod convert;
mod streams;

use std::task::{Context, Poll, ready};

use ::h3::{
    error::Code,
    quic::{self, ConnectionErrorIncoming},
};
use bytes::Buf;
use futures_util::{FutureExt, future::LocalBoxFuture};
use quinn::ConnectionError;

use super::{connection::Connection as Quic, recv_stream, send_stream};
use convert::{Polled, connection_error, connection_lost, var_int};
pub use streams::{BidiStream, RecvStream, SendStream};

type Halves = (send_stream::SendStream, recv_stream::RecvStream);

/// A connection for h3's client or server.
pub struct Connection {
    opener: OpenStreams,
    accept_bidi: Call<Halves>,
    accept_uni: Call<recv_stream::RecvStream>,
}

/// The part of a [`Connection`] that opens streams.
pub struct OpenStreams {
    quic: Quic,
    open_bidi: Call<Halves>,
    open_uni: Call<send_stream::SendStream>,
}

/// A call to the connection that lasts from one poll to the next.
struct Call<T>(Option<LocalBoxFuture<'static, Result<T, ConnectionError>>>);

impl<T> Call<T> {
    fn poll<F: Future<Output = Result<T, ConnectionError>> + 'static>(
        &mut self,
        cx: &mut Context<'_>,
        quic: &Quic,
        start: impl FnOnce(Quic) -> F,
    ) -> Polled<T, ConnectionError> {
        let call = self
            .0
            .get_or_insert_with(|| start(quic.clone()).boxed_local());
        let result = ready!(call.poll_unpin(cx));
        self.0 = None;
        Poll::Ready(result)
    }
}

impl Connection {
    /// Wraps a connection that has negotiated `h3`.
    pub fn new(connection: Quic) -> Self {
        Self {
            opener: OpenStreams::new(connection),
            accept_bidi: Call(None),
            accept_uni: Call(None),
        }
    }
}

impl<B: Buf> quic::Connection<B> for Connection {
    type RecvStream = RecvStream;
    type OpenStreams = OpenStreams;

    fn poll_accept_recv(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Polled<RecvStream, ConnectionErrorIncoming> {
        let accept = async |quic: Quic| quic.accept_uni().await;
        let accepted = self.accept_uni.poll(cx, &self.opener.quic, accept);
        accepted.map_ok(RecvStream::new).map_err(connection_error)
    }

    fn poll_accept_bidi(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Polled<BidiStream<B>, ConnectionErrorIncoming> {
        let accept = async |quic: Quic| quic.accept_bi().await;
        let accepted = self.accept_bidi.poll(cx, &self.opener.quic, accept);
        accepted.map_ok(BidiStream::new).map_err(connection_error)
    }

    fn opener(&self) -> OpenStreams {
        self.opener.clone()
    }
}

impl<B: Buf> quic::OpenStreams<B> for Connection {
    type BidiStream = BidiStream<B>;
    type SendStream = SendStream<B>;

    fn poll_open_bidi(&mut self, cx: &mut Context<'_>) -> Polled<BidiStream<B>> {
        self.opener.poll_open_bidi(cx)
    }

    fn poll_open_send(&mut self, cx: &mut Context<'_>) -> Polled<SendStream<B>> {
        self.opener.poll_open_send(cx)
    }

    fn close(&mut self, code: Code, reason: &[u8]) {
        quic::OpenStreams::<B>::close(&mut self.opener, code, reason);
    }
}

impl OpenStreams {
    fn new(quic: Quic) -> Self {
        Self {
            quic,
            open_bidi: Call(None),
            open_uni: Call(None),
        }
    }
}

impl Clone for OpenStreams {
    fn clone(&self) -> Self {
        Self::new(self.quic.clone())
    }
}

impl<B: Buf> quic::OpenStreams<B> for OpenStreams {
    type BidiStream = BidiStream<B>;
    type SendStream = SendStream<B>;

    fn poll_open_bidi(&mut self, cx: &mut Context<'_>) -> Polled<BidiStream<B>> {
        let opened = (self.open_bidi).poll(cx, &self.quic, async |quic: Quic| quic.open_bi().await);
        opened.map_ok(BidiStream::new).map_err(connection_lost)
    }

    fn poll_open_send(&mut self, cx: &mut Context<'_>) -> Polled<SendStream<B>> {
        let opened = (self.open_uni).poll(cx, &self.quic, async |quic: Quic| quic.open_uni().await);
        opened.map_ok(SendStream::new).map_err(connection_lost)
    }

    fn close(&mut self, code: Code, reason: &[u8]) {
        self.quic.close(var_int(code.value()), reason);
    }
}
