//! Who holds how much of the budget, and who may take more. There is no clock, lock or socket here.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr},
    ops::{Index, IndexMut},
};

/// How many of the greediest sources are asked to give way. Some may have left already.
const CANDIDATES: usize = 16;
/// However many sources there are, one may hold this much for speed until seven eighths are taken.
const LEAST_SHARE: u64 = 2 << 20;

/// What clients use up.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Resource {
    /// Bytes.
    Memory,
    /// Open files and TCP connections.
    Descriptors,
    /// QUIC connections.
    Connections,
}

impl Resource {
    pub(super) const ALL: [Self; 3] = [Self::Memory, Self::Descriptors, Self::Connections];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Descriptors => "descriptors",
            Self::Connections => "connections",
        }
    }
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(super) struct PerResource<T>([T; 3]);

impl<T> Index<Resource> for PerResource<T> {
    type Output = T;

    fn index(&self, resource: Resource) -> &T {
        &self.0[resource as usize]
    }
}

impl<T> IndexMut<Resource> for PerResource<T> {
    fn index_mut(&mut self, resource: Resource) -> &mut T {
        &mut self.0[resource as usize]
    }
}

/// Who pays. One subscriber usually has a whole IPv6 /64.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Source {
    /// All clients whose addresses may be forged, so that nobody can run up another's bill.
    Unproved,
    V4(Ipv4Addr),
    V6Prefix(u64),
}

impl From<IpAddr> for Source {
    fn from(address: IpAddr) -> Self {
        match address.to_canonical() {
            IpAddr::V4(address) => Self::V4(address),
            IpAddr::V6(address) => Self::V6Prefix((address.to_bits() >> 64) as u64),
        }
    }
}

impl std::fmt::Display for Source {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Self::Unproved => f.write_str("unproved addresses"),
            Self::V4(address) => address.fmt(f),
            Self::V6Prefix(prefix) => {
                write!(
                    f,
                    "{}/64",
                    std::net::Ipv6Addr::from(u128::from(prefix) << 64)
                )
            }
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    /// Without it a connection or a request is refused.
    Essential,
    /// It only makes a transfer faster.
    Speed,
}

pub(super) type AccountId = u64;

struct Account<E> {
    source: Source,
    held: PerResource<u64>,
    /// Ends the connection. `None` once that is closing.
    evictor: Option<E>,
}

/// A connection that must close, so that another source can be served.
pub(super) struct Eviction<E> {
    pub(super) source: Source,
    pub(super) evictor: E,
}

/// It is made of B-trees, which shrink again after a peak.
pub(super) struct Ledger<E> {
    pub(super) limits: PerResource<u64>,
    held: PerResource<u64>,
    /// The part of `held` that closing connections have yet to give back.
    closing: PerResource<u64>,
    accounts: BTreeMap<AccountId, Account<E>>,
    /// The accounts that are not closing, with each source's largest and oldest last.
    open: PerResource<BTreeSet<(Source, u64, Reverse<AccountId>)>>,
    sources: BTreeMap<Source, PerResource<u64>>,
    ranking: PerResource<BTreeSet<(u64, Source)>>,
    next_id: AccountId,
}

impl<E> Ledger<E> {
    pub(super) fn unlimited() -> Self {
        Self {
            limits: PerResource([u64::MAX; 3]),
            held: PerResource::default(),
            closing: PerResource::default(),
            accounts: BTreeMap::new(),
            open: PerResource::default(),
            sources: BTreeMap::new(),
            ranking: PerResource::default(),
            next_id: 0,
        }
    }

    pub(super) fn held(&self, resource: Resource) -> u64 {
        self.held[resource]
    }

    pub(super) fn greediest(&self, resource: Resource) -> Option<Source> {
        self.ranking[resource].last().map(|&(_, source)| source)
    }

    /// Whether three quarters are taken.
    pub(super) fn is_under_pressure(&self, resource: Resource) -> bool {
        self.held[resource] >= self.limits[resource] / 4 * 3
    }

    pub(super) fn open(&mut self, source: Source, evictor: E) -> AccountId {
        let id = self.next_id;
        self.next_id += 1;
        let account = Account {
            source,
            held: PerResource::default(),
            evictor: Some(evictor),
        };
        self.accounts.insert(id, account);
        id
    }

