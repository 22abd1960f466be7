//! What a task does while it holds the lane's mutex.

use std::{
    io::{self, IoSliceMut},
    mem,
    sync::{Arc, OnceLock},
    task::{Context, Waker},
    time::Instant,
};

use tokio::sync::watch;

use super::{buffers::ReceiveBuffers, gather::Gather, parked::Parked, side_queue::SideQueue};
use crate::{
    lane::{seam::Lane, sender::Refusal},
    packet::{
        counters::LaneCounters,
        datagram::{OwnedTransmit, RecvMeta, Transmit},
    },
    stack::socket::OnReceive,
};

pub(super) struct State {
    pub(super) lane: Lane,
    pub(super) buffers: ReceiveBuffers,
    pub(super) on_receive: OnReceive,
    /// Tells the task that polls busily, if there is one.
    pub(super) traffic: Option<watch::Sender<()>>,
    pub(super) gather: Gather,
    pub(super) parked: Parked,
    pub(super) side_queue: Arc<SideQueue>,
    /// Trains from the side queue that the lane had no room for. Their senders think them sent.
    pub(super) refused: Vec<OwnedTransmit>,
    pub(super) flush_task: Arc<OnceLock<Waker>>,
    pub(super) counters: Arc<LaneCounters>,
}

impl State {
    /// Returns how many buffers it filled. If none, `cx` is woken when there is more.
    pub(super) fn receive<M>(
        &mut self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [M],
        describe: impl Fn(&RecvMeta) -> M,
    ) -> io::Result<usize> {
        let slots = buffers.len().min(metas.len());
        let mut sink = self.buffers.sink(&mut buffers[..slots]);
        self.lane.receive(cx, Instant::now(), &mut sink)?;
        let received = sink.filled();
        for (theirs, ours) in metas.iter_mut().zip(received) {
            *theirs = describe(ours);
        }
        if !received.is_empty() {
            (self.on_receive)(received);
            self.gather.expect_answers(received);
            if let Some(traffic) = &self.traffic {
                traffic.send_replace(());
            }
        }
        Ok(received.len())
    }

    pub(super) fn send(&mut self, transmit: &Transmit<'_>) -> Result<(), Refusal> {
        // The side queue may have earlier trains of this sender.
        self.empty_side_queue();
        self.commit_in_order(transmit)
    }

    /// One turn of the flush task. Returns when the next is due, if nothing else will wake it.
    pub(super) fn flush(&mut self, cx: &mut Context<'_>) -> io::Result<Option<Instant>> {
        self.empty_side_queue();
        let now = Instant::now();
        if self.gather.wants_more(now, self.buffers.has_leftovers()) {
            // To the back of the run queue. tokio's `yield_now` would also cost an epoll call.
            cx.waker().wake_by_ref();
            return Ok(None);
        }
        let flushed = self.lane.flush(cx, now)?;
        if flushed.has_unblocked {
            let refused = mem::take(&mut self.refused);
            self.commit_or_keep(refused);
            self.parked.release();
        }
        Ok(flushed.retry_at)
    }

    fn empty_side_queue(&mut self) {
        if let Some(trains) = self.side_queue.take() {
            self.counters.tx_contended.add(datagrams(&trains));
            self.commit_or_keep(trains);
        }
    }

    fn commit_or_keep(&mut self, trains: Vec<OwnedTransmit>) {
        for train in trains {
            if self.commit_in_order(&train.transmit()).is_err() {
                self.refused.push(train);
            }
        }
        self.side_queue.set_backed_up(!self.refused.is_empty());
    }

    fn commit_in_order(&mut self, transmit: &Transmit<'_>) -> Result<(), Refusal> {
        let is_earlier =
            |train: &OwnedTransmit| train.transmit().destination == transmit.destination;
        if self.refused.iter().any(is_earlier) {
            return Err(Refusal::Full);
        }
        let request = transmit.request();
        let sent = (self.lane.reserve(Instant::now(), request))
            .map(|room| room.commit(transmit.contents, transmit.segment_size, transmit.ecn));
        // A full lane needs a flush too, because only that releases the connection.
        if matches!(sent, Ok(()) | Err(Refusal::Full))
            && self.gather.add(request.datagrams)
            && let Some(task) = self.flush_task.get()
        {
            task.wake_by_ref();
        }
        sent
    }
}

fn datagrams(trains: &[OwnedTransmit]) -> u64 {
    trains
        .iter()
        .map(|train| train.transmit().datagram_count() as u64)
        .sum()
}

impl Drop for State {
    /// Whoever waits for the lane then finds that it is closed.
    fn drop(&mut self) {
        self.side_queue.close();
        self.empty_side_queue();
        self.counters.drop_tx_refused.add(datagrams(&self.refused));
        self.parked.release();
        self.lane.wake_receiver();
    }
}
