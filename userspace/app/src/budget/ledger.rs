//! The budget's books and its rules. There is no clock, lock or socket here.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr},
    ops::{Index, IndexMut},
};

/// How many of the greediest sources are asked to give way. Some may have left already.
const CANDIDATES: usize = 16;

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

#[derive(Default)]
struct Holdings {
    held: PerResource<u64>,
    /// The accounts that are not closing.
    open: BTreeSet<AccountId>,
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
    sources: BTreeMap<Source, Holdings>,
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
            sources: BTreeMap::new(),
            ranking: PerResource::default(),
            next_id: 0,
        }
    }

    pub(super) fn held(&self, resource: Resource) -> u64 {
        self.held[resource]
    }

    pub(super) fn source_count(&self) -> usize {
        self.sources.len()
    }

    pub(super) fn greediest(&self, resource: Resource) -> Option<Source> {
        self.ranking[resource].last().map(|&(_, source)| source)
    }

    /// Whether three quarters are taken.
    pub(super) fn is_pressed(&self, resource: Resource) -> bool {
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
        self.sources.entry(source).or_default().open.insert(id);
        id
    }

    pub(super) fn is_open(&self, id: AccountId) -> bool {
        (self.accounts.get(&id)).is_some_and(|account| account.evictor.is_some())
    }

    /// Anyone gets what fits under the limit. Past it, a source that holds at least twice as much
    /// as the asker gives way. What its connections free takes a moment to come back, so the asker
    /// may overdraw by an eighth of the limit meanwhile.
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
        let own = amount + self.sources.get(&source).map_or(0, |it| it.held[resource]);
        let modest_share = limit / 2 / self.sources.len().max(1) as u64;
        if need == Need::Speed && self.is_pressed(resource) && own > modest_share {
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
            if self.held[resource] + amount > limit.saturating_add(limit / 8) {
                return false;
            }
        }
        self.book(id, resource, |held| held + amount);
        true
    }

    pub(super) fn give_back(&mut self, id: AccountId, resource: Resource, amount: u64) {
        self.book(id, resource, |held| held - amount);
    }

    /// Moves an open account to the source that has proved to be its client.
    pub(super) fn transfer(&mut self, id: AccountId, to: Source) {
        let Some(account) = self.accounts.get_mut(&id).filter(|it| it.evictor.is_some()) else {
            return;
        };
        let (from, moved) = (std::mem::replace(&mut account.source, to), account.held);
        self.sources.entry(from).or_default().open.remove(&id);
        self.sources.entry(to).or_default().open.insert(id);
        for resource in Resource::ALL {
            self.rank(from, resource, |held| held - moved[resource]);
            self.rank(to, resource, |held| held + moved[resource]);
        }
    }

    /// Its place among the connections is free at once. The rest stays charged until it is freed.
    pub(super) fn begin_closing(&mut self, id: AccountId) -> Option<E> {
        self.book(id, Resource::Connections, |_| 0);
        let account = self.accounts.get_mut(&id)?;
        let evictor = account.evictor.take()?;
        let source = account.source;
        for resource in Resource::ALL {
            self.closing[resource] += account.held[resource];
        }
        self.sources.entry(source).or_default().open.remove(&id);
        self.forget_if_empty(source);
        Some(evictor)
    }

    pub(super) fn remove(&mut self, id: AccountId) {
        self.begin_closing(id);
        for resource in Resource::ALL {
            self.book(id, resource, |_| 0);
        }
        self.accounts.remove(&id);
    }

    fn greedier_than(&self, own: u64, resource: Resource) -> impl Iterator<Item = Source> {
        (self.ranking[resource].iter().rev().take(CANDIDATES))
            .take_while(move |&&(held, _)| held / 2 >= own)
            .map(|&(_, source)| source)
    }

    /// Picks the greediest source's largest connection, and of equal ones the oldest.
    fn evict_for(&mut self, own: u64, resource: Resource) -> Option<Eviction<E>> {
        let held_by = |id: &AccountId| self.accounts.get(id).map_or(0, |it| it.held[resource]);
        let (source, id) = self.greedier_than(own, resource).find_map(|source| {
            let open = self.sources.get(&source)?.open.iter().copied();
            let largest = open.rev().max_by_key(held_by)?;
            (held_by(&largest) > 0).then_some((source, largest))
        })?;
        let evictor = self.begin_closing(id)?;
        Some(Eviction { source, evictor })
    }

    /// Changes what an account holds, and every sum that includes it.
    fn book(&mut self, id: AccountId, resource: Resource, change: impl FnOnce(u64) -> u64) {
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
        }
        self.rank(source, resource, |held| held - before + after);
    }

    fn rank(&mut self, source: Source, resource: Resource, change: impl FnOnce(u64) -> u64) {
        let held = &mut self.sources.entry(source).or_default().held[resource];
        self.ranking[resource].remove(&(*held, source));
        *held = change(*held);
        if *held > 0 {
            self.ranking[resource].insert((*held, source));
        } else {
            self.forget_if_empty(source);
        }
    }

    fn forget_if_empty(&mut self, source: Source) {
        let is_empty = |it: &Holdings| it.open.is_empty() && it.held == PerResource::default();
        if self.sources.get(&source).is_some_and(is_empty) {
            self.sources.remove(&source);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Need::*, Resource::*, *};

    /// An account's evictor is its name.
    struct Books(Ledger<&'static str>, Vec<Eviction<&'static str>>);

    impl Books {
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
        let mut books = Books::with_limit(800);
        let (small, large) = (books.open(1, "small"), books.open(1, "large"));
        assert!(books.take(small, Memory, 100, Essential));
        assert!(books.take(large, Memory, 700, Essential));
        assert!(!books.take(small, Memory, 1, Essential));
        assert!(books.evicted().is_empty());

        let guest = books.open(2, "guest");
        assert!(books.take(guest, Memory, 100, Essential));
        assert_eq!(books.evicted(), ["large"]);
        // Until the evicted memory is back, the overdraft is all there is.
        assert!(!books.take(guest, Memory, 1, Essential));
        assert!(!books.take(small, Memory, 1, Essential));
        books.0.remove(large);
        assert!(books.take(guest, Memory, 600, Essential));
        assert_eq!(books.evicted(), ["large"]);
    }

    #[test]
    fn equals_do_not_evict_each_other() {
        let mut books = Books::with_limit(3);
        let taken = [1, 2, 3, 4].map(|host| {
            let id = books.open(host, "equal");
            books.take(id, Connections, 1, Essential)
        });
        assert_eq!(taken, [true, true, true, false]);
        assert!(books.evicted().is_empty());
    }

    #[test]
    fn the_oldest_connection_makes_room_at_once() {
        let mut books = Books::with_limit(2);
        for (host, name) in [(1, "old"), (1, "young"), (2, "guest")] {
            let id = books.open(host, name);
            assert!(books.take(id, Connections, 1, Essential));
        }
        assert_eq!(books.evicted(), ["old"]);
        assert_eq!(books.0.held(Connections), 2);
    }

    #[test]
    fn under_pressure_only_modest_sources_get_more_for_speed() {
        let mut books = Books::with_limit(800);
        let (greedy, modest) = (books.open(1, "greedy"), books.open(2, "modest"));
        assert!(books.take(greedy, Memory, 600, Speed));
        assert!(!books.take(greedy, Memory, 1, Speed));
        assert!(books.take(greedy, Memory, 1, Essential));
        assert!(books.take(modest, Memory, 150, Speed));
        assert!(!books.take(modest, Memory, 51, Speed));
    }

    #[test]
    fn a_forged_address_is_never_charged() {
        let mut books = Books::with_limit(800);
        let id = books.0.open(Source::Unproved, "new");
        assert!(books.take(id, Memory, 500, Essential));
        assert_eq!(books.0.greediest(Memory), Some(Source::Unproved));
        books.0.transfer(id, Source::V6Prefix(7));
        assert_eq!(books.0.greediest(Memory), Some(Source::V6Prefix(7)));
        assert_eq!(books.0.source_count(), 1);
    }

    #[test]
    fn whatever_happens_the_limits_hold_and_nothing_is_left_behind() {
        for seed in 0..50 {
            let (mut books, mut rng) = (Books::with_limit(800), fastrand::Rng::with_seed(seed));
            let (mut ids, mut charges) = (vec![books.open(0, "")], Vec::new());
            for _ in 0..2000 {
                let (id, host) = (ids[rng.usize(..ids.len())], rng.u8(..4) * rng.u8(..4));
                match rng.u8(..12) {
                    0 | 1 => ids.push(books.open(host, "")),
                    2 => books.0.transfer(id, Source::V4([192, 0, 2, host].into())),
                    3 => _ = books.0.begin_closing(id),
                    4 => books.0.remove(id),
                    5 | 6 if !charges.is_empty() => {
                        let (id, amount) = charges.swap_remove(rng.usize(..charges.len()));
                        books.0.give_back(id, Memory, amount);
                    }
                    _ => {
                        let amount = rng.u64(1..100);
                        if books.take(id, Memory, amount, Essential) {
                            charges.push((id, amount));
                        }
                    }
                }
                let Books(ledger, _) = &books;
                let by_source: u64 = ledger.ranking[Memory].iter().map(|entry| entry.0).sum();
                assert_eq!(by_source, ledger.held[Memory]);
                assert!(ledger.held[Memory] <= 900);
                assert!(ledger.held[Memory] - ledger.closing[Memory] <= 800);
            }
            for id in ids {
                books.0.remove(id);
            }
            assert_eq!((books.0.held, books.0.closing), Default::default());
            assert_eq!(books.0.source_count(), 0);
        }
    }
}
