//! Tells from a file's metadata whether its contents have changed, and tells clients the same by
//! validators (RFC 9110 §13).
//!
//! The kernel sets a file's time of change (ctime) before it copies a write's first byte, and no
//! program can set that time back. So bytes are of one version if the stamp is the same after they
//! were read, provided that the file was at rest when the stamp was taken.

use std::{
    cell::RefCell,
    fs::{File, Metadata},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io,
    num::NonZeroUsize,
    os::unix::fs::MetadataExt,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use headers::{
    ETag, HeaderMapExt, IfMatch, IfModifiedSince, IfNoneMatch, IfRange, IfUnmodifiedSince,
    LastModified,
};
use http::{HeaderMap, StatusCode, header};
use lru::LruCache;
use tokio::sync::OnceCell;

/// Two changes this close may get the same time: twice the kernel's longest tick, and FAT's step.
const TICK: Duration = Duration::from_millis(20);
const COARSE_TICK: Duration = Duration::from_millis(2020);
/// A program such as `cp` may pause this long between two writes.
const WRITERS_PAUSE: Duration = Duration::from_millis(100);
/// One call of `write` is over after this long, and the time for its bytes on a slow disk.
const LONGEST_SHORT_WRITE: Duration = Duration::from_secs(1);
const SLOW_BYTES_PER_MICROSECOND: u64 = 10;
const MAX_SEQUELS: NonZeroUsize = NonZeroUsize::new(256).unwrap();

/// It differs after a write, a change of permissions, and a rename or link.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Stamp {
    device: u64,
    inode: u64,
    pub(super) len: u64,
    links: u64,
    /// These two count from 1970.
    modified: Duration,
    changed: Duration,
}

impl Stamp {
    pub(super) fn of(file: &Metadata) -> Self {
        let time = |seconds: i64, nanos: i64| Duration::new(seconds.max(0) as u64, nanos as u32);
        Self {
            device: file.dev(),
            inode: file.ino(),
            len: file.len(),
            links: file.nlink(),
            modified: time(file.mtime(), file.mtime_nsec()),
            changed: time(file.ctime(), file.ctime_nsec()),
        }
    }

    /// The file's stamp once a write that is under way has ended, which this waits for.
    pub(super) fn after_writes(file: &File) -> io::Result<Self> {
        // A read does not wait for the lock that a writer holds, but this seek does.
        let _ = rustix::fs::seek(file, rustix::fs::SeekFrom::Data(0));
        Ok(Self::of(&file.metadata()?))
    }

    /// The stamp to go on with, or an error if the contents may have changed.
    pub(super) fn confirm(self, file: &File) -> io::Result<Self> {
        let now = Self::of(&file.metadata()?);
        if (now.len, now.modified) == (self.len, self.modified) {
            if now.changed == self.changed {
                return Ok(self);
            }
            // It was removed, or another was renamed over it, which leaves its contents alone.
            if now.links != self.links {
                return Ok(now);
            }
        }
        Err(io::Error::other(
            "the file changed while it was sent; replace files by renaming new ones over them",
        ))
    }

    /// If the file may still be changing, how much longer its stamp must stay the same.
    pub(super) fn time_to_rest(self) -> Option<Duration> {
        let mut pause = self.tick();
        if self.changed == self.modified {
            pause = pause.max(WRITERS_PAUSE);
        }
        let write =
            LONGEST_SHORT_WRITE + Duration::from_micros(self.len / SLOW_BYTES_PER_MICROSECOND);
        // A clock that was set back leaves times in the future.
        let now = now();
        // ext4 empties a file first, and sets its times only when it has freed the pages.
        (self.len == 0 || now.abs_diff(self.changed) < pause + write)
            .then(|| pause.saturating_sub(now.saturating_sub(self.changed)))
    }

    /// The place for the file's stamp after that wait. A worker's requests share it, so that a
    /// crowd which asks for a new file takes one thread, once.
    pub(super) fn sequel(self) -> Arc<OnceCell<Self>> {
        thread_local! {
            static SEQUELS: RefCell<LruCache<Stamp, Arc<OnceCell<Stamp>>>> = LruCache::new(MAX_SEQUELS).into();
        }
        SEQUELS.with_borrow_mut(|sequels| sequels.get_or_insert(self, Arc::default).clone())
    }

    /// Whether any further change will fall in a later second, and so get another date.
    fn has_own_second(self) -> bool {
        now().saturating_sub(self.tick()).as_secs() > self.changed.as_secs()
    }

    fn tick(self) -> Duration {
        match self.changed.subsec_nanos() {
            0 => COARSE_TICK,
            _ => TICK,
        }
    }
}

fn now() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_file_that_changed_about_now_is_waited_for() {
        let wait = |seconds_from_now, nanos, len| {
            let changed = Duration::new(now().as_secs().strict_add_signed(seconds_from_now), nanos);
            let stamp = Stamp {
                device: 1,
                inode: 1,
                len,
                links: 1,
                modified: Duration::ZERO,
                changed,
            };
            stamp.time_to_rest()
        };
        let huge = 100 << 30;
        assert_eq!([wait(-999, 5, 1), wait(999, 5, 1)], [None; 2]);
        assert_eq!(wait(-999, 5, huge), Some(Duration::ZERO));
        assert_eq!(wait(-999, 5, 0), Some(Duration::ZERO));
        assert_eq!(wait(999, 5, huge), Some(TICK));
        assert_eq!(wait(999, 0, huge), Some(COARSE_TICK));
    }
}
