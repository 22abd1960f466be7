//! A program without a `tracing` subscriber reads of every fallback on stderr.

use std::{env, fs, process::Stdio};

use quicpath::Builder;
use quicpath_lab::Process;
use rustix::process::Signal;

use super::{expect_echo, serve_echo};
use crate::{library::server_config, support::*};

const ENTRY_POINT: &str = "QUICPATH_TEST_ENTRY_POINT";

/// Serves until its standard input closes.
async fn be_the_program(entry_point: &str) {
    let endpoint = if entry_point == "server" {
        quicpath::server(server_config(), V4).unwrap()
    } else {
        let builder = Builder::new().interface("eth0").listen(V4).workers(1);
        let datapath = builder.bind().unwrap();
        datapath.into_server(server_config()).unwrap()
    };
    tokio::spawn(serve_echo(endpoint));
    let input = tokio::task::spawn_blocking(|| std::io::read_to_string(std::io::stdin()));
    input.await.unwrap().unwrap();
}

#[tokio::test]
async fn every_entry_point_says_when_af_xdp_is_missing_starts_late_and_stops() {
    if let Ok(entry_point) = env::var(ENTRY_POINT) {
        return be_the_program(&entry_point).await;
    }
    for entry_point in ["server", "builder"] {
        let (lab, stderr) = (lab(), tempfile::NamedTempFile::new().unwrap());
        let mut other = lab.server.command(built("quicpath"));
        other.args(["serve", "--iface", "eth0", "--listen", "[::]:443"]);
        let mut other = Process::serve(&mut other).unwrap();
        let mut program = (lab.server.command(env::current_exe().unwrap()))
            .args(["--exact", std::thread::current().name().unwrap()])
            .env(ENTRY_POINT, entry_point)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(stderr.reopen().unwrap())
            .spawn()
            .unwrap();
        let times_said = |text| fs::read_to_string(&stderr).unwrap().matches(text).count();
        let expect = async |text| eventually(text, || times_said(text) == 1).await;

        expect("not using AF_XDP").await;
        other.stop(Signal::TERM).unwrap();
        // The kernel does not tell when a hook comes free, so the program looks when it has traffic.
        let connection = Client::on(&lab.client).perf(V4).await;
        expect_all_by_xdp(&lab.server, || expect_echo(&connection, 1000)).await;
        expect("AF_XDP serves from now on").await;
        lab.server.run("ip link delete eth0").unwrap();
        expect("the interface is gone").await;
        assert!(program.wait().unwrap().success());
    }
}
