//! Fills the receive buffers of quinn or noq, with whole batches or with one datagram each.
//!
//! quinn copies each buffer into one allocation, and keeps all of it for as long as it keeps one
//! byte. Whole batches thus save allocations, but a peer that hides one byte of a stream in each
//! batch, out of order, holds 64 KB with it.

use std::{
    io::{self, IoSliceMut},
    ops::Range,
};

use quinn::udp::BATCH_SIZE;

use crate::packet::datagram::{MAX_BATCH_LEN, MAX_SEGMENTS, RecvMeta, Sink, copy_truncating};

/// More would leave the cache before they are taken apart, which costs an upload 2%.
const MAX_LARGE_BATCHES: usize = 8;

/// What lasts from one receive to the next.
pub(super) struct ReceiveBuffers {
    metas: [RecvMeta; BATCH_SIZE],
    /// `None` if quinn gets whole batches.
    staging: Option<Staging>,
}

impl ReceiveBuffers {
    pub(super) fn new(whole_batches: bool) -> Self {
        Self {
            metas: [RecvMeta::default(); _],
            staging: (!whole_batches).then(Staging::new),
        }
    }

    /// quinn sizes its buffers by this and by the longest datagram that it allows a peer. So with
    /// one segment a longer datagram is cut off, and cannot stand in for a batch.
    pub(super) fn max_segments(&self) -> usize {
        if self.staging.is_some() {
            1
        } else {
            MAX_SEGMENTS
        }
    }

    /// A sink for one receive. If the last one left datagrams over, it has those and no room. So each
    /// read of the lane has all the buffers, and an input's turn is never down to a few.
    pub(super) fn sink<'a, 'b>(
        &'a mut self,
        buffers: &'a mut [IoSliceMut<'b>],
    ) -> StackSink<'a, 'b> {
        let len = buffers.len().min(BATCH_SIZE);
        let mut sink = StackSink {
            buffers: &mut buffers[..len],
            metas: &mut self.metas[..len],
            filled: 0,
            staging: self.staging.as_mut(),
        };
        sink.take_staged();
        if sink.filled > 0 {
            sink.buffers = &mut sink.buffers[..sink.filled];
        }
        sink
    }
}

/// quinn's buffers, and what is in each.
pub(super) struct StackSink<'a, 'b> {
    buffers: &'a mut [IoSliceMut<'b>],
    metas: &'a mut [RecvMeta],
    filled: usize,
    staging: Option<&'a mut Staging>,
}

impl Sink for StackSink<'_, '_> {
    fn room(&self) -> usize {
        self.buffers.len() - self.filled
    }

    fn push(&mut self, meta: RecvMeta, payload: &[u8]) {
        if self.staging.is_some() || !self.append_to_last(&meta, payload) {
            copy_datagram(
                &meta,
                payload,
                &mut self.metas[self.filled],
                &mut self.buffers[self.filled],
            );
            self.filled += 1;
        }
    }

    fn lend(
        &mut self,
        fill: impl FnOnce(&mut [IoSliceMut<'_>], &mut [RecvMeta]) -> io::Result<usize>,
    ) -> io::Result<()> {
        let first = self.filled;
        match &mut self.staging {
            Some(staging) => staging.refill(fill)?,
            None => self.filled += fill(&mut self.buffers[first..], &mut self.metas[first..])?,
        }
        self.take_staged();
        Ok(())
    }
}

impl<'a> StackSink<'a, '_> {
    /// What is in each of the first buffers.
    pub(super) fn filled(self) -> &'a [RecvMeta] {
        &self.metas[..self.filled]
    }

    /// The same, each with its contents.
    pub(super) fn contents(&self) -> impl Iterator<Item = (&RecvMeta, &[u8])> {
        (self.metas[..self.filled].iter().zip(&*self.buffers))
            .map(|(meta, it)| (meta, &it[..meta.len]))
    }

    fn take_staged(&mut self) {
        while let Some(buffer) = self.buffers.get_mut(self.filled)
            && let Some((meta, datagram)) = self.staging.as_mut().and_then(|it| it.next_datagram())
        {
            copy_datagram(meta, datagram, &mut self.metas[self.filled], buffer);
            self.filled += 1;
        }
    }

    /// Joins a datagram to the last batch, if GRO would have.
    fn append_to_last(&mut self, meta: &RecvMeta, datagram: &[u8]) -> bool {
        if let Some(last) = self.filled.checked_sub(1)
            && let batch = &mut self.metas[last]
            && (batch.source, batch.destination, batch.ecn)
                == (meta.source, meta.destination, meta.ecn)
            && (1..=batch.stride).contains(&datagram.len())
            && batch.len.is_multiple_of(batch.stride)
            && batch.len < batch.stride * MAX_SEGMENTS
            && let Some(room) = self.buffers[last].get_mut(batch.len..batch.len + datagram.len())
        {
            room.copy_from_slice(datagram);
            batch.len += datagram.len();
            return true;
        }
        false
    }
}

/// It writes `meta` in place: one that is returned goes by the stack, which stalls the CPU each time.
fn copy_datagram(from: &RecvMeta, datagram: &[u8], meta: &mut RecvMeta, buffer: &mut [u8]) {
    *meta = *from;
    meta.len = copy_truncating(buffer, datagram);
    meta.stride = meta.len;
}

