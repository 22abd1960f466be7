//! The benchmark's two halves, with the lab's hosts standing in for real ones.

use std::{collections::BTreeSet, fs, path::Path, process::Command};

use quicpath_lab::{Lab, Profile, napi_threads, output};
use serde_json::{Value, json};

use crate::support::*;

fn benchmark(mut command: Command, words: &str, out: &Path) -> Command {
    command.args(words.split(' ')).arg("--out").arg(out);
    command
}

fn from_client(lab: &Lab, words: &str, out: &Path) -> Command {
    let [half, client] = [&lab.server, &lab.client].map(|it| it.command(built("quicpath-bench")));
    let words = format!("{words} --smoke --no-peers --iface eth0");
    let mut command = benchmark(client, &words, out);
    command.args(["--remote", &format!("{half:?} server-half")]);
    command
}

fn section(out: &Path, scenario: &str) -> Value {
    let results = fs::read(out.join("results.json")).unwrap();
    let results: Value = serde_json::from_slice(&results).unwrap();
    let mut sections = results["sections"].as_array().unwrap().iter();
    sections
        .find(|it| it["scenario"] == scenario)
        .unwrap()
        .clone()
}

#[tokio::test]
async fn the_halves_run_on_two_hosts_and_the_report_can_be_made_again() {
    let (lab, out) = (lab(), tempfile::tempdir().unwrap());
    let words = "matrix bottleneck junk --address fd77::1 --client-iface eth0";
    let printed = output(&mut from_client(&lab, words, out.path())).unwrap();
    expect_no_program(&lab).await;

    // These need the lab's router or its flood, or a second XDP hook.
    for (scenario, missing) in [
        ("bottleneck", ["quinn", "xdp", "uring"].as_slice()),
        ("junk", &["xdp", "xdp-junk"]),
    ] {
        let section = section(out.path(), scenario);
        let gaps = Vec::from_iter(
            section["gaps"]
                .as_array()
                .unwrap()
                .iter()
                .flat_map(Value::as_str),
        );
        let names = Vec::from_iter(gaps.iter().flat_map(|gap| gap.split(' ').next()));
        assert_eq!(names, missing);
        assert!(gaps.iter().all(|gap| printed.contains(gap)), "{printed}");
    }

    let matrix = section(out.path(), "matrix");
    let comparisons = matrix["comparisons"].as_array().unwrap();
    let names: Vec<_> = comparisons.iter().map(|it| &it["contender"]).collect();
    assert_eq!(names, ["quinn", "xdp", "xdp-client", "xdp-both"]);
    let ready = comparisons[1]["ready"].as_str().unwrap();
    assert!(ready.contains("backend=xdp zero_copy=false"), "{ready}");
    for comparison in comparisons {
        let sample = &comparison["pairs"][0]["contender"];
        assert_eq!(sample["bytes"], 16 * 20_000);
        assert!(sample["packets"].as_u64().unwrap() > 16 * 20_000 / 1500);
    }

    let again = out.path().join("again");
    let mut render = Command::new(built("quicpath-bench"));
    render.arg("--out").arg(&again);
    assert_eq!(
        output(render.arg("--from").arg(out.path().join("results.json"))).unwrap(),
        printed
    );
    let [page, plot] = ["report.md", "plots/matrix-remote.svg"]
        .map(|name| fs::read_to_string(again.join(name)).unwrap());
    assert!(plot.contains("xdp-both") && page.contains("(plots/matrix-remote.svg)"));
}

#[test]
fn bytes_that_took_another_interface_fail_the_run() {
    let (lab, out) = (lab(), tempfile::tempdir().unwrap());
    lab.server.connect("eth1", &lab.client, "eth1", 1).unwrap();
    for (host, last) in [(&lab.server, 1), (&lab.client, 2)] {
        let script = format!("ip address add 10.78.0.{last}/24 dev eth1; ip link set eth1 up");
        host.run(&script).unwrap();
    }
    let words = "upload --contenders udp --address 10.78.0.1";
    let ended = from_client(&lab, words, out.path()).output().unwrap();
    let upload = section(out.path(), "upload");
    assert_eq!(
        (ended.status.code(), &upload["comparisons"]),
        (Some(1), &json!([]))
    );
    let payload = (16 * 20_000).to_string();
    assert!(
        upload["gaps"][0].as_str().unwrap().contains(&payload),
        "{upload}"
    );
}

#[test]
fn each_host_finds_only_its_own_napi_threads() {
    let labs = [(); 2].map(|()| Lab::new(Profile::Hosts).unwrap());
    let mut threads = BTreeSet::new();
    for host in labs.iter().flat_map(|lab| [&lab.server, &lab.client]) {
        let _there = host.enter().unwrap();
        let own = napi_threads().unwrap();
        assert!(own.len() == 1 && threads.insert(own[0]), "{own:?}");
    }
    let plain = lab();
    let _there = plain.server.enter().unwrap();
    assert!(napi_threads().is_err());
}

#[test]
fn the_small_packet_loads_run_in_the_hosts_lab_and_reach_the_readme() {
    let out = tempfile::tempdir().unwrap();
    let readme = out.path().join("README.md");
    let page = "\n## Speed\n\nBefore.\n\n| stale |\n|---|\n\nAfter.\n";
    fs::write(&readme, page).unwrap();
    let words = "echo fan-out --smoke --profile hosts --contenders xdp,uring-quinn";
    let mut command = benchmark(Command::new(built("quicpath-bench")), words, out.path());
    output(command.arg("--readme").arg(&readme)).unwrap();

    for (scenario, receivers) in [("echo", 1), ("fan-out", 15)] {
        let sample = &section(out.path(), scenario)["comparisons"][0]["pairs"][0]["contender"];
        let [delivered, lost] = ["requests", "undelivered"].map(|it| sample[it].as_u64().unwrap());
        assert_eq!(delivered + lost, 16 * receivers);
    }
    let readme = fs::read_to_string(readme).unwrap();
    assert!(readme.contains("Before.\n\n| wire / hosts") && readme.ends_with("|\n\nAfter.\n"));
    assert!(readme.contains("| io_uring, quinn engine") && !readme.contains("stale"));
}
