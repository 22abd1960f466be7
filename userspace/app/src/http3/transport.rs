//! h3's view of a QUIC connection. h3-quinn's would copy all output, hide when quinn frees it, and
//! end unread streams with a code that HTTP/3 does not have.

use std::{
    rc::Rc,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures_util::{FutureExt, future::LocalBoxFuture};
use h3::{
    error::Code,
    quic::{self, ConnectionErrorIncoming, StreamErrorIncoming, StreamId, WriteBuf},
};
use quinn::ConnectionError;

use super::{
    convert::{Polled, connection_error, var_int},
    receive::RecvStream,
    send::SendStream,
    write_queue::WriteQueue,
};
use crate::{
    engine::{self, Halves},
    input::Input,
};

/// A call to quinn that lasts from one poll to the next.
struct Call<T>(Option<LocalBoxFuture<'static, Result<T, ConnectionError>>>);

impl<T> Call<T> {
    fn poll<C: Clone, F>(
        &mut self,
        cx: &mut Context<'_>,
        quic: &C,
        start: impl FnOnce(C) -> F,
    ) -> Polled<T, ConnectionErrorIncoming>
    where
        F: Future<Output = Result<T, ConnectionError>> + 'static,
    {
        let call = self
            .0
            .get_or_insert_with(|| start(quic.clone()).boxed_local());
        let result = ready!(call.poll_unpin(cx));
        self.0 = None;
        Poll::Ready(result.map_err(connection_error))
    }
}

pub(super) struct Connection<C: engine::Connection> {
    input: Rc<Input<C>>,
    write_queue: Arc<WriteQueue>,
    accept_bidi: Call<Halves<C>>,
    accept_uni: Call<C::RecvStream>,
    open_uni: Call<C::SendStream>,
}

impl<C: engine::Connection> Connection<C> {
    pub(super) fn new(input: Rc<Input<C>>, write_queue: Arc<WriteQueue>) -> Self {
        Self {
            input,
            write_queue,
            accept_bidi: Call(None),
            accept_uni: Call(None),
            open_uni: Call(None),
        }
    }

    fn send_stream(&self, stream: C::SendStream) -> SendStream<C> {
        SendStream::new(stream, self.write_queue.clone(), self.input.account.clone())
    }
}

impl<C: engine::Connection> quic::Connection<Bytes> for Connection<C> {
    type RecvStream = RecvStream<C>;
    type OpenStreams = Self;

    fn poll_accept_recv(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Polled<RecvStream<C>, ConnectionErrorIncoming> {
        let accept = async |quic: C| quic.accept_uni().await;
        let accepted = self.accept_uni.poll(cx, &self.input.quic, accept);
        accepted.map_ok(|stream| RecvStream::new(stream, self.input.clone()))
    }

    fn poll_accept_bidi(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Polled<BidiStream<C>, ConnectionErrorIncoming> {
        let accept = async |quic: C| quic.accept_bi().await;
        let accepted = self.accept_bidi.poll(cx, &self.input.quic, accept);
        accepted.map_ok(|(send, receive)| BidiStream {
            send: self.send_stream(send),
            receive: RecvStream::new(receive, self.input.clone()),
        })
    }

    fn opener(&self) -> Self {
        Self::new(self.input.clone(), self.write_queue.clone())
    }
}

impl<C: engine::Connection> quic::OpenStreams<Bytes> for Connection<C> {
    type BidiStream = BidiStream<C>;
    type SendStream = SendStream<C>;

    fn poll_open_bidi(&mut self, _: &mut Context<'_>) -> Polled<BidiStream<C>> {
        let reason = "an HTTP/3 server opens no bidirectional stream";
        Poll::Ready(Err(StreamErrorIncoming::Unknown(reason.into())))
    }

    fn poll_open_send(&mut self, cx: &mut Context<'_>) -> Polled<SendStream<C>> {
        let open = async |quic: C| quic.open_uni().await;
        (self.open_uni.poll(cx, &self.input.quic, open))
            .map_ok(|stream| self.send_stream(stream))
            .map_err(
                |connection_error| StreamErrorIncoming::ConnectionErrorIncoming {
                    connection_error,
                },
            )
    }

    fn close(&mut self, code: Code, reason: &[u8]) {
        self.input.quic.close(var_int(code.value()), reason);
    }
}

pub(super) struct BidiStream<C: engine::Connection> {
    send: SendStream<C>,
    receive: RecvStream<C>,
}

impl<C: engine::Connection> quic::BidiStream<Bytes> for BidiStream<C> {
    type SendStream = SendStream<C>;
    type RecvStream = RecvStream<C>;

    fn split(self) -> (SendStream<C>, RecvStream<C>) {
        (self.send, self.receive)
    }
}

impl<C: engine::Connection> quic::RecvStream for BidiStream<C> {
    type Buf = Bytes;

    fn poll_data(&mut self, cx: &mut Context<'_>) -> Polled<Option<Bytes>> {
        self.receive.poll_data(cx)
    }

    fn stop_sending(&mut self, code: u64) {
        self.receive.stop_sending(code);
    }

    fn recv_id(&self) -> StreamId {
        self.receive.recv_id()
    }
}

impl<C: engine::Connection> quic::SendStream<Bytes> for BidiStream<C> {
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Polled<()> {
        self.send.poll_ready(cx)
    }

    fn send_data<T: Into<WriteBuf<Bytes>>>(&mut self, data: T) -> Result<(), StreamErrorIncoming> {
        self.send.send_data(data)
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
