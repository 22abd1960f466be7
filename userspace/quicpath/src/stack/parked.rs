//! The connections that wait for room in a shared lane.

use std::task::Waker;

#[derive(Default)]
pub(super) struct Parked {
    wakers: Vec<Waker>,
    /// Counts releases, so that a connection is listed only once between two of them.
    round: u64,
}

/// The round in which one connection was last parked, and its place in the list.
#[derive(Debug, Default)]
pub(super) struct Registration(Option<(u64, usize)>);

impl Parked {
    pub(super) fn park(&mut self, registration: &mut Registration, waker: &Waker) {
        if let Some((round, place)) = registration.0
            && round == self.round
            && let Some(known) = self.wakers.get_mut(place)
        {
            known.clone_from(waker);
        } else {
            registration.0 = Some((self.round, self.wakers.len()));
            self.wakers.push(waker.clone());
        }
    }

    pub(super) fn release(&mut self) {
        self.round += 1;
        for waker in self.wakers.drain(..) {
            waker.wake();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{sync::Arc, task::Wake};

    use super::*;

    struct Task;

    impl Wake for Task {
        fn wake(self: Arc<Self>) {}
    }

    #[test]
    fn a_sender_that_brings_a_new_waker_each_time_is_listed_once() {
        let (mut parked, mut registration) = (Parked::default(), Registration::default());
        for _ in 0..2 {
            let wakers = [(); 3].map(|()| Waker::from(Arc::new(Task)));
            for waker in &wakers {
                parked.park(&mut registration, waker);
            }
            assert!(matches!(&parked.wakers[..], [only] if only.will_wake(&wakers[2])));
            parked.release();
        }
    }
}
