//! Which sources may reach the listeners. The BPF programs enforce it where they run, and each
//! lane for whatever its kernel socket delivers.

use std::{
    fmt,
    net::IpAddr,
    sync::{
        Arc, Mutex, RwLock, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use ipnet::IpNet;

use super::{rules::Rules, steering::Steering};
use crate::{
    error::Error,
    sync::{lock, read_lock, write_lock},
};

/// Changes the allowed and denied prefixes of a running datapath, from any thread.
///
/// The longest prefix that matches a source decides, and a denial wins a tie. A source that none
/// matches is let in, unless some prefix is allowed. Ports that dial out take no notice.
#[derive(Clone)]
pub struct Sources(Arc<Shared>);

struct Shared {
    /// Spares the lanes the lock.
    has_rules: AtomicBool,
    rules: RwLock<Arc<Rules>>,
    /// Held during a change, so that the map and `rules` end up the same.
    steering: Mutex<Weak<Steering>>,
}

impl Sources {
    pub(crate) fn new(rules: Rules, steering: Weak<Steering>) -> Self {
        Self(Arc::new(Shared {
            has_rules: (!rules.is_empty()).into(),
            rules: Arc::new(rules).into(),
            steering: steering.into(),
        }))
    }

    /// Replaces both lists, for established connections too. Together they hold up to 65,536.
    pub fn set(&self, allow: &[IpNet], deny: &[IpNet]) -> Result<(), Error> {
        let (rules, steering) = (Rules::new(allow, deny)?, lock(&self.0.steering));
        if let Some(steering) = steering.upgrade() {
            steering.set_rules(&rules)?;
        }
        let has_rules = !rules.is_empty();
        *write_lock(&self.0.rules) = rules.into();
        self.0.has_rules.store(has_rules, Relaxed);
        Ok(())
    }

    /// Whether packets from this address are let in.
    pub fn admits(&self, source: IpAddr) -> bool {
        self.rules().is_none_or(|rules| rules.admits(source))
    }

    /// The allowed and the denied prefixes.
    pub(crate) fn lists(&self) -> [Vec<IpNet>; 2] {
        read_lock(&self.0.rules).lists.clone()
    }

    pub(crate) fn rules(&self) -> Option<Arc<Rules>> {
        let has_rules = self.0.has_rules.load(Relaxed);
        has_rules.then(|| read_lock(&self.0.rules).clone())
    }
}

impl fmt::Debug for Sources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sources").finish_non_exhaustive()
    }
}
