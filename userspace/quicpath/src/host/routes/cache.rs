//! One peer's next hop: asked for once, renewed in the background, dropped after any change.

use std::time::{Duration, Instant};

use super::query::{NoHop, Query, Routes, Ticket};
use crate::packet::headers::NextHop;

const RETRY_WHEN_BUSY: Duration = Duration::from_millis(10);
/// Most changes concern other peers. A busy peer keeps its hop for this long while it is checked,
/// because a detour through the kernel socket would reorder its packets.
const RECHECK_TIME: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(crate) struct CachedHop {
    query: Option<Query>,
    hop: Option<Result<NextHop, NoHop>>,
    epoch: u64,
    ask_at: Option<Instant>,
    pending: Option<Ticket>,
    /// When the hop was last known to be of the current epoch.
    confirmed_at: Option<Instant>,
}

impl CachedHop {
    pub(crate) fn get(
        &mut self,
        query: Query,
        routes: &impl Routes,
        now: Instant,
    ) -> Result<NextHop, NoHop> {
        if self.query != Some(query) {
            *self = Self::default();
            self.query = Some(query);
        }
        if let Some(&answer) = self.pending.as_ref().and_then(|ticket| ticket.get()) {
            (self.hop, self.epoch) = (Some(answer.hop), answer.epoch);
            (self.ask_at, self.pending) = (Some(now + answer.ask_again_in), None);
        }
        let epoch = routes.epoch();
        if self.epoch == epoch {
            self.confirmed_at = Some(now);
        } else {
            self.ask_at = None;
            self.hop
                .take_if(|_| self.confirmed_at.is_none_or(|at| now >= at + RECHECK_TIME));
        }
        if self.pending.is_none() && self.ask_at.is_none_or(|at| now >= at) {
            (self.ask_at, self.pending) = (Some(now + RETRY_WHEN_BUSY), routes.ask(query));
        }
        self.hop.unwrap_or(Err(NoHop::Unresolved))
    }
}

#[cfg(test)]
mod tests {
    use std::cell::{Cell, RefCell};

    use super::*;
    use crate::host::routes::query::Answer;

    const HOP: NextHop = NextHop {
        mac: [2; 6],
        source_mac: [1; 6],
        vlan: None,
        source: std::net::IpAddr::V4(std::net::Ipv4Addr::new(10, 0, 0, 1)),
        hop_limit: 64,
        mtu: 1500,
    };
    const UNRESOLVED: Result<NextHop, NoHop> = Err(NoHop::Unresolved);
    const LIFETIME: Duration = Duration::from_secs(10);

    #[derive(Default)]
    struct Manual {
        epoch: Cell<u64>,
        asked: RefCell<Vec<Ticket>>,
    }

    impl Routes for Manual {
        fn epoch(&self) -> u64 {
            self.epoch.get()
        }

        fn ask(&self, _: Query) -> Option<Ticket> {
            self.asked.borrow_mut().push(Ticket::default());
            self.asked.borrow().last().cloned()
        }
    }

    impl Manual {
        fn answer_the_only_query(&self, epoch: u64) {
            let [ticket] = self.asked.take().try_into().unwrap();
            let answer = Answer {
                hop: Ok(HOP),
                epoch,
                ask_again_in: LIFETIME,
            };
            ticket.set(answer).unwrap();
        }
    }

    #[test]
    fn a_hop_is_asked_once_renewed_without_a_gap_and_dropped_on_change() {
        let (routes, mut cached, now) = (Manual::default(), CachedHop::default(), Instant::now());
        let query = Query {
            peer: "10.0.0.2:5000".parse().unwrap(),
            source: None,
            source_port: 4433,
        };
        assert_eq!(cached.get(query, &routes, now), UNRESOLVED);
        assert_eq!(cached.get(query, &routes, now + LIFETIME), UNRESOLVED);
        routes.answer_the_only_query(0);
        assert_eq!(cached.get(query, &routes, now), Ok(HOP));
        assert!(routes.asked.borrow().is_empty());

        assert_eq!(cached.get(query, &routes, now + LIFETIME), Ok(HOP));
        routes.epoch.set(1);
        routes.answer_the_only_query(0);
        let now = now + LIFETIME;
        assert_eq!(
            cached.get(query, &routes, now),
            Ok(HOP),
            "while it is checked"
        );
        assert_eq!(cached.get(query, &routes, now + RECHECK_TIME), UNRESOLVED);
        routes.answer_the_only_query(1);
        assert_eq!(cached.get(query, &routes, now), Ok(HOP));

        let source = Some([10, 0, 0, 9].into());
        assert_eq!(
            cached.get(Query { source, ..query }, &routes, now),
            UNRESOLVED
        );
    }
}
