//! Keeps new clients out of a lane that drains, whatever its QUIC stack has been told since.

use std::{
    io::{self, IoSliceMut},
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering::Relaxed},
    },
};

use super::sink::Sink;
use crate::packet::{
    cid::{CidCodec, Claim},
    datagram::{RecvMeta, retain_batches},
};

/// The stages of a lane's life, in their order.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Stage {
    Draining = 1,
    Closing,
}

/// How far one lane is on its way to an end. Clones share it.
#[derive(Debug, Clone, Default)]
pub(crate) struct Progress(Arc<AtomicU8>);

impl Progress {
    pub(crate) fn advance_to(&self, stage: Stage) {
        self.0.fetch_max(stage as u8, Relaxed);
    }

    pub(crate) fn has_reached(&self, stage: Stage) -> bool {
        self.0.load(Relaxed) >= stage as u8
    }
}

/// A sink that takes no packet whose ID the client chose. A handshake that is under way goes on,
/// because the client sends again with the ID in the server's answer.
pub(super) struct Gate<'a, S> {
    pub(super) sink: &'a mut S,
    pub(super) codec: CidCodec,
    pub(super) dropped: u64,
}

fn is_first_packet(codec: &CidCodec, datagram: &[u8]) -> bool {
    matches!(codec.claim(datagram), Claim::FirstPacket(_))
}

impl<S: Sink> Sink for Gate<'_, S> {
    fn room(&self) -> usize {
        self.sink.room()
    }

    fn push(&mut self, meta: RecvMeta, payload: &[u8]) {
        if is_first_packet(&self.codec, payload) {
            self.dropped += 1;
        } else {
            self.sink.push(meta, payload);
        }
    }

    fn lend(
        &mut self,
        fill: impl FnOnce(&mut [IoSliceMut<'_>], &mut [RecvMeta]) -> io::Result<usize>,
    ) -> io::Result<()> {
        let Self {
            sink,
            codec,
            dropped,
        } = self;
        let keep = |batch: &mut [u8], meta: &RecvMeta| {
            let (stride, mut kept) = (meta.stride.max(1), 0);
            for start in (0..batch.len()).step_by(stride) {
                let end = batch.len().min(start + stride);
                if is_first_packet(codec, &batch[start..end]) {
                    *dropped += 1;
                } else {
                    batch.copy_within(start..end, kept);
                    kept += end - start;
                }
            }
            (kept > 0 || batch.is_empty()).then_some(kept)
        };
        sink.lend(|buffers, metas| {
            let filled = fill(buffers, metas)?;
            Ok(retain_batches(buffers, &mut metas[..filled], keep))
        })
    }
}
