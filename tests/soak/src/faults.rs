//! What goes wrong on the link and in the server.

use std::{
    ops::Range,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use fastrand::Rng;
use quicpath_lab::{Host, Junk};
use rustix::process::Signal;

use crate::{Soak, server::PORT, tally::Event};

#[derive(Debug, Clone, Copy)]
enum Fault {
    Loss,
    Junk,
    ServerLinkFlap,
    ClientLinkFlap,
    Stall,
    /// The junk piles up in RX rings that nobody reads.
    StallUnderJunk,
}

impl Fault {
    /// In seconds. A flap empties the neighbour table, and a lost request is repeated after a second.
    fn aftermath(self) -> f64 {
        match self {
            Self::ServerLinkFlap | Self::ClientLinkFlap => 1.,
            _ => 0.,
        }
    }
}

pub(crate) struct Faults<'a>(Soak<'a>);

impl<'a> Faults<'a> {
    pub(crate) fn new(soak: Soak<'a>) -> Result<Self> {
        for host in [&soak.lab.server, &soak.lab.client] {
            host.run("echo 1 > /proc/sys/net/ipv6/conf/eth0/keep_addr_on_down")?;
        }
        // Both directions are dropped at the client. A server that dropped some would grant no leases.
        soak.lab.client.run(
            "nft 'add table inet loss
                  add counter inet loss to_server
                  add counter inet loss to_client
                  add chain inet loss leaving { type filter hook postrouting priority 0; }
                  add chain inet loss arriving { type filter hook prerouting priority 0; }'",
        )?;
        Ok(Self(soak))
    }

    /// Deals every fault in a random order, again and again. The first deal is always completed.
    pub(crate) fn inject(&self, time: Duration, rng: &mut Rng, failed: &AtomicBool) -> Result<()> {
        let deadline = Instant::now() + time;
        let mut deck = [
            Fault::Loss,
            Fault::Junk,
            Fault::ServerLinkFlap,
            Fault::ClientLinkFlap,
            Fault::Stall,
            Fault::StallUnderJunk,
        ];
        for deal in 0.. {
            rng.shuffle(&mut deck);
            for fault in deck {
                if failed.load(Relaxed) || (deal > 0 && Instant::now() > deadline) {
                    return Ok(());
                }
                thread::sleep(millis(rng, 200..1200));
                let start = self.0.seconds();
                self.cause(fault, rng)?;
                let end = self.0.seconds() + fault.aftermath();
                self.0.journal.add_fault(start..end, format!("{fault:?}"));
            }
        }
        Ok(())
    }

    pub(crate) fn count_losses(&self) -> Result<()> {
        self.0
            .tally
            .add(Event::LostToServer, self.lost("to_server")?);
        self.0
            .tally
            .add(Event::LostToClient, self.lost("to_client")?);
        Ok(())
    }

    fn cause(&self, fault: Fault, rng: &mut Rng) -> Result<()> {
        match fault {
            Fault::Loss => self.lose(rng.u8(2..=10), millis(rng, 1000..3000)),
            Fault::Junk => self.flood(rng),
            Fault::ServerLinkFlap => self.flap(&self.0.lab.server, millis(rng, 10..300)),
            Fault::ClientLinkFlap => self.flap(&self.0.lab.client, millis(rng, 10..300)),
            Fault::Stall => self.stall(|| {
                thread::sleep(millis(rng, 50..800));
                Ok(())
            }),
            Fault::StallUnderJunk => self.stall(|| self.flood(rng)),
        }
    }

    fn lose(&self, percent: u8, time: Duration) -> Result<()> {
        let (client, by_chance) = (
            &self.0.lab.client,
            format!("numgen random mod 100 < {percent}"),
        );
        client.run(&format!(
            "nft 'add rule inet loss leaving udp dport {PORT} {by_chance} counter name to_server drop
                  add rule inet loss arriving udp sport {PORT} {by_chance} counter name to_client drop'"
        ))?;
        // The first loss lasts until it has had an effect, so that a short run has some loss too.
        for _ in 0..10 {
            thread::sleep(time);
            if self.lost("to_server")? > 0 && self.lost("to_client")? > 0 {
                break;
            }
        }
        client.run("nft flush table inet loss")?;
        self.0.tally.add(Event::LossySpell, 1);
        Ok(())
    }

    fn lost(&self, counter: &str) -> Result<u64> {
        let script = format!("nft --json list counter inet loss {counter}");
        let listing = self.0.lab.client.json(&script)?;
        (listing["nftables"].as_array().into_iter().flatten())
            .find_map(|item| item["counter"]["packets"].as_u64())
            .context("nft listed no counter")
    }

    fn flood(&self, rng: &mut Rng) -> Result<()> {
        let time = millis(rng, 100..400);
        let junk = Junk::start(self.0.lab, PORT, rng.u64(..), time)?;
        thread::sleep(time);
        self.0.tally.add(Event::JunkDatagram, junk.stop()?);
        self.0.tally.add(Event::JunkBurst, 1);
        Ok(())
    }

    fn flap(&self, host: &Host, time: Duration) -> Result<()> {
        host.run("ip link set eth0 down")?;
        thread::sleep(time);
        host.run("ip link set eth0 up")?;
        self.0.lab.server.await_carrier("eth0")?;
        self.0.lab.client.await_carrier("eth0")?;
        self.0.tally.add(Event::LinkFlap, 1);
        Ok(())
    }

    fn stall(&self, meanwhile: impl FnOnce() -> Result<()>) -> Result<()> {
        self.0.server.process.signal(Signal::STOP)?;
        let outcome = meanwhile();
        self.0.server.process.signal(Signal::CONT)?;
        self.0.tally.add(Event::Stall, 1);
        outcome
    }
}

pub(crate) fn millis(rng: &mut Rng, range: Range<u64>) -> Duration {
    Duration::from_millis(rng.u64(range))
}
