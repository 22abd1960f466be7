//! Reports of made-up records, so that no figure depends on this machine.

use std::time::Duration;

use serde_json::Value;

use super::{figures::Limit, *};
use crate::trial::{
    client::Load,
    control::{Arrivals, Host, Offer},
};

const STOCK: Sample = Sample {
    work: 10_000.0,
    seconds: 0.1,
    server_cpu: 0.1,
    machine_cpu: 0.15,
    server_busy: 1.0,
    client_busy: 0.5,
    p50: 500e-6,
    p99: 1.5e-3,
};
const ON_FAST_PATH: Arrivals = Arrivals {
    by_xdp: 99,
    by_socket: 1,
};

/// One pair for each gain.
fn runs(load: Load, gains: &[f64]) -> Runs {
    let faster = |gain: &f64| Sample {
        work: STOCK.work * gain,
        ..STOCK
    };
    Runs {
        load,
        stock: vec![STOCK; gains.len()],
        mode: gains.iter().map(faster).collect(),
    }
}

fn measured(runs: impl Into<Vec<Runs>>) -> Outcome {
    Outcome::Measured {
        runs: runs.into(),
        arrivals: ON_FAST_PATH,
    }
}

fn gaining(gain: f64) -> Outcome {
    measured([runs(Load::Rpc, &[gain; 4])])
}

fn record(modes: impl Into<Vec<(Mode, Outcome)>>) -> Record {
    Record {
        setting: Setting::TwoHosts,
        offer: Offer {
            iface: Some("eth0".into()),
            host: Host {
                cores: 2,
                workers: 1,
                ..Host::default()
            },
            ..Offer::default()
        },
        pairs: 4,
        run_time: Duration::from_millis(100),
        host_packet_len: 1500,
        background_cores: 0.0,
        modes: modes.into(),
    }
}

fn text(record: &Record) -> String {
    Report::of(record).render(Form::Text).unwrap()
}

#[test]
fn the_best_mode_is_named_with_its_flags_and_its_losses() {
    let mixed = [runs(Load::Rpc, &[4.5; 4]), runs(Load::Upload, &[0.5; 4])];
    let text = text(&record([
        (Mode::Uring, gaining(1.3)),
        (Mode::Xdp, measured(mixed)),
        (Mode::XdpQuinn, gaining(1.2)),
    ]));
    let ending = "Over all loads, xdp did 1.50× (1.50–1.50) the work of stock quinn per machine CPU-second.\n\
                  But on upload it did only 0.50× (0.50–0.50).\n\
                  For a program that keeps quinn's own endpoints, xdp-quinn is best, with 1.20× (1.20–1.20).\n\
                  Use: `quicpath serve --backend xdp --iface eth0 --zero-copy off`\n";
    assert!(text.ends_with(ending), "{text}");
}

#[test]
fn a_small_gain_or_one_within_the_spread_is_no_gain() {
    let noisy = measured([runs(Load::Rpc, &[0.8, 0.9, 1.4, 1.5, 1.6])]);
    let record = record([(Mode::Udp, gaining(1.04)), (Mode::Xdp, noisy)]);
    assert_eq!(Report::of(&record).verdict.flags, None);
    let text = text(&record);
    assert!(text.contains("1.40× (0.90–1.50)"), "{text}");
    assert!(text.lines().last().unwrap().starts_with("No gain here"));
}

#[test]
fn between_two_hosts_work_that_only_moved_into_softirqs_is_no_gain() {
    let mut moved = runs(Load::Rpc, &[1.0; 4]);
    for sample in &mut moved.mode {
        sample.server_cpu /= 2.0;
    }
    let mut record = record([(Mode::Xdp, measured([moved]))]);
    assert_eq!(Report::of(&record).verdict.mode, None);
    record.setting = Setting::Lab;
    assert_eq!(Report::of(&record).verdict.flags.unwrap(), "--iface IF");
}

#[test]
fn a_fault_on_one_engine_rules_the_mode_out_on_the_other() {
    let record = record([
        (Mode::Xdp, gaining(1.2)),
        (Mode::ZeroCopy, gaining(2.0)),
        (Mode::ZeroCopyQuinn, Outcome::Failed("it is deaf".into())),
    ]);
    let report = Report::of(&record);
    assert_eq!(report.verdict.mode, Some(Mode::Xdp));
    assert_eq!(report.failed_modes(), ["zero-copy-quinn"]);
    let text = text(&record);
    assert!(
        text.contains("FAILED: zero-copy-quinn: it is deaf."),
        "{text}"
    );
    assert!(text.contains("keep `--zero-copy off`"), "{text}");
}

