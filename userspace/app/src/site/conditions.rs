//! Validators, and the conditions on them (RFC 9110 §13).

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    time::{SystemTime, UNIX_EPOCH},
};

use headers::{
    ETag, HeaderMapExt, IfMatch, IfModifiedSince, IfNoneMatch, IfRange, IfUnmodifiedSince,
    LastModified,
};
use http::{HeaderMap, StatusCode, header};

use super::stamp::Stamp;

/// Both validators come from the time of change, since `cp -p` or a reproducible build gives two
/// versions one time of modification.
#[derive(Clone)]
pub(super) struct Version {
    pub(super) stamp: Stamp,
    tag: ETag,
    /// `None` while another version could get the same.
    date: Option<SystemTime>,
}

impl Version {
    pub(super) fn of(stamp: Stamp) -> Option<Self> {
        // A hash, so that clients do not see the inode's number.
        let parts = (stamp.inode, stamp.changed, stamp.len);
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(parts);
        Some(Self {
            stamp,
            tag: format!("\"{hash:x}\"").parse().ok()?,
            date: stamp.has_own_second().then(|| UNIX_EPOCH + stamp.changed),
        })
    }

    pub(super) fn describe(self, response: &mut HeaderMap) {
        response.typed_insert(self.tag);
        if let Some(date) = self.date {
            response.typed_insert(LastModified::from(date));
        }
    }

    /// The status to answer with in place of the file, if any.
    pub(super) fn precondition_status(&self, request: &HeaderMap) -> Option<StatusCode> {
        let is_expected = match request.typed_get::<IfMatch>() {
            Some(tags) => tags.precondition_passes(&self.tag),
            None => request.typed_get::<IfUnmodifiedSince>().is_none_or(|date| {
                if request.contains_key(header::RANGE) {
                    self.is_dated(date)
                } else {
                    SystemTime::from(date)
                        .duration_since(UNIX_EPOCH)
                        .is_ok_and(|date| date.as_secs() >= self.stamp.changed.as_secs())
                }
            }),
        };
        let is_news = match request.typed_get::<IfNoneMatch>() {
            Some(tags) => tags.precondition_passes(&self.tag),
            None => {
                (request.typed_get::<IfModifiedSince>()).is_none_or(|date| !self.is_dated(date))
            }
        };
        match (is_expected, is_news) {
            (false, _) => Some(StatusCode::PRECONDITION_FAILED),
            (true, false) => Some(StatusCode::NOT_MODIFIED),
            (true, true) => None,
        }
    }

    /// Whether a part of this version fits what the client has.
    pub(super) fn allows_range(&self, request: &HeaderMap) -> bool {
        let is_this = |named: IfRange| {
            !named.is_modified(Some(&self.tag), None) || Some(named) == self.date.map(IfRange::date)
        };
        !request.contains_key(header::IF_RANGE) || request.typed_get().is_some_and(is_this)
    }

    /// A later date does not do, because a rollback brings an older file back.
    fn is_dated<D: From<SystemTime> + PartialEq>(&self, date: D) -> bool {
        self.date.map(D::from) == Some(date)
    }
}
