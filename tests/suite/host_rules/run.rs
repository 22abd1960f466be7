//! Takes one back end through a row's steps.

use std::{
    collections::BTreeSet,
    net::{SocketAddr, UdpSocket},
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use quicpath_lab::{Headers, Host, Lab, Process, Profile, Tap, in_vm};
use serde_json::Value;
use tokio::time::sleep;

use super::{
    Direction::{self, In, Out},
    Meter, Path, Step,
    load::{Flow, SIZE, expect_no_handshake, expect_stop},
};
use crate::support::*;

const DEFAULT_LEASE: Duration = Duration::from_secs(4);
/// The source port and the number of the datagrams of junk.
const JUNK: (u16, u64) = (999, 1500);

/// Returns each kind of packet that the client got.
pub(super) fn run(backend: &'static str, steps: &[Step]) -> BTreeSet<Headers> {
    // The load has a thread of its own, and goes on while a step blocks.
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime.worker_threads(1).enable_all().build().unwrap();
    runtime.block_on(async {
        let mut run = Run::new(backend);
        for (number, &step) in steps.iter().enumerate() {
            run.place = format!("{backend}, step {number}: {step:?}");
            run.take(step).await;
        }
        run.look_at_wire();
        std::mem::take(&mut run.wire)
    })
}

/// The answer of `quicpath stats`.
#[derive(Clone)]
struct Stats(quicpath_lab::Stats);

impl Stats {
    /// The packets on the fast path, and those on the kernel's.
    fn by_path(&self, direction: Direction) -> [u64; 2] {
        let names = match direction {
            In => ["rx_xsk", "rx_socket"],
            Out => ["tx_ring", "tx_socket"],
        };
        names.map(|name| self.0.total(name).unwrap())
    }

    fn since(&self, earlier: &Self, direction: Direction) -> [u64; 2] {
        let (now, then) = (self.by_path(direction), earlier.by_path(direction));
        [now[0] - then[0], now[1] - then[1]]
    }

    fn received(&self) -> u64 {
        self.by_path(In).iter().sum()
    }

    /// Why the flow stays on the kernel.
    fn reason(&self, flow: &Flow, direction: Direction) -> Option<&str> {
        let direction = match direction {
            In => "in",
            Out => "out",
        };
        let is_it = |entry: &&Value| {
            let peer: SocketAddr = entry["peer"].as_str().unwrap().parse().unwrap();
            peer.port() == flow.port() && entry["direction"] == direction
        };
        let entries = self.0.0["kernel_flows"].as_array()?;
        entries.iter().find(is_it)?["reason"].as_str()
    }
}

struct Run {
    backend: &'static str,
    place: String,
    server: Host,
    client: Host,
    /// Until the server starts, and takes it.
    lab: Option<Lab>,
    served: Option<Served>,
    flags: String,
    lease: Duration,
    container: Option<Host>,
    other_processes: Vec<Process>,
    flows: Vec<Flow>,
    /// When the flows began, and the counters then. Gone once a host has been changed.
    start: Option<(Instant, Stats)>,
    /// From then on it is a matter of timing whether quinn keeps using ECN.
    has_migrated: bool,
    tap: Tap,
    wire: BTreeSet<Headers>,
    /// The part of `wire` from when the flows were last served.
    lately: BTreeSet<Headers>,
}

impl Drop for Run {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("failed on {}", self.place);
            if let Some(Ok(stats)) = self.served.as_ref().map(|it| it.stats_command().output()) {
                eprintln!("{}", String::from_utf8_lossy(&stats.stdout));
            }
        }
    }
}

impl Run {
    fn new(backend: &'static str) -> Self {
        let lab = lab();
        // A namespace inherits the machine's filter. The client answers ARP as two hosts would.
        let no_filter = "cd /proc/sys/net/ipv4/conf; for it in */rp_filter; do echo 0 > $it; done";
        lab.server.run(no_filter).unwrap();
        (lab.client)
            .run(&format!("{no_filter}; echo 1 > all/arp_ignore"))
            .unwrap();
        Self {
            backend,
            place: String::new(),
            server: lab.server.clone(),
            client: lab.client.clone(),
            tap: Tap::on(&lab.client).unwrap(),
            lab: Some(lab),
            served: None,
            flags: String::new(),
            lease: DEFAULT_LEASE,
            container: None,
            other_processes: Vec::new(),
            flows: Vec::new(),
            start: None,
            has_migrated: false,
            wire: BTreeSet::new(),
            lately: BTreeSet::new(),
        }
    }