    pub(super) fn is_open(&self, id: AccountId) -> bool {
        (self.accounts.get(&id)).is_some_and(|account| account.evictor.is_some())
    }

    /// Anyone gets what fits under the limit. Past it, a greedier source gives way. What its
    /// connections free takes a moment to come back, so the asker may overdraw by up to an eighth
    /// of the limit meanwhile.
    pub(super) fn take(
        &mut self,
        id: AccountId,
        resource: Resource,
        amount: u64,
        need: Need,
        evictions: &mut Vec<Eviction<E>>,
    ) -> bool {
        let Some(account) = self.accounts.get(&id).filter(|it| it.evictor.is_some()) else {
            return false;
        };
        let (source, limit) = (account.source, self.limits[resource]);
        let own = amount + self.sources.get(&source).map_or(0, |held| held[resource]);
        if need == Need::Speed
            && self.is_under_pressure(resource)
            && own > self.modest_share(resource)
        {
            return false;
        }
        if self.held[resource] + amount > limit {
            if self.greedier_than(own, resource).next().is_none() {
                return false;
            }
            while self.held[resource] - self.closing[resource] + amount > limit {
                let Some(eviction) = self.evict_for(own, resource) else {
                    return false;
                };
                evictions.push(eviction);
            }
            // A client can delay the end of its connections, so some is kept for the smallest.
            let overdraft = match need {
                Need::Speed => limit / 32,
                Need::Essential if own > limit / 32 => limit / 16,
                Need::Essential => limit / 8,
            };
            if self.held[resource] + amount > limit.saturating_add(overdraft) {
                return false;
            }
        }
        self.update_held(id, resource, |held| held + amount);
        true
    }

    pub(super) fn give_back(&mut self, id: AccountId, resource: Resource, amount: u64) {
        self.update_held(id, resource, |held| held - amount);
    }

    /// Moves an open account to the source that has proved to be its client.
    pub(super) fn transfer(&mut self, id: AccountId, to: Source) {
        if self.is_open(id) {
            self.amend(id, |account| account.source = to);
        }
    }

    /// Its place among the connections is free at once. The rest stays charged until it is freed.
    pub(super) fn begin_closing(&mut self, id: AccountId) -> Option<E> {
        self.update_held(id, Resource::Connections, |_| 0);
        self.amend(id, |account| account.evictor.take())?
    }

    pub(super) fn remove(&mut self, id: AccountId) {
        for resource in Resource::ALL {
            self.update_held(id, resource, |_| 0);
        }
        self.accounts.remove(&id);
    }

    fn modest_share(&self, resource: Resource) -> u64 {
        let limit = self.limits[resource];
        let share = limit / 2 / self.sources.len().max(1) as u64;
        if self.held[resource] < limit / 8 * 7 {
            return share.max(LEAST_SHARE.min(limit / 16));
        }
        share
    }

    /// Those that hold twice as much, or more and a quarter of the limit. In a crowd of small
    /// sources, near equals would otherwise keep closing each other's connections.
    fn greedier_than(&self, own: u64, resource: Resource) -> impl Iterator<Item = Source> {
        let quarter = self.limits[resource] / 4;
        (self.ranking[resource].iter().rev().take(CANDIDATES))
            .take_while(move |&&(held, _)| held / 2 >= own || held > own.max(quarter))
            .map(|&(_, source)| source)
    }

    /// Picks the greediest source's largest connection, and of equal ones the oldest.
    fn evict_for(&mut self, own: u64, resource: Resource) -> Option<Eviction<E>> {
        let (source, _, Reverse(id)) = self.greedier_than(own, resource).find_map(|source| {
            let accounts = (source, 0, Reverse(AccountId::MAX))..=(source, u64::MAX, Reverse(0));
            self.open[resource].range(accounts).next_back().copied()
        })?;
        let evictor = self.begin_closing(id)?;
        Some(Eviction { source, evictor })
    }

