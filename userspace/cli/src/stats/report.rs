//! A server's report, and what the server did between two of them.
//!
//! The server may be of another release. What its report lacks counts as zero or absent.

use std::{mem, net::SocketAddr, slice};

use quicpath::{FallbackKind, KernelFlow};
use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_json::{Map, Value};

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Report {
    pub(super) backend: String,
    pub(super) zero_copy: bool,
    interface: Option<String>,
    interfaces: Vec<String>,
    pub(super) slow_interfaces: Vec<SlowInterface>,
    /// Only `quicpath serve` has one.
    pub(super) engine: Option<String>,
    /// With the one call, whose each of the workers is.
    pub(super) endpoints: Vec<Endpoint>,
    #[serde(deserialize_with = "known")]
    fallbacks: Vec<Fallback>,
    #[serde(deserialize_with = "known")]
    pub(super) kernel_flows: Vec<KernelFlow>,
    pub(super) steering: Column,
    pub(super) workers: Vec<Column>,
    pub(super) queues: Vec<Column>,
    pub(super) budget: Column,
    pub(super) https: Column,
    pub(super) log: Column,
    pub(super) cpu: Cpu,
    pid: u32,
    uptime_seconds: f64,
}

#[derive(Deserialize)]
pub(super) struct SlowInterface {
    pub(super) name: String,
    pub(super) has_nic: bool,
}

#[derive(Deserialize)]
pub(super) struct Endpoint {
    /// `None` for a worker of a `Builder` in the same process.
    pub(super) number: Option<u64>,
    pub(super) listen: SocketAddr,
    pub(super) backend: String,
}

#[derive(Deserialize)]
struct Fallback {
    kind: FallbackKind,
    message: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Cpu {
    pub(super) process_seconds: Option<f64>,
    pub(super) worker_seconds: Vec<Option<f64>>,
}

/// Counters by name, in the server's order.
#[derive(Default, Deserialize)]
pub(super) struct Column(Map<String, Value>);

/// Leaves out the items of a kind that this release does not know.
fn known<'de, D: Deserializer<'de>, T: DeserializeOwned>(list: D) -> Result<Vec<T>, D::Error> {
    let items = Option::<Vec<Value>>::deserialize(list)?.unwrap_or_default();
    Ok(items.into_iter().flat_map(serde_json::from_value).collect())
}

impl Column {
    pub(super) fn get(&self, name: &str) -> u64 {
        self.0.get(name).and_then(Value::as_u64).unwrap_or(0)
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }
}

impl Report {
    /// Those that were named or chosen. An older release tells of one.
    pub(super) fn interfaces(&self) -> &[String] {
        match (&self.interfaces[..], &self.interface) {
            ([], Some(only)) => slice::from_ref(only),
            (all, _) => all,
        }
    }

    pub(super) fn title_of_worker(&self, index: usize) -> String {
        match self.endpoint_at(index) {
            Some(number) => format!("endpoint {number}"),
            None => format!("worker {index}"),
        }
    }

    fn endpoint_at(&self, index: usize) -> Option<u64> {
        self.endpoints.get(index)?.number
    }

    /// Endpoints come and go. Afterwards each has the place that it has in the later report.
    pub(super) fn keep_endpoints_of(&mut self, later: &Self) {
        let mut workers = mem::take(&mut self.workers);
        let earlier = |index| {
            let place = match later.endpoint_at(index) {
                None => Some(index).filter(|_| self.endpoint_at(index).is_none()),
                number => self.endpoints.iter().position(|it| it.number == number),
            };
            (place.and_then(|it| workers.get_mut(it))).map_or_else(Column::default, mem::take)
        };
        self.workers = (0..later.workers.len()).map(earlier).collect();
    }

    /// The log's line for a fallback that has left this NIC without AF_XDP.
    pub(super) fn fallback_of_nic(&self, name: &str) -> Option<String> {
        let is_of_nic = |it: &&Fallback| {
            [FallbackKind::Xdp, FallbackKind::Interface].contains(&it.kind)
                && it
                    .message
                    .split([' ', ':', ';', ','])
                    .any(|word| word == name)
        };
        let message = &self.fallbacks.iter().find(is_of_nic)?.message;
        Some(message.replace(char::is_control, " "))
    }

    /// A counter of the BPF programs, or the sum of the workers'. No name is in both.
    pub(super) fn total(&self, name: &str) -> u64 {
        let columns = self.workers.iter().chain([&self.steering]);
        columns.map(|it| it.get(name)).fold(0, u64::saturating_add)
    }

    /// The log's line for the first of these kinds of fallback that holds.
    pub(super) fn fallback(&self, kinds: &[FallbackKind]) -> Option<String> {
        let of_kind = |&kind| self.fallbacks.iter().find(|it| it.kind == kind);
        let message = &kinds.iter().find_map(of_kind)?.message;
        Some(message.replace(char::is_control, " "))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Period<'a> {
    /// `None` stands for the server's start, when all counters were zero.
    pub(super) before: Option<&'a Report>,
    pub(super) now: &'a Report,
}

impl<'a> Period<'a> {
    /// After a takeover the counters start at zero, so the period begins there.
    pub(super) fn between(before: &'a Report, now: &'a Report) -> Self {
        let before = Some(before).filter(|before| before.pid == now.pid);
        Self { before, now }
    }

    pub(super) fn since_start(now: &'a Report) -> Self {
        Self { before: None, now }
    }

    pub(super) fn seconds(self) -> f64 {
        self.now.uptime_seconds - self.before.map_or(0.0, |it| it.uptime_seconds)
    }

    /// Of [`Report::total`].
    pub(super) fn rise(self, name: &str) -> u64 {
        let before = self.before.map_or(0, |it| it.total(name));
        self.now.total(name).saturating_sub(before)
    }

    pub(super) fn rise_of_worker(self, index: usize, name: &str) -> u64 {
        let get = |report: &Report| report.workers.get(index).map_or(0, |it| it.get(name));
        get(self.now).saturating_sub(self.before.map_or(0, get))
    }

    /// The share of one CPU that a clock of the server has counted.
    pub(super) fn load(self, clock: impl Fn(&Cpu) -> Option<f64>) -> Option<f64> {
        let used = clock(&self.now.cpu)? - clock(&self.before?.cpu)?;
        (self.seconds() > 0.0).then(|| used / self.seconds())
    }
}
