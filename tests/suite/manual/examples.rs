//! The manual's examples work. Marked blocks run in their order, in a lab that the page has to
//! itself, and Rust blocks compile.

use std::{
    fs,
    os::unix::fs::symlink,
    path::Path,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use quicpath_lab::{Host, Lab, Process, Profile, output};
use rustix::process::Signal;
use tempfile::TempDir;

use super::{Block, Page, expect_none, read};
use crate::support::*;

/// Gives a command its own of each folder that an installation writes to.
const ENTER_SANDBOX: &str = r#"
    for folder in etc srv usr/local/share var/lib var/log; do
        mkdir -p "root/$folder"
        mount --no-mtab --bind "root/$folder" "/$folder"
    done
    export HOME="$PWD" PATH="$PWD/bin:$PATH" SSL_CERT_FILE="$PWD/chain.pem" no_proxy='*'
    exec bash -e -o pipefail -c "$0""#;

/// What the pages take for granted. The firewall is shut, so a page must open it to be served.
const FURNISH: &str = "
    echo root:x:0:0::/:/bin/sh > /etc/passwd
    echo root:x:0: > /etc/group
    echo hosts: files > /etc/nsswitch.conf
    echo 192.0.2.1 www.example.org > /etc/hosts
    mkdir -p /etc/systemd/system
    nft add table inet filter
    nft 'add chain inet filter input { type filter hook input priority 0; policy drop; }'
    nft add rule inet filter input iif lo accept";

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
        let names = ["192.0.2.1", "www.example.org"].map(String::from);
        let made = rcgen::generate_simple_self_signed(names).unwrap();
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

    fn expect_ready(&self, line: &str) -> Result<(), String> {
        let said = self.servers.last().ok_or("no server runs")?.ready_line();
        // The number of workers is that of the machine's CPUs.
        let is_fixed = |word: &&str| !word.starts_with("workers=");
        let [ours, theirs] = [line, said].map(|line| line.split_whitespace().filter(is_fixed));
        (ours.eq(theirs).then_some(())).ok_or(format!("the server said {said:?}"))
    }

    fn follow(&mut self, page: &Page) -> Result<(), String> {
        page.blocks.iter().try_for_each(|block| {
            (self.follow_block(block)).map_err(|error| format!("{}: {error}", block.place))
        })
    }

    fn follow_block(&mut self, block: &Block) -> Result<(), String> {
        let script = block.input();
        for mark in &block.marks {
            match &**mark {
                "serve" => self.serve(&script)?,
                "server" => self.run(&self.lab.server, &script)?,
                "client" => self.run(&self.lab.client, &script)?,
                "stop" => self.stop()?,
                "ready" => self.expect_ready(&block.text)?,
                "deployed" => {
                    let path = Path::new("docs/deploy.md");
                    self.follow(&Page::parse(path, &read(path)))?;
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

#[test]
fn the_marked_blocks_run() {
    let mut pages = Page::all();
    pages.retain(|page| page.blocks.iter().any(|block| !block.marks.is_empty()));
    assert!(!pages.is_empty());
    expect_none(
        pages
            .iter()
            .filter_map(|page| Sandbox::new().follow(page).err()),
    );
}

#[test]
fn a_block_that_fails_or_has_an_unknown_mark_is_found() {
    for (markdown, fault) in [
        ("```sh server\nfalse | cat\ntrue\n```", "failed"),
        (
            "```sh serve\nquicpath serve --iface no\n```",
            "did not start",
        ),
        (
            "```text deployed ready\nready backend=udp\n```",
            "backend=xdp",
        ),
        ("```sh sever\ntrue\n```", "no mark"),
    ] {
        let said = Sandbox::new()
            .follow(&Page::parse("a.md".as_ref(), markdown))
            .unwrap_err();
        assert!(said.starts_with("a.md:1") && said.contains(fault), "{said}");
    }
}

/// Each Rust block of the manual, in a function that supplies its variables.
#[rustfmt::skip]
#[expect(dead_code, unused_variables, reason = "they need only compile")]
mod copies {
    use std::{net::{Ipv6Addr, SocketAddr}, sync::Arc};

    use quicpath::{BoxError, Builder, FallbackKind, Monitor, Socket};
    use quinn::ServerConfig;

    async fn serve(_: quinn::Incoming) {}

    fn rotation(datapath: quicpath::Datapath, config: ServerConfig, new_config: ServerConfig) -> Result<(), BoxError> {
        let keys = datapath.keys();
        let endpoint = datapath.into_server(config)?;
        endpoint.set_server_config(Some(keys.apply(new_config)));
        Ok(())
    }

    async fn one_accept_loop(address: SocketAddr, config: ServerConfig) -> Result<(), BoxError> {
        let builder = quicpath::Builder::new().interface("eth0").listen(address);
        let acceptor = builder.bind()?.into_acceptor(config)?;
        while let Some(incoming) = acceptor.accept().await {
            tokio::spawn(serve(incoming));      // an ordinary quinn::Incoming
        }
        acceptor.finished().await?;
        Ok(())
    }

    async fn each_core(address: SocketAddr, config: ServerConfig) -> Result<(), BoxError> {
        let builder = quicpath::Builder::new().interface("eth0").listen(address);
        let server = builder.bind()?.serve(config, |endpoint, _worker| async move {
            while let Some(incoming) = endpoint.accept().await {
                tokio::spawn(serve(incoming));  // stays on this worker
            }
            Ok(())
        })?;
        server.finished().await?;
        Ok(())
    }

    fn observing(builder: Builder) -> Result<(), BoxError> {
        let datapath = builder.observe(Some("127.0.0.1:9100".parse()?)).bind()?;
        Ok(())
    }

    fn fallbacks(monitor: &Monitor) -> Result<(), BoxError> {
        if let Some(fallback) = monitor.fallbacks().iter().find(|it| it.kind == FallbackKind::Xdp) {
            return Err(format!("this host is too slow: {}", fallback.cause).into());
        }
        Ok(())
    }

    fn dialling() -> Result<(), BoxError> {
        let builder = quicpath::Builder::new().interface("eth0").dial_from(Ipv6Addr::UNSPECIFIED.into());
        let endpoint = builder.bind()?.into_client()?;
        Ok(())
    }

    fn upgrading(address: SocketAddr) -> Result<(), BoxError> {
        let builder = quicpath::Builder::new().interface("eth0").listen(address).upgradable(true);
        let datapath = match quicpath::Predecessor::find(address, None)? {
            Some(predecessor) => builder.take_over(predecessor)?,
            None => builder.bind()?,
        };
        Ok(())
    }

    fn own_threads(socket: Socket, config: ServerConfig) -> Result<(), BoxError> {
        let (socket, endpoint_config) = socket.open()?;
        let runtime = Arc::new(quinn::TokioRuntime);
        let endpoint = quinn::Endpoint::new_with_abstract_socket(endpoint_config, Some(config), socket, runtime)?;
        Ok(())
    }
}

#[test]
fn every_rust_block_has_a_copy_that_compiles() {
    let words = |text: &str| Vec::from_iter(text.split_whitespace()).join(" ");
    let copies = words(include_str!("examples.rs"));
    let mut blocks = Vec::from_iter(Page::all().into_iter().flat_map(|page| page.blocks));
    blocks.retain(|block| block.language.starts_with("rust"));
    assert!(!blocks.is_empty());
    blocks.retain(|block| !copies.contains(&words(&block.text)));
    let faults = (blocks.iter()).map(|block| format!("{}: copy it to {}", block.place, file!()));
    expect_none(faults);
}