    async fn take(&mut self, step: Step) {
        match step {
            Step::Server(script) => self.change(&[1], script),
            Step::Client(script) => self.change(&[2], script),
            Step::Each(script) => self.change(&[1, 2], script),
            Step::SecondCable => {
                let (server, client) = (&self.server, &self.client);
                server.connect("eth1", client, "eth1", 1).unwrap();
                server.bring_up("eth1", Profile::Wire).unwrap();
                client.bring_up("eth1", Profile::Wire).unwrap();
                self.change(&[1, 2], "ip link set eth1 address 02:00:00:77:01:0$n");
            }
            Step::Container => self.start_container(),
            Step::Serve(flags) => {
                let named = flags.split_once("--lease ").map(|(_, time)| time);
                let short = if in_vm() { "1000ms" } else { "400ms" };
                let time = named.unwrap_or(short);
                self.lease = Duration::from_millis(time.trim_end_matches("ms").parse().unwrap());
                match named {
                    Some(_) => self.serve(flags),
                    None => self.serve(&format!("{flags} --lease {short}")),
                }
            }
            Step::ServeByDefault => self.serve(""),
            Step::TakeOver => {
                let served = self.served.as_mut().unwrap();
                self.other_processes.push(served.take_over(&self.flags));
                assert_eq!(served.process.ready_field("backend"), Some(self.backend));
                self.start = None;
            }
            Step::Dial(servers) => {
                self.flows.clear();
                self.start = Some((Instant::now(), self.stats()));
                let dial = |&server| Flow::start(Client::on(&self.client).0, server);
                self.flows = join_all(servers.iter().map(dial)).await;
            }
            Step::Migrate => {
                self.has_migrated = true;
                for flow in &self.flows {
                    flow.client.change_port(&self.client);
                }
            }
            Step::Wait(seconds) => sleep(Duration::from_secs(seconds)).await,
            Step::Closed(servers) => {
                let before = self.stats().received();
                let dial = |&server| expect_no_handshake(&self.client, server);
                join_all(servers.iter().map(dial)).await;
                assert_eq!(self.stats().received(), before, "packets got in");
            }
            Step::Paths(inward, outward) => self.expect_paths([(In, inward), (Out, outward)]).await,
            Step::ServedElsewhere => {
                // The first may hold the end of earlier connections.
                self.watch().await;
                let (before, after) = self.watch().await;
                assert_eq!(after.received(), before.received());
            }
            Step::Wire(holds) => {
                let seen = &self.lately;
                assert!(!seen.is_empty() && seen.iter().all(holds), "{seen:?}");
            }
            Step::ArrivesBy(devices) => {
                let seen = BTreeSet::from_iter(self.lately.iter().map(|it| &*it.device));
                assert_eq!(seen, BTreeSet::from_iter(devices.iter().copied()));
            }
            Step::Stops(direction) => expect_stop(self.lease, || self.passed(direction)).await,
            Step::AtMost(rate, meter) => self.expect_at_most(rate, meter).await,
            Step::Dropped(direction) => {
                let deadline = Instant::now() + PATIENCE;
                for flow in self.flows.iter().filter(|_| self.backend == "xdp") {
                    while self.stats().reason(flow, direction) != Some("dropped") {
                        assert!(Instant::now() < deadline, "the flow is not named");
                        sleep(self.lease / 4).await;
                    }
                }
            }
            Step::JunkIsForwarded(address) => self.expect_junk_forwarded(address).await,
        }
    }

    fn change(&mut self, hosts: &[usize], script: &str) {
        for n in hosts {
            let host = [&self.server, &self.client][n - 1];
            host.run(&format!("n={n}\n{script}")).unwrap();
        }
        self.start = None;
    }

    fn serve(&mut self, flags: &str) {
        let iface = (!flags.contains("--iface")).then_some("--iface eth0");
        let (backend, iface) = (self.backend, iface.unwrap_or_default());
        self.flags = format!("--backend {backend} --workers 2 {iface} {flags}");
        let served = Served::new(self.lab.take().unwrap(), &self.flags);
        assert_eq!(served.process.ready_field("backend"), Some(backend));
        self.served = Some(served);
    }

