//! Streams as h3 reads and writes them.

use std::{
    pin::{Pin, pin},
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use h3::quic::{self, StreamErrorIncoming, StreamId, WriteBuf};

use super::convert::{Polled, read_error, stream_id, var_int, write_error};
use crate::stack::direct::{recv_stream, send_stream};

/// The receiving half of a stream.
pub struct RecvStream(recv_stream::RecvStream);

/// The sending half of a stream.
pub struct SendStream<B: Buf> {
    stream: send_stream::SendStream,
    /// What is yet to be written of a frame.
    frame: Option<WriteBuf<B>>,
}

/// A stream in both directions.
pub struct BidiStream<B: Buf> {
    send: SendStream<B>,
    receive: RecvStream,
}

impl RecvStream {
    pub(super) fn new(stream: recv_stream::RecvStream) -> Self {
        Self(stream)
    }
}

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

impl<B: Buf> SendStream<B> {
    pub(super) fn new(stream: send_stream::SendStream) -> Self {
        Self {
            stream,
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

impl<B: Buf> BidiStream<B> {
    pub(super) fn new((send, receive): (send_stream::SendStream, recv_stream::RecvStream)) -> Self {
        Self {
            send: SendStream::new(send),
            receive: RecvStream::new(receive),
        }
    }
}

impl<B: Buf> quic::BidiStream<B> for BidiStream<B> {
    type SendStream = SendStream<B>;
    type RecvStream = RecvStream;

    fn split(self) -> (SendStream<B>, RecvStream) {
        (self.send, self.receive)
    }
}

impl<B: Buf> quic::RecvStream for BidiStream<B> {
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

impl<B: Buf> quic::SendStream<B> for BidiStream<B> {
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

impl<B: Buf> quic::SendStreamUnframed<B> for BidiStream<B> {
    fn poll_send<D: Buf>(&mut self, cx: &mut Context<'_>, bytes: &mut D) -> Polled<usize> {
        self.send.poll_send(cx, bytes)
    }
}
