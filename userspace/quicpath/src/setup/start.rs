//! The ways to start a datapath: afresh, by a takeover, and as a restart on ports that are still held.

use std::{
    net::SocketAddr,
    thread,
    time::{Duration, Instant},
};

use super::{
    bind::{Setup, bind},
    builder::Builder,
    datapath::{Datapath, check_lone_server},
    plan::Plan,
};
use crate::{
    error::Error,
    stack::{Endpoint, ServerConfig, current_runtime},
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
        let settings = self.settled()?;
        let setup = match settings.addresses.first() {
            Some(&address) if settings.identity.is_upgradable => restart(&settings, address),
            _ => bind(Plan::new(settings)?, None),
        };
        setup?.into_datapath()
    }

    /// Binds one worker, and returns its endpoint as [`Datapath::into_server`] does. Settings that
    /// would give several endpoints are refused before anything is attached.
    pub fn into_server(self, config: ServerConfig) -> Result<Endpoint, Error> {
        current_runtime()?;
        let workers = self.workers.unwrap_or(1);
        let settings = self.workers(workers).settled()?;
        check_lone_server(
            settings.addresses.len(),
            workers,
            settings.client_ip.is_some(),
        )?;
        settings.bind()?.into_server(config)
    }

    /// As [`Self::bind`], with the ports of a running server, which has the same addresses and
    /// number of workers. The new one is [upgradable](Self::upgradable) in turn.
    ///
    /// From [`Datapath::serve`] on, new connections come here, and the old server finishes its own.
    pub fn take_over(self, predecessor: Predecessor) -> Result<Datapath, Error> {
        bind(self.succeeding(&predecessor)?, Some(predecessor))?.into_datapath()
    }

    /// Looks for what [`Self::take_over`] would refuse beyond what [`Self::check`] finds. The running
    /// server loses nothing by it.
    pub fn check_take_over(&self, predecessor: &Predecessor) -> Result<(), Error> {
        self.clone().succeeding(predecessor).map(drop)
    }

    fn succeeding(self, predecessor: &Predecessor) -> Result<Plan, Error> {
        let settings = self.upgradable(true).settled()?;
        predecessor.check_fit(&settings.addresses, settings.workers)?;
        let (is_implied, workers) = (
            settings.workers.is_none(),
            predecessor.offer.workers as usize,
        );
        let plan = Plan::new(settings.workers(workers))?;
        if is_implied && workers != plan.placement.capacity {
            tracing::info!(
                "keeping the running server's {workers} workers; for the {} that fit the CPUs, stop it and start again",
                plan.placement.capacity
            );
        }
        Ok(plan)
    }
}

/// Old processes share their sockets with the one that took over, and keep the ports if that one
/// ends. The newest of them is then an orphan, and listens for a restart under a name of its own.
/// The restart takes over from it, or dismisses it if the settings have changed too much.
fn restart(settings: &Builder, address: SocketAddr) -> Result<Setup, Error> {
    let user = settings.user.as_ref().map(|user| user.uid);
    let mut deadline = Instant::now() + PORT_TIMEOUT;
    loop {
        let in_use = match bind(Plan::new(settings.clone())?, None) {
            Err(error @ Error::AddressInUse { .. }) => error,
            other => return other,
        };
        if let Some(orphan) = Predecessor::find_orphan(address, user) {
            let plan = Plan::new(settings.clone())?;
            if fits(&plan, &orphan)? {
                tracing::info!("taking the ports from an old process that is still finishing");
                return bind(plan, Some(orphan));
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
fn fits(plan: &Plan, orphan: &Predecessor) -> Result<bool, Error> {
    let workers = plan.topology.workers as usize;
    let has_same_keys = match &plan.settings.identity.key_file {
        Some(path) => key_file::read(path)? == Some(orphan.offer.secret),
        None => true,
    };
    Ok(has_same_keys
        && orphan
            .check_fit(&plan.settings.addresses, Some(workers))
            .is_ok())
}
