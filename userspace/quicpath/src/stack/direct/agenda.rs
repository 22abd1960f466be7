//! How the application's tasks tell the loop that it has work.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    task::Waker,
};

use quinn_proto::ConnectionHandle;

#[derive(Default)]
pub(super) struct Agenda {
    /// The connections that may have something to send, in the order of their turns.
    connections: RefCell<VecDeque<ConnectionHandle>>,
    /// The loop's, while it sleeps.
    sleeper: Cell<Option<Waker>>,
    is_stirred: Cell<bool>,
}

impl Agenda {
    pub(super) fn push_back(&self, connection: ConnectionHandle) {
        self.connections.borrow_mut().push_back(connection);
    }

    pub(super) fn push_front(&self, connection: ConnectionHandle) {
        self.connections.borrow_mut().push_front(connection);
    }

    pub(super) fn pop(&self) -> Option<ConnectionHandle> {
        self.connections.borrow_mut().pop_front()
    }

    pub(super) fn len(&self) -> usize {
        self.connections.borrow().len()
    }

    /// Notes that a task was woken or has acted, so more may follow. It also wakes the loop.
    pub(super) fn stir(&self) {
        self.is_stirred.set(true);
        if let Some(sleeper) = self.sleeper.take() {
            sleeper.wake();
        }
    }

    pub(super) fn take_stirred(&self) -> bool {
        self.is_stirred.take()
    }

    pub(super) fn set_sleeper(&self, waker: Option<Waker>) {
        self.sleeper.set(waker);
    }
}
