//! What `ready`, `quicpath stats` and the metrics tell an operator.

mod backend;
mod metrics;
mod summary;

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

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}
