//! One contender with its client, and how one run of theirs is measured.

use std::{process, time::Duration};

use anyhow::{Context, Result, ensure};
use quicpath_app::{datagram_load::Deliveries, load::Until};
use quicpath_lab::{Lab, Profile};
use tokio::time::{sleep, timeout};

use crate::{
    case::{Case, Handshake, LEASE, Load},
    client::{Bottleneck, Client, Flood, LossyLink, Place},
    contender::Contender,
    metric::Sample,
    napi,
    server::{Handle, Launch, Meters, Ready, Request, cpu_seconds},
    setup::{Path, Protocol},
    testbed::Testbed,
};

/// Lets a server finish what a run left it, which includes the 10 ms that an SQPOLL thread spins.
const PAUSE: Duration = Duration::from_millis(12);
/// Enough for the p99.9 of all runs together.
const SLOWEST_KEPT: usize = 100;
const TIMEOUT: Duration = Duration::from_secs(120);
/// For how long a new flow is observed, and more than the packets that this takes both ways.
const FIRST_RUN: Duration = Duration::from_millis(260);
const FIRST_PACKETS: u64 = 1000;
const MOST_WARM_UPS: usize = 8;
const WARM_UP_BYTES: u64 = 20_000_000;
const BUSY: f64 = 0.9;

pub(crate) struct Side {
    pub(crate) contender: Contender,
    pub(crate) ready: String,
    pub(crate) client: Client,
    pub(crate) server: Handle,
    protocol: Protocol,
    sockets: usize,
    /// The server's and the client's.
    cores: [f64; 2],
    shares_a_core: bool,
    /// Whose time is the client's: this process, and any NAPI threads that receive for it.
    billed_to_client: Vec<u32>,
    bottleneck: Option<Bottleneck>,
    lossy: Option<LossyLink>,
    flood: Option<Flood>,
    lab: Option<Lab>,
}

impl Side {
    /// Returns when every connection is up.
    pub(crate) async fn start(
        testbed: &Testbed,
        profile: Profile,
        case: &Case,
        contender: Contender,
        port: u16,
    ) -> Result<Self> {
        let setup = &contender.adapt(case.setup);
        let lab = testbed.lab(profile, setup.workers)?;
        let mut server = testbed.server_half(lab.as_ref())?;
        let loads = case.steps.iter().filter_map(|step| step.load());
        let Ready { line, certificate } = server.ask(&Request::Launch(Launch {
            contender,
            protocol: setup.protocol,
            iface: testbed.iface.clone(),
            port,
            workers: setup.workers,
            flags: testbed.serve_flags.clone(),
            file_sizes: loads
                .flat_map(|load| [load.download, load.within(WARM_UP_BYTES).download])
                .collect(),
            counts_syscalls: setup.counts_syscalls,
            pins_napi_threads: profile == Profile::Hosts,
        }))?;

        let mut place = Place {
            host: lab.as_ref().map(|lab| lab.client.clone()),
            iface: testbed.client_iface.clone(),
            server: (testbed.address, port).into(),
            is_scattered: false,
        };
        let (mut bottleneck, mut lossy) = (None, None);
        match setup.path {
            Path::Direct => {}
            Path::Scattered => {
                place.scatter(lab.as_ref().context("the addresses are in the lab")?)?
            }
            Path::Lossy(loss) => lossy = Some(LossyLink::insert(&mut place, loss)?),
            Path::Bottleneck => {
                let lab = lab.as_ref().context("the router is in the lab")?;
                (bottleneck, place.host) = Some(Bottleneck::add_to(lab, profile)?).unzip();
            }
        }
        let mut client = Client::new(place, setup, contender, certificate)?;
        let (client_cpus, mut billed_to_client) =
            (testbed.client_cpus(setup.workers), vec![process::id()]);
        if let (Profile::Hosts, Some(lab)) = (profile, &lab) {
            let _there = lab.client.enter()?;
            billed_to_client.extend(napi::pin_threads(client_cpus)?);
        }
        timeout(TIMEOUT, client.connect(setup.connections, None))
            .await
            .context("connecting does not end")??;
        Ok(Self {
            contender,
            ready: line,
            client,
            server,
            protocol: setup.protocol,
            sockets: setup.sockets,
            cores: [setup.workers, client_cpus.len()].map(|cores| cores as f64),
            shares_a_core: testbed.shares_a_core(setup.workers),
            billed_to_client,
            bottleneck,
            lossy,
            flood: contender.is_flooded().then(|| Flood::new(port)),
            lab,
        })
    }

