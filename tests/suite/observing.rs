//! A user's program is watched as the server is.

use std::time::Duration;

use prometheus::{CounterVec, Opts, Registry};
use quicpath::{Backend, Builder, Error, FallbackKind, MetricKind, Predecessor, Server};
use quicpath_app::perf::request;
use quicpath_lab::{Lab, output};
use serde_json::{Value, json};

use crate::{
    library::{bind, serve_perf, server_config},
    support::*,
};

fn observed() -> Builder {
    let builder = Builder::new()
        .interface("eth0")
        .workers(1)
        .shutdown_grace(Duration::ZERO);
    builder.observe(Some("127.0.0.1:9464".parse().unwrap()))
}

fn quicpath(lab: &Lab, args: &str) -> String {
    output(lab.server.command(built("quicpath")).args(args.split(' '))).unwrap()
}

fn get(lab: &Lab, path: &str) -> String {
    lab.server
        .run(&format!("curl --silent --noproxy '*' 127.0.0.1:9464{path}"))
        .unwrap()
}

/// The commands block this runtime's one thread, and are answered all the same.
#[tokio::test]
async fn one_call_brings_stats_sources_and_metrics_until_the_endpoint_is_gone() {
    let lab = lab();
    let datapath = bind(&lab, observed().deny("192.0.2.0/24".parse().unwrap()));
    let (monitor, sources) = (datapath.monitor(), datapath.sources());
    let endpoint = datapath.into_server(server_config()).unwrap();
    let accepting = endpoint.clone();
    tokio::spawn(async move {
        quicpath_app::perf::serve(accepting.accept().await.unwrap().await.unwrap()).await
    });
    let connection = Client::on(&lab.client).perf(V4).await;
    let exchange = async || request(&connection, 1000, 1000).await.unwrap();
    expect_all_by_xdp(&lab.server, exchange).await;

    let stats: Value = serde_json::from_str(&quicpath(&lab, "stats --json")).unwrap();
    assert_eq!(
        (&stats["backend"], &stats["listen"]),
        (&json!("xdp"), &json!(["[::]:4433"]))
    );
    assert_ne!(stats["workers"][0]["rx_xsk"].as_u64().unwrap(), 0);
    assert_eq!(stats["cpu"]["worker_seconds"], json!([null]));
    let text = quicpath(&lab, "stats");
    for part in ["Fast path:  ", "Load:", "  rx_xsk "] {
        assert!(text.contains(part), "{text}");
    }
    for text in [get(&lab, "/metrics"), monitor.prometheus().unwrap()] {
        assert!(
            text.contains("\nquicpath_worker_events_total{event=\"rx_xsk\",worker=\"0\"} "),
            "{text}"
        );
        assert!(
            text.contains("\nquicpath_fallback{kind=\"zero_copy\"} 1\n"),
            "{text}"
        );
    }
    assert_eq!(get(&lab, "/healthz"), "ok\n");

    assert_eq!(
        quicpath(&lab, "sources --deny 10.77.0.2"),
        "deny 10.77.0.2/32\ndeny 192.0.2.0/24\n"
    );
    assert!(!sources.admits(quicpath_lab::CLIENT_V4.into()));
    sources.set(&["10.0.0.0/8".parse().unwrap()], &[]).unwrap();
    assert_eq!(quicpath(&lab, "sources"), "allow 10.0.0.0/8\n");

    endpoint.close(0u32.into(), b"");
    drop(endpoint);
    eventually("the end of both listeners", || {
        lab.server.run("ss -Hltx").unwrap().is_empty()
    })
    .await;
}

