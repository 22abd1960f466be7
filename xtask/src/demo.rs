//! `cargo xtask run` without arguments: one verified download in a private lab.

use std::{fs, path::Path, time::Instant};

use anyhow::{Result, ensure};
use quicpath_lab::{Lab, Process, Profile, SERVER_V4, output};
use rustix::process::Signal;

const FILE_LEN: usize = 100_000_000;

pub(crate) fn run(quicpath: &Path) -> Result<()> {
    let (root, downloads) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let mut contents = vec![0; FILE_LEN];
    fastrand::fill(&mut contents);
    fs::write(root.path().join("random.bin"), &contents)?;

    println!("Serving on eth0 in a private lab: two network namespaces and a veth pair.");
    let lab = Lab::new(Profile::Wire)?;
    let flags = [
        "serve",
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
    let through_kernel = lab.server.udp_counters()?.received;
    println!("The server's kernel UDP stack received {through_kernel} of its datagrams.\n");
    print!("{}", output(lab.server.command(quicpath).arg("stats"))?);
    ensure!(
        server.stop(Signal::TERM)?.success(),
        "the server failed: {}",
        server.log()
    );
    Ok(())
}
