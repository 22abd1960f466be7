//! The connections that hold a train until the lane has room, in the order they will get it.

use std::collections::HashSet;

use quinn_proto::ConnectionHandle;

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
    use super::*;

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
