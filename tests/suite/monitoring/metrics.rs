//! The metrics of a dashboard, and the alert rules.

use std::{fs, process::Command};

use http::Method;
use quicpath_app::perf::request;
use quicpath_lab::output;
use rustix::process::Signal;

use super::{assert_has, scrape};
use crate::support::*;

const RULES: &str = include_str!("../../../docs/alerts.yml");

#[track_caller]
fn value(metrics: &str, series: &str) -> f64 {
    let prefix = format!("quicpath_{series} ");
    let found = metrics.lines().find_map(|line| line.strip_prefix(&prefix));
    found.expect(series).parse().unwrap()
}

fn observed(flags: &str) -> Served {
    Served::new(lab(), &format!("{XDP} --workers 1 --metrics {flags}"))
}

#[tokio::test]
async fn responses_and_their_bytes_are_counted_by_protocol() {
    let served = observed("--https");
    let (contents, http3) = (served.put_file(100_000), served.http3(V4).await);
    for _ in 0..2 {
        http3.expect_file(&contents).await;
    }
    assert_eq!(http3.request(Method::HEAD, "/missing").await.status, 404);
    let curl = format!("curl --noproxy '*' -sSk -o /dev/null -r 0-9 https://{V4}/file");
    served.lab.client.run(&curl).unwrap();

    let metrics = scrape(&served);
    for (series, expected) in [
        (r#"responses_total{protocol="h3",status="200"}"#, 2.0),
        (r#"responses_total{protocol="h3",status="404"}"#, 1.0),
        (r#"responses_total{protocol="h3",status="503"}"#, 0.0),
        (r#"responses_total{protocol="http1",status="206"}"#, 1.0),
        (r#"response_bytes_total{protocol="h3"}"#, 200_000.0),
        (r#"response_bytes_total{protocol="http1"}"#, 10.0),
    ] {
        assert_eq!(value(&metrics, series), expected, "{series}");
    }
    let client = http3.quic.stats();
    let bytes = |way| {
        value(
            &metrics,
            &format!(r#"worker_bytes_total{{direction="{way}",worker="0"}}"#),
        )
    };
    assert!(bytes("out") >= client.udp_rx.bytes as f64 && client.udp_rx.bytes > 200_000);
    assert!((1200.0..=client.udp_tx.bytes as f64).contains(&bytes("in")));
    let cpu = value(&metrics, r#"worker_cpu_seconds_total{worker="0"}"#);
    assert!(cpu > 0.0 && cpu < value(&metrics, "cpu_seconds_total"));
}

#[tokio::test]
async fn losses_and_round_trips_are_counted_while_a_connection_lasts_and_at_its_end() {
    let served = observed("--tx xdp");
    let connection = served.client().perf(V4).await;
    let lossy = "ethtool -K eth0 gro off; nft 'table ip lossy { chain in { type filter hook input priority 0; udp sport 4433 numgen inc mod 20 == 0 drop; }; }'";
    served.lab.client.run(lossy).unwrap();
    soon(request(&connection, 0, 1_000_000)).await.unwrap();
    soon(async {
        while value(&scrape(&served), "packets_sent_total") == 0.0 {
            request(&connection, 0, 10).await.unwrap();
            tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        }
    })
    .await;
    soon(request(&connection, 0, 1_000_000)).await.unwrap();
    connection.close(0u32.into(), b"");
    eventually("its end", || served.total("connections_open") == 0).await;

    let metrics = scrape(&served);
    let [sent, lost] = ["packets_sent_total", "packets_lost_total"].map(|it| value(&metrics, it));
    // A packet holds under 1,500 bytes, and a datagram of the handshake up to three packets.
    let datagrams = (served.total("tx_ring") + served.total("tx_socket")) as f64;
    assert!((2e6 / 1500.0..datagrams + 20.0).contains(&sent), "{sent}");
    assert!((sent / 40.0..sent).contains(&lost), "{lost} of {sent}");
    assert!(value(&metrics, "congestion_events_total") > 0.0);
    let samples = value(&metrics, "rtt_seconds_count");
    assert!(samples >= 2.0 && value(&metrics, "rtt_seconds_sum") > 0.0);
    assert_eq!(value(&metrics, r#"rtt_seconds_bucket{le="+Inf"}"#), samples);
}

#[tokio::test]
async fn failed_handshakes_are_counted_by_reason() {
    let served = observed("");
    soon(served.client().dial(V4, &[b"smtp"]))
        .await
        .unwrap_err();
    let mut get = served.lab.client.command(built("quicpath"));
    let said = complaint(get.args(["get", &format!("https://{V4}/")]));
    assert!(said.contains("certificate"), "{said}");
    let failures = |reason: &str| {
        let series = format!("handshake_failures_total{{reason=\"{reason}\"}}");
        value(&scrape(&served), &series)
    };
    // A client that repeats its hello is refused again.
    eventually("both", || {
        failures("hello") >= 1.0 && failures("aborted") == 1.0
    })
    .await;
    assert_eq!(value(&scrape(&served), "rtt_seconds_count"), 0.0);
}

#[tokio::test]
async fn the_expiry_is_the_chains_earliest_and_follows_a_reload() {
    let (folder, key) = (
        tempfile::tempdir().unwrap(),
        rcgen::KeyPair::generate().unwrap(),
    );
    let path = folder.path().join("all.pem");
    let save = |years: [i32; 2]| {
        let chain = years.map(|year| {
            let mut params = rcgen::CertificateParams::new(["localhost".into()]).unwrap();
            params.not_after = rcgen::date_time_ymd(year, 1, 1);
            params.self_signed(&key).unwrap().pem()
        });
        fs::write(&path, key.serialize_pem() + &chain.concat()).unwrap();
    };
    save([2100, 2001]);
    let served = observed(&format!("--cert {0} --key {0}", path.display()));
    let expiry = || value(&scrape(&served), "certificate_expiry_timestamp_seconds");
    assert_eq!(expiry(), 978_307_200.0);
    save([2100, 2200]);
    served.process.signal(Signal::HUP).unwrap();
    eventually("the new date", || expiry() == 4_102_444_800.0).await;
}

#[test]
fn promtool_finds_that_each_rule_fires_when_it_should() {
    let tests = concat!(env!("CARGO_MANIFEST_DIR"), "/alerts.yml");
    let mut promtool = Command::new(built("../prometheus/usr/bin/promtool"));
    output(promtool.args(["test", "rules", tests])).unwrap();
    let cases = fs::read_to_string(tests).unwrap();
    let names = Vec::from_iter(
        RULES
            .lines()
            .filter_map(|line| line.split("- alert: ").nth(1)),
    );
    assert!(!names.is_empty());
    for name in names {
        assert_has(&cases, &[&format!("alertname: {name}\n")]);
    }
}

/// promtool's own tests make their series up, so they would miss a misspelt name.
#[test]
fn the_rules_name_real_series() {
    // A fallback has its series only while it holds.
    let bulk = serde_json::to_string(&quicpath::FallbackKind::Bulk).unwrap();
    let metrics = scrape(&observed("--https")) + &format!("quicpath_fallback{{kind={bulk}}} 1");
    let is_in_name = |letter: char| letter.is_ascii_lowercase() || letter == '_';
    for (start, _) in RULES.match_indices("quicpath_") {
        let rest = RULES[start..].trim_start_matches(is_in_name);
        let name = &RULES[start..RULES.len() - rest.len()];
        let series = Vec::from_iter(
            metrics
                .lines()
                .filter(|line| line.split(['{', ' ']).next() == Some(name)),
        );
        assert!(!series.is_empty(), "{name}");
        let Some(selector) = rest.strip_prefix('{') else {
            continue;
        };
        let label = selector.split(['=', '!']).next().unwrap();
        for pattern in selector.split('"').nth(1).unwrap().split('|') {
            let wanted = match pattern.split_once('.') {
                Some((prefix, _)) => format!("{label}=\"{prefix}"),
                None => format!("{label}=\"{pattern}\""),
            };
            assert_has(&series.concat(), &[&wanted]);
        }
    }
}

/// Dashboards depend on these. Later releases may only add to them.
#[test]
fn every_metric_keeps_its_name_type_and_labels_and_has_help() {
    let metrics = scrape(&observed("--https"));
    let describe = |declaration: &str| {
        let (name, kind) = declaration.split_once(' ').unwrap();
        assert_has(&metrics, &[format!("# HELP quicpath_{name} ")]);
        let start = format!("# TYPE quicpath_{declaration}\n");
        let series = metrics
            .split_once(&start)
            .unwrap()
            .1
            .lines()
            .next()
            .unwrap();
        let labels = series.split(['{', ',']).skip(1);
        let labels = Vec::from_iter(labels.map(|label| label.split('=').next().unwrap()));
        format!("{name} {kind} {}", labels.join(","))
    };
    let declarations = metrics
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE quicpath_"));
    assert_eq!(
        Vec::from_iter(declarations.map(describe)),
        [
            "budget gauge name",
            "budget_events_total counter event",
            "certificate_expiry_timestamp_seconds gauge ",
            "congestion_events_total counter ",
            "cpu_seconds_total counter ",
            "fallback gauge kind",
            "handshake_failures_total counter reason",
            "https_events_total counter event",
            "info gauge backend,version",
            "interface_info gauge name",
            "log_events_total counter event",
            "packets_lost_total counter ",
            "packets_sent_total counter ",
            "queue_state gauge name,queue",
            "response_bytes_total counter protocol",
            "responses_total counter protocol,status",
            "rtt_seconds histogram le",
            "steering_total counter outcome",
            "worker_bytes_total counter direction,worker",
            "worker_cpu_seconds_total counter worker",
            "worker_drops_total counter reason,worker",
            "worker_events_total counter event,worker",
            "worker_open gauge kind,worker",
        ]
    );
}