#[test]
fn a_trial_that_breaks_off_keeps_its_figures_and_doubts_the_last_mode() {
    let report = Report::of(&record([
        (Mode::Udp, gaining(1.2)),
        (Mode::Xdp, gaining(2.0)),
        (Mode::XdpQuinn, Outcome::BrokeOff("it is gone".into())),
    ]));
    assert_eq!(report.verdict.mode, Some(Mode::Udp));
    assert!(report.has_broken_off() && report.failed_modes().is_empty());
}

#[test]
fn the_limit_is_the_busier_side_or_else_the_link() {
    for (server_busy, client_busy, expected) in [
        (0.95, 0.8, Limit::Server),
        (0.6, 0.95, Limit::Client),
        (0.3, 0.4, Limit::Link),
    ] {
        let mut runs = runs(Load::Download, &[1.0]);
        (runs.mode[0].server_busy, runs.mode[0].client_busy) = (server_busy, client_busy);
        let report = Report::of(&record([(Mode::Udp, measured([runs]))]));
        assert_eq!(report.modes[0].loads[0].figures.limit, Some(expected));
        for (limit, name) in [(Limit::Client, "`client`"), (Limit::Link, "`link`")] {
            assert_eq!(report.notes.concat().contains(name), limit == expected);
        }
    }
}

#[test]
fn a_machine_full_of_other_work_is_not_taken_for_a_slow_link() {
    let mut starved = runs(Load::Rpc, &[1.0]);
    starved.mode[0].server_busy = 0.1;
    let mut record = record([(Mode::Udp, measured([starved]))]);
    record.background_cores = 1.9;
    let text = text(&record);
    assert!(text.contains("other work\n") && text.contains("repeat the trial"));
    assert!(!text.contains("link"), "{text}");
}

#[test]
fn no_form_has_an_address_or_a_control_character_of_the_servers() {
    let reason = "on enx020000770001, 10.77.0.1:4441: [fd77::1]:4441, (fd77::2) and 10.77.0.2/32, 02:00:00:77:00:02, enx020000770002 \x1b[2J";
    let mut record = record([
        (Mode::Uring, Outcome::Failed(reason.into())),
        (Mode::Xdp, gaining(2.0)),
    ]);
    record.offer.iface = Some("enx020000770001".into());
    record.offer.host.cpu = "\x1b[2J".into();
    for form in [Form::Text, Form::Markdown, Form::Json] {
        let text = Report::of(&record).render(form).unwrap();
        assert!(
            text.contains("on IF, ADDRESS: ADDRESS, (ADDRESS) and ADDRESS/32, ADDRESS, ADDRESS "),
            "{text}"
        );
        assert!(
            text.contains("--iface IF ") && !text.contains('\x1b'),
            "{text}"
        );
    }
}

#[test]
fn meters_that_stand_still_give_no_verdict() {
    let mut still = runs(Load::Rpc, &[2.0; 4]);
    for sample in &mut still.mode {
        (sample.server_cpu, sample.machine_cpu) = (0.0, 0.0);
    }
    let json = Report::of(&record([(Mode::Udp, measured([still]))])).render(Form::Json);
    let json: Value = serde_json::from_str(&json.unwrap()).unwrap();
    assert!(
        json["verdict"]["text"][0]
            .as_str()
            .unwrap()
            .starts_with("No verdict")
    );
}

#[test]
fn markdown_has_one_table_with_units() {
    let report = Report::of(&record([(Mode::Udp, gaining(1.25))]));
    let text = report.render(Form::Markdown).unwrap();
    let rows = text.lines().filter(|line| line.starts_with('|'));
    let rows = Vec::from_iter(rows.map(|row| Vec::from_iter(row.split_whitespace()).join(" ")));
    assert_eq!(
        rows[2..],
        [
            "| rpc | stock quinn | 100k req | | 66.7k req | | 100k req | 500 µs | 1.50 ms | server |",
            "| | udp | 125k req | 1.25× (1.25–1.25) | 83.3k req | 1.25× (1.25–1.25) | 125k req | 500 µs | 1.50 ms | server |",
        ]
    );
}
