//! `quicpath serve` in a lab.

use std::{
    fs,
    net::{IpAddr, SocketAddr, UdpSocket},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use quicpath_app::perf;
use quicpath_lab::{Lab, Process, output};
use serde_json::Value;
use tempfile::TempDir;

use super::{Client, Http3, V4, built, keep_busy, random_bytes, soon};

pub(crate) const AS_NOBODY: [&str; 3] = ["--reuid=65534", "--regid=65534", "--clear-groups"];

/// The program, where any user can run it.
pub(crate) fn public_copy() -> (TempDir, PathBuf) {
    let folder = public_folder();
    output(
        Command::new("install")
            .arg(built("quicpath"))
            .arg(folder.path()),
    )
    .unwrap();
    let program = folder.path().join("quicpath");
    (folder, program)
}

pub(crate) fn public_folder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
    folder
}

/// `QUICPATH_TEST_ENGINE` names the engine for the tests that do not choose one.
fn with_engine(flags: &str) -> Vec<String> {
    let engine = std::env::var("QUICPATH_TEST_ENGINE")
        .ok()
        .filter(|_| !flags.contains("--engine"));
    let chosen = engine.map(|engine| format!("--engine={engine}"));
    flags
        .split_whitespace()
        .map(Into::into)
        .chain(chosen)
        .collect()
}

/// One value of each worker or queue.
fn column(rows: &Value, name: &str) -> Vec<u64> {
    let rows = rows.as_array().unwrap();
    rows.iter().map(|row| row[name].as_u64().unwrap()).collect()
}

fn sum(stats: &Value, name: &str) -> u64 {
    column(&stats["workers"], name).iter().sum()
}

/// A running `quicpath serve --perf`, with its lab and its root folder.
pub(crate) struct Served {
    pub(crate) process: Process,
    pub(crate) lab: Lab,
    folder: TempDir,
}

impl Served {
    pub(crate) fn new(lab: Lab, flags: &str) -> Self {
        Self::launched(lab, flags, |lab, _| lab.server.command(built("quicpath")))
    }

    pub(crate) fn as_nobody(lab: Lab, flags: &str, setpriv: &[&str]) -> Self {
        let (_folder, program) = public_copy();
        let options = [&AS_NOBODY, setpriv].concat();
        Self::launched(lab, flags, |lab, _| {
            lab.server.command_with(&options, program)
        })
    }

    /// `launcher` gets the root folder, and returns the command up to `serve`.
    pub(crate) fn launched(
        lab: Lab,
        flags: &str,
        launcher: impl FnOnce(&Lab, &Path) -> Command,
    ) -> Self {
        let folder = public_folder();
        let root = folder.path().join("root");
        fs::create_dir(&root).unwrap();
        let mut command = launcher(&lab, &root);
        command
            .args(["serve", "--perf", "--root"])
            .arg(root)
            .args(with_engine(flags));
        let process = Process::serve(&mut command).unwrap();
        Self {
            process,
            lab,
            folder,
        }
    }

    /// Another `quicpath serve` for the same root, which takes over.
    pub(crate) fn successor(&self, mut command: Command, flags: &str) -> Command {
        command
            .args(["serve", "--perf", "--takeover", "--root"])
            .arg(self.root())
            .args(with_engine(flags));
        command
    }

    /// `quicpath` with these arguments, on the server's host.
    pub(crate) fn quicpath(&self, args: &str) -> Command {
        let mut command = self.lab.server.command(built("quicpath"));
        command.args(args.split_whitespace());
        command
    }

    pub(crate) async fn await_log(&self, text: &str) {
        super::eventually(text, || self.process.log().contains(text)).await;
    }

    pub(crate) fn root(&self) -> PathBuf {
        self.folder.path().join("root")
    }

