//! `quicpath serve` in a lab.

use std::{
    collections::BTreeSet,
    fs,
    net::{IpAddr, SocketAddr, UdpSocket},
    os::unix::{fs::PermissionsExt, net::UnixDatagram},
    path::{Path, PathBuf},
    process::Command,
};

use quicpath_app::perf;
use quicpath_lab::{Lab, Process, Quicpath, Site, Stats, output};
use quinn::Connection;
use rustix::fs::getxattr;
use serde_json::Value;
use tempfile::TempDir;

use super::{
    Client, Http3, V4, assert_names, built, complaint, eventually, keep_busy, quicpath,
    random_bytes, run, soon,
};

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
fn with_defaults(flags: &str) -> String {
    match std::env::var("QUICPATH_TEST_ENGINE") {
        Ok(engine) if !flags.contains("--engine") => format!("--perf --engine={engine} {flags}"),
        _ => format!("--perf {flags}"),
    }
}

/// A running `quicpath serve --perf`, with its lab and its site.
pub(crate) struct Served {
    pub(crate) process: Process,
    pub(crate) lab: Lab,
    pub(crate) site: Site,
}

impl Served {
    pub(crate) fn new(lab: Lab, flags: &str) -> Self {
        Self::launched(lab, flags, |lab, _| quicpath(&lab.server, ""))
    }

    pub(crate) fn as_nobody(lab: Lab, flags: &str, setpriv: &[&str]) -> Self {
        let (_folder, program) = public_copy();
        let options = [&AS_NOBODY, setpriv].concat();
        Self::launched(lab, flags, |lab, _| {
            lab.server.command_with(&options, program)
        })
    }

    /// In its root folder and with mounts of its own, after a script in the same process.
    pub(crate) fn after_script(lab: Lab, flags: &str, script: &str) -> Self {
        Self::launched(lab, flags, |lab, root| {
            let mut command = lab.server.command("unshare");
            command.args([
                "--mount",
                "sh",
                "-ec",
                &format!("{script}\nexec \"$0\" \"$@\""),
            ]);
            command.arg(built("quicpath")).current_dir(root);
            command
        })
    }

    /// `launcher` gets the root folder, and returns the command up to `serve`.
    pub(crate) fn launched(
        lab: Lab,
        flags: &str,
        launcher: impl FnOnce(&Lab, &Path) -> Command,
    ) -> Self {
        let site = Site::new().unwrap();
        let mut command = site.served_by(launcher(&lab, &site.root()), &with_defaults(flags));
        let process = Process::serve(&mut command).unwrap();
        Self { process, lab, site }
    }

    /// Another `quicpath serve` for the same root, which takes over.
    pub(crate) fn successor(&self, command: Command, flags: &str) -> Command {
        (self.site).served_by(command, &with_defaults(&format!("--takeover {flags}")))
    }

    /// Puts a successor in the server's place, and returns the old process.
    pub(crate) fn take_over(&mut self, flags: &str) -> Process {
        let new = Process::serve(&mut self.successor(self.quicpath(""), flags)).unwrap();
        std::mem::replace(&mut self.process, new)
    }

    /// Runs a successor that fails late, when it has put its own programs in place: it may write to
    /// its capture file, but cannot open it.
    pub(crate) fn fail_a_takeover(&self, flags: &str) {
        let socket = self.site.path("socket");
        _ = fs::remove_file(&socket);
        UnixDatagram::bind(&socket).unwrap();
        let socket = socket.to_str().unwrap();
        let flags = format!("{flags} --capture {socket}");
        assert_names(
            &complaint(&mut self.successor(self.quicpath(""), &flags)),
            &[socket],
        );
    }

    /// `quicpath` with these arguments, on the server's host.
    pub(crate) fn quicpath(&self, args: &str) -> Command {
        quicpath(&self.lab.server, args)
    }

    /// Runs a shell script on the server's host.
    #[track_caller]
    pub(crate) fn run(&self, script: &str) -> String {
        run(&self.lab.server, script)
    }

