//! The timers of all of an endpoint's connections.
//!
//! A busy connection puts its deadline off with nearly every packet. So an alarm is only ever set
//! earlier. One that rings early costs a look at its connection, which then sets it again.

use std::{collections::BTreeSet, time::Instant};

use quinn_proto::ConnectionHandle;

/// One alarm at most for each connection.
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
}
