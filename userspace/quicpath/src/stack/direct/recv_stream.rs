//! The receiving half of a stream.

use std::{
    fmt,
    future::poll_fn,
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use quinn::{
    Chunk, ClosedStream, ReadError, ReadExactError, ReadToEndError, ResetError, StreamId, VarInt,
};
use tokio::io::ReadBuf;

use super::connection_state::{ConnectionRef, ConnectionState, StreamRef, Topic};

/// Receives a stream's bytes, as [`quinn::RecvStream`] does. Dropping it before the stream's end
/// stops the stream with code 0.
///
/// Dropping an unfinished read loses nothing, except for [`Self::read_exact`] and
/// [`Self::read_to_end`].
pub struct RecvStream {
    half: StreamRef,
    /// quinn-proto tells of a stream's end once, and then forgets the stream.
    end: Option<End>,
}

#[derive(Debug, Clone, Copy)]
enum End {
    /// It was read to its end, or stopped.
    Clean,
    Reset(VarInt),
}

impl RecvStream {
    pub(super) fn new(connection: ConnectionRef, id: StreamId, is_0rtt: bool) -> Self {
        Self {
            half: StreamRef::new(connection, id, is_0rtt),
            end: None,
        }
    }

    /// Reads what has come, and says how much. `None` is the stream's end.
    pub async fn read(&mut self, buffer: &mut [u8]) -> Result<Option<usize>, ReadError> {
        let len = poll_fn(|cx| self.poll_read(cx, buffer)).await?;
        Ok((len > 0 || buffer.is_empty()).then_some(len))
    }

    /// Fills the buffer.
    pub async fn read_exact(&mut self, buffer: &mut [u8]) -> Result<(), ReadExactError> {
        let mut filled = 0;
        while filled < buffer.len() {
            let read = self.read(&mut buffer[filled..]).await?;
            filled += read.ok_or(ReadExactError::FinishedEarly(filled))?;
        }
        Ok(())
    }

    /// Reads the rest of the stream, unless that is more than `limit` bytes.
    pub async fn read_to_end(&mut self, limit: usize) -> Result<Vec<u8>, ReadToEndError> {
        let mut all = Vec::new();
        while let Some(chunk) = self.read_chunk(usize::MAX, true).await? {
            if chunk.bytes.len() > limit - all.len() {
                return Err(ReadToEndError::TooLong);
            }
            all.extend_from_slice(&chunk.bytes);
        }
        Ok(all)
    }

    /// The next piece without a copy, or `None` at the stream's end. After one read that is not
    /// `ordered`, no read may be.
    pub async fn read_chunk(
        &mut self,
        max_length: usize,
        ordered: bool,
    ) -> Result<Option<Chunk>, ReadError> {
        let mut next = None;
        let mut take = |chunk| {
            next = Some(chunk);
            None
        };
        poll_fn(|cx| self.poll_pieces(cx, ordered, max_length, &mut take)).await?;
        Ok(next)
    }

    /// Puts the next pieces in `chunks` without a copy, and says how many. `None` is the stream's end.
    pub async fn read_chunks(&mut self, chunks: &mut [Bytes]) -> Result<Option<usize>, ReadError> {
        if chunks.is_empty() {
            return Ok(Some(0));
        }
        let mut count = 0;
        let mut take = |chunk: Chunk| {
            chunks[count] = chunk.bytes;
            count += 1;
            (count < chunks.len()).then_some(usize::MAX)
        };
        poll_fn(|cx| self.poll_pieces(cx, true, usize::MAX, &mut take)).await?;
        Ok((count > 0).then_some(count))
    }

    /// One poll of [`Self::read`]. Zero is the stream's end, unless the buffer is empty.
    pub fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<Result<usize, ReadError>> {
        let mut buffer = ReadBuf::new(buffer);
        ready!(self.poll_read_buf(cx, &mut buffer))?;
        Poll::Ready(Ok(buffer.filled().len()))
    }

    /// As [`Self::poll_read`], into a buffer that need not be initialised.
    pub fn poll_read_buf(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<Result<(), ReadError>> {
        if buffer.remaining() == 0 {
            return Poll::Ready(Ok(()));
        }
        self.poll_pieces(cx, true, buffer.remaining(), |chunk| {
            buffer.put_slice(&chunk.bytes);
            Some(buffer.remaining()).filter(|&room| room > 0)
        })
    }

    /// Gives `take` one piece after another, for as long as it names the most that the next may
    /// hold. It is ready with none given only at the stream's end.
    fn poll_pieces(
        &mut self,
        cx: &Context<'_>,
        ordered: bool,
        max_length: usize,
        mut take: impl FnMut(Chunk) -> Option<usize>,
    ) -> Poll<Result<(), ReadError>> {
        let state = &mut *self.half.connection.state();
        if self.end.is_none() {
            if self.half.is_rejected(state) {
                return Poll::Ready(Err(ReadError::ZeroRttRejected));
            }
            let mut stream = state.proto.recv_stream(self.half.id);
            let mut chunks = stream.read(ordered)?;
            let (mut room, mut has_read) = (Some(max_length), false);
            while let Some(max_length) = room.take() {
                match chunks.next(max_length) {
                    Ok(Some(chunk)) => (room, has_read) = (take(chunk), true),
                    Ok(None) => self.end = Some(End::Clean),
                    Err(quinn_proto::ReadError::Reset(code)) => self.end = Some(End::Reset(code)),
                    Err(quinn_proto::ReadError::Blocked) => {}
                }
            }
            if chunks.finalize().should_transmit() {
                self.half.connection.note_change(state);
            }
            if has_read {
                return Poll::Ready(Ok(()));
            }
        }
        match (self.end, &state.error) {
            (Some(End::Clean), _) => Poll::Ready(Ok(())),
            (Some(End::Reset(code)), _) => Poll::Ready(Err(ReadError::Reset(code))),
            (None, Some(error)) => Poll::Ready(Err(error.clone().into())),
            (None, None) => self.half.wait(Topic::Readable, cx),
        }
    }

    /// Asks the peer to stop sending, and discards what is unread.
    pub fn stop(&mut self, code: VarInt) -> Result<(), ClosedStream> {
        let state = &mut *self.half.connection.state();
        if !self.half.is_rejected(state) {
            stop(state, self.half.id, code)?;
            self.end.get_or_insert(End::Clean);
            self.half.connection.note_change(state);
        }
        Ok(())
    }

    /// Resolves with the peer's code if it resets the stream, or with `None` if the stream was
    /// stopped or read to its end.
    pub async fn received_reset(&mut self) -> Result<Option<VarInt>, ResetError> {
        poll_fn(|cx| {
            let state = &mut *self.half.connection.state();
            if self.half.is_rejected(state) {
                return Poll::Ready(Err(ResetError::ZeroRttRejected));
            }
            if self.end.is_none() {
                match state.proto.recv_stream(self.half.id).received_reset() {
                    Ok(None) => {}
                    Ok(Some(code)) => {
                        self.end = Some(End::Reset(code));
                        self.half.connection.note_change(state);
                    }
                    Err(ClosedStream { .. }) => return Poll::Ready(Ok(None)),
                }
            }
            match (self.end, &state.error) {
                (Some(End::Clean), _) => Poll::Ready(Ok(None)),
                (Some(End::Reset(code)), _) => Poll::Ready(Ok(Some(code))),
                (None, Some(error)) => Poll::Ready(Err(error.clone().into())),
                (None, None) => self.half.wait(Topic::Readable, cx),
            }
        })
        .await
    }

    /// Whether the stream began before the handshake had ended, so that its data may be a replay.
    pub fn is_0rtt(&self) -> bool {
        self.half.is_0rtt
    }

    /// The stream's ID.
    pub fn id(&self) -> StreamId {
        self.half.id
    }
}

/// quinn-proto's `stop` frees a stream that was reset, but queues no MAX_STREAMS for it until the
/// next packet comes. A peer that waits to open a stream sends none. Taking the reset does queue it.
fn stop(state: &mut ConnectionState, id: StreamId, code: VarInt) -> Result<(), ClosedStream> {
    let mut stream = state.proto.recv_stream(id);
    match stream.received_reset() {
        Ok(Some(_)) => Ok(()),
        _ => stream.stop(code),
    }
}

impl Drop for RecvStream {
    fn drop(&mut self) {
        let state = &mut *self.half.connection.state();
        if !self.half.leave(Topic::Readable, state) {
            return;
        }
        if self.end.is_none() && stop(state, self.half.id, 0u32.into()).is_ok() {
            self.half.connection.note_change(state);
        }
    }
}

impl tokio::io::AsyncRead for RecvStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll_read_buf(cx, buffer).map_err(Into::into)
    }
}

impl fmt::Debug for RecvStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RecvStream").field(&self.half.id).finish()
    }
}
