//! One contender with its client, and how one run of theirs is measured and checked.

use std::{process, time::Duration};

use anyhow::{Context, Result, ensure};
use quicpath_app::measure::{
    load::Until,
    machine::process_seconds,
    pairs::{Cores, LabReadings, Sample},
};
use quicpath_lab::{Lab, Profile};
use tokio::time::{sleep, timeout};

use crate::{
    catalog::{Case, Contender, Handshake, Load, Probe, Setup, Twist},
    client::Client,
    path::{Flood, Obstacle, Place},
    server::{Accounts, Handle, Launch, Request, pin_napi_threads},
    testbed::Testbed,
};

/// Lets a server finish what a run left it, which includes the 10 ms that an SQPOLL thread spins.
const PAUSE: Duration = Duration::from_millis(12);
const TIMEOUT: Duration = Duration::from_secs(120);
/// The default. A run of this length has exactly one renewal.
const LEASE: Duration = Duration::from_secs(4);
/// For how long a new flow is observed, and more than the packets that this takes both ways.
const FIRST_RUN: Duration = Duration::from_millis(260);
const FIRST_PACKETS: u64 = 1000;
const MOST_WARM_UPS: usize = 8;
const BUSY: f64 = 0.9;

pub(crate) struct Side {
    pub(crate) contender: &'static Contender,
    /// The server's own line, with the mode that the kernel confirmed.
    pub(crate) ready: String,
    pub(crate) client: Client,
    pub(crate) server: Handle,
    setup: Setup,
    cores: Cores,
    shares_a_core: bool,
    /// Whose time is the client's: this process, and any NAPI threads that receive for it.
    billed_to_client: Vec<u32>,
    obstacle: Obstacle,
    flood: Option<Flood>,
    lab: Option<Lab>,
}

impl Side {
    /// Returns when every connection is up.
    pub(crate) async fn start(
        testbed: &Testbed,
        profile: Profile,
        case: &Case,
        contender: &'static Contender,
        port: u16,
    ) -> Result<Self> {
        let setup = contender.adapt(case.setup);
        let lab = testbed.lab(profile, setup.workers)?;
        let mut server = testbed.server_half(lab.as_ref())?;
        let loads = (case.steps.iter()).flat_map(|step| [step.load, step.load.for_warming_up()]);
        let ready = server.ask(&Request::Launch(Launch {
            contender: contender.name.clone(),
            setup,
            iface: testbed.iface.clone(),
            port,
            flags: testbed.flags.clone(),
            file_sizes: loads.map(|load| load.download).collect(),
            is_simulated: case.probe == Probe::Counts,
            pins_napi_threads: profile == Profile::Hosts,
        }))?;

        let mut place = Place::new(lab.as_ref(), (testbed.address, port).into());
        let obstacle = place.take_path(setup.path, lab.as_ref(), profile)?;
        let xdp_iface = testbed.client_iface();
        let mut client = Client::new(place, &setup, contender, xdp_iface)?;
        let client_cpus = testbed.client_cpus(setup.workers);
        let mut billed_to_client = vec![process::id()];
        if let (Profile::Hosts, Some(lab)) = (profile, &lab) {
            let _there = lab.client.enter()?;
            billed_to_client.extend(pin_napi_threads(client_cpus)?);
        }
        let connecting = timeout(TIMEOUT, client.connect(setup.connections, None));
        connecting.await.context("connecting does not end")??;
        Ok(Self {
            contender,
            ready,
            client,
            server,
            setup,
            cores: Cores {
                server: setup.workers,
                client: client_cpus.len(),
            },
            shares_a_core: testbed.shares_a_core(setup.workers),
            billed_to_client,
            obstacle,
            flood: contender.has(Twist::Flood).then(|| Flood::new(port)),
            lab,
        })
    }

    /// Lets connections find their MTU and window, flows their leases, and clients their tickets.
    pub(crate) async fn warm_up(&mut self, load: Load) -> Result<()> {
        if let Some((flood, lab)) = self.flood.as_mut().zip(self.lab.as_ref()) {
            flood.spend_burst(lab).await?;
        }
        let load = load.for_warming_up();
        let mut packets = self.sample(load).await?.lab.packets;
        let is_on_xdp = self.contender.attaches_xdp() || self.contender.has(Twist::XdpClient);
        if is_on_xdp && !self.contender.is_peer() && load.handshake == Handshake::None {
            sleep(FIRST_RUN).await;
            for _ in 0..MOST_WARM_UPS {
                packets += self.sample(load).await?.lab.packets;
                if packets >= FIRST_PACKETS * self.setup.sockets as u64 {
                    break;
                }
            }
        }
        Ok(())
    }

    pub(crate) async fn sample(&mut self, load: Load) -> Result<Sample> {
        let name = &self.contender.name;
        if load.until() == Until::Time(LEASE) {
            // Its leases have ended during the other side's run, and must not be renewed twice.
            let mut renewal = load;
            renewal.millis /= 4;
            self.measure(renewal).await.context(name)?;
        }
        self.measure(load).await.context(name)
    }

    async fn measure(&mut self, load: Load) -> Result<Sample> {
        self.obstacle.start_run();
        let wave = match self.flood.as_mut().zip(self.lab.as_ref()) {
            Some((flood, lab)) => Some(flood.start(lab).await?),
            None => None,
        };
        let before: Accounts = self.server.ask(&Request::Accounts)?;
        let client_before = process_seconds(&self.billed_to_client)?;
        let running = timeout(TIMEOUT, self.client.run(load));
        let outcome = running.await.context("a run does not end")??;
        let client_cpu = process_seconds(&self.billed_to_client)? - client_before;
        let junk_rate = wave.map(|wave| wave.rate()).transpose()?;
        sleep(PAUSE).await;
        let after: Accounts = self.server.ask(&Request::Accounts)?;

        // A server that abandoned an upload would look very fast.
        let (requests, lost) = (outcome.requests(), outcome.lost);
        let [upload, download] = [load.upload, load.download].map(|it| it * load.repeats);
        for (crossed, payload) in [
            (after.bytes_in - before.bytes_in, requests * upload),
            (after.bytes_out - before.bytes_out, requests * download),
        ] {
            ensure!(
                crossed >= payload,
                "only {crossed} of {payload} bytes crossed the server's interface"
            );
        }
        let packets_out = after.packets_out - before.packets_out;
        if self.setup.protocol.has_datagram_frames() {
            ensure!(requests > 0, "none of {lost} datagrams was delivered");
            // Datagrams that shared packets would make it another load, and a much cheaper one.
            ensure!(
                packets_out >= requests,
                "{requests} datagrams left the server in only {packets_out} packets"
            );
        }

        let (bytes_each, meters) = (upload + download, [&before.cpu, &after.cpu]);
        let sample = Sample::new(&outcome, bytes_each, meters, client_cpu, self.cores);
        let is_client_busier =
            sample.client_busy >= BUSY && sample.client_busy > sample.server_busy;
        let lab = LabReadings {
            packets: after.packets_in - before.packets_in + packets_out,
            client_limited: self.shares_a_core || is_client_busier,
            syscalls: (self.setup.counts_syscalls).then_some(after.syscalls - before.syscalls),
            resumed: self.client.resumed_share(),
            bursts: self.obstacle.bursts()?,
            junk_rate,
        };
        Ok(Sample { lab, ..sample })
    }
}