    pub(crate) async fn await_log(&self, text: &str) {
        eventually(text, || self.process.log().contains(text)).await;
    }

    /// The message of its present fallback of this kind.
    pub(crate) fn fallback(&self, kind: &str) -> Option<String> {
        self.counters().fallback(kind).map(Into::into)
    }

    /// Waits until it has such a fallback and has announced it, and returns the message.
    pub(crate) async fn await_fallback(&self, kind: &str) -> String {
        let mut message = None;
        eventually(kind, || {
            message = (self.fallback(kind)).filter(|it| self.process.log().contains(it));
            message.is_some()
        })
        .await;
        message.unwrap()
    }

    pub(crate) fn root(&self) -> PathBuf {
        self.site.root()
    }

    pub(crate) fn put(&self, name: &str, contents: impl AsRef<[u8]>) {
        self.site.put(name, contents).unwrap();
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

    pub(crate) async fn perf(&self, server: SocketAddr) -> Connection {
        self.client().perf(server).await
    }

    pub(crate) async fn http3(&self, server: SocketAddr) -> Http3 {
        self.client().http3(server).await
    }

    /// Fetches `/file` with ngtcp2's client, and compares it without printing megabytes.
    pub(crate) fn expect_file_by_ngtcp2(&self, server: IpAddr, contents: &[u8]) {
        let folder = self.site.scratch().unwrap();
        self.lab.client.download(server, "file", &folder).unwrap();
        let download = fs::read(folder.join("file")).unwrap();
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
        self.counters().0
    }

    pub(crate) fn counters(&self) -> Stats {
        Quicpath::on(&self.lab.server, built("quicpath"))
            .stats()
            .unwrap()
    }

    /// A counter of the BPF programs.
    pub(crate) fn outcome(&self, name: &str) -> u64 {
        self.counters().get("steering", name).unwrap()
    }

    pub(crate) fn per_worker(&self, name: &str) -> Vec<u64> {
        self.counters().per_worker(name).unwrap()
    }

    /// The sum of a counter over the workers.
    pub(crate) fn total(&self, name: &str) -> u64 {
        self.counters().total(name).unwrap()
    }

    /// A gauge of each queue that is bound.
    pub(crate) fn per_queue(&self, name: &str) -> Vec<u64> {
        self.counters().per_queue(name).unwrap()
    }

    /// A new connection to this address gets its leases.
    pub(crate) async fn expect_fast_flow(&self, server: SocketAddr) {
        self.expect_fast_path(&self.perf(server).await).await;
    }

    /// Makes requests until one takes AF_XDP both ways, so the flow has its leases. None may fail.
    pub(crate) async fn expect_fast_path(&self, connection: &Connection) {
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
                let before = self.counters();
                exchange().await;
                let after = self.counters();
                let rose = |name| after.total(name).unwrap() > before.total(name).unwrap();
                if rose("rx_xsk") && rose("tx_ring") && !rose("rx_socket") && !rose("tx_socket") {
                    return;
                }
                keep_busy(&exchange).await;
            }
        })
        .await;
    }

    /// The inodes of its AF_XDP sockets, which are others once it has bound again.
    pub(crate) fn xdp_sockets(&self) -> BTreeSet<PathBuf> {
        let is_xdp = |file: &PathBuf| {
            let mut protocol = [0; 32];
            getxattr(file, "system.sockprotoname", &mut protocol).is_ok()
                && protocol.starts_with(b"XDP")
        };
        let files = fs::read_dir(format!("/proc/{}/fd", self.process.id())).unwrap();
        let sockets = files.flatten().map(|file| file.path()).filter(is_xdp);
        sockets.flat_map(fs::read_link).collect()
    }

    /// Waits until it has bound again since it had these sockets.
    pub(crate) async fn await_sockets_other_than(&self, old: &BTreeSet<PathBuf>) {
        eventually("new AF_XDP sockets", || {
            let now = self.xdp_sockets();
            !now.is_empty() && now.is_disjoint(old)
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
