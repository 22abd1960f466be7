//! One budget for the memory, descriptors and connections of all clients, over QUIC and TCP.
//!
//! Each connection has an [`Account`], which is charged before anything is allocated, opened or
//! promised to the client. `ledger` has the rules. Nothing here knows a QUIC stack.

mod ledger;

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use tokio::sync::Notify;

use crate::{lock, tally::BudgetReport};
pub use ledger::Resource;
use ledger::{AccountId, Ledger, PerResource};
pub(crate) use ledger::{Need, Source};

const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// What all clients together may hold. It starts without limits.
#[derive(Clone)]
pub struct Budget(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    memory_returns: Notify,
    audit: Notify,
}

struct State {
    ledger: Ledger<Arc<Notify>>,
    refused: PerResource<u64>,
    evicted: PerResource<u64>,
    slowed: u64,
    failed_audits: u64,
    long_frames: u64,
    has_memory_returned: bool,
    last_warning: Option<Instant>,
}

impl State {
    fn may_warn(&mut self) -> bool {
        let is_due = (self.last_warning).is_none_or(|last| last.elapsed() >= WARNING_INTERVAL);
        if is_due {
            self.last_warning = Some(Instant::now());
        }
        is_due
    }
}

impl Default for Budget {
    fn default() -> Self {
        let state = State {
            ledger: Ledger::unlimited(),
            refused: PerResource::default(),
            evicted: PerResource::default(),
            slowed: 0,
            failed_audits: 0,
            long_frames: 0,
            has_memory_returned: false,
            last_warning: None,
        };
        Self(Arc::new(Shared {
            state: Mutex::new(state),
            memory_returns: Notify::new(),
            audit: Notify::new(),
        }))
    }
}

impl Budget {
    /// Sets the total for all clients.
    pub fn set_limit(&self, resource: Resource, limit: u64) {
        lock(&self.0.state).ledger.limits[resource] = limit;
    }

    /// Resolves if clients have given memory back since it last did. Only one task may wait.
    pub async fn memory_returned(&self) {
        while !std::mem::take(&mut lock(&self.0.state).has_memory_returned) {
            self.0.memory_returns.notified().await;
        }
    }

    fn note_memory_returned(&self, mut state: MutexGuard<'_, State>) {
        if !std::mem::replace(&mut state.has_memory_returned, true) {
            drop(state);
            self.0.memory_returns.notify_one();
        }
    }

    /// Has each connection close itself if it may hold more memory than it was charged for.
    pub fn audit(&self) {
        self.0.audit.notify_waiters();
    }

    /// Its limits, what is held, and every refusal.
    pub fn report(&self) -> BudgetReport {
        use Resource::{Connections, Descriptors, Memory};
        let state = lock(&self.0.state);
        BudgetReport {
            memory_limit: state.ledger.limits[Memory],
            memory_held: state.ledger.held(Memory),
            refused_for_memory: state.refused[Memory],
            evicted_for_memory: state.evicted[Memory],
            descriptors_limit: state.ledger.limits[Descriptors],
            descriptors_held: state.ledger.held(Descriptors),
            refused_for_descriptors: state.refused[Descriptors],
            evicted_for_descriptors: state.evicted[Descriptors],
            connections_limit: state.ledger.limits[Connections],
            connections_held: state.ledger.held(Connections),
            refused_for_connections: state.refused[Connections],
            evicted_for_connections: state.evicted[Connections],
            slowed_for_memory: state.slowed,
            evicted_by_audit: state.failed_audits,
            evicted_for_long_frame: state.long_frames,
        }
    }

    /// Whether there is so little room that a new client should prove its address first.
    pub(crate) fn is_under_pressure(&self) -> bool {
        let ledger = &lock(&self.0.state).ledger;
        ledger.is_under_pressure(Resource::Memory)
            || ledger.is_under_pressure(Resource::Connections)
    }

    /// An account for a new connection, which holds `costs` for as long as it exists.
    pub(crate) fn open(&self, source: Source, costs: [(Resource, u64); 2]) -> Option<Account> {
        let eviction = Arc::new(Notify::new());
        let id = lock(&self.0.state).ledger.open(source, eviction.clone());
        let account = Account(Arc::new(AccountState {
            budget: self.clone(),
            id,
            eviction,
        }));
        let is_paid = (costs.into_iter())
            .all(|(resource, amount)| account.take_until_close(resource, amount, Need::Essential));
        is_paid.then_some(account)
    }
}

