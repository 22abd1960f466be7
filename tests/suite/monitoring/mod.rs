//! What `ready`, `quicpath stats` and the metrics tell an operator.

mod backend;
mod endpoints;
mod metrics;
mod summary;

use quicpath::counters::{self, Kind};
use quicpath_lab::output;

use crate::support::Served;

fn scrape(served: &Served) -> String {
    let curl = "curl --noproxy '*' -sS 127.0.0.1:9464/metrics";
    served.lab.server.run(curl).unwrap()
}

/// What `quicpath stats` prints before its tables.
fn opening(served: &Served) -> String {
    let text = output(&mut served.stats_command()).unwrap();
    text.split("\n\n").next().unwrap().into()
}

/// The cause and the remedy that this counter is declared with, on a server with eth0.
fn cause_of(name: &str) -> [String; 2] {
    let mut declared = counters::steering().chain(counters::workers());
    match declared.find(|it| it.name == name).unwrap().kind {
        Kind::Dropped(cause)
        | Kind::SlowIn(cause)
        | Kind::MaybeSlowIn(cause)
        | Kind::SlowOut(cause) => {
            [cause.what, cause.remedy].map(|text| text.replace("IFACE", "eth0"))
        }
        kind => panic!("{name} is a {kind:?}"),
    }
}

#[track_caller]
fn assert_has(text: &str, parts: &[impl AsRef<str>]) {
    for part in parts.iter().map(AsRef::as_ref) {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}
