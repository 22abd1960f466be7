//! `quicpath serve`, and what it holds when nothing is going on.

use std::{
    fmt, fs,
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use quicpath_lab::{Lab, Process, Quicpath, Site, UDP, URING, XDP, XDP_RING, output, wait_for};

pub(crate) const PORT: u16 = 4433;

/// The server returns freed memory within a second after its last connection has ended.
const SETTLING: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum Backend {
    Xdp,
    /// With `--tx xdp`, so that long trains take the TX ring too
    XdpRing,
    Uring,
    Udp,
}

pub(crate) struct Server {
    pub(crate) process: Process,
    quicpath: Quicpath,
    backend: Backend,
    descriptors_at_start: usize,
}

/// What the server holds at one moment.
pub(crate) struct Holdings {
    pub(crate) resident_kib: u64,
    descriptors: usize,
    charged_bytes: u64,
    queues: usize,
    rx_frames: u64,
    rx_frames_in_fill_ring: u64,
    tx_frames_in_flight: u64,
}

impl Server {
    pub(crate) fn start(
        lab: &Lab,
        program: PathBuf,
        engine: &str,
        backend: Backend,
        site: &Site,
    ) -> Result<Self> {
        let flags = match backend {
            Backend::Xdp => XDP,
            Backend::XdpRing => XDP_RING,
            Backend::Uring => URING,
            Backend::Udp => UDP,
        };
        let flags = format!(
            "--perf --workers 2 --max-memory 256MiB --max-descriptors 8000 --engine {engine} {flags}"
        );
        let quicpath = Quicpath::on(&lab.server, program);
        let mut server = Self {
            process: quicpath.serve(site, &flags)?,
            quicpath,
            backend,
            descriptors_at_start: 0,
        };
        // The workers may still be registering their sockets.
        thread::sleep(Duration::from_millis(500));
        server.descriptors_at_start = server.holdings()?.descriptors;
        Ok(server)
    }

    /// Waits until every frame is back, no client is charged for anything, and no more descriptors
    /// are open than at the start. The idle timeout ends a connection whose close was lost.
    pub(crate) fn await_rest(&self) -> Result<Holdings> {
        let queues = match self.backend {
            Backend::Xdp | Backend::XdpRing => 2,
            Backend::Uring | Backend::Udp => 0,
        };
        let mut held = self.holdings()?;
        wait_for("the server's rest", || {
            held = self.holdings()?;
            Ok(held.queues == queues
                && held.rx_frames_in_fill_ring == held.rx_frames
                && held.tx_frames_in_flight == 0
                && held.charged_bytes == 0
                && held.descriptors <= self.descriptors_at_start)
        })
        .with_context(|| {
            format!(
                "{held}; it began with {} descriptors",
                self.descriptors_at_start
            )
        })?;
        thread::sleep(SETTLING);
        self.holdings()
    }

    /// A server that fell back to its sockets would pass every other check. This gives up at once
    /// if another part of the soak has `failed`.
    pub(crate) fn await_backend(&self, failed: &AtomicBool) -> Result<()> {
        let names: &[&str] = match self.backend {
            Backend::Xdp | Backend::XdpRing => &["rx_xsk", "tx_ring"],
            Backend::Uring => &["rx_socket", "uring_enters"],
            Backend::Udp => &["rx_socket", "tx_socket"],
        };
        for name in names {
            let count = || self.quicpath.stats()?.total(name);
            let before = count()?;
            wait_for(&format!("a rise of {name}"), || {
                Ok(failed.load(Relaxed) || count()? > before)
            })?;
        }
        Ok(())
    }

    pub(crate) fn has_refused_for_memory(&self) -> Result<bool> {
        Ok(self.quicpath.stats()?.get("budget", "refused_for_memory")? > 0)
    }

    /// Greedy clients that never reach a limit test nothing.
    pub(crate) fn await_refusal(&self, failed: &AtomicBool) -> Result<()> {
        wait_for("a refusal for memory", || {
            Ok(failed.load(Relaxed) || self.has_refused_for_memory()?)
        })
    }

    /// The tables of `quicpath stats`.
    pub(crate) fn counters(&self) -> Result<String> {
        output(&mut self.quicpath.command("stats"))
    }

    pub(crate) fn stop(&mut self) -> Result<()> {
        let log = self.process.terminate()?;
        ensure!(!log.contains("panicked"), "a task panicked");
        Ok(())
    }

    fn holdings(&self) -> Result<Holdings> {
        // Before asking for the gauges, which takes a descriptor.
        let descriptors = fs::read_dir(format!("/proc/{}/fd", self.process.id()))?.count();
        let resident_kib = self.process.memory("VmRSS")? / 1024;
        let stats = self.quicpath.stats()?;
        let sum = |name| anyhow::Ok(stats.per_queue(name)?.iter().sum());
        Ok(Holdings {
            resident_kib,
            descriptors,
            charged_bytes: stats.get("budget", "memory_held")?,
            queues: stats.per_queue("rx_frames")?.len(),
            rx_frames: sum("rx_frames")?,
            rx_frames_in_fill_ring: sum("rx_frames_in_fill_ring")?,
            tx_frames_in_flight: sum("tx_frames_in_flight")?,
        })
    }
}

impl fmt::Display for Holdings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} KiB resident, {} descriptors, {} bytes charged",
            self.resident_kib, self.descriptors, self.charged_bytes
        )?;
        if self.queues > 0 {
            write!(
                f,
                ", {} of {} RX frames in {} fill rings, {} TX frames in flight",
                self.rx_frames_in_fill_ring, self.rx_frames, self.queues, self.tx_frames_in_flight
            )?;
        }
        Ok(())
    }
}