    /// Takes an account out of every sum, changes it, and puts it back.
    fn amend<T>(&mut self, id: AccountId, change: impl FnOnce(&mut Account<E>) -> T) -> Option<T> {
        let held = self.accounts.get(&id)?.held;
        for resource in Resource::ALL {
            self.update_held(id, resource, |_| 0);
        }
        let outcome = change(self.accounts.get_mut(&id)?);
        for resource in Resource::ALL {
            self.update_held(id, resource, |_| held[resource]);
        }
        Some(outcome)
    }

    /// Changes what an account holds, and every sum and order that includes it. None has a zero.
    fn update_held(&mut self, id: AccountId, resource: Resource, change: impl FnOnce(u64) -> u64) {
        let Some(account) = self.accounts.get_mut(&id) else {
            return;
        };
        let (before, source) = (account.held[resource], account.source);
        let after = change(before);
        if after == before {
            return;
        }
        account.held[resource] = after;
        self.held[resource] = self.held[resource] - before + after;
        if account.evictor.is_none() {
            self.closing[resource] = self.closing[resource] - before + after;
        } else {
            self.open[resource].remove(&(source, before, Reverse(id)));
            if after > 0 {
                self.open[resource].insert((source, after, Reverse(id)));
            }
        }

        let held = self.sources.entry(source).or_default();
        self.ranking[resource].remove(&(held[resource], source));
        held[resource] = held[resource] - before + after;
        if held[resource] > 0 {
            self.ranking[resource].insert((held[resource], source));
        } else if *held == PerResource::default() {
            self.sources.remove(&source);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Need::*, Resource::*, *};

    /// An account's evictor is its name.
    struct Fixture(Ledger<&'static str>, Vec<Eviction<&'static str>>);

    impl Fixture {
        fn with_limit(limit: u64) -> Self {
            let mut ledger = Ledger::unlimited();
            ledger.limits = PerResource([limit; 3]);
            Self(ledger, Vec::new())
        }

        fn open(&mut self, host: u8, name: &'static str) -> AccountId {
            self.0.open(Source::V4([192, 0, 2, host].into()), name)
        }

        fn take(&mut self, id: AccountId, resource: Resource, amount: u64, need: Need) -> bool {
            self.0.take(id, resource, amount, need, &mut self.1)
        }

        fn evicted(&self) -> Vec<&'static str> {
            self.1.iter().map(|eviction| eviction.evictor).collect()
        }
    }

    #[test]
    fn a_source_is_an_ipv4_address_or_an_ipv6_prefix() {
        let name = |text: &str| Source::from(text.parse::<IpAddr>().unwrap()).to_string();
        assert_eq!(name("::ffff:192.0.2.7"), "192.0.2.7");
        assert_eq!(name("2001:db8:1:2:3:4:5:6"), "2001:db8:1:2::/64");
    }

    #[test]
    fn one_source_may_take_all_and_gives_way_with_its_largest_connection() {
        let mut budget = Fixture::with_limit(800);
        let (small, large) = (budget.open(1, "small"), budget.open(1, "large"));
        assert!(budget.take(small, Memory, 100, Essential));
        assert!(budget.take(large, Memory, 700, Essential));
        assert!(!budget.take(small, Memory, 1, Essential));
        assert!(budget.evicted().is_empty());

        let guest = budget.open(2, "guest");
        assert!(budget.take(guest, Memory, 50, Essential));
        assert_eq!(budget.evicted(), ["large"]);
        // Until the evicted memory is back, the rest of the overdraft is for smaller sources.
        assert!(!budget.take(guest, Memory, 1, Essential));
        let newcomer = budget.open(3, "newcomer");
        assert!(budget.take(newcomer, Memory, 25, Essential));
        assert!(!budget.take(small, Memory, 1, Essential));
        budget.0.remove(large);
        assert!(budget.take(guest, Memory, 600, Essential));
        assert_eq!(budget.evicted(), ["large"]);
    }

    #[test]
    fn equals_do_not_evict_each_other() {
        let mut budget = Fixture::with_limit(3);
        let taken = [1, 2, 3, 4].map(|host| {
            let id = budget.open(host, "equal");
            budget.take(id, Connections, 1, Essential)
        });
        assert_eq!(taken, [true, true, true, false]);
        assert!(budget.evicted().is_empty());
    }