#[tokio::test]
async fn a_successor_keeps_the_listeners_and_the_changes_to_the_sources() {
    let lab = lab();
    let start = |predecessor: Option<Predecessor>, prepare: fn(&quicpath::Datapath)| -> Server {
        let _there = lab.server.enter().unwrap();
        let datapath = match predecessor {
            Some(old) => observed().backend(Backend::Udp).take_over(old),
            None => observed().backend(Backend::Uring).upgradable(true).bind(),
        };
        let datapath = datapath.unwrap();
        prepare(&datapath);
        datapath.serve(server_config(), serve_perf).unwrap()
    };
    let old = start(None, |_| {});
    quicpath(&lab, "sources --deny 192.0.2.0/24");
    let predecessor = {
        let _there = lab.server.enter().unwrap();
        Predecessor::find("[::]:4433".parse().unwrap(), None).unwrap()
    };
    let _new = start(Some(predecessor.unwrap()), |datapath| {
        let [allow, deny] = ["10.0.0.0/8", "192.0.2.0/24"].map(|it| [it.parse().unwrap()]);
        datapath.sources().set(&allow, &deny).unwrap();
    });
    soon(old.finished()).await.unwrap();
    assert_eq!(
        quicpath(&lab, "sources"),
        "allow 10.0.0.0/8\ndeny 192.0.2.0/24\n"
    );
    assert!(get(&lab, "/metrics").contains("backend=\"udp\""));
    let text = quicpath(&lab, "stats");
    for part in ["backend=udp", "Cause:", "0 of 1"] {
        assert!(text.contains(part), "{text}");
    }
    let stats: Value = serde_json::from_str(&quicpath(&lab, "stats --json")).unwrap();
    assert!(stats["interface"].is_null() && stats["cpu"]["worker_seconds"][0].is_f64());
}

#[tokio::test]
async fn the_counters_fit_a_registry_of_the_users_own() {
    let lab = lab();
    let datapath = bind(
        &lab,
        Builder::new().workers(2).shutdown_grace(Duration::ZERO),
    );
    let monitor = datapath.monitor();
    let server = datapath.serve(server_config(), serve_perf).unwrap();
    let connection = Client::on(&lab.client).perf(V4).await;
    let exchange = async || request(&connection, 1000, 1000).await.unwrap();
    expect_all_by_xdp(&lab.server, exchange).await;
    drop(server);

    let (registry, mut metrics) = (Registry::new(), monitor.metrics().unwrap());
    metrics.retain(|metric| metric.name == "quicpath_worker_events_total");
    let names = Vec::from_iter(metrics[0].labels.iter().map(|label| label.0));
    let events = CounterVec::new(Opts::new(metrics[0].name, metrics[0].help), &names).unwrap();
    registry.register(Box::new(events.clone())).unwrap();
    for metric in metrics {
        assert_eq!(metric.kind, MetricKind::Counter);
        let values = Vec::from_iter(metric.labels.iter().map(|label| &label.1));
        events.with_label_values(&values).inc_by(metric.value);
    }
    let received = ["0", "1"].map(|worker| events.with_label_values(&[worker, "rx_xsk"]).get());
    assert_eq!(
        received.iter().sum::<f64>(),
        total(&monitor, "rx_xsk") as f64
    );
    assert_ne!(total(&monitor, "rx_xsk"), 0);
}

#[tokio::test]
async fn fallbacks_are_typed_and_follow_the_interface() {
    if passed_alone() {
        return;
    }
    let lab = lab();
    let datapath = bind(
        &lab,
        Builder::new().workers(1).shutdown_grace(Duration::ZERO),
    );
    let monitor = datapath.monitor();
    let lines = Vec::from_iter(monitor.fallbacks().iter().map(ToString::to_string));
    assert_eq!(lines, datapath.fallbacks());
    let _server = datapath.serve(server_config(), serve_perf).unwrap();
    let lost_xdp = || {
        monitor
            .fallbacks()
            .into_iter()
            .find(|it| it.kind == FallbackKind::Xdp)
    };
    let backend = || monitor.stats().unwrap().backend;
    assert!(lost_xdp().is_none() && backend() == Backend::Xdp);

    let elsewhere = quicpath_lab::Host::new().unwrap();
    lab.server.give("eth0", &elsewhere).unwrap();
    eventually("a fallback", || lost_xdp().is_some()).await;
    assert!(
        matches!(&*lost_xdp().unwrap().cause, Error::Unavailable { cause, .. } if cause.contains("gone"))
    );
    eventually("kernel sockets", || backend() == Backend::Udp).await;

    elsewhere.give("eth0", &lab.server).unwrap();
    lab.server.run("ip link set eth0 up").unwrap();
    eventually("AF_XDP again", || lost_xdp().is_none()).await;
    // The queues may be bound before the link is seen to be up.
    eventually("clients on it", || backend() == Backend::Xdp).await;
}
