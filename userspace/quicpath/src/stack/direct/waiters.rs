//! The tasks that wait for something, by what they wait for.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    future::poll_fn,
    task::{Poll, Waker},
};

/// The ticket of a waiter that nobody can join, such as a stream's one reader.
const SOLE: u64 = 0;

/// Each waiter has a topic and a ticket. Those of one topic are woken in the order they came.
pub(super) struct Waiters<T> {
    wakers: RefCell<BTreeMap<(T, u64), Waker>>,
    last_ticket: Cell<u64>,
}

impl<T> Default for Waiters<T> {
    fn default() -> Self {
        Self {
            wakers: RefCell::default(),
            last_ticket: Cell::new(SOLE),
        }
    }
}

impl<T: Ord + Copy> Waiters<T> {
    /// Calls `check` now and after each wake-up, until it has a result. Any number of tasks may
    /// wait, and one that gives up leaves nothing behind.
    pub(super) async fn until<R>(&self, topic: T, mut check: impl FnMut() -> Option<R>) -> R {
        let mut place = Place {
            waiters: self,
            key: None,
        };
        poll_fn(|cx| {
            if let Some(result) = check() {
                return Poll::Ready(result);
            }
            let key = *place.key.get_or_insert_with(|| (topic, self.next_ticket()));
            self.wakers.borrow_mut().insert(key, cx.waker().clone());
            Poll::Pending
        })
        .await
    }

    fn next_ticket(&self) -> u64 {
        self.last_ticket.update(|ticket| ticket + 1);
        self.last_ticket.get()
    }

    /// For a topic that has one waiter at most. It replaces the one before.
    pub(super) fn register_sole(&self, topic: T, waker: &Waker) {
        self.wakers
            .borrow_mut()
            .insert((topic, SOLE), waker.clone());
    }

    pub(super) fn forget_sole(&self, topic: T) {
        self.wakers.borrow_mut().remove(&(topic, SOLE));
    }

    /// Returns whether anybody waited.
    pub(super) fn wake(&self, topic: T) -> bool {
        let (mut wakers, mut has_woken) = (self.wakers.borrow_mut(), false);
        while let Some((&key, _)) = wakers.range((topic, SOLE)..).next()
            && key.0 == topic
            && let Some(waker) = wakers.remove(&key)
        {
            waker.wake();
            has_woken = true;
        }
        has_woken
    }

    /// Returns whether anybody waited.
    pub(super) fn wake_all(&self) -> bool {
        let wakers = self.wakers.take();
        let has_woken = !wakers.is_empty();
        for waker in wakers.into_values() {
            waker.wake();
        }
        has_woken
    }
}

struct Place<'a, T: Ord + Copy> {
    waiters: &'a Waiters<T>,
    key: Option<(T, u64)>,
}

impl<T: Ord + Copy> Drop for Place<'_, T> {
    fn drop(&mut self) {
        if let Some(key) = self.key {
            self.waiters.wakers.borrow_mut().remove(&key);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{
        pin::pin,
        sync::{Arc, Mutex},
        task::{Context, Wake},
    };

    use super::*;

    struct Named(char, Arc<Mutex<String>>);

    impl Wake for Named {
        fn wake(self: Arc<Self>) {
            self.1.lock().unwrap().push(self.0);
        }
    }

    #[test]
    fn a_topic_wakes_its_own_waiters_once_and_in_order_but_none_that_gave_up() {
        let (waiters, woken) = (Waiters::default(), Arc::default());
        let wait = |topic, name| {
            let mut waiting = Box::pin(waiters.until(topic, || None::<()>));
            let waker = Arc::new(Named(name, Arc::clone(&woken))).into();
            assert!(
                pin!(&mut waiting)
                    .poll(&mut Context::from_waker(&waker))
                    .is_pending()
            );
            waiting
        };
        let _waiting = [wait(1, 'a'), wait(2, 'x'), wait(1, 'b')];
        drop(wait(1, 'c'));
        assert_eq!([waiters.wake(1), waiters.wake(1)], [true, false]);
        assert_eq!(*woken.lock().unwrap(), "ab");
        assert_eq!(waiters.wakers.borrow().len(), 1);
    }
}
