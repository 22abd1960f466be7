//! `cargo xtask run` without arguments: a verified download and a burst of small requests, in a
//! private lab and through a firewall.

use std::{
    fs,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, bail, ensure};
use quicpath_lab::{Lab, Process, Profile, SERVER_V4, output};
use rustix::process::Signal;
use serde_json::Value;

const FILE_LEN: usize = 100_000_000;
const FIREWALL: &str = "nft 'table inet firewall {
    chain input {
        type filter hook input priority filter; policy drop
        ct state established,related accept
        udp dport 4433 accept
    }
}'";
/// In seconds. On a slow machine a flow takes longer to earn its leases, and the burst is repeated.
const BURSTS: [u64; 3] = [3, 12, 40];

pub(crate) fn run(quicpath: &Path) -> Result<()> {
    let (root, downloads) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let mut contents = vec![0; FILE_LEN];
    fastrand::fill(&mut contents);
    fs::write(root.path().join("random.bin"), &contents)?;

    println!("Serving on eth0 in a private lab: two network namespaces and a veth pair.");
    let lab = Lab::new(Profile::Wire)?;
    println!("The server's firewall drops all that is not for UDP port 4433.");
    lab.server.run(FIREWALL)?;
    let flags = [
        "serve",
        "--perf",
        "--iface",
        "eth0",
        "--backend",
        "xdp",
        "--workers",
        "2",
        "--root",
    ];
    let mut server = Process::serve(lab.server.command(quicpath).args(flags).arg(root.path()))?;
    println!("{}{}", server.log(), server.ready_line());

    let start = Instant::now();
    lab.client
        .download(SERVER_V4.into(), "random.bin", downloads.path())?;
    let seconds = start.elapsed().as_secs_f64();
    let copy = fs::read(downloads.path().join("random.bin"))?;
    ensure!(copy == contents, "the download differs from the file");
    println!(
        "\nngtcp2's client fetched {} MB over HTTP/3 in {seconds:.2} s ({:.2} Gbit/s), intact.",
        FILE_LEN / 1_000_000,
        FILE_LEN as f64 * 8.0 / seconds / 1e9,
    );
    show_fast_path(&lab, quicpath)?;
    ensure!(
        server.stop(Signal::TERM)?.success(),
        "the server failed: {}",
        server.log()
    );
    Ok(())
}

fn show_fast_path(lab: &Lab, quicpath: &Path) -> Result<()> {
    for seconds in BURSTS {
        if show_burst(lab, quicpath, seconds)? {
            return Ok(());
        }
    }
    bail!("the requests or their replies never took AF_XDP; see the cause above")
}

/// Prints `quicpath stats` while small requests are under way. Returns whether they took AF_XDP both ways.
fn show_burst(lab: &Lab, quicpath: &Path, seconds: u64) -> Result<bool> {
    println!("\nNow 16 connections ask for 1 KB after 1 KB. Meanwhile `quicpath stats` says:\n");
    let stats = |flags: &[&str]| output(lab.server.command(quicpath).arg("stats").args(flags));
    let mut perf = lab.client.command(quicpath);
    let load = format!("perf {SERVER_V4} --connections 16 --download 1000 --duration {seconds}s");
    perf.args(load.split(' '));
    thread::scope(|scope| {
        let burst = scope.spawn(|| output(&mut perf));
        thread::sleep(Duration::from_secs(seconds - 2));
        print!("{}", stats(&[])?);
        let report = burst.join().map_err(|_| anyhow!("a thread panicked"))??;
        print!("\n{report}");
        anyhow::Ok(())
    })?;
    let counters: Value = serde_json::from_str(&stats(&["--json"])?)?;
    Ok(["rx_xsk", "tx_ring"].iter().all(|name| {
        let mut workers = counters["workers"].as_array().into_iter().flatten();
        workers.any(|worker| worker[name] != 0)
    }))
}
