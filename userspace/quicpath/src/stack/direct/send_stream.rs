//! The sending half of a stream.

use std::{
    fmt,
    future::poll_fn,
    io,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use quinn::{ClosedStream, StoppedError, StreamId, VarInt, WriteError, Written};
use quinn_proto::FinishError;

use super::connection_state::{ConnectionRef, StreamRef, Topic};

/// Sends a stream's bytes, as [`quinn::SendStream`] does. Dropping it finishes the stream.
pub struct SendStream {
    half: StreamRef,
}

impl SendStream {
    pub(super) fn new(connection: ConnectionRef, id: StreamId, is_0rtt: bool) -> Self {
        Self {
            half: StreamRef::new(connection, id, is_0rtt),
        }
    }

    /// Writes as much as flow control allows, and says how much. If the future is dropped
    /// unfinished, nothing was written.
    pub async fn write(&mut self, bytes: &[u8]) -> Result<usize, WriteError> {
        poll_fn(|cx| self.poll_with(cx, |stream| stream.write(bytes))).await
    }

    /// Writes all of the bytes. If the future is dropped unfinished, some may have been written.
    pub async fn write_all(&mut self, mut bytes: &[u8]) -> Result<(), WriteError> {
        while !bytes.is_empty() {
            bytes = &bytes[self.write(bytes).await?..];
        }
        Ok(())
    }

    /// As [`Self::write`], without a copy. It takes what it writes out of `chunks`.
    pub async fn write_chunks(&mut self, chunks: &mut [Bytes]) -> Result<Written, WriteError> {
        poll_fn(|cx| self.poll_with(cx, |stream| stream.write_chunks(chunks))).await
    }

    /// As [`Self::write_all`], without a copy.
    pub async fn write_chunk(&mut self, chunk: Bytes) -> Result<(), WriteError> {
        self.write_all_chunks(&mut [chunk]).await
    }

    /// As [`Self::write_chunk`], for one chunk after another.
    pub async fn write_all_chunks(&mut self, mut chunks: &mut [Bytes]) -> Result<(), WriteError> {
        while !chunks.is_empty() {
            let whole = self.write_chunks(chunks).await?.chunks;
            chunks = &mut chunks[whole..];
        }
        Ok(())
    }

    /// One poll of [`Self::write`].
    pub fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<Result<usize, WriteError>> {
        self.poll_with(cx, |stream| stream.write(bytes))
    }

    fn poll_with<T>(
        &mut self,
        cx: &Context<'_>,
        write: impl FnOnce(&mut quinn_proto::SendStream<'_>) -> Result<T, quinn_proto::WriteError>,
    ) -> Poll<Result<T, WriteError>> {
        use quinn_proto::WriteError as Refusal;
        let state = &mut *self.half.connection.state();
        if self.half.is_rejected(state) {
            return Poll::Ready(Err(WriteError::ZeroRttRejected));
        }
        if let Some(error) = &state.error {
            return Poll::Ready(Err(error.clone().into()));
        }
        let mut stream = state.proto.send_stream(self.half.id);
        match write(&mut stream) {
            Ok(written) => {
                self.half.connection.note_change(state);
                Poll::Ready(Ok(written))
            }
            Err(Refusal::Blocked) => {
                // quinn-proto looks at the connection's window first, and then may never say more.
                let stopped = stream.stopped();
                // The refusal may have queued DATA_BLOCKED or STREAM_DATA_BLOCKED.
                self.half.connection.note_change(state);
                if let Ok(Some(code)) = stopped {
                    return Poll::Ready(Err(WriteError::Stopped(code)));
                }
                self.half.wait(Topic::Writable, cx)
            }
            Err(Refusal::Stopped(code)) => Poll::Ready(Err(WriteError::Stopped(code))),
            Err(Refusal::ClosedStream) => Poll::Ready(Err(WriteError::ClosedStream)),
        }
    }

    /// Ends the stream after what was written. It fails if the stream was finished or reset before.
    pub fn finish(&mut self) -> Result<(), ClosedStream> {
        let state = &mut *self.half.connection.state();
        if self.half.is_rejected(state) {
            return Err(ClosedStream::default());
        }
        match state.proto.send_stream(self.half.id).finish() {
            Ok(()) => {
                self.half.connection.note_change(state);
                Ok(())
            }
            // `stopped` tells of that, and the drop answers it.
            Err(FinishError::Stopped(_)) => Ok(()),
            Err(FinishError::ClosedStream) => Err(ClosedStream::default()),
        }
    }

    /// Abandons the stream. What was lost on the way is not sent again.
    pub fn reset(&mut self, code: VarInt) -> Result<(), ClosedStream> {
        let state = &mut *self.half.connection.state();
        if !self.half.is_rejected(state) {
            state.proto.send_stream(self.half.id).reset(code)?;

            self.half.connection.note_change(state);
        }
        Ok(())
    }

    /// Streams with a higher priority send first, and those with the same take turns. It starts at 0.
    pub fn set_priority(&self, priority: i32) -> Result<(), ClosedStream> {
        self.with_stream(|stream| stream.set_priority(priority))
    }

    /// What [`Self::set_priority`] set.
    pub fn priority(&self) -> Result<i32, ClosedStream> {
        self.with_stream(|stream| stream.priority())
    }

    fn with_stream<T>(
        &self,
        act: impl FnOnce(&mut quinn_proto::SendStream<'_>) -> Result<T, ClosedStream>,
    ) -> Result<T, ClosedStream> {
        let state = &mut *self.half.connection.state();
        if self.half.is_rejected(state) {
            return Err(ClosedStream::default());
        }
        act(&mut state.proto.send_stream(self.half.id))
    }

    /// Resolves with the peer's code if it stops the stream, or with `None` once the stream is
    /// finished and all of it is acknowledged.
    pub fn stopped(&self) -> impl Future<Output = Result<Option<VarInt>, StoppedError>> + use<> {
        let (connection, id, is_0rtt) = (
            self.half.connection.clone(),
            self.half.id,
            self.half.is_0rtt,
        );
        async move {
            let outcome = || {
                let mut state = connection.state();
                if is_0rtt && state.has_rejected_early_streams() {
                    return Some(Err(StoppedError::ZeroRttRejected));
                }
                match state.proto.send_stream(id).stopped() {
                    Ok(None) => state.error.clone().map(|error| Err(error.into())),
                    Ok(code) => Some(Ok(code)),
                    Err(ClosedStream { .. }) => Some(Ok(None)),
                }
            };
            connection.waiters.until(Topic::Stopped(id), outcome).await
        }
    }

    /// The stream's ID.
    pub fn id(&self) -> StreamId {
        self.half.id
    }
}

impl Drop for SendStream {
    fn drop(&mut self) {
        let state = &mut *self.half.connection.state();
        if !self.half.leave(Topic::Writable, state) {
            return;
        }
        let mut stream = state.proto.send_stream(self.half.id);
        let has_changed = match stream.finish() {
            Ok(()) => true,
            // STOP_SENDING must be answered with RESET_STREAM (RFC 9000 §3.5).
            Err(FinishError::Stopped(code)) => stream.reset(code).is_ok(),
            Err(FinishError::ClosedStream) => false,
        };
        if has_changed {
            self.half.connection.note_change(state);
        }
    }
}

impl tokio::io::AsyncWrite for SendStream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Self::poll_write(self, cx, bytes).map_err(Into::into)
    }

    /// What is written is sent without being asked for.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(self.finish()?))
    }
}

impl fmt::Debug for SendStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SendStream").field(&self.half.id).finish()
    }
}
