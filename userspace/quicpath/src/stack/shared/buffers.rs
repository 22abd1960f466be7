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

use crate::{
    lane::sink::Sink,
    packet::datagram::{MAX_BATCH_LEN, MAX_SEGMENTS, RecvMeta, copy_truncating},
};

/// What lasts from one receive to the next.
pub(super) struct ReceiveBuffers {
    metas: [RecvMeta; BATCH_SIZE],
    /// `None` if quinn gets whole batches.
    staging: Option<Staging>,
}

impl ReceiveBuffers {
    pub(super) fn for_whole_batches() -> Self {
        Self {
            metas: [RecvMeta::default(); _],
            staging: None,
        }
    }

    pub(super) fn for_single_datagrams() -> Self {
        Self {
            staging: Some(Staging::new()),
            ..Self::for_whole_batches()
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

    pub(super) fn has_leftovers(&self) -> bool {
        (self.staging.as_ref()).is_some_and(|staging| !staging.left.is_empty())
    }

    /// A sink for one receive. If the last one left datagrams over, it has those and no room. So each
    /// read of the lane has all the buffers, and an input's turn is never down to a few.
    pub(super) fn sink<'a, 'b>(
        &'a mut self,
        buffers: &'a mut [IoSliceMut<'b>],
    ) -> StackSink<'a, 'b> {
        let len = buffers.len().min(BATCH_SIZE);
        let mut slots = Slots {
            buffers: &mut buffers[..len],
            metas: &mut self.metas[..len],
            filled: 0,
        };
        if let Some(staging) = &mut self.staging {
            staging.move_to(&mut slots);
            if slots.filled > 0 {
                slots.buffers = &mut slots.buffers[..slots.filled];
            }
        }
        StackSink {
            slots,
            staging: self.staging.as_mut(),
        }
    }
}

pub(super) struct StackSink<'a, 'b> {
    slots: Slots<'a, 'b>,
    staging: Option<&'a mut Staging>,
}

impl<'a> StackSink<'a, '_> {
    /// What is in each of the first buffers.
    pub(super) fn filled(self) -> &'a [RecvMeta] {
        &self.slots.metas[..self.slots.filled]
    }
}

impl Sink for StackSink<'_, '_> {
    fn room(&self) -> usize {
        self.slots.room()
    }

    fn push(&mut self, meta: RecvMeta, payload: &[u8]) {
        if self.staging.is_some() || !self.slots.append_to_last(&meta, payload) {
            self.slots.fill_next(meta, payload);
        }
    }

    fn lend(
        &mut self,
        fill: impl FnOnce(&mut [IoSliceMut<'_>], &mut [RecvMeta]) -> io::Result<usize>,
    ) -> io::Result<()> {
        if let Some(staging) = &mut self.staging {
            staging.refill(fill)?;
            staging.move_to(&mut self.slots);
        } else {
            let Slots {
                buffers,
                metas,
                filled,
            } = &mut self.slots;
            *filled += fill(&mut buffers[*filled..], &mut metas[*filled..])?;
        }
        Ok(())
    }
}

/// quinn's buffers, and what is in each.
struct Slots<'a, 'b> {
    buffers: &'a mut [IoSliceMut<'b>],
    metas: &'a mut [RecvMeta],
    filled: usize,
}

impl Slots<'_, '_> {
    fn room(&self) -> usize {
        self.buffers.len() - self.filled
    }

    fn fill_next(&mut self, meta: RecvMeta, datagram: &[u8]) {
        let len = copy_truncating(&mut self.buffers[self.filled], datagram);
        self.metas[self.filled] = RecvMeta {
            len,
            stride: len,
            ..meta
        };
        self.filled += 1;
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

/// Holds the kernel's GRO batches while they are taken apart.
struct Staging {
    storage: Box<[u8]>,
    batches: [RecvMeta; BATCH_SIZE],
    /// The batches that are still to be handed on, and how much of the first has been.
    left: Range<usize>,
    offset: usize,
}

impl Staging {
    fn new() -> Self {
        Self {
            storage: vec![0; BATCH_SIZE * MAX_BATCH_LEN].into(),
            batches: [RecvMeta::default(); _],
            left: 0..0,
            offset: 0,
        }
    }

    /// Only called while the slots have room, and so only when nothing is left here.
    fn refill(
        &mut self,
        fill: impl FnOnce(&mut [IoSliceMut<'_>], &mut [RecvMeta]) -> io::Result<usize>,
    ) -> io::Result<()> {
        let mut chunks = self.storage.chunks_mut(MAX_BATCH_LEN);
        let mut buffers: [_; BATCH_SIZE] =
            std::array::from_fn(|_| IoSliceMut::new(chunks.next().unwrap_or_default()));
        self.left = 0..fill(&mut buffers, &mut self.batches)?;
        Ok(())
    }

    fn move_to(&mut self, slots: &mut Slots<'_, '_>) {
        while !self.left.is_empty() && slots.room() > 0 {
            let batch = self.batches[self.left.start];
            let rest = &self.storage[self.left.start * MAX_BATCH_LEN..][self.offset..batch.len];
            let datagram = &rest[..batch.stride.max(1).min(rest.len())];
            slots.fill_next(batch, datagram);
            self.offset += datagram.len();
            if self.offset == batch.len {
                (self.left.start, self.offset) = (self.left.start + 1, 0);
            }
        }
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
        let mut state = ReceiveBuffers::for_single_datagrams();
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
            receive(&mut ReceiveBuffers::for_whole_batches(), 8, 16, feed),
            ["aabbc", "dd", "ee", "fff"]
        );
        assert_eq!(
            receive(&mut ReceiveBuffers::for_single_datagrams(), 8, 16, feed),
            ["aa", "bb", "c", "dd", "ee", "fff"]
        );
    }
}
