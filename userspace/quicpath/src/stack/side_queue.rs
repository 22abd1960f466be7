//! Takes a sender's datagrams while another thread has the lane.
//!
//! A flush holds the lane's mutex through its system calls. On a multi-thread runtime the other
//! threads go on encrypting meanwhile, for the price of one more copy.

use std::{
    mem,
    sync::{
        Mutex,
        atomic::{
            AtomicBool,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
};

use crate::{packet::datagram::Transmit, sync::lock};

/// Past either limit, a sender waits for the mutex.
const MAX_TRAINS: usize = 256;
const MAX_BYTES: usize = 512 << 10;

pub(super) struct SideQueue {
    queue: Mutex<Queue>,
    /// Spares a runtime with one thread the lock. A sender always sees its own push here.
    has_trains: AtomicBool,
    /// While the lane has no room for earlier trains, it takes no more.
    is_backed_up: AtomicBool,
    /// Whether neither this queue nor the lane has a train.
    is_all_sent: AtomicBool,
}

struct Queue {
    trains: Vec<OwnedTransmit>,
    bytes: usize,
    is_open: bool,
}

impl SideQueue {
    pub(super) fn new(is_open: bool) -> Self {
        Self {
            queue: Mutex::new(Queue {
                trains: Vec::new(),
                bytes: 0,
                is_open,
            }),
            has_trains: false.into(),
            is_backed_up: false.into(),
            is_all_sent: true.into(),
        }
    }

    /// Returns whether it took the train.
    pub(super) fn push(&self, transmit: &Transmit<'_>) -> bool {
        let mut queue = lock(&self.queue);
        let has_room = queue.trains.len() < MAX_TRAINS && queue.bytes < MAX_BYTES;
        let takes_it = queue.is_open && has_room && !self.is_backed_up.load(Relaxed);
        if takes_it {
            queue.bytes += transmit.contents.len();
            queue.trains.push(transmit.into());
            self.has_trains.store(true, Relaxed);
            self.is_all_sent.store(false, Relaxed);
        }
        takes_it
    }

    /// Only for whoever has the lane, so that no later train gets ahead of these.
    pub(super) fn take(&self) -> Option<Vec<OwnedTransmit>> {
        self.has_trains.load(Relaxed).then(|| {
            let mut queue = lock(&self.queue);
            self.has_trains.store(false, Relaxed);
            queue.bytes = 0;
            mem::take(&mut queue.trains)
        })
    }

    pub(super) fn set_backed_up(&self, is_backed_up: bool) {
        self.is_backed_up.store(is_backed_up, Relaxed);
    }

    /// Only for whoever has the lane, and keeps none of the trains that it has taken.
    pub(super) fn set_lane_empty(&self, is_empty: bool) {
        let queue = is_empty.then(|| lock(&self.queue));
        let is_all_sent = queue.as_ref().is_some_and(|it| it.trains.is_empty());
        self.is_all_sent.store(is_all_sent, Release);
    }

    /// If so, the caller's earlier trains have left.
    pub(super) fn is_all_sent(&self) -> bool {
        self.is_all_sent.load(Acquire)
    }

    pub(super) fn close(&self) {
        lock(&self.queue).is_open = false;
    }
}

/// A copy of a train that has to wait.
pub(super) struct OwnedTransmit {
    /// Without its contents.
    header: Transmit<'static>,
    contents: Vec<u8>,
}

impl From<&Transmit<'_>> for OwnedTransmit {
    fn from(transmit: &Transmit<'_>) -> Self {
        Self {
            header: Transmit {
                contents: &[],
                ..*transmit
            },
            contents: transmit.contents.into(),
        }
    }
}

impl OwnedTransmit {
    pub(super) fn transmit(&self) -> Transmit<'_> {
        Transmit {
            contents: &self.contents,
            ..self.header
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pushes(queue: &SideQueue, len: usize) -> usize {
        let transmit = Transmit {
            destination: ([10, 0, 0, 2], 5000).into(),
            source: None,
            ecn: None,
            contents: &vec![0; len],
            segment_size: None,
        };
        std::iter::repeat_with(|| queue.push(&transmit))
            .take_while(|&took| took)
            .count()
    }

    #[test]
    fn it_is_bounded_and_takes_nothing_while_backed_up_or_closed() {
        let queue = SideQueue::new(true);
        for (len, most) in [(0, MAX_TRAINS), (16 << 10, 32)] {
            assert_eq!(pushes(&queue, len), most);
            assert_eq!(queue.take().unwrap().len(), most);
            assert!(queue.take().is_none());
        }
        queue.set_backed_up(true);
        assert_eq!(pushes(&queue, 1), 0);
        queue.set_backed_up(false);
        queue.close();
        assert_eq!(pushes(&queue, 1), 0);
    }
}
