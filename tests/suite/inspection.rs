//! What bpftool and `quicpath stats` show.

use quicpath_lab::{Lab, Profile, output};
use serde_json::{Value, json};

use crate::support::*;

/// `bpftool map dump name NAME`, narrowed to this server's map among those of other tests.
async fn dump(served: &Served, name: &str) -> Vec<Value> {
    let host = &served.lab.server;
    let program = host.xdp_program().unwrap().unwrap();
    let program = host
        .json(&format!("bpftool --json prog show id {program}"))
        .unwrap();
    let mut dump = Value::Null;
    // bpftool gives up if any map on the machine goes away while it searches.
    eventually("a dump", || {
        dump = host
            .json(&format!("bpftool map dump name {name}"))
            .unwrap_or_default();
        dump.is_array()
    })
    .await;
    let maps = dump.as_array().unwrap();
    let ours = maps
        .iter()
        .find(|map| program["map_ids"].as_array().unwrap().contains(&map["id"]));
    ours.map_or(maps, |map| map["elements"].as_array().unwrap())
        .clone()
}

fn sum_over_cpus(entry: &Value, field: &str) -> u64 {
    let cpus = entry["values"].as_array().unwrap();
    cpus.iter()
        .map(|cpu| cpu["value"][field].as_u64().expect(field))
        .sum()
}

#[tokio::test]
async fn bpftool_prints_named_fields_that_agree_with_stats() {
    let served = Served::new(
        Lab::with_queues(Profile::Wire, 2, 2).unwrap(),
        &format!("{XDP} --workers 3"),
    );
    for _ in 0..3 {
        let connection = served.client().perf(V4).await;
        served.expect_fast_path(&connection).await;
        connection.close(0u32.into(), b"");
    }
    eventually("their end", || served.total("connections_open") == 0).await;

    let stats = dump(&served, "qp_stats").await;
    let fields = stats[0]["values"][0]["value"].as_object().unwrap();
    assert!(
        fields
            .keys()
            .eq(served.stats()["steering"].as_object().unwrap().keys())
    );
    let redirected = served.total("rx_xsk");
    assert_eq!(sum_over_cpus(&stats[0], "redirect_by_id"), redirected);
    assert_eq!(served.outcome("redirect_by_id"), redirected);

    let steered = dump(&served, "qp_steered").await;
    let steered: Vec<_> = steered
        .iter()
        .map(|worker| sum_over_cpus(worker, "to_xsk"))
        .collect();
    assert_eq!(steered, served.per_worker("rx_xsk"));
    assert_eq!(steered, served.per_worker("steered_to_xsk"));
}

#[tokio::test]
async fn stats_prints_a_table_and_explains_every_counter_without_a_server() {
    let served = Served::new(lab(), XDP);
    served
        .expect_fast_path(&served.client().perf(V4).await)
        .await;
    let table = output(&mut served.stats_command()).unwrap();
    assert!(
        table.starts_with("backend=xdp zero_copy=false\n"),
        "{table}"
    );
    assert!(
        table.contains("  redirect_by_id ") && !table.contains("drop_stray"),
        "{table}"
    );

    let stats = served.stats();
    assert_eq!(stats["listen"], json!(["[::]:4433"]));
    let mut on_the_client = served.lab.client.command(built("quicpath"));
    let text = output(on_the_client.args(["stats", "--explain"])).unwrap();
    let lines = Vec::from_iter(text.lines().map(|it| Vec::from_iter(it.split_whitespace())));
    assert!(lines.iter().all(|words| words.len() > 4), "{text}");
    let mut reported = Vec::new();
    let sections = "steering workers queues budget https log handshake_failures paths";
    for section in sections.split(' ') {
        let counters = stats[section].get(0).unwrap_or(&stats[section]);
        // The histogram is told of in the help of --json.
        let names = counters
            .as_object()
            .unwrap()
            .keys()
            .filter(|it| !it.starts_with("rtt_"));
        reported.extend(names.map(|name| [name.as_str(), section]));
    }
    assert_eq!(
        Vec::from_iter(lines.iter().map(|words| &words[..2])),
        reported
    );
    for start in [
        ["rx_xsk", "workers", "count"],
        ["drop_runt", "steering", "drop"],
        ["memory_held", "budget", "gauge"],
    ] {
        assert!(
            lines.iter().any(|words| words.starts_with(&start)),
            "{text}"
        );
    }
}