    /// Lets connections find their MTU and window, flows their leases, and clients their tickets.
    pub(crate) async fn warm_up(&mut self, load: Load) -> Result<()> {
        if let Some((flood, lab)) = self.flood.as_mut().zip(self.lab.as_ref()) {
            flood.spend_burst(lab).await?;
        }
        let load = load.within(WARM_UP_BYTES);
        let mut packets = self.sample(load).await?.packets;
        let is_on_xdp = self.contender.attaches_xdp() || self.contender.has_xdp_client();
        if is_on_xdp && self.contender.is_quicpath() && load.handshake == Handshake::None {
            sleep(FIRST_RUN).await;
            for _ in 0..MOST_WARM_UPS {
                packets += self.sample(load).await?.packets;
                if packets >= FIRST_PACKETS * self.sockets as u64 {
                    break;
                }
            }
        }
        Ok(())
    }

    pub(crate) async fn sample(&mut self, load: Load) -> Result<Sample> {
        let contender = self.contender;
        if load.until == Until::Time(LEASE) {
            // Its leases have ended during the other side's run, and must not be renewed twice.
            let until = Until::Time(LEASE / 4);
            self.measure(Load { until, ..load })
                .await
                .with_context(|| contender)?;
        }
        self.measure(load).await.with_context(|| contender)
    }

    async fn measure(&mut self, load: Load) -> Result<Sample> {
        if let Some(link) = &self.lossy {
            link.next_seed();
        }
        let wave = match self.flood.as_mut().zip(self.lab.as_ref()) {
            Some((flood, lab)) => Some(flood.start(lab).await?),
            None => None,
        };
        let client_clock = || cpu_seconds(&self.billed_to_client);
        let (before, client_before): (Meters, _) =
            (self.server.ask(&Request::Meters)?, client_clock()?);
        let Deliveries { outcome, lost } = timeout(TIMEOUT, self.client.run(load))
            .await
            .context("a run does not end")??;
        let client_after = client_clock()?;
        let junk_rate = wave.map(|wave| wave.rate()).transpose()?;
        sleep(PAUSE).await;
        let after: Meters = self.server.ask(&Request::Meters)?;

        // A server that abandoned an upload would look very fast.
        let requests = outcome.requests();
        for (crossed, payload) in [
            (after.bytes_in - before.bytes_in, requests * load.upload),
            (after.bytes_out - before.bytes_out, requests * load.download),
        ] {
            ensure!(
                crossed >= payload,
                "only {crossed} of {payload} bytes crossed the server's interface"
            );
        }
        let packets_out = after.packets_out - before.packets_out;
        if self.protocol.has_datagram_frames() {
            ensure!(requests > 0, "none of {lost} datagrams was delivered");
            // Datagrams that shared packets would make it another load, and a much cheaper one.
            ensure!(
                packets_out >= requests,
                "{requests} datagrams left the server in only {packets_out} packets"
            );
        }
        let (server_cpu, client_cpu) = (
            after.server_cpu - before.server_cpu,
            client_after - client_before,
        );
        let elapsed = outcome.elapsed.as_secs_f64();
        let (server_busy, client_busy) = (
            server_cpu / self.cores[0] / elapsed,
            client_cpu / self.cores[1] / elapsed,
        );
        let bottleneck = self.bottleneck.as_mut().zip(self.lab.as_ref());
        Ok(Sample {
            requests,
            undelivered: lost,
            bytes: requests * (load.upload + load.download),
            packets: after.packets_in - before.packets_in + packets_out,
            elapsed,
            server_cpu,
            client_cpu,
            machine_cpu: after.machine_cpu - before.machine_cpu,
            client_limited: self.shares_a_core
                || (client_busy >= BUSY && client_busy > server_busy),
            latency: [50.0, 99.0].map(|percentile| outcome.latency(percentile).as_secs_f64()),
            slowest_micros: (outcome.slowest().take(SLOWEST_KEPT))
                .map(|time| time.as_micros() as u64)
                .collect(),
            syscalls: after
                .syscalls
                .zip(before.syscalls)
                .map(|(after, before)| after - before),
            resumed: self.client.resumed_share(),
            bursts: bottleneck
                .map(|(bottleneck, lab)| bottleneck.read(lab))
                .transpose()?,
            junk_rate,
        })
    }
}
