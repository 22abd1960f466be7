//! The three ways to start: afresh, by a takeover, and as a restart on ports that are still held.

use std::{
    thread,
    time::{Duration, Instant},
};

use super::{
    bind::bind, builder::Builder, check::check_overlap, config::Config, datapath::Datapath,
};
use crate::{
    error::Error,
    takeover::{key_file, predecessor::Predecessor},
};

/// For an orphan to start listening, or for the kernel to close the io_uring of a killed process.
const PORT_TIMEOUT: Duration = Duration::from_secs(3);
const PAUSE: Duration = Duration::from_millis(10);

impl Builder {
    /// Takes the ports and sets up the back end, in the calling thread's network namespace.
    ///
    /// An [upgradable](Self::upgradable) server also gets its ports from old processes whose
    /// successor has ended, and waits up to three seconds for a port to come free.
    pub fn bind(self) -> Result<Datapath, Error> {
        let config = Config::new(self)?;
        check_overlap(&config.addresses)?;
        if config.identity.is_upgradable {
            return restart(&config);
        }
        bind(&config, None)
    }

    /// As [`Self::bind`], with the ports of a running server, which has the same addresses and
    /// number of workers. The new one is [upgradable](Self::upgradable) in turn.
    ///
    /// From [`Datapath::serve`] on, new connections come here, and the old server finishes its own.
    pub fn take_over(self, predecessor: Predecessor) -> Result<Datapath, Error> {
        bind(&self.succeeding(&predecessor)?, Some(predecessor))
    }

    /// Looks for what [`Self::take_over`] would refuse beyond what [`Self::check`] finds. The running
    /// server loses nothing by it.
    pub fn check_take_over(&self, predecessor: &Predecessor) -> Result<(), Error> {
        self.clone().succeeding(predecessor).map(drop)
    }

    fn succeeding(self, predecessor: &Predecessor) -> Result<Config, Error> {
        let asked_workers = self.workers;
        let mut config = Config::new(self.upgradable(true))?;
        predecessor.check_fit(&config.addresses, asked_workers)?;
        config.topology.workers = predecessor.offer.workers;
        Ok(config)
    }
}

/// Old processes share their sockets with the one that took over, and keep the ports if that one
/// ends. The newest of them is then an orphan, and listens for a restart under a name of its own.
/// The restart takes over from it, or dismisses it if the settings have changed too much.
fn restart(config: &Config) -> Result<Datapath, Error> {
    let Some(&address) = config.addresses.first() else {
        return bind(config, None);
    };
    let user = config.user.as_ref().map(|user| user.uid);
    let mut deadline = Instant::now() + PORT_TIMEOUT;
    loop {
        let in_use = match bind(config, None) {
            Err(error @ Error::AddressInUse { .. }) => error,
            other => return other,
        };
        if let Some(orphan) = Predecessor::find_orphan(address, user) {
            if fits(config, &orphan)? {
                tracing::info!("taking the ports from an old process that is still finishing");
                return bind(config, Some(orphan));
            }
            tracing::warn!(
                "ending the connections of an old process that holds the ports: its addresses, workers or keys differ"
            );
            orphan.dismiss();
            deadline = Instant::now() + PORT_TIMEOUT;
        } else if Predecessor::answers(address, user) || Instant::now() > deadline {
            return Err(in_use);
        }
        thread::sleep(PAUSE);
    }
}

/// A restart is how keys are changed, so it must not inherit others than those in its file.
fn fits(config: &Config, orphan: &Predecessor) -> Result<bool, Error> {
    let workers = config.topology.workers as usize;
    let has_same_keys = match &config.identity.key_file {
        Some(path) => key_file::read(path)? == Some(orphan.offer.secret),
        None => true,
    };
    Ok(has_same_keys && orphan.check_fit(&config.addresses, Some(workers)).is_ok())
}
