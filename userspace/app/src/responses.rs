//! Counts responses by their status, and the bytes of their bodies.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use http::StatusCode;
use serde::{Serialize, Serializer};

use crate::admission::count;

/// Those that the server gives. All are reported from the start, so that the first of a kind shows
/// as a rise.
const STATUSES: [u16; 12] = [200, 206, 301, 304, 400, 403, 404, 405, 412, 416, 431, 503];

#[derive(Debug, Default, Serialize)]
pub(crate) struct Responses {
    #[serde(serialize_with = "by_name")]
    by_status: [AtomicU64; STATUSES.len() + 1],
    body_bytes: AtomicU64,
}

impl Responses {
    pub(crate) fn count(&self, status: StatusCode) {
        let place = STATUSES.iter().position(|&known| status == known);
        count(&self.by_status[place.unwrap_or(STATUSES.len())]);
    }

    pub(crate) fn add_bytes(&self, len: u64) {
        self.body_bytes.fetch_add(len, Relaxed);
    }
}

fn by_name<S: Serializer>(counts: &[AtomicU64], serializer: S) -> Result<S::Ok, S::Error> {
    let names = STATUSES.iter().map(u16::to_string).chain(["other".into()]);
    serializer.collect_map(names.zip(counts))
}
