//! `quicpath serve`, and what it holds when nothing is going on.

use std::{
    fmt, fs,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use quicpath_lab::{Host, Lab, Process, output};
use rustix::process::Signal;
use serde_json::Value;

/// Longer than the idle timeout, which ends a connection whose close was lost.
const REST_TIMEOUT: Duration = Duration::from_secs(60);

/// Far more than a lease or the greedy clients need while there are no faults.
const EVENT_TIMEOUT: Duration = Duration::from_secs(60);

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
    host: Host,
    program: PathBuf,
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
        root: &Path,
    ) -> Result<Self> {
        let flags: &[&str] = match backend {
            Backend::Xdp => &["xdp", "--iface", "eth0"],
            Backend::XdpRing => &["xdp", "--iface", "eth0", "--tx", "xdp"],
            Backend::Uring => &["uring"],
            Backend::Udp => &["udp"],
        };
        let process = Process::serve(
            (lab.server.command(&program))
                .args(["serve", "--perf", "--workers", "2", "--root"])
                .arg(root)
                .args(["--max-memory", "256MiB", "--max-descriptors", "8000"])
                .args(["--engine", engine, "--backend"])
                .args(flags),
        )?;
        let mut server = Self {
            process,
            host: lab.server.clone(),
            program,
            backend,
            descriptors_at_start: 0,
        };
        // The workers may still be registering their sockets.
        thread::sleep(Duration::from_millis(500));
        server.descriptors_at_start = server.holdings()?.descriptors;
        Ok(server)
    }

    /// Waits until every frame is back, no client is charged for anything, and no more descriptors
    /// are open than at the start.
    pub(crate) fn await_rest(&self) -> Result<Holdings> {
        let deadline = Instant::now() + REST_TIMEOUT;
        let queues = match self.backend {
            Backend::Xdp | Backend::XdpRing => 2,
            Backend::Uring | Backend::Udp => 0,
        };
        loop {
            let held = self.holdings()?;
            if held.queues == queues
                && held.rx_frames_in_fill_ring == held.rx_frames
                && held.tx_frames_in_flight == 0
                && held.charged_bytes == 0
                && held.descriptors <= self.descriptors_at_start
            {
                thread::sleep(SETTLING);
                return self.holdings();
            }
            ensure!(
                Instant::now() < deadline,
                "the server does not come to rest: {held}; it began with {} descriptors",
                self.descriptors_at_start
            );
            thread::sleep(Duration::from_millis(250));
        }
    }

    /// A server that fell back to its sockets would pass every other check.
    pub(crate) fn await_backend(&self, failed: &AtomicBool) -> Result<()> {
        let names: &[&str] = match self.backend {
            Backend::Xdp | Backend::XdpRing => &["rx_xsk", "tx_ring"],
            Backend::Uring => &["rx_socket", "uring_enters"],
            Backend::Udp => &["rx_socket", "tx_socket"],
        };
        for name in names {
            let count = || sum(&self.stats()?["workers"], name);
            let before = count()?;
            await_event(failed, || Ok(count()? > before))
                .with_context(|| format!("{name} does not rise"))?;
        }
        Ok(())
    }

    pub(crate) fn has_refused_for_memory(&self) -> Result<bool> {
        let refused = self.stats()?["budget"]["refused_for_memory"].as_u64();
        Ok(refused.context("no refused_for_memory")? > 0)
    }

    /// Greedy clients that never reach a limit test nothing.
    pub(crate) fn await_refusal(&self, failed: &AtomicBool) -> Result<()> {
        await_event(failed, || self.has_refused_for_memory()).context("no limit was reached")
    }

    /// The tables of `quicpath stats`.
    pub(crate) fn counters(&self) -> Result<String> {
        output(self.host.command(&self.program).arg("stats"))
    }

    pub(crate) fn stop(&mut self) -> Result<()> {
        let status = self.process.stop(Signal::TERM)?;
        ensure!(status.success(), "the server ended with {status}");
        ensure!(!self.process.log().contains("panicked"), "a task panicked");
        Ok(())
    }

    fn stats(&self) -> Result<Value> {
        let report = output(self.host.command(&self.program).args(["stats", "--json"]))?;
        Ok(serde_json::from_str(&report)?)
    }

    fn holdings(&self) -> Result<Holdings> {
        let process = PathBuf::from(format!("/proc/{}", self.process.id()));
        // Before asking for the gauges, which takes a descriptor.
        let descriptors = fs::read_dir(process.join("fd"))?.count();
        let status = fs::read_to_string(process.join("status"))?;
        let resident = (status.lines())
            .find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"))
            .context("the server has ended")?;
        let stats = self.stats()?;
        let (queues, charged) = (&stats["queues"], &stats["budget"]["memory_held"]);
        Ok(Holdings {
            resident_kib: resident.trim().parse()?,
            descriptors,
            charged_bytes: charged.as_u64().context("no memory_held")?,
            queues: queues.as_array().map_or(0, Vec::len),
            rx_frames: sum(queues, "rx_frames")?,
            rx_frames_in_fill_ring: sum(queues, "rx_frames_in_fill_ring")?,
            tx_frames_in_flight: sum(queues, "tx_frames_in_flight")?,
        })
    }
}

fn sum(objects: &Value, name: &str) -> Result<u64> {
    (objects.as_array().into_iter().flatten())
        .map(|object| object[name].as_u64().with_context(|| format!("no {name}")))
        .sum()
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

/// Gives up at once if another part of the soak has `failed`.
fn await_event(failed: &AtomicBool, has_happened: impl Fn() -> Result<bool>) -> Result<()> {
    let deadline = Instant::now() + EVENT_TIMEOUT;
    while !failed.load(Relaxed) && !has_happened()? {
        ensure!(Instant::now() < deadline, "{EVENT_TIMEOUT:?} have passed");
        thread::sleep(Duration::from_millis(250));
    }
    Ok(())
}
