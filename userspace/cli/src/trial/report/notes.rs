//! What a reader must know to judge the table.

use super::{
    ModeReport, Status,
    figures::{Limit, Row},
    record::{Record, Setting},
};
use crate::trial::client::Load;

/// Other work of this many cores is as large as the differences that a trial looks for.
const NOISY_CORES: f64 = 0.2;
const FEWEST_ROUND_TRIPS: f64 = 20.0;

pub(super) fn of(record: &Record, stock: &[Row], modes: &[ModeReport]) -> Vec<String> {
    let mut notes = Vec::from_iter(blind_spots(record.setting).map(String::from));
    let passed = Vec::from_iter(modes.iter().filter(|it| it.status == Status::Passed));
    if !passed.is_empty() {
        notes.push(format!(
            "In each mode of the table, every byte was verified, and the host's own packets of {} bytes came through.",
            record.host_packet_len
        ));
    }
    if let Some(doubt) = &record.offer.zero_copy_doubt
        && passed.iter().any(|it| it.mode.is_zero_copy())
    {
        notes.push(format!(
            "Zero-copy mode passed, but a trial cannot rule out a rare fault. The doctor says: {doubt}."
        ));
    }

    let rows = || stock.iter().chain(passed.iter().flat_map(|it| &it.loads));
    let was_limit = |limit| rows().any(|row| row.figures.limit == Some(limit));
    if was_limit(Limit::Client) {
        notes.push(
            "Where the limit is `client`, the server had time to spare: compare work per CPU-second, not per second. More --threads or a faster client may help."
                .into(),
        );
    }
    if was_limit(Limit::Link) {
        notes.push(
            "Where the limit is `link`, neither side was busy, so bandwidth or round trips set the pace: a mode can save CPU time there, but not go faster."
                .into(),
        );
    }
    if record.background_cores >= NOISY_CORES {
        notes.push(format!(
            "Other work kept {:.1} cores of the server's machine busy. The machine's CPU time includes that, which pulls its ratios towards those of the rates.",
            record.background_cores
        ));
    }
    let lone_request = stock.iter().find(|row| row.load == Load::Latency);
    if let Some(round_trip) = lone_request.map(|row| row.figures.p50_us / 1e6)
        && record.run_time.as_secs_f64() < FEWEST_ROUND_TRIPS * round_trip
    {
        notes.push(format!(
            "A run was only a few round trips long; give --run-time {:.0}ms or more.",
            (FEWEST_ROUND_TRIPS * round_trip * 1e3).ceil()
        ));
    }
    notes
}

fn blind_spots(setting: Setting) -> Option<&'static str> {
    match setting {
        Setting::TwoHosts => None,
        Setting::OneMachine => {
            Some("Both sides ran on one machine, so the machine's CPU time includes the client's.")
        }
        Setting::Lab => Some(
            "A private lab cannot show your NIC or its driver, zero-copy mode, or a real link. The server's core also runs the client's \
             network stack, and the machine's CPU time includes the client's. With a second host, `quicpath trial serve --iface IF` shows all that.",
        ),
        Setting::Loopback => Some(
            "Loopback cannot show AF_XDP, your NIC or a real link: batches of 64 KB cross it whole. The machine's CPU time includes the client's. \
             With a second host, `quicpath trial serve --iface IF` shows all that.",
        ),
    }
}
