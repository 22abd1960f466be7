//! The connections whose sends were refused for lack of room.
//!
//! Only those wait. Others go on sending, so a full TX ring holds up nobody on the kernel socket.

use std::task::Waker;

#[derive(Default)]
pub(super) struct Parked {
    wakers: Vec<Waker>,
    /// Counts releases, so that a connection is listed only once between two of them.
    round: u64,
}

/// The round in which one connection was last parked, and with which waker.
#[derive(Debug, Default)]
pub(super) struct Registration(Option<(u64, Waker)>);

impl Parked {
    pub(super) fn park(&mut self, registration: &mut Registration, waker: &Waker) {
        if !matches!(&registration.0, Some((round, known)) if *round == self.round && known.will_wake(waker))
        {
            self.wakers.push(waker.clone());
            registration.0 = Some((self.round, waker.clone()));
        }
    }

    pub(super) fn release(&mut self) {
        self.round += 1;
        for waker in self.wakers.drain(..) {
            waker.wake();
        }
    }
}
