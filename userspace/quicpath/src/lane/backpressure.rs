//! Parks the connections whose sends were refused, and only those.
//!
//! Others go on sending, so neither a full ring nor one peer's rate holds up anyone else.

use std::{task::Waker, time::Duration};

#[derive(Debug, Clone, Copy)]
pub(super) enum Refusal {
    /// The ring or the socket is full. The flush task will tell when that has passed.
    Full,
    /// The peer is over its rate for this long.
    OverRate(Duration),
}

#[derive(Default)]
pub(super) struct Parked {
    pub(super) ring_refused: bool,
    pub(super) socket_refused: bool,
    wakers: Vec<Waker>,
    /// Counts releases, so that a connection parks only once between two of them.
    round: u64,
}

/// One connection's place among the parked.
#[derive(Debug, Default)]
pub(super) struct Seat(Option<(u64, Waker)>);

impl Parked {
    /// False if there has been a release since the refusal.
    pub(super) fn park(&mut self, seat: &mut Seat, waker: &Waker) -> bool {
        let is_refusing = self.ring_refused || self.socket_refused;
        let is_seated =
            |(round, known): &(u64, Waker)| *round == self.round && known.will_wake(waker);
        if is_refusing && !seat.0.as_ref().is_some_and(is_seated) {
            self.wakers.push(waker.clone());
            seat.0 = Some((self.round, waker.clone()));
        }
        is_refusing
    }

    /// Wakes everyone if a way that refused has room again. Those of the other way park anew.
    pub(super) fn review(&mut self, ring_has_room: bool, socket_has_room: bool) {
        if (self.ring_refused && ring_has_room) || (self.socket_refused && socket_has_room) {
            (self.ring_refused, self.socket_refused) = (false, false);
            self.round += 1;
            self.wakers.drain(..).for_each(Waker::wake);
        }
    }
}
