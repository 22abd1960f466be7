//! A start on ports that are still held by what is left of an earlier server.
//!
//! Old processes share their sockets with the one that took over, and keep the ports if that one
//! ends. The newest of them is then an orphan, and listens for a restart at a door of its own.
//! The restart takes over from it, or dismisses it if the settings have changed too much.

use std::{
    thread,
    time::{Duration, Instant},
};

use super::{Predecessor, server_runs};
use crate::{Builder, Datapath, Error, assembly, keys};

/// For an orphan to open its door, or for the kernel to close the io_uring of a killed process.
const PATIENCE: Duration = Duration::from_secs(3);
const PAUSE: Duration = Duration::from_millis(10);

pub(crate) fn bind(settings: &Builder) -> Result<Datapath, Error> {
    let Some(&address) = settings.addresses.first() else {
        return assembly::bind(settings, None);
    };
    let user = settings.user.as_ref().map(|user| user.uid);
    let mut deadline = Instant::now() + PATIENCE;
    loop {
        let in_use = match assembly::bind(settings, None) {
            Err(error @ Error::AddressInUse { .. }) => error,
            other => return other,
        };
        if let Some(orphan) = Predecessor::find_orphan(address, user) {
            if fits(settings, &orphan)? {
                tracing::info!("taking the ports from an old process that is still finishing");
                return assembly::bind(settings, Some(orphan));
            }
            tracing::warn!(
                "ending the connections of an old process that holds the ports: its addresses, workers or keys differ"
            );
            orphan.dismiss();
            deadline = Instant::now() + PATIENCE;
        } else if server_runs(address) || Instant::now() > deadline {
            return Err(in_use);
        }
        thread::sleep(PAUSE);
    }
}

/// A restart is how keys are changed, so it must not inherit others than those in its file.
fn fits(settings: &Builder, orphan: &Predecessor) -> Result<bool, Error> {
    let workers = settings.topology()?.workers as usize;
    let has_same_keys = match &settings.key_file {
        Some(path) => keys::file::read(path)? == Some(orphan.offer.secret),
        None => true,
    };
    Ok(has_same_keys && orphan.check_fit(&settings.addresses, Some(workers)).is_ok())
}
