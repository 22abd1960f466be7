//! Reports of made-up samples, so that no figure depends on this machine.

use quicpath_app::measure::text::Style;

use super::*;

fn stock() -> Sample {
    Sample {
        requests: 10_000,
        bytes: 10_000_000,
        elapsed: 0.1,
        server_cpu: 0.1,
        machine_cpu: 0.15,
        server_busy: 1.0,
        client_busy: 0.5,
        latency: [500e-6, 1.5e-3],
        ..Sample::default()
    }
}

/// One pair for each gain, and a further change to the mode's runs.
fn runs(load: Load, gains: &[f64], change: impl Fn(&mut Sample)) -> (Load, Pairs) {
    let faster = |gain: &f64| {
        let mut sample = stock();
        sample.requests = (10_000.0 * gain).round() as u64;
        sample.bytes = 1000 * sample.requests;
        change(&mut sample);
        sample
    };
    let mode = Vec::from_iter(gains.iter().map(faster));
    (load, Pairs::new(&vec![stock(); gains.len()], &mode))
}

fn measured(loads: impl Into<Vec<(Load, Pairs)>>) -> Outcome {
    let arrivals = Arrivals {
        by_xdp: 99,
        by_socket: 1,
    };
    let loads = loads.into();
    Ok(Measured { loads, arrivals })
}

fn gaining(gain: f64) -> Outcome {
    measured([runs(Load::Rpc, &[gain; 4], |_| {})])
}

fn two_hosts() -> Conditions {
    Conditions {
        setting: Setting::TwoHosts,
        host: Host {
            cores: 2,
            workers: 1,
            ..Host::default()
        },
        pairs: 4,
        run_seconds: 0.1,
        host_packet_bytes: 1500,
        background_cores: 0.0,
        iface: Some("eth0".into()),
        zero_copy_doubt: None,
    }
}

fn report(outcomes: &[(Mode, Outcome)]) -> Report {
    Report::new(two_hosts(), outcomes)
}

/// Whether one line has all of these.
fn has_line(report: &Report, parts: &[&str]) -> bool {
    let text = report.text(Style::Plain);
    (text.lines()).any(|line| parts.iter().all(|part| line.contains(part)))
}

#[test]
fn the_best_mode_is_named_with_its_flags_and_its_losses() {
    let mixed = [(Load::Rpc, 4.5), (Load::Upload, 0.5)];
    let mixed = mixed.map(|(load, gain)| runs(load, &[gain; 4], |_| {}));
    let report = report(&[
        (Mode::Uring, gaining(1.3)),
        (Mode::Xdp, measured(mixed)),
        (Mode::XdpQuinn, gaining(1.2)),
    ]);
    assert_eq!(report.verdict.judged_by, Meter::Machine);
    let expected = [
        ["xdp", "1.50×"],
        ["upload", "0.50×"],
        ["xdp-quinn", "1.20×"],
        [
            "quicpath serve",
            "--backend xdp --iface eth0 --zero-copy off",
        ],
    ];
    assert_eq!(report.verdict.text.len(), expected.len());
    for (line, parts) in report.verdict.text.iter().zip(expected) {
        assert!(parts.iter().all(|part| line.contains(part)), "{line}");
    }
    assert!(report.text(Style::Plain).ends_with("--zero-copy off`\n"));
    assert!(report.ensure_sound().is_ok());
}

#[test]
fn a_small_gain_or_one_within_the_spread_is_no_gain() {
    let noisy = measured([runs(Load::Rpc, &[0.8, 0.9, 1.4, 1.5, 1.6], |_| {})]);
    let report = report(&[(Mode::Udp, gaining(1.04)), (Mode::Xdp, noisy)]);
    assert_eq!((report.verdict.mode, &report.verdict.flags), (None, &None));
    assert!(has_line(&report, &["xdp", "1.40× (0.90–1.50)"]));
    assert!(report.verdict.text[0].starts_with("No gain here"));
}

#[test]
fn between_two_hosts_work_that_only_moved_into_softirqs_is_no_gain() {
    let moved = runs(Load::Rpc, &[1.0; 4], |sample| sample.server_cpu /= 2.0);
    let (outcomes, mut conditions) = ([(Mode::Xdp, measured([moved]))], two_hosts());
    assert_eq!(report(&outcomes).verdict.mode, None);
    conditions.setting = Setting::Lab;
    let verdict = Report::new(conditions, &outcomes).verdict;
    assert_eq!(verdict.flags.unwrap(), "--iface IF");
}

