//! The loop's way in: copies each datagram into the allocation that quinn-proto will own, and
//! hands it over at once, while it is in the cache.

use std::{
    io::{self, IoSliceMut},
    task::Context,
    time::Instant,
};

use bytes::BytesMut;

use super::endpoint_state::EndpointState;
use crate::{
    lane::{seam::Lane, sink::Sink},
    packet::datagram::{MAX_BATCH_LEN, RecvMeta},
};

/// A turn reads no further input after this many datagrams, so that the first is answered soon.
const DATAGRAMS_PER_TURN: usize = 128;
/// One read of the kernel socket brings up to this many datagrams or GRO batches.
const STAGED_BATCHES: usize = 32;

pub(super) struct Intake {
    /// Where the kernel socket's batches land. Only the pages that they reach take memory.
    staging: Box<[u8]>,
    staged: [RecvMeta; STAGED_BATCHES],
    /// What this turn has received.
    heard: Vec<RecvMeta>,
    /// A longer datagram is cut off, as quinn's socket does it.
    longest_datagram: usize,
    /// Whether the datagrams of a batch share an allocation. One byte then keeps all of it.
    keeps_batches_whole: bool,
}

impl Intake {
    pub(super) fn new(longest_datagram: usize, keeps_batches_whole: bool) -> Self {
        Self {
            staging: vec![0; STAGED_BATCHES * MAX_BATCH_LEN].into(),
            staged: [RecvMeta::default(); _],
            heard: Vec::new(),
            longest_datagram,
            keeps_batches_whole,
        }
    }

    /// Returns what came. If nothing did, `cx` is woken when there may be more.
    pub(super) fn receive(
        &mut self,
        cx: &mut Context<'_>,
        now: Instant,
        lane: &mut Lane,
        endpoint: &mut EndpointState,
    ) -> io::Result<&[RecvMeta]> {
        self.heard.clear();
        let mut sink = Feed {
            intake: self,
            endpoint,
            now,
            datagrams: 0,
        };
        lane.receive(cx, now, &mut sink)?;
        Ok(&self.heard)
    }
}

struct Feed<'a> {
    intake: &'a mut Intake,
    endpoint: &'a mut EndpointState,
    now: Instant,
    datagrams: usize,
}

impl Sink for Feed<'_> {
    fn room(&self) -> usize {
        DATAGRAMS_PER_TURN.saturating_sub(self.datagrams)
    }

    fn push(&mut self, meta: RecvMeta, payload: &[u8]) {
        let payload = &payload[..payload.len().min(self.intake.longest_datagram)];
        self.endpoint.receive(self.now, &meta, payload.into());
        self.intake.heard.push(meta);
        self.datagrams += 1;
    }

    fn lend(
        &mut self,
        fill: impl FnOnce(&mut [IoSliceMut<'_>], &mut [RecvMeta]) -> io::Result<usize>,
    ) -> io::Result<()> {
        let intake = &mut *self.intake;
        let mut chunks = intake.staging.chunks_mut(MAX_BATCH_LEN);
        let mut buffers: [_; STAGED_BATCHES] =
            std::array::from_fn(|_| IoSliceMut::new(chunks.next().unwrap_or_default()));
        let filled = fill(&mut buffers, &mut intake.staged)?;
        for (buffer, meta) in buffers.iter().zip(&intake.staged[..filled]) {
            let (batch, stride) = (&buffer[..meta.len], meta.stride.max(1));
            if intake.keeps_batches_whole {
                let mut rest = BytesMut::from(batch);
                while rest.len() > stride {
                    self.endpoint.receive(self.now, meta, rest.split_to(stride));
                }
                self.endpoint.receive(self.now, meta, rest);
            } else {
                for datagram in batch.chunks(stride) {
                    let datagram = &datagram[..datagram.len().min(intake.longest_datagram)];
                    self.endpoint.receive(self.now, meta, datagram.into());
                }
            }
            intake.heard.push(*meta);
            self.datagrams += meta.datagram_count() as usize;
        }
        Ok(())
    }
}