    fn start_container(&mut self) {
        let container = Host::new().unwrap();
        self.server.connect("veth0", &container, "eth0", 1).unwrap();
        // What GRO merged is split again, so that the container counts single datagrams.
        self.server.bring_up("veth0", Profile::Wire).unwrap();
        let script = format!(
            "ip address add 172.17.0.2/16 dev eth0; ip link set eth0 up
             ip route add default via 172.17.0.1
             nft 'table ip count {{
                 counter junk {{}}
                 chain input {{ type filter hook input priority 0; udp sport {} counter name junk; }}
             }}'",
            JUNK.0
        );
        container.run(&script).unwrap();
        let mut server = quicpath(&container, "serve --perf --backend=udp --workers=1");
        (self.other_processes).push(Process::serve(&mut server).unwrap());
        self.container = Some(container);
    }

    fn stats(&self) -> Stats {
        Stats(self.served.as_ref().unwrap().counters())
    }

    /// The packets that have got through.
    fn passed(&self, direction: Direction) -> u64 {
        let received = |flow: &Flow| flow.connection.stats().udp_rx.datagrams;
        match direction {
            In => self.stats().received(),
            Out => self.flows.iter().map(received).sum(),
        }
    }

    fn look_at_wire(&mut self) {
        self.lately = self.tap.take();
        let mask = if self.has_migrated { 0 } else { 3 };
        self.wire.extend(self.lately.iter().map(|it| Headers {
            ecn: it.ecn & mask,
            ..it.clone()
        }));
    }

    /// Sees every flow served for two short leases, and returns the counters before and after.
    async fn watch(&mut self) -> (Stats, Stats) {
        assert!(!self.flows.is_empty());
        join_all(self.flows.iter().map(|flow| flow.expect_answers(20))).await;
        let before = self.stats();
        self.look_at_wire();
        sleep((self.lease * 2).min(Duration::from_secs(2))).await;
        join_all(self.flows.iter().map(|flow| flow.expect_answers(20))).await;
        self.look_at_wire();
        (before, self.stats())
    }

    async fn expect_paths(&mut self, paths: [(Direction, Path); 2]) {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let (before, after) = self.watch().await;
            let holds = |&(direction, path): &(Direction, Path)| {
                let [fast, kernel] = after.since(&before, direction);
                let is_named = |flow, reason| after.reason(flow, direction) == Some(reason);
                match path {
                    _ if self.backend == "udp" => fast == 0 && kernel > 0,
                    Path::Fast => fast > 5 * kernel,
                    Path::Kernel(reason) => {
                        fast == 0 && self.flows.iter().all(|flow| is_named(flow, reason))
                    }
                }
            };
            for (direction, path) in paths {
                if let (Path::Kernel(_), Some((_, start))) = (path, &self.start) {
                    assert_eq!(after.since(start, direction)[0], 0, "{direction:?} leaks");
                }
            }
            if paths.iter().all(holds) {
                return;
            }
            let counts = [In, Out].map(|direction| after.since(&before, direction));
            assert!(
                Instant::now() < deadline,
                "fast and by the kernel, in and out: {counts:?}; {}",
                after.0.0["kernel_flows"]
            );
        }
    }

    async fn expect_at_most(&self, rate: u64, meter: Meter) {
        // A limit that drops can all but starve a connection.
        join_all(self.flows.iter().map(|flow| flow.expect_answers(1))).await;
        sleep(Duration::from_secs(2)).await;
        let (start, _) = self.start.as_ref().unwrap();
        let answers: u64 = self.flows.iter().map(Flow::answers).sum();
        let (count, margin) = match meter {
            // A rule counts a batch of GSO or GRO as one packet.
            Meter::Packets(direction) => (self.passed(direction), 2.5),
            Meter::Bytes => (answers * SIZE, 1.2),
        };
        // A bucket starts with up to a second's worth.
        let allowed = rate as f64 * (start.elapsed().as_secs_f64() + 1.0);
        assert!(count as f64 <= allowed * margin, "{count} for {allowed:.0}");
    }

    /// Runts, short Initials and unknown IDs, each far beyond a server's budget for them.
    async fn expect_junk_forwarded(&self, address: SocketAddr) {
        let socket = inside(&self.client, || {
            UdpSocket::bind(("0.0.0.0", JUNK.0)).unwrap()
        });
        let kinds: [&[u8]; 3] = [&[0x40; 5], &[0xc0; 100], &[0x40; 100]];
        for (number, junk) in (0..JUNK.1).zip(kinds.iter().cycle()) {
            socket.send_to(junk, address).unwrap();
            // Slowly, or veth's ring would overflow.
            if number % 20 == 0 {
                sleep(Duration::from_millis(1)).await;
            }
        }
        let container = self.container.as_ref().unwrap();
        // The requests follow the junk through the same queues.
        self.flows[0].expect_answers(20).await;
        let counters = container.json("nft --json list counters").unwrap();
        let count = counters["nftables"][1]["counter"]["packets"].as_u64();
        assert!(count >= Some(JUNK.1 * 9 / 10), "{count:?} arrived");
    }
}
