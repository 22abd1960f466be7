//! Runs the blocks that a page marks, in their order, in a lab that the page has to itself.

use std::{
    fs,
    os::unix::fs::symlink,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use quicpath_lab::{Host, Lab, Process, Profile, output};
use rustix::process::Signal;
use tempfile::TempDir;

use super::{
    expect_none,
    page::{Block, Page},
};
use crate::support::*;

/// For a page that starts no server of its own.
const USUAL_SERVER: &str = "quicpath serve --iface eth0 --workers 2 --metrics --perf";

/// Gives a command its own of each folder that an installation writes to.
const ENTER_SANDBOX: &str = r#"
    for folder in etc srv usr/local/share var/lib var/log; do
        mkdir -p "root/$folder"
        mount --no-mtab --bind "root/$folder" "/$folder"
    done
    export HOME="$PWD" PATH="$PWD/bin:$PATH"
    exec bash -e -o pipefail -c "$0""#;

/// What the pages take for granted.
const FURNISH: &str = "
    echo root:x:0:0::/:/bin/sh > /etc/passwd
    echo root:x:0: > /etc/group
    echo 127.0.0.1 localhost > /etc/hosts
    mkdir -p /etc/systemd/system /srv/www
    echo hello > /srv/www/index.html";

struct Sandbox {
    /// The latest is last.
    servers: Vec<Process>,
    lab: Lab,
    folder: TempDir,
}

impl Sandbox {
    fn new() -> Self {
        let sandbox = Self {
            servers: Vec::new(),
            lab: Lab::with_queues(Profile::Wire, 2, 2).unwrap(),
            folder: public_folder(),
        };
        let Self { lab, folder, .. } = &sandbox;
        for (host, address) in [(&lab.server, "192.0.2.1"), (&lab.client, "192.0.2.2")] {
            host.run(&format!("ip address add {address}/24 dev eth0"))
                .unwrap();
        }
        let made = rcgen::generate_simple_self_signed(["192.0.2.1".into()]).unwrap();
        let path = |name| folder.path().join(name);
        fs::write(path("chain.pem"), made.cert.pem()).unwrap();
        fs::write(path("key.pem"), made.signing_key.serialize_pem()).unwrap();
        fs::create_dir(path("bin")).unwrap();
        symlink(built("quicpath"), path("bin/quicpath")).unwrap();
        output(&mut sandbox.shell(&lab.server, FURNISH)).unwrap();
        sandbox
    }

    fn shell(&self, host: &Host, script: &str) -> Command {
        let mut command = host.command("unshare");
        command.args(["--mount", "sh", "-ec", ENTER_SANDBOX, script]);
        command.current_dir(&self.folder);
        command
    }

    fn serve(&mut self, command: &str) -> Result<(), String> {
        let mut shell = self.shell(&self.lab.server, &format!("exec env {command}"));
        let server = Process::serve(&mut shell).map_err(|error| error.to_string())?;
        self.servers.push(server);
        Ok(())
    }

    fn run(&self, host: &Host, script: &str) -> Result<(), String> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            match output(&mut self.shell(host, script)) {
                Ok(_) => return Ok(()),
                // bpftool gives up if any map on the machine goes away while it searches.
                Err(_) if script.contains("bpftool map") && Instant::now() < deadline => {
                    thread::sleep(Duration::from_millis(20));
                }
                Err(error) => return Err(error.to_string()),
            }
        }
    }

    fn stop(&mut self) -> Result<(), String> {
        let mut server = self.servers.pop().ok_or("no server runs")?;
        if !server.stop(Signal::INT).unwrap().success() {
            return Err(format!("the server failed: {}", server.log()));
        }
        Ok(())
    }

    fn follow(&mut self, block: &Block) -> Result<(), String> {
        let script = block.input();
        for mark in &block.marks {
            match &**mark {
                "serve" => self.serve(&script)?,
                "server" => self.run(&self.lab.server, &script)?,
                "client" => self.run(&self.lab.client, &script)?,
                "stop" => self.stop()?,
                "ready" => {
                    let said = self.servers.last().ok_or("no server runs")?.ready_line();
                    if said != block.text.trim() {
                        return Err(format!("the server said {said:?}"));
                    }
                }
                _ => {
                    let name = mark.strip_prefix("file=");
                    let name = name.ok_or(format!("there is no mark {mark:?}"))?;
                    fs::write(self.folder.path().join(name), &block.text).unwrap();
                }
            }
        }
        Ok(())
    }
}

fn follow(page: &Page) -> Result<(), String> {
    let mut sandbox = Sandbox::new();
    let mut marks = page.blocks.iter().flat_map(|block| &block.marks);
    if !marks.any(|mark| mark == "serve") {
        sandbox.serve(USUAL_SERVER)?;
    }
    for block in &page.blocks {
        (sandbox.follow(block)).map_err(|error| format!("{}: {error}", block.place))?;
    }
    Ok(())
}

#[test]
fn the_marked_blocks_run() {
    let mut pages = Page::all();
    pages.retain(|page| page.blocks.iter().any(|block| !block.marks.is_empty()));
    assert!(!pages.is_empty());
    let faults: Vec<_> = thread::scope(|scope| {
        let runs = Vec::from_iter(pages.iter().map(|page| scope.spawn(|| follow(page))));
        let results = runs.into_iter().map(|run| run.join().unwrap());
        results.filter_map(Result::err).collect()
    });
    expect_none(&faults);
}

#[test]
fn a_block_that_fails_or_has_an_unknown_mark_is_found() {
    for (markdown, fault) in [
        ("```sh server\nfalse | cat\ntrue\n```", "failed"),
        (
            "```sh serve\nquicpath serve --iface no\n```",
            "no interface",
        ),
        ("```text ready\nready backend=udp\n```", "backend=xdp"),
        ("```sh sever\ntrue\n```", "no mark"),
    ] {
        let said = follow(&Page::parse("a.md".as_ref(), markdown)).unwrap_err();
        assert!(said.starts_with("a.md:1") && said.contains(fault), "{said}");
    }
}
