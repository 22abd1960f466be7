//! Takes received batches apart, so that quinn gives each datagram an allocation of its own.
//!
//! quinn copies a batch into one allocation, and keeps all of it for as long as it keeps one byte.
//! A peer that hides one byte of a stream in each batch, out of order, would hold 64 KB with it.

use std::{
    io::{self, IoSliceMut},
    ops::Range,
};

use quinn::udp::{BATCH_SIZE, RecvMeta};

use crate::kernel::copy_truncating;

/// No datagram and no GRO batch is longer.
const BUFFER_LEN: usize = 1 << 16;

pub(super) struct Separator {
    storage: Box<[u8]>,
    batches: [RecvMeta; BATCH_SIZE],
    /// The batches that are still to be handed on, and how much of the first has been.
    left: Range<usize>,
    offset: usize,
}

impl Separator {
    pub(super) fn new() -> Self {
        Self {
            storage: vec![0; BATCH_SIZE * BUFFER_LEN].into(),
            batches: [RecvMeta::default(); _],
            left: 0..0,
            offset: 0,
        }
    }

    /// Puts one datagram in each buffer, and returns how many. `refill` does that for batches.
    pub(super) fn receive(
        &mut self,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
        refill: impl FnOnce(&mut [IoSliceMut<'_>], &mut [RecvMeta]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        if self.left.is_empty() {
            let mut chunks = self.storage.chunks_mut(BUFFER_LEN);
            let mut own: [_; BATCH_SIZE] =
                std::array::from_fn(|_| IoSliceMut::new(chunks.next().unwrap_or_default()));
            self.left = 0..refill(&mut own, &mut self.batches)?;
        }
        let mut filled = 0;
        for (buffer, meta) in buffers.iter_mut().zip(metas) {
            if self.left.is_empty() {
                break;
            }
            let batch = self.batches[self.left.start];
            let rest = &self.storage[self.left.start * BUFFER_LEN..][self.offset..batch.len];
            let datagram = &rest[..batch.stride.max(1).min(rest.len())];
            let len = copy_truncating(buffer, datagram);
            *meta = RecvMeta {
                len,
                stride: len,
                ..batch
            };
            filled += 1;
            self.offset += datagram.len();
            if self.offset == batch.len {
                (self.left.start, self.offset) = (self.left.start + 1, 0);
            }
        }
        Ok(filled)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_datagram_comes_alone_and_in_order_however_few_buffers_there_are() {
        let (mut separator, mut seen) = (Separator::new(), Vec::new());
        let mut batches = vec![(&b"aabbc"[..], 2), (b"", 0), (b"too long", 8)];
        loop {
            let (mut storage, mut metas) = ([0; 6], [RecvMeta::default(); 2]);
            let mut buffers = Vec::from_iter(storage.chunks_mut(3).map(IoSliceMut::new));
            let refill = |buffers: &mut [IoSliceMut<'_>], metas: &mut [RecvMeta]| {
                for (index, &(bytes, stride)) in batches.iter().enumerate() {
                    metas[index].len = copy_truncating(&mut buffers[index], bytes);
                    metas[index].stride = stride;
                }
                Ok(std::mem::take(&mut batches).len())
            };
            let filled = separator.receive(&mut buffers, &mut metas, refill).unwrap();
            if filled == 0 {
                break;
            }
            for (buffer, meta) in buffers.iter().zip(&metas[..filled]) {
                seen.push(String::from_utf8(buffer[..meta.len].into()).unwrap());
            }
        }
        assert_eq!(seen, ["aa", "bb", "c", "", "too"]);
    }
}
