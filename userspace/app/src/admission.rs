//! Decides what becomes of a client's first packet.

use std::net::IpAddr;

use crate::{
    budget::{Account, Budget, Resource, Source},
    input,
    tally::Tally,
};

/// From this many unfinished handshakes on one worker, new clients must prove their address.
const PRESSURE: u64 = 256;
/// quinn, rustls and h3 take some tens of KB for a quiet connection.
const CONNECTION_MEMORY: u64 = 64 << 10;

pub(crate) enum Verdict {
    Accept(Account),
    Retry,
    Refuse,
}

pub(crate) struct Admission {
    pub(crate) budget: Budget,
    pub(crate) always_retries: bool,
}

impl Admission {
    /// Only clients with a `proved` address can take the last places, so forged ones cannot.
    pub(crate) fn judge(&self, proved: Option<IpAddr>, tally: &Tally) -> Verdict {
        let is_under_pressure =
            || tally.handshakes_open.get() >= PRESSURE || self.budget.is_under_pressure();
        if proved.is_none() && (self.always_retries || is_under_pressure()) {
            return Verdict::Retry;
        }
        let costs = [
            (Resource::Connections, 1),
            (Resource::Memory, CONNECTION_MEMORY + input::FIRST_CHARGE),
        ];
        let source = proved.map_or(Source::Unproved, Source::from);
        (self.budget.open(source, costs)).map_or(Verdict::Refuse, Verdict::Accept)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pressure_brings_retries_and_the_limit_refusals() {
        let client = Some([192, 0, 2, 1].into());
        let verdicts = |handshakes, open| {
            let admission = Admission {
                budget: Budget::default(),
                always_retries: false,
            };
            admission.budget.set_limit(Resource::Connections, 1000);
            let tally = Tally::default();
            let _open = Vec::from_iter((0..open).map(|_| admission.judge(client, &tally)));
            let _handshakes =
                Vec::from_iter((0..handshakes).map(|_| tally.handshakes_open.raise()));
            [None, client].map(|proved| match admission.judge(proved, &tally) {
                Verdict::Accept(_) => "accept",
                Verdict::Retry => "retry",
                Verdict::Refuse => "refuse",
            })
        };
        assert_eq!(verdicts(255, 749), ["accept", "accept"]);
        assert_eq!(verdicts(256, 256), ["retry", "accept"]);
        assert_eq!(verdicts(0, 999), ["retry", "accept"]);
        assert_eq!(verdicts(0, 1000), ["retry", "refuse"]);
    }
}
