//! What a server did between two of its reports.

use serde_json::Value;

/// A counter that a report lacks counts as zero, as all do at the server's start.
pub(super) struct Period<'a> {
    /// `Null` stands for the server's start.
    pub(super) before: &'a Value,
    pub(super) now: &'a Value,
}

impl<'a> Period<'a> {
    /// After a takeover the counters start at zero, so the period begins there.
    pub(super) fn between(before: &'a Value, now: &'a Value) -> Self {
        if before["pid"] != now["pid"] {
            return Self::since_start(now);
        }
        Self { before, now }
    }

    pub(super) fn since_start(now: &'a Value) -> Self {
        let before = &Value::Null;
        Self { before, now }
    }

    /// The rise of a counter of the BPF programs, or of all workers. No name is in both.
    pub(super) fn rise(&self, name: &str) -> u64 {
        let total = |report: &Value| {
            let workers = report["workers"].as_array().into_iter().flatten();
            let counts = workers.chain([&report["steering"]]);
            (counts.filter_map(|counts| counts[name].as_u64())).fold(0, u64::saturating_add)
        };
        total(self.now).saturating_sub(total(self.before))
    }

    /// The names of the counters that [`Self::rise`] knows.
    pub(super) fn names(&self) -> impl Iterator<Item = &'a str> {
        let sections = [&self.now["steering"], &self.now["workers"][0]];
        (sections.into_iter().filter_map(Value::as_object))
            .flat_map(|counts| counts.keys().map(String::as_str))
    }

    /// The share of one CPU that the seconds at this JSON pointer stand for.
    pub(super) fn load(&self, pointer: &str) -> Option<f64> {
        let rise = |pointer| {
            let seconds = |report: &Value| report.pointer(pointer)?.as_f64();
            Some(seconds(self.now)? - seconds(self.before)?)
        };
        let seconds = rise("/uptime_seconds").filter(|&seconds| seconds > 0.0)?;
        Some(rise(pointer)? / seconds)
    }

    /// The log's line for the first of these kinds of fallback that holds now.
    pub(super) fn fallback(&self, kinds: &[&str]) -> Option<String> {
        let fallbacks = self.now["fallbacks"].as_array()?;
        let of_kind = |kind: &&str| fallbacks.iter().find(|it| it["kind"] == *kind);
        let message = kinds.iter().find_map(of_kind)?["message"].as_str()?;
        Some(message.replace(char::is_control, " "))
    }
}
