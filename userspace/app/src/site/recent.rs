//! The small files that this thread has read in the last second.
//!
//! Each use still asks the kernel whether the path leads to the same, unchanged file. That costs
//! less than opening and reading it. The second bounds what its time of change cannot show: writes
//! through `mmap`.
//!
//! The gain is at most 1.30× the requests a second, for 9 bytes on 64 connections. That is with a
//! plain `stat` as the check, which is cheaper than ours but could leave the root.

use std::{
    cell::RefCell,
    collections::HashMap,
    fs::Metadata,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use bytes::Bytes;

use super::{conditions::Version, stamp::Stamp};

/// A response keeps the whole file alive, and every request has paid for this much.
pub(super) const LONGEST_FILE: u64 = 16 << 10;
const LIFETIME: Duration = Duration::from_secs(1);
const MAX_BYTES: usize = 1 << 20;
/// For the table's slot and the entity tag.
const BYTES_PER_ENTRY: usize = 512;

thread_local!(static RECENT: RefCell<Recent> = RefCell::default());

#[derive(Default)]
struct Recent {
    files: HashMap<PathBuf, (Bytes, Version)>,
    bytes: usize,
    expiry: Option<Instant>,
}

impl Recent {
    fn forget_if_old(&mut self) {
        if self.expiry.is_some_and(|expiry| expiry <= Instant::now()) {
            *self = Self::default();
        }
    }
}

/// `look_up` tells what is at the path now.
pub(super) fn recall(
    path: &Path,
    look_up: impl FnOnce() -> Option<Metadata>,
) -> Option<(Bytes, Version)> {
    RECENT.with_borrow_mut(|recent| {
        recent.forget_if_old();
        let found @ (_, version) = recent.files.get(path)?;
        (Stamp::of(&look_up()?) == version.stamp).then(|| found.clone())
    })
}

pub(super) fn remember(path: &Path, contents: &Bytes, version: &Version) {
    RECENT.with_borrow_mut(|recent| {
        let bytes = recent.bytes + contents.len() + path.as_os_str().len() + BYTES_PER_ENTRY;
        if bytes <= MAX_BYTES {
            recent.bytes = bytes;
            (recent.expiry).get_or_insert_with(|| Instant::now() + LIFETIME);
            (recent.files).insert(path.into(), (contents.clone(), version.clone()));
        }
    });
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::site::root::{Entry, Root};

    /// Reads the file until the thread remembers it.
    async fn learn(root: &Root, name: &str) -> Bytes {
        for _ in 0..1000 {
            root.find(name.as_ref()).await.unwrap();
            if let Some(Entry::File(mut body, _)) = root.recall(name.as_ref()) {
                return body.peek(LONGEST_FILE).await.unwrap();
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        panic!("{name} is never remembered");
    }

    fn folder() -> tempfile::TempDir {
        // Only local file systems are remembered.
        tempfile::tempdir_in("/dev/shm").unwrap()
    }

    #[tokio::test]
    async fn every_change_shows_at_the_next_request() {
        let folder = folder();
        let (root, file) = (Root::open(folder.path()).unwrap(), folder.path().join("a"));
        let changes: [fn(&Path) -> std::io::Result<()>; _] = [
            |file| fs::write(file, "new"),
            |file| {
                let modified = file.metadata()?.modified()?;
                fs::write(file, "new")?;
                fs::File::open(file)?.set_modified(modified)
            },
            |file| {
                fs::write(file.with_file_name("b"), "new")?;
                fs::rename(file.with_file_name("b"), file)
            },
            |file| fs::set_permissions(file, std::os::unix::fs::PermissionsExt::from_mode(0o600)),
            |file| fs::remove_file(file),
        ];
        for change in changes {
            fs::write(&file, "old").unwrap();
            assert_eq!(learn(&root, "a").await, "old");
            change(&file).unwrap();
            assert!(root.recall("a".as_ref()).is_none());
        }
    }

    #[tokio::test]
    async fn a_link_out_of_the_root_does_not_lead_to_a_remembered_file() {
        let (folder, outside) = (folder(), folder());
        let root = Root::open(folder.path()).unwrap();
        let (old, new) = (folder.path().join("d"), outside.path().join("d"));
        fs::create_dir(&old).unwrap();
        fs::write(old.join("a"), "old").unwrap();
        learn(&root, "d/a").await;
        fs::rename(&old, &new).unwrap();
        std::os::unix::fs::symlink(&new, &old).unwrap();
        assert!(root.recall("d/a".as_ref()).is_none());
    }

    #[tokio::test]
    async fn it_is_bounded_in_size_and_in_time() {
        let folder = folder();
        let root = Root::open(folder.path()).unwrap();
        let names = Vec::from_iter((0..200).map(|number| number.to_string()));
        for name in &names {
            fs::write(folder.path().join(name), [7; LONGEST_FILE as usize]).unwrap();
        }
        learn(&root, "199").await;
        for name in &names {
            root.find(name.as_ref()).await.unwrap();
        }
        let held = || RECENT.with_borrow(|recent| recent.files.len() * LONGEST_FILE as usize);
        assert!((1..=MAX_BYTES).contains(&held()));
        tokio::time::sleep(LIFETIME).await;
        assert!(root.recall("199".as_ref()).is_none());
        assert_eq!(held(), 0);
    }
}
