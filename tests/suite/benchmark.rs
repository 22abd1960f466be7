//! The benchmark's two halves, with the lab's hosts standing in for real ones.

use std::{collections::BTreeSet, fs, path::Path, process::Command};

use quicpath_lab::{Lab, Profile, napi_threads, output};
use serde_json::Value;

use crate::support::*;

fn from_client(lab: &Lab, scenarios: &str, address: &str, out: &Path) -> Command {
    let half = lab.server.command(built("quicpath-bench"));
    let mut command = lab.client.command(built("quicpath-bench"));
    command
        .args(scenarios.split(' '))
        .args([
            "--smoke",
            "--no-peers",
            "--iface",
            "eth0",
            "--address",
            address,
        ])
        .args(["--remote", &format!("{half:?} server-half"), "--out"])
        .arg(out);
    command
}

#[tokio::test]
async fn the_halves_run_on_two_hosts_and_the_report_can_be_made_again() {
    let (lab, out) = (lab(), tempfile::tempdir().unwrap());
    let mut command = from_client(&lab, "matrix bottleneck junk", "fd77::1", out.path());
    let printed = output(command.args(["--client-iface", "eth0"])).unwrap();
    for gap in [
        "xdp did not run: its router is in the lab",
        "xdp-junk did not run: its flood comes from the lab",
        "xdp did not run: the baseline has the interface's one XDP hook",
    ] {
        assert!(printed.contains(gap), "{printed}");
    }
    expect_no_program(&lab).await;

    let file = out.path().join("results.json");
    let results: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    let mut sections = results["sections"].as_array().unwrap().iter();
    let matrix = sections.find(|it| it["scenario"] == "matrix").unwrap();
    let comparisons = matrix["comparisons"].as_array().unwrap();
    let names: Vec<_> = comparisons.iter().map(|it| &it["contender"]).collect();
    assert_eq!(names, ["quinn", "xdp", "xdp-client", "xdp-both"]);
    assert!(
        comparisons[1]["ready"]
            .as_str()
            .unwrap()
            .contains("backend=xdp zero_copy=false")
    );
    for comparison in comparisons {
        let sample = &comparison["pairs"][0]["contender"];
        assert_eq!(sample["bytes"], 16 * 20_000);
        assert!(sample["packets"].as_u64().unwrap() > 16 * 20_000 / 1500);
    }

    let (again, page) = (out.path().join("again"), out.path().join("page.md"));
    fs::write(&page, "# Mine\n\n## Figures\n\nstale").unwrap();
    let mut render = Command::new(built("quicpath-bench"));
    render
        .arg("--from")
        .arg(file)
        .arg("--out")
        .arg(&again)
        .arg("--into")
        .arg(&page);
    assert_eq!(output(&mut render).unwrap(), printed);
    let page = fs::read_to_string(page).unwrap();
    assert!(page.starts_with("# Mine\n\n## Figures\n\nThe server") && !page.contains("stale"));
    let plot = fs::read_to_string(again.join("plots/matrix-remote.svg")).unwrap();
    assert!(plot.contains("xdp-both") && page.contains("(plots/matrix-remote.svg)"));
}

#[test]
fn bytes_that_took_another_interface_fail_the_run() {
    let (lab, out) = (lab(), tempfile::tempdir().unwrap());
    lab.server.connect("eth1", &lab.client, "eth1", 1).unwrap();
    for (host, last) in [(&lab.server, 1), (&lab.client, 2)] {
        host.run(&format!(
            "ip address add 10.78.0.{last}/24 dev eth1; ip link set eth1 up"
        ))
        .unwrap();
    }
    let mut command = from_client(&lab, "upload --contenders udp", "10.78.0.1", out.path());
    let complaint = output(&mut command).unwrap_err().to_string();
    assert!(
        complaint.contains("bytes crossed the server's interface"),
        "{complaint}"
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
    fs::write(
        &readme,
        "\n## Speed\n\nBefore.\n\n| stale |\n|---|\n\nAfter.\n",
    )
    .unwrap();
    let mut command = Command::new(built("quicpath-bench"));
    command
        .args("echo fan-out --smoke --profile hosts --contenders xdp,uring-quinn".split(' '))
        .arg("--out")
        .arg(out.path())
        .arg("--readme")
        .arg(&readme);
    output(&mut command).unwrap();

    let results = fs::read(out.path().join("results.json")).unwrap();
    let results: Value = serde_json::from_slice(&results).unwrap();
    for (section, receivers) in [(0, 1), (1, 15)] {
        let sample = &results["sections"][section]["comparisons"][0]["pairs"][0]["contender"];
        let [delivered, lost] = ["requests", "undelivered"].map(|it| sample[it].as_u64().unwrap());
        assert_eq!(delivered + lost, 16 * receivers);
    }
    let readme = fs::read_to_string(readme).unwrap();
    assert!(readme.contains("Before.\n\n| wire / hosts") && readme.ends_with("|\n\nAfter.\n"));
    assert!(readme.contains("| io_uring, quinn engine") && !readme.contains("stale"));
}
