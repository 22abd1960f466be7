//! Gives a connection's flow-control credit to the frame that has waited longest.
//!
//! quinn wakes the stream that was blocked last first, so a few streams take all new credit and the
//! others starve. Here quinn gets one waker for the whole connection, which wakes them in order.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    task::{Context, Poll, Wake, Waker},
};

use crate::lock;

#[derive(Default)]
pub(super) struct Turns(Mutex<Queue>);

#[derive(Default)]
struct Queue {
    next_ticket: u64,
    /// A writer that was woken keeps its place until its frame is written.
    waiting: BTreeMap<u64, Option<Waker>>,
    has_sleepers: bool,
}

impl Turns {
    /// How many streams wait for the client's credit.
    pub(super) fn waiting(&self) -> usize {
        lock(&self.0).waiting.len()
    }
}

impl Wake for Turns {
    fn wake(self: Arc<Self>) {
        let mut queue = lock(&self.0);
        if !std::mem::take(&mut queue.has_sleepers) {
            return;
        }
        let wakers = Vec::from_iter(queue.waiting.values_mut().filter_map(Option::take));
        drop(queue);
        for waker in wakers {
            waker.wake();
        }
    }
}

/// One stream's place in the queue.
pub(super) struct Writer {
    turns: Arc<Turns>,
    ticket: Option<u64>,
}

impl Writer {
    pub(super) fn new(turns: Arc<Turns>) -> Self {
        Self {
            turns,
            ticket: None,
        }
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
        let mut queue = lock(&self.turns.0);
        queue.next_ticket += 1;
        let ticket = *self.ticket.get_or_insert(queue.next_ticket);
        queue.waiting.insert(ticket, Some(cx.waker().clone()));
        queue.has_sleepers = true;
        drop(queue);
        write(&mut Context::from_waker(&self.turns.clone().into()))
    }

    pub(super) fn leave_queue(&mut self) {
        if let Some(ticket) = self.ticket.take() {
            lock(&self.turns.0).waiting.remove(&ticket);
        }
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.leave_queue();
    }
}
