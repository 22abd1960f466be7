//! Holds what the firewall refused the kernel socket, until the TX ring can send it.
//!
//! Conntrack never sees what AF_XDP receives. So a firewall that allows only established flows
//! refuses the replies.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use crate::packet::datagram::{OwnedTransmit, Transmit};

const MAX_TRAINS: usize = 64;
/// By then the peer has sent its packet again.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct RescueQueue(VecDeque<Waiting>);

struct Waiting {
    train: OwnedTransmit,
    deadline: Instant,
}

impl RescueQueue {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns whether there was room.
    pub(super) fn push(&mut self, transmit: &Transmit<'_>, now: Instant) -> bool {
        let has_room = self.0.len() < MAX_TRAINS;
        if has_room {
            self.0.push_back(Waiting {
                train: transmit.into(),
                deadline: now + PATIENCE,
            });
        }
        has_room
    }

    /// Offers each train to `send`, which says whether it took it. Returns how many datagrams
    /// have waited too long, and are dropped.
    pub(super) fn resend(
        &mut self,
        now: Instant,
        mut send: impl FnMut(&Transmit<'_>) -> bool,
    ) -> u64 {
        let mut expired = 0;
        self.0.retain(|waiting| {
            if send(&waiting.train.transmit()) {
                return false;
            }
            if now >= waiting.deadline {
                expired += waiting.train.transmit().datagram_count() as u64;
            }
            now < waiting.deadline
        });
        expired
    }

    /// Returns how many datagrams that dropped.
    pub(super) fn clear(&mut self) -> u64 {
        let dropped = self.0.drain(..);
        dropped
            .map(|waiting| waiting.train.transmit().datagram_count() as u64)
            .sum()
    }
}