/// What one connection holds. It is settled when the last clone and the last [`Charge`] are gone.
#[derive(Clone)]
pub(crate) struct Account(Arc<AccountState>);

struct AccountState {
    budget: Budget,
    id: AccountId,
    eviction: Arc<Notify>,
}

impl Account {
    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.0.budget.0.state)
    }

    /// Holds `amount` until the result is dropped.
    pub(crate) fn take(&self, resource: Resource, amount: u64, need: Need) -> Option<Charge> {
        self.take_until_close(resource, amount, need)
            .then(|| Charge {
                account: self.clone(),
                resource,
                amount,
            })
    }

    /// For what cannot be taken back from the client, such as flow-control credit.
    pub(crate) fn take_until_close(&self, resource: Resource, amount: u64, need: Need) -> bool {
        let (mut state, mut evictions) = (self.state(), Vec::new());
        let is_granted = (state.ledger).take(self.0.id, resource, amount, need, &mut evictions);
        let is_refusal = !is_granted && state.ledger.is_open(self.0.id);
        if !is_refusal && evictions.is_empty() {
            return is_granted;
        }
        match need {
            Need::Essential => state.refused[resource] += u64::from(is_refusal),
            Need::Speed => state.slowed += u64::from(is_refusal),
        }
        state.evicted[resource] += evictions.len() as u64;
        let evicted = evictions.first().map(|eviction| eviction.source);
        let greediest = evicted.or(state.ledger.greediest(resource));
        let (limit, may_warn) = (state.ledger.limits[resource], state.may_warn());
        drop(state);
        for eviction in evictions {
            eviction.evictor.notify_one();
        }
        if may_warn {
            let name = resource.name();
            let most = greediest.map_or(String::new(), |source| {
                format!(", and most is held by {source}")
            });
            tracing::warn!(
                "clients are short of {name} (the limit is {limit}{most}), so some are slowed, refused \
                 or closed; raise --max-{name}, or block a source with `quicpath sources --deny`"
            );
        }
        is_granted
    }

    /// For a part of what was taken until the close, once it is certain that it will never be used.
    pub(crate) fn give_back(&self, resource: Resource, amount: u64) {
        let mut state = self.state();
        state.ledger.give_back(self.0.id, resource, amount);
        if resource == Resource::Memory {
            self.0.budget.note_memory_returned(state);
        }
    }

    pub(crate) fn is_closed(&self) -> bool {
        !self.state().ledger.is_open(self.0.id)
    }

    /// Notes that the connection is closed for a frame that no budget would hold.
    pub(crate) fn note_long_frame(&self) {
        let mut state = self.state();
        state.long_frames += 1;
        if state.may_warn() {
            drop(state);
            tracing::warn!(
                "a client's HTTP/3 control frame is too long or in too many pieces, so its \
                 connection is closed; --verbose shows the addresses of such clients"
            );
        }
    }

    /// From now on `source` pays.
    pub(crate) fn prove(&self, source: Source) {
        self.state().ledger.transfer(self.0.id, source);
    }

    /// The connection is closed, though its memory may not be free yet.
    pub(crate) fn close(&self) {
        self.state().ledger.begin_closing(self.0.id);
    }

    /// Resolves when the connection must close to make room for others. Only one task may wait.
    pub(crate) async fn evicted(&self) {
        self.0.eviction.notified().await;
    }

    /// Resolves at the first [audit](Budget::audit) at which `is_overdrawn` says so.
    pub(crate) async fn failed_audit(&self, is_overdrawn: impl Fn() -> bool) {
        loop {
            self.0.budget.0.audit.notified().await;
            if is_overdrawn() {
                break;
            }
        }
        let mut state = self.state();
        state.failed_audits += 1;
        if state.may_warn() {
            drop(state);
            tracing::warn!(
                "memory is past its limit, so connections that send data which cannot be read are \
                 closed; raise --max-memory, or find their addresses with --verbose"
            );
        }
    }
}

impl Drop for AccountState {
    fn drop(&mut self) {
        let mut state = lock(&self.budget.0.state);
        state.ledger.remove(self.id);
        self.budget.note_memory_returned(state);
    }
}

/// A part of an account, given back when it is dropped.
pub(crate) struct Charge {
    account: Account,
    resource: Resource,
    amount: u64,
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.account.give_back(self.resource, self.amount);
    }
}