#[test]
fn a_fault_on_one_engine_rules_the_mode_out_on_the_other() {
    let report = report(&[
        (Mode::Xdp, gaining(1.2)),
        (Mode::ZeroCopy, gaining(2.0)),
        (Mode::ZeroCopyQuinn, Err(Halt::Failed("it is deaf".into()))),
    ]);
    assert_eq!(report.verdict.mode, Some(Mode::Xdp));
    let error = report.ensure_sound().unwrap_err().to_string();
    assert!(error.contains("zero-copy-quinn"), "{error}");
    assert!(has_line(
        &report,
        &["FAILED", "zero-copy-quinn", "it is deaf"]
    ));
    assert!(report.verdict.text[0].contains("--zero-copy off"));
}

#[test]
fn a_trial_that_breaks_off_keeps_its_figures_and_doubts_the_last_mode() {
    let report = report(&[
        (Mode::Udp, gaining(1.2)),
        (Mode::Xdp, gaining(2.0)),
        (Mode::XdpQuinn, Err(Halt::BrokeOff("it is gone".into()))),
    ]);
    assert_eq!(report.verdict.mode, Some(Mode::Udp));
    let statuses = Vec::from_iter(report.modes.iter().map(|mode| mode.status));
    assert_eq!(statuses, [Status::Passed, Status::Passed, Status::BrokeOff]);
    assert!(report.ensure_sound().is_err());
}

#[test]
fn the_limit_is_the_busier_side_or_else_the_link_or_other_work() {
    for (busy, background_cores, expected) in [
        ((0.95, 0.8), 0.0, Limit::Server),
        ((0.6, 0.95), 0.0, Limit::Client),
        ((0.3, 0.4), 0.0, Limit::Link),
        ((0.1, 0.5), 1.9, Limit::OtherWork),
    ] {
        let runs = runs(Load::Download, &[1.0], |sample| {
            (sample.server_busy, sample.client_busy) = busy
        });
        let conditions = Conditions {
            background_cores,
            ..two_hosts()
        };
        let report = Report::new(conditions, &[(Mode::Udp, measured([runs]))]);
        assert_eq!(report.modes[0].loads[0].limit, Some(expected));
        for (limit, name) in [(Limit::Client, "`client`"), (Limit::Link, "`link`")] {
            assert_eq!(report.notes.concat().contains(name), limit == expected);
        }
        let is_crowded = expected == Limit::OtherWork;
        assert_eq!(has_line(&report, &["udp", "other work"]), is_crowded);
        assert_eq!(report.verdict.text.len(), 1 + usize::from(is_crowded));
    }
}

#[test]
fn no_form_has_an_address_or_a_control_character_of_the_servers() {
    let reason = "on enx020000770001, 10.77.0.1:4441: [fd77::1]:4441, (fd77::2) and 10.77.0.2/32, 02:00:00:77:00:02, enx020000770002 \x1b[2J";
    let scrubbed = "on IF, ADDRESS: ADDRESS, (ADDRESS) and ADDRESS/32, ADDRESS, ADDRESS ";
    let mut conditions = two_hosts();
    conditions.iface = Some("enx020000770001".into());
    conditions.host.cpu = "\x1b[2J".into();
    let failed = Err(Halt::Failed(reason.into()));
    let report = Report::new(
        conditions,
        &[(Mode::Uring, failed), (Mode::Xdp, gaining(2.0))],
    );
    let json = serde_json::to_string(&report).unwrap();
    for text in [
        report.text(Style::Plain),
        report.text(Style::Markdown),
        json,
    ] {
        assert!(
            text.contains(scrubbed) && text.contains("--iface IF "),
            "{text}"
        );
        assert!(!text.contains('\x1b') && !text.contains("enx"), "{text}");
    }
}

#[test]
fn meters_that_stand_still_give_no_verdict() {
    let still = runs(Load::Rpc, &[2.0; 4], |sample| {
        (sample.server_cpu, sample.machine_cpu) = (0.0, 0.0)
    });
    let json = serde_json::to_value(report(&[(Mode::Udp, measured([still]))])).unwrap();
    assert!(json["modes"][0]["overall"].is_null() && json["verdict"]["mode"].is_null());
    assert!(!json["verdict"]["text"].to_string().contains("No gain here"));
}

#[test]
fn markdown_has_one_table_with_units() {
    let loads = [Load::Rpc, Load::Download].map(|load| runs(load, &[1.25; 4], |_| {}));
    let text = report(&[(Mode::Udp, measured(loads))]).text(Style::Markdown);
    let rows = text.lines().filter(|line| line.starts_with('|'));
    let rows = Vec::from_iter(rows.map(|row| Vec::from_iter(row.split_whitespace()).join(" ")));
    assert_eq!(
        rows[2..5],
        [
            "| rpc | stock quinn | 100k req | | 66.7k req | | 100k req | 500 µs | 1.50 ms | server |",
            "| | udp | 125k req | 1.25× (1.25–1.25) | 83.3k req | 1.25× (1.25–1.25) | 125k req | 500 µs | 1.50 ms | server |",
            "| download | stock quinn | 100 MB | | 66.7 MB | | 800 Mbit | | | server |",
        ]
    );
}
