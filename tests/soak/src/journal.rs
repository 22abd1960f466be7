//! When the faults happened, and whether they explain the handshakes that were slow.

use std::{
    fmt::Write,
    ops::Range,
    sync::{Mutex, MutexGuard, PoisonError},
};

/// A quinn client that hears nothing sends its hello at these seconds. It gives up before the last.
const ATTEMPTS: [f64; 6] = [0., 1., 3., 7., 15., 31.];
/// An exchange of packets takes a moment, and a fault may begin in the middle.
const EXCHANGE: f64 = 0.2;

/// Times are seconds since the start.
#[derive(Default)]
pub(crate) struct Journal(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    faults: Vec<(Range<f64>, String)>,
    handshakes: Vec<Range<f64>>,
}

impl Entries {
    /// For each attempt that got no answer in time, whether it met a fault.
    fn lost_attempts(&self, handshake: &Range<f64>) -> Vec<bool> {
        let is_lost = |pair: &&[f64]| handshake.end - handshake.start > pair[1] * 0.9;
        let meets_fault = |at: f64| {
            (self.faults.iter()).any(|(time, _)| time.start < at + EXCHANGE && at < time.end)
        };
        let lost = ATTEMPTS.windows(2).take_while(is_lost);
        Vec::from_iter(lost.map(|pair| meets_fault(handshake.start + pair[0])))
    }
}

impl Journal {
    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn add_fault(&self, time: Range<f64>, name: String) {
        self.entries().faults.push((time, name));
    }

    pub(crate) fn add_handshake(&self, time: Range<f64>) {
        self.entries().handshakes.push(time);
    }

    /// Whether the client has used up its attempts, and each of them met a fault.
    pub(crate) fn explains(&self, handshake: &Range<f64>) -> bool {
        self.entries().lost_attempts(handshake) == [true; ATTEMPTS.len() - 1]
    }

    pub(crate) fn faults_since(&self, start: f64) -> String {
        let mut text = String::new();
        for (time, name) in &self.entries().faults {
            if time.end >= start {
                let _ = writeln!(text, "{:.1} to {:.1} s: {name}", time.start, time.end);
            }
        }
        text
    }

    /// A table of the attempts at a handshake.
    pub(crate) fn attempts(&self) -> String {
        let entries = self.entries();
        let lost = Vec::from_iter((entries.handshakes.iter()).map(|it| entries.lost_attempts(it)));
        let mut text = String::from("attempt      made      lost  lost beside no fault\n");
        for attempt in 0..ATTEMPTS.len() - 1 {
            let made = lost.iter().filter(|it| it.len() >= attempt).count();
            let fates = || lost.iter().filter_map(|it| it.get(attempt));
            let (all, unexplained) = (fates().count(), fates().filter(|&&met| !met).count());
            let number = attempt + 1;
            let _ = writeln!(text, "{number:>7}{made:>10}{all:>10}{unexplained:>22}");
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_handshake_is_excused_only_if_each_attempt_met_a_fault() {
        let journal = Journal::default();
        for start in [100., 101., 103., 107.] {
            journal.add_fault(start - 0.1..start + 0.1, String::new());
        }
        assert!(!journal.explains(&(100.0..130.)));
        journal.add_fault(115.1..115.3, String::new());
        assert!(journal.explains(&(100.0..130.)));
        assert!(!journal.explains(&(100.0..120.)), "it was ended early");
    }
}
