//! `cargo xtask run`: the server, or without arguments a verified download and a burst of small
//! requests, in a private lab and through a firewall.

use std::{
    ffi::OsString,
    path::Path,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use quicpath_lab::{Lab, Process, Profile, Quicpath, SERVER_V4, Site, XDP, output, random_bytes};

use crate::{
    cargo,
    command::replace_with,
    packages::{self, Purpose},
    root,
};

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

pub(crate) fn server(args: &[OsString]) -> Result<()> {
    packages::ensure(&[Purpose::Build])?;
    let quicpath = cargo::build_server()?;
    let wants_xdp = (args.iter()).any(|arg| arg.as_encoded_bytes().starts_with(b"--iface"));
    let mut server = if wants_xdp {
        root::with_network_capabilities(&quicpath)
    } else {
        Command::new(&quicpath)
    };
    replace_with(server.arg("serve").args(args))
}

pub(crate) fn demo_as_root() -> Result<()> {
    packages::ensure(&[Purpose::Build, Purpose::Lab])?;
    let quicpath = cargo::build_server()?;
    replace_with(
        root::command(cargo::this_program()?)
            .arg("demo")
            .arg(quicpath),
    )
}

pub(crate) fn demo(program: &Path) -> Result<()> {
    let site = Site::new()?;
    site.put("random.bin", random_bytes(FILE_LEN))?;

    println!("Serving on eth0 in a private lab: two network namespaces and a veth pair.");
    let lab = Lab::new(Profile::Wire)?;
    println!("The server's firewall drops all that is not for UDP port 4433.");
    lab.server.run(FIREWALL)?;
    let [on_server, on_client] = [&lab.server, &lab.client].map(|host| Quicpath::on(host, program));
    let mut server = on_server.serve(&site, &format!("--perf --workers 2 {XDP}"))?;
    println!("{}{}", server.log(), server.ready_line());

    let (downloads, start) = (site.scratch()?, Instant::now());
    (lab.client).download(SERVER_V4.into(), "random.bin", &downloads)?;
    let seconds = start.elapsed().as_secs_f64();
    site.expect_copy("random.bin", &downloads)?;
    println!(
        "\nngtcp2's client fetched {} MB over HTTP/3 in {seconds:.2} s ({:.2} Gbit/s), intact.",
        FILE_LEN / 1_000_000,
        FILE_LEN as f64 * 8.0 / seconds / 1e9,
    );

    for seconds in BURSTS {
        println!(
            "\nNow 16 connections ask for 1 KB after 1 KB. Meanwhile `quicpath stats` says:\n"
        );
        let load =
            format!("perf {SERVER_V4} --connections 16 --download 1000 --duration {seconds}s");
        let mut burst = Process::start(&mut on_client.command(&load))?;
        thread::sleep(Duration::from_secs(seconds - 2));
        print!("{}", output(&mut on_server.command("stats"))?);
        print!("\n{}", burst.finish()?);
        let stats = on_server.stats()?;
        if stats.total("rx_xsk")? > 0 && stats.total("tx_ring")? > 0 {
            return server.terminate().map(drop);
        }
    }
    bail!("the requests or their replies never took AF_XDP; see the cause above")
}
