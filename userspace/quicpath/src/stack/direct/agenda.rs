//! Which connection the loop serves next: those with something to send, those whose timer is due,
//! and those that wait for room.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeSet, HashSet, VecDeque},
    task::Waker,
    time::Instant,
};

use quinn_proto::ConnectionHandle;

/// How the application's tasks tell the loop that it has work.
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

/// One alarm at most for each connection.
///
/// A busy connection puts its deadline off with nearly every packet. So an alarm is only ever set
/// earlier. One that rings early costs a look at its connection, which then sets it again.
#[derive(Default)]
pub(super) struct Alarms {
    by_time: BTreeSet<(Instant, ConnectionHandle)>,
    by_connection: Vec<Option<Instant>>,
}

impl Alarms {
    pub(super) fn ring_by(&mut self, connection: ConnectionHandle, deadline: Instant) {
        if self.by_connection.len() <= connection.0 {
            self.by_connection.resize(connection.0 + 1, None);
        }
        if self.by_connection[connection.0].is_none_or(|set| deadline < set) {
            self.cancel(connection);
            self.by_connection[connection.0] = Some(deadline);
            self.by_time.insert((deadline, connection));
        }
    }

    pub(super) fn cancel(&mut self, connection: ConnectionHandle) {
        if let Some(set) = self
            .by_connection
            .get_mut(connection.0)
            .and_then(Option::take)
        {
            self.by_time.remove(&(set, connection));
        }
    }

    pub(super) fn next(&self) -> Option<Instant> {
        self.by_time.first().map(|&(time, _)| time)
    }

    pub(super) fn pop_due(&mut self, now: Instant) -> Option<ConnectionHandle> {
        let &(_, connection) = self.by_time.first().filter(|(time, _)| *time <= now)?;
        self.cancel(connection);
        Some(connection)
    }
}

/// The connections that hold a train until the lane has room, in the order they will get it.
#[derive(Default)]
pub(super) struct Parked {
    /// Those that were refused before they had sent anything in their turn.
    unserved: Vec<ConnectionHandle>,
    /// These go last. Otherwise the one that used up the room would be the first to get more.
    served: Vec<ConnectionHandle>,
}

impl Parked {
    pub(super) fn push(&mut self, connection: ConnectionHandle, datagrams_sent: usize) {
        let list = match datagrams_sent {
            0 => &mut self.unserved,
            _ => &mut self.served,
        };
        // A link can stay dead while connections come and go, and their handles are used again.
        if list.len() == list.capacity() {
            let mut seen = HashSet::new();
            list.retain(|&connection| seen.insert(connection));
        }
        list.push(connection);
    }

    pub(super) fn drain(&mut self) -> impl DoubleEndedIterator<Item = ConnectionHandle> {
        self.unserved.drain(..).chain(self.served.drain(..))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn each_connection_rings_once_at_its_earliest_deadline() {
        let (mut alarms, start) = (Alarms::default(), Instant::now());
        let at = |millis| start + Duration::from_millis(millis);
        for (connection, millis) in [(5, 30), (0, 20), (5, 10), (5, 40), (2, 5)] {
            alarms.ring_by(ConnectionHandle(connection), at(millis));
        }
        alarms.cancel(ConnectionHandle(2));
        assert_eq!(alarms.next(), Some(at(10)));
        let rung = [9, 10, 10, 99, 99].map(|now| alarms.pop_due(at(now)).map(|it| it.0));
        assert_eq!(rung, [None, Some(5), None, Some(0), None]);
    }

    #[test]
    fn scarce_room_goes_to_each_in_turn() {
        let (mut parked, mut queue) = (Parked::default(), [0, 1, 2].map(ConnectionHandle).to_vec());
        let mut winners = Vec::new();
        for _ in 0..6 {
            winners.push(queue[0].0);
            for (place, &connection) in queue.iter().enumerate() {
                parked.push(connection, if place == 0 { 45 } else { 0 });
            }
            queue = parked.drain().collect();
        }
        assert_eq!(winners, [0, 1, 2, 0, 1, 2]);
    }

    #[test]
    fn a_link_that_stays_dead_does_not_make_it_grow() {
        let mut parked = Parked::default();
        for number in 0..10_000 {
            parked.push(ConnectionHandle(number % 5), 0);
        }
        assert!(parked.drain().count() <= 16);
    }
}