    pub(crate) fn put(&self, name: &str, contents: impl AsRef<[u8]>) {
        let path = self.root().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    /// Publishes random bytes as `/file`.
    pub(crate) fn put_file(&self, len: usize) -> Vec<u8> {
        let contents = random_bytes(len);
        self.put("file", &contents);
        contents
    }

    pub(crate) fn client(&self) -> Client {
        Client::on(&self.lab.client)
    }

    pub(crate) async fn http3(&self, server: SocketAddr) -> Http3 {
        self.client().http3(server).await
    }

    /// Fetches `/file` with ngtcp2's client, and compares it without printing megabytes.
    pub(crate) fn expect_file_by_ngtcp2(&self, server: IpAddr, contents: &[u8]) {
        let folder = tempfile::tempdir().unwrap();
        self.lab
            .client
            .download(server, "file", folder.path())
            .unwrap();
        let download = fs::read(folder.path().join("file")).unwrap();
        assert!(download == contents, "the download differs");
    }

    /// One byte less than a client must send, with an ID that nobody issued.
    pub(crate) fn send_short_initial(&self) {
        let _there = self.lab.client.enter().unwrap();
        let mut packet = vec![0xc0, 0, 0, 0, 1, 8];
        packet.resize(1199, 7);
        let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
        socket.send_to(&packet, V4).unwrap();
    }

    pub(crate) fn stats_command(&self) -> Command {
        self.quicpath("stats")
    }

    pub(crate) fn stats(&self) -> Value {
        serde_json::from_str(&output(self.stats_command().arg("--json")).unwrap()).unwrap()
    }

    /// A counter of the BPF programs.
    pub(crate) fn outcome(&self, name: &str) -> u64 {
        self.stats()["steering"][name].as_u64().unwrap()
    }

    pub(crate) fn per_worker(&self, name: &str) -> Vec<u64> {
        column(&self.stats()["workers"], name)
    }

    /// The sum of a counter over the workers.
    pub(crate) fn total(&self, name: &str) -> u64 {
        sum(&self.stats(), name)
    }

    /// A gauge of each queue that is bound.
    pub(crate) fn per_queue(&self, name: &str) -> Vec<u64> {
        column(&self.stats()["queues"], name)
    }

    /// Makes requests until one takes AF_XDP both ways, so the flow has its leases. None may fail.
    pub(crate) async fn expect_fast_path(&self, connection: &quinn::Connection) {
        self.earn_leases(async || perf::request(connection, 1000, 1000).await.unwrap())
            .await;
    }

    /// On AF_XDP, its flow has leases. A download alone could be over before it has earned them.
    pub(crate) async fn leased_http3(&self, client: &Client, server: SocketAddr) -> Http3 {
        let http3 = client.http3(server).await;
        if self.stats()["backend"] == "xdp" {
            self.earn_leases(async || http3.ping().await).await;
        }
        http3
    }

    async fn earn_leases(&self, exchange: impl AsyncFn()) {
        soon(async {
            loop {
                let before = self.stats();
                exchange().await;
                let after = self.stats();
                let rose = |name| sum(&after, name) > sum(&before, name);
                if rose("rx_xsk") && rose("tx_ring") && !rose("rx_socket") && !rose("tx_socket") {
                    return;
                }
                keep_busy(&exchange).await;
            }
        })
        .await;
    }

    /// The value of a field in `/proc/PID/fdinfo`, for each descriptor that has it.
    pub(crate) fn descriptor_info(&self, field: &str) -> Vec<String> {
        let files = fs::read_dir(format!("/proc/{}/fdinfo", self.process.id())).unwrap();
        let texts = files.flat_map(|file| fs::read_to_string(file.unwrap().path()));
        let value = |text: String| {
            Some(
                text.lines()
                    .find_map(|line| line.strip_prefix(field))?
                    .trim()
                    .into(),
            )
        };
        texts.filter_map(value).collect()
    }

    /// A number from `/proc/PID/task/*/status`, for each thread.
    pub(crate) fn thread_status(&self, field: &str) -> Vec<u64> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.process.id())).unwrap();
        let statuses =
            threads.flat_map(|thread| fs::read_to_string(thread.unwrap().path().join("status")));
        let number = |status: String| {
            let line = status
                .lines()
                .find_map(|line| line.strip_prefix(field))
                .unwrap();
            line.split_whitespace().nth(1).unwrap().parse().unwrap()
        };
        statuses.map(number).collect()
    }
}
