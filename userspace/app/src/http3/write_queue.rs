//! Gives a connection's flow-control credit to the most urgent frame, and among equals to the one
//! that has waited longest.
//!
//! quinn wakes the stream that was blocked last first, so a few streams take all new credit and the
//! others starve. Here quinn gets one waker for the whole connection, which wakes them in order.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    task::{Context, Poll, Wake, Waker},
};

use h3::quic::StreamId;

use super::priority::Rank;
use crate::lock;

#[derive(Default)]
pub(super) struct WriteQueue(Mutex<State>);

#[derive(Default)]
struct State {
    next_ticket: u64,
    /// A writer that was woken keeps its place until its frame is written.
    waiting: BTreeMap<(Rank, u64), Option<Waker>>,
    has_sleepers: bool,
    /// h3 gives a request no access to its stream, so the rank waits here for the response's head.
    announced: Option<(StreamId, Rank)>,
}

impl WriteQueue {
    /// Call it right before the response's head is written, with no `await` in between.
    pub(super) fn announce(&self, stream: StreamId, rank: Rank) {
        lock(&self.0).announced = Some((stream, rank));
    }

    /// How many streams wait for the client's credit.
    pub(super) fn waiting(&self) -> usize {
        lock(&self.0).waiting.len()
    }
}

impl Wake for WriteQueue {
    fn wake(self: Arc<Self>) {
        let mut state = lock(&self.0);
        if !std::mem::take(&mut state.has_sleepers) {
            return;
        }
        let wakers = Vec::from_iter(state.waiting.values_mut().filter_map(Option::take));
        drop(state);
        for waker in wakers {
            waker.wake();
        }
    }
}

/// One stream's place in the queue.
pub(super) struct Writer {
    write_queue: Arc<WriteQueue>,
    rank: Rank,
    ticket: Option<u64>,
}

impl Writer {
    pub(super) fn new(write_queue: Arc<WriteQueue>) -> Self {
        Self {
            write_queue,
            rank: Rank::default(),
            ticket: None,
        }
    }

    /// Takes the rank that was announced for this stream, if one was.
    pub(super) fn adopt_rank(&mut self, stream: StreamId) -> Option<Rank> {
        let (_, rank) = lock(&self.write_queue.0)
            .announced
            .take_if(|(id, _)| *id == stream)?;
        self.leave_queue();
        self.rank = rank;
        Some(rank)
    }

    pub(super) fn poll<T>(
        &mut self,
        cx: &Context<'_>,
        mut write: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        if self.ticket.is_none()
            && let Poll::Ready(written) = write(&mut Context::from_waker(Waker::noop()))
        {
            return Poll::Ready(written);
        }
        let mut state = lock(&self.write_queue.0);
        state.next_ticket += 1;
        let ticket = *self.ticket.get_or_insert(state.next_ticket);
        state
            .waiting
            .insert((self.rank, ticket), Some(cx.waker().clone()));
        state.has_sleepers = true;
        drop(state);
        write(&mut Context::from_waker(&self.write_queue.clone().into()))
    }

    pub(super) fn leave_queue(&mut self) {
        if let Some(ticket) = self.ticket.take() {
            lock(&self.write_queue.0)
                .waiting
                .remove(&(self.rank, ticket));
        }
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.leave_queue();
    }
}