/// Holds the kernel's GRO batches while they are taken apart. Only the pages that they reach take memory.
pub(super) struct Staging {
    storage: Box<[u8]>,
    batches: [RecvMeta; BATCH_SIZE],
    /// The batches that are still to be handed on, and how much of the first has been.
    left: Range<usize>,
    offset: usize,
}

impl Staging {
    pub(super) fn new() -> Self {
        Self {
            storage: vec![0; BATCH_SIZE * MAX_BATCH_LEN].into(),
            batches: [RecvMeta::default(); _],
            left: 0..0,
            offset: 0,
        }
    }

    /// Nothing may be left here, which a sink that has room makes sure of.
    pub(super) fn refill(
        &mut self,
        fill: impl FnOnce(&mut [IoSliceMut<'_>], &mut [RecvMeta]) -> io::Result<usize>,
    ) -> io::Result<()> {
        let mut chunks = self.storage.chunks_mut(MAX_BATCH_LEN);
        let mut buffers: [_; BATCH_SIZE] =
            std::array::from_fn(|_| IoSliceMut::new(chunks.next().unwrap_or_default()));
        let is_bulk = self.batches[0].len * MAX_LARGE_BATCHES > MAX_BATCH_LEN;
        let slots = if is_bulk {
            MAX_LARGE_BATCHES
        } else {
            BATCH_SIZE
        };
        self.left = 0..fill(&mut buffers[..slots], &mut self.batches[..slots])?;
        Ok(())
    }

    fn next_datagram(&mut self) -> Option<(&RecvMeta, &[u8])> {
        let batch = self.batches[self.left.clone()].first()?;
        let rest = &self.storage[self.left.start * MAX_BATCH_LEN..][self.offset..batch.len];
        let datagram = &rest[..batch.stride.max(1).min(rest.len())];
        self.offset += datagram.len();
        if self.offset == batch.len {
            (self.left.start, self.offset) = (self.left.start + 1, 0);
        }
        Some((batch, datagram))
    }

    pub(super) fn take_batches(&mut self) -> impl Iterator<Item = (&RecvMeta, &[u8])> {
        let batches = &self.batches[std::mem::take(&mut self.left)];
        let buffers = self.storage.chunks(MAX_BATCH_LEN);
        (batches.iter().zip(buffers)).map(|(meta, buffer)| (meta, &buffer[..meta.len]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Lends `count` buffers of `len` bytes to a sink, and returns what `feed` leaves in them.
    fn receive(
        state: &mut ReceiveBuffers,
        count: usize,
        len: usize,
        feed: impl FnOnce(&mut StackSink<'_, '_>),
    ) -> Vec<String> {
        let mut storage = vec![0; count * len];
        let mut buffers = Vec::from_iter(storage.chunks_mut(len).map(IoSliceMut::new));
        let mut sink = state.sink(&mut buffers);
        feed(&mut sink);
        let metas = sink.filled().to_vec();
        let text = |(buffer, meta): (&IoSliceMut<'_>, RecvMeta)| {
            String::from_utf8(buffer[..meta.len].into()).unwrap()
        };
        buffers.iter().zip(metas).map(text).collect()
    }

    #[test]
    fn every_datagram_comes_alone_and_in_order_however_few_buffers_there_are() {
        let mut state = ReceiveBuffers::new(false);
        let batches = [(&b"aabbc"[..], 2), (b"", 0), (b"too long", 8)];
        let fill = |buffers: &mut [IoSliceMut<'_>], metas: &mut [RecvMeta]| {
            for (index, (bytes, stride)) in batches.into_iter().enumerate() {
                metas[index].len = copy_truncating(&mut buffers[index], bytes);
                metas[index].stride = stride;
            }
            Ok(batches.len())
        };
        assert_eq!(
            receive(&mut state, 2, 3, |sink| sink.lend(fill).unwrap()),
            ["aa", "bb"]
        );
        assert_eq!(
            receive(&mut state, 2, 3, |sink| assert_eq!(sink.room(), 0)),
            ["c", ""]
        );
        assert_eq!(
            receive(&mut state, 2, 3, |sink| assert_eq!(sink.room(), 0)),
            ["too"]
        );
        assert!(receive(&mut state, 2, 3, |sink| assert_eq!(sink.room(), 2)).is_empty());
    }

    #[test]
    fn frames_are_joined_as_gro_would_join_them_and_only_for_whole_batches() {
        let feed = |sink: &mut StackSink<'_, '_>| {
            for (port, payload) in [
                (1, "aa"),
                (1, "bb"),
                (1, "c"),
                (1, "dd"),
                (2, "ee"),
                (2, "fff"),
            ] {
                let meta = RecvMeta {
                    source: ([10, 0, 0, 2], port).into(),
                    ..RecvMeta::default()
                };
                sink.push(meta, payload.as_bytes());
            }
        };
        assert_eq!(
            receive(&mut ReceiveBuffers::new(true), 8, 16, feed),
            ["aabbc", "dd", "ee", "fff"]
        );
        assert_eq!(
            receive(&mut ReceiveBuffers::new(false), 8, 16, feed),
            ["aa", "bb", "c", "dd", "ee", "fff"]
        );
    }
}