    #[test]
    fn of_two_large_sources_the_larger_gives_way() {
        let mut budget = Fixture::with_limit(800);
        let (larger, large) = (budget.open(1, "larger"), budget.open(2, "large"));
        assert!(budget.take(larger, Memory, 450, Essential));
        assert!(budget.take(large, Memory, 350, Essential));
        assert!(budget.take(large, Memory, 10, Essential));
        assert_eq!(budget.evicted(), ["larger"]);
    }

    #[test]
    fn the_oldest_connection_makes_room_at_once() {
        let mut budget = Fixture::with_limit(2);
        for (host, name) in [(1, "old"), (1, "young"), (2, "guest")] {
            let id = budget.open(host, name);
            assert!(budget.take(id, Connections, 1, Essential));
        }
        assert_eq!(budget.evicted(), ["old"]);
        assert_eq!(budget.0.held(Connections), 2);
    }

    #[test]
    fn under_pressure_only_modest_sources_get_more_for_speed() {
        let mut budget = Fixture::with_limit(800);
        let (greedy, modest) = (budget.open(1, "greedy"), budget.open(2, "modest"));
        assert!(budget.take(greedy, Memory, 600, Speed));
        assert!(!budget.take(greedy, Memory, 1, Speed));
        assert!(budget.take(greedy, Memory, 1, Essential));
        assert!(budget.take(modest, Memory, 150, Speed));
        assert!(!budget.take(modest, Memory, 51, Speed));
    }

    #[test]
    fn a_crowd_of_idle_sources_does_not_slow_every_transfer() {
        let mut budget = Fixture::with_limit(800);
        let crowd = Vec::from_iter((0..200).map(|host| budget.open(host, "idle")));
        for &id in &crowd {
            assert!(budget.take(id, Memory, 3, Essential));
        }
        assert!(budget.take(crowd[0], Memory, 40, Speed));
        assert!(!budget.take(crowd[0], Memory, 40, Speed));
    }

    #[test]
    fn a_forged_address_is_never_charged() {
        let mut budget = Fixture::with_limit(800);
        let id = budget.0.open(Source::Unproved, "new");
        assert!(budget.take(id, Memory, 500, Essential));
        assert_eq!(budget.0.greediest(Memory), Some(Source::Unproved));
        budget.0.transfer(id, Source::V6Prefix(7));
        assert_eq!(budget.0.greediest(Memory), Some(Source::V6Prefix(7)));
        assert_eq!(budget.0.sources.len(), 1);
    }

    #[test]
    fn whatever_happens_the_limits_hold_and_nothing_is_left_behind() {
        for seed in 0..50 {
            let (mut budget, mut rng) = (Fixture::with_limit(800), fastrand::Rng::with_seed(seed));
            let (mut ids, mut charges) = (vec![budget.open(0, "")], Vec::new());
            for _ in 0..2000 {
                let (id, host) = (ids[rng.usize(..ids.len())], rng.u8(..4) * rng.u8(..4));
                match rng.u8(..12) {
                    0 | 1 => ids.push(budget.open(host, "")),
                    2 => budget.0.transfer(id, Source::V4([192, 0, 2, host].into())),
                    3 => _ = budget.0.begin_closing(id),
                    4 => budget.0.remove(id),
                    5 | 6 if !charges.is_empty() => {
                        let (id, amount) = charges.swap_remove(rng.usize(..charges.len()));
                        budget.0.give_back(id, Memory, amount);
                    }
                    _ => {
                        let amount = rng.u64(1..100);
                        if budget.take(id, Memory, amount, Essential) {
                            charges.push((id, amount));
                        }
                    }
                }
                let Fixture(ledger, _) = &budget;
                let by_source: u64 = ledger.ranking[Memory].iter().map(|entry| entry.0).sum();
                assert_eq!(by_source, ledger.held[Memory]);
                assert!(ledger.held[Memory] <= 900);
                assert!(ledger.held[Memory] - ledger.closing[Memory] <= 800);
            }
            for id in ids {
                budget.0.remove(id);
            }
            assert_eq!((budget.0.held, budget.0.closing), Default::default());
            assert!(budget.0.sources.is_empty() && budget.0.open[Memory].is_empty());
        }
    }
}
