//! Validators, and the conditions on them (RFC 9110 §13).

use std::{
    fs::Metadata,
    os::unix::fs::MetadataExt,
    time::{SystemTime, UNIX_EPOCH},
};

use headers::{
    ETag, HeaderMapExt, IfMatch, IfModifiedSince, IfNoneMatch, IfRange, IfUnmodifiedSince,
    LastModified,
};
use http::{HeaderMap, StatusCode, header};

use super::recent::Stamp;

#[derive(Clone)]
pub(super) struct Version {
    pub(super) stamp: Stamp,
    tag: ETag,
    modified: SystemTime,
}

impl Version {
    /// It leaves out the inode, so that servers with copies of a file agree.
    pub(super) fn of(file: &Metadata) -> Option<Self> {
        let tag = format!(
            "\"{:x}-{:x}-{:x}\"",
            file.mtime(),
            file.mtime_nsec(),
            file.len()
        );
        // A date can be neither before 1970 nor in the future.
        let modified = file.modified().ok()?.min(SystemTime::now()).max(UNIX_EPOCH);
        Some(Self {
            stamp: Stamp::of(file),
            tag: tag.parse().ok()?,
            modified,
        })
    }

    pub(super) fn describe(self, response: &mut HeaderMap) {
        response.typed_insert(self.tag);
        response.typed_insert(LastModified::from(self.modified));
    }

    /// The status to answer with in place of the file, if any.
    pub(super) fn precondition_status(&self, request: &HeaderMap) -> Option<StatusCode> {
        let is_expected = match request.typed_get::<IfMatch>() {
            Some(tags) => tags.precondition_passes(&self.tag),
            None => (request.typed_get::<IfUnmodifiedSince>())
                .is_none_or(|date| date.precondition_passes(self.modified)),
        };
        let is_news = match request.typed_get::<IfNoneMatch>() {
            Some(tags) => tags.precondition_passes(&self.tag),
            None => (request.typed_get::<IfModifiedSince>())
                .is_none_or(|date| date.is_modified(self.modified)),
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
            named == IfRange::date(self.modified) || !named.is_modified(Some(&self.tag), None)
        };
        !request.contains_key(header::IF_RANGE) || request.typed_get().is_some_and(is_this)
    }
}
