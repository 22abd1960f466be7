//! Writes h3's frames to a stream without copying them, so that a payload is dropped exactly when
//! quinn has no more use for it.

use std::{
    pin::pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use futures_util::FutureExt;
use h3::quic::{self, StreamErrorIncoming, StreamId, WriteBuf};
use quinn::WriteError;

use super::{
    convert::{Polled, connection_lost, stream_id, var_int},
    write_queue::{WriteQueue, Writer},
};
use crate::{
    budget::{Account, Charge, Need, Resource},
    engine::{Connection, SendStream as _},
};

const HEADERS_FRAME: u8 = 0x01;
/// A connection's own charge covers headers of this length on each of its streams.
const USUAL_HEADERS_LEN: usize = 256;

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
    pub(super) fn new(
        stream: C::SendStream,
        write_queue: Arc<WriteQueue>,
        account: Account,
    ) -> Self {
        Self {
            stream,
            writer: Writer::new(write_queue),
            account,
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
        let finished = self.stream.finish();
        Poll::Ready(finished.map_err(|error| StreamErrorIncoming::Unknown(error.into())))
    }

    fn reset(&mut self, code: u64) {
        let _ = self.stream.reset(var_int(code));
    }

    fn send_id(&self) -> StreamId {
        stream_id(self.stream.id())
    }
}

fn write_error(error: WriteError) -> StreamErrorIncoming {
    match error {
        WriteError::Stopped(code) => StreamErrorIncoming::StreamTerminated {
            error_code: code.into(),
        },
        WriteError::ConnectionLost(error) => connection_lost(error),
        other => StreamErrorIncoming::Unknown(other.into()),
    }
}
