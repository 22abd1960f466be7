//! Junk at a server for the length of a run, with its allowance for it used up.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use quicpath_ebpf::{QP_HANDSHAKE_BURST, QP_JUNK_BURST};
use quicpath_lab::{Junk, Lab};
use tokio::time::sleep;

/// Each kind of junk has a budget of its own, and is more than a sixteenth of the flood.
const WHOLE_BURST: u64 = 16 * QP_HANDSHAKE_BURST as u64;
/// For the credit that builds up while the other servers have their turn.
const TOP_UP: u64 = 4 * QP_JUNK_BURST as u64;
const SLICE: Duration = Duration::from_millis(50);
const LONGEST: Duration = Duration::from_secs(60);

pub(crate) struct Flood {
    port: u16,
    /// New for each wave, since an Initial that comes again passes for a real client's.
    seed: u64,
}

/// Sends until it is dropped.
pub(crate) struct Wave {
    junk: Junk,
    start: Instant,
}

impl Flood {
    pub(crate) fn new(port: u16) -> Self {
        Self { port, seed: 0 }
    }

    pub(crate) async fn spend_burst(&mut self, lab: &Lab) -> Result<()> {
        self.send(lab, WHOLE_BURST).await
    }

    /// The top-up is a wave apart, because it has the core to itself and would inflate the rate.
    pub(crate) async fn start(&mut self, lab: &Lab) -> Result<Wave> {
        self.send(lab, TOP_UP).await?;
        self.wave(lab)
    }

    async fn send(&mut self, lab: &Lab, datagrams: u64) -> Result<()> {
        let (start, mut sent) = (Instant::now(), 0);
        while sent < datagrams {
            ensure!(
                start.elapsed() < LONGEST,
                "only {sent} of {datagrams} junk datagrams went out; is the client's core busy?"
            );
            let wave = self.wave(lab)?;
            sleep(SLICE).await;
            sent += wave.junk.stop()?;
        }
        Ok(())
    }

    fn wave(&mut self, lab: &Lab) -> Result<Wave> {
        self.seed += 1;
        Ok(Wave {
            junk: Junk::start(lab, self.port, self.seed, LONGEST)?,
            start: Instant::now(),
        })
    }
}

impl Wave {
    /// Ends it, and returns its datagrams a second.
    pub(crate) fn rate(self) -> Result<f64> {
        let elapsed = self.start.elapsed();
        Ok(self.junk.stop()? as f64 / elapsed.as_secs_f64())
    }
}
