//! Opens files below the root. The kernel itself refuses every way out, symbolic links included.

use std::{
    cell::RefCell,
    collections::HashMap,
    fs::File,
    io,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use bytes::Bytes;
use rustix::{
    fs::{FsWord, Mode, OFlags, ResolveFlags, fstatfs, openat2},
    io::Errno,
};
use tokio::time::timeout;

use super::{
    body::{Body, Disk, on_thread},
    version::{Stamp, Version},
};
use crate::lock;

/// ext4, XFS, Btrfs, F2FS and tmpfs, which open a file whose name is cached without any I/O.
const LOCAL_FILE_SYSTEMS: [u32; 5] = [0xef53, 0x5846_5342, 0x9123_683e, 0xf2f5_2010, 0x0102_1994];

const CONFINED: ResolveFlags = ResolveFlags::BENEATH.union(ResolveFlags::NO_MAGICLINKS);
/// CACHED makes the kernel give up where it would wait, and NO_XDEV at another mount.
const AT_ONCE: ResolveFlags = ResolveFlags::CACHED.union(ResolveFlags::NO_XDEV);

const REOPEN_INTERVAL: Duration = Duration::from_secs(1);
/// After this, the request that came upon the look-up is served from the old folder.
const REOPEN_PATIENCE: Duration = Duration::from_secs(1);

#[expect(clippy::large_enum_variant, reason = "nearly every entry is a file")]
pub(super) enum Entry {
    File(Body, Option<Version>),
    Folder,
    /// Outside the root, or on a mount that was not to be entered.
    Elsewhere,
    Nothing,
}

/// The folder that a path leads to, which changes when a deployment replaces it or turns a link.
pub(super) struct RootPath {
    path: PathBuf,
    /// With when to look the path up again, unless that is being done.
    open: Mutex<(Arc<Root>, Option<Instant>)>,
}

impl RootPath {
    pub(super) fn open(path: &Path) -> Result<Arc<Self>> {
        let due = Instant::now() + REOPEN_INTERVAL;
        Ok(Arc::new(Self {
            open: Mutex::new((Root::open(path)?.into(), Some(due))),
            path: path.into(),
        }))
    }

    /// After an error the old folder stays in service.
    pub(super) fn reopen(&self) -> Result<()> {
        let reopened = Root::open(&self.path);
        let mut open = lock(&self.open);
        open.1 = Some(Instant::now() + REOPEN_INTERVAL);
        let _old = std::mem::replace(&mut open.0, reopened?.into());
        // Closing the old one may wait for its disk.
        drop(open);
        Ok(())
    }

    pub(super) async fn current(self: &Arc<Self>) -> Arc<Root> {
        {
            let (root, due) = &mut *lock(&self.open);
            if due.take_if(|due| *due <= Instant::now()).is_none() {
                return root.clone();
            }
        }
        let this = self.clone();
        let reopen = move || {
            if let Err(error) = this.reopen() {
                tracing::debug!("the root stays as it was: {error}");
            }
        };
        match on_thread(reopen) {
            Ok(reopening) => drop(timeout(REOPEN_PATIENCE, reopening).await),
            Err(_no_thread) => lock(&self.open).1 = Some(Instant::now() + REOPEN_INTERVAL),
        }
        lock(&self.open).0.clone()
    }
}

pub(super) struct Root {
    folder: Arc<OwnedFd>,
    is_local: bool,
}

impl Root {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let folder = rustix::fs::open(path, flags, Mode::empty())
            .and_then(|folder| openat2(folder, ".", flags, Mode::empty(), ResolveFlags::BENEATH))
            .map_err(|errno| match errno {
                Errno::NOSYS | Errno::PERM => {
                    anyhow!("cannot confine requests to {path:?}: {errno}; allow the openat2 system call")
                }
                _ => anyhow!("cannot serve {path:?}: {errno}; give --root a folder that this user can read"),
            })?;
        let kind = fstatfs(&folder)?.f_type;
        Ok(Self {
            folder: Arc::new(folder),
            is_local: LOCAL_FILE_SYSTEMS
                .iter()
                .any(|&local| local as FsWord == kind),
        })
    }

    /// A small file that [`Self::find`] has just found, if it is unchanged.
    pub(super) fn recall(&self, path: &Path) -> Option<Entry> {
        if !self.is_local {
            return None;
        }
        let (contents, version) = RECENT.with_borrow_mut(|recent| recent.get(path))?;
        let (flags, resolve) = (OFlags::PATH | OFlags::CLOEXEC, CONFINED | AT_ONCE);
        let found = openat2(&*self.folder, path, flags, Mode::empty(), resolve).ok()?;
        let is_unchanged = Stamp::of(&File::from(found).metadata().ok()?) == version.stamp;
        is_unchanged.then_some(Entry::File(Body::Bytes(contents), Some(version)))
    }

    pub(super) async fn find(&self, path: &Path) -> io::Result<Entry> {
        if self.is_local {
            let opened = match open_below(&self.folder, path, AT_ONCE) {
                Err(Errno::AGAIN | Errno::INVAL) => {
                    self.find_on(Disk::Local, path, ResolveFlags::NO_XDEV).await
                }
                opened => classify(opened, Disk::Local),
            };
            match opened? {
                Entry::Elsewhere => {}
                entry => return Ok(read_if_small(with_version(entry).await?, path).await),
            }
        }
        let entry = self.find_on(Disk::Other, path, ResolveFlags::empty());
        with_version(entry.await?).await
    }

    async fn find_on(&self, disk: Disk, path: &Path, resolve: ResolveFlags) -> io::Result<Entry> {
        let (folder, path) = (self.folder.clone(), PathBuf::from(path));
        disk.wait_for(move || classify(open_below(&folder, &path, resolve), disk))
            .await
    }
}

async fn with_version(mut entry: Entry) -> io::Result<Entry> {
    if let Entry::File(body, version) = &mut entry {
        *version = body.come_to_rest().await?.and_then(Version::of);
    }
    Ok(entry)
}

async fn read_if_small(mut entry: Entry, path: &Path) -> Entry {
    if let Entry::File(body, Some(version)) = &mut entry
        && body.len() <= Recent::LONGEST_FILE
        && let Ok(contents) = body.peek(Recent::LONGEST_FILE).await
    {
        RECENT.with_borrow_mut(|recent| recent.remember(path, &contents, version));
        return Entry::File(Body::Bytes(contents), Some(version.clone()));
    }
    entry
}

fn open_below(folder: &OwnedFd, path: &Path, resolve: ResolveFlags) -> Result<OwnedFd, Errno> {
    // Without NONBLOCK, opening a FIFO would wait for a writer.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    openat2(folder, path, flags, Mode::empty(), resolve | CONFINED)
}

fn classify(opened: Result<OwnedFd, Errno>, disk: Disk) -> io::Result<Entry> {
    use Errno as E;
    let file = match opened {
        Err(E::NOENT | E::NOTDIR | E::LOOP | E::NAMETOOLONG | E::NXIO) => {
            return Ok(Entry::Nothing);
        }
        Err(E::XDEV) => return Ok(Entry::Elsewhere),
        opened => File::from(opened?),
    };
    Ok(match file.metadata()? {
        found if found.is_file() => Entry::File(Body::file(file, Stamp::of(&found), disk), None),
        found if found.is_dir() => Entry::Folder,
        _ => Entry::Nothing,
    })
}

/// The small files that this thread has read in the last second.
///
/// Each use still asks the kernel whether the path leads to the same, unchanged file. That costs
/// less than opening and reading it. The second bounds what its time of change cannot show: writes
/// through `mmap`.
///
/// The gain is at most 1.30× the requests a second, for 9 bytes on 64 connections. That is with a
/// plain `stat` as the check, which is cheaper than ours but could leave the root.
#[derive(Default)]
struct Recent {
    files: HashMap<PathBuf, (Bytes, Version)>,
    bytes: usize,
    expiry: Option<Instant>,
}

thread_local!(static RECENT: RefCell<Recent> = RefCell::default());

impl Recent {
    /// A response keeps the whole file alive, and every request has paid for this much.
    const LONGEST_FILE: u64 = 16 << 10;
    const LIFETIME: Duration = Duration::from_secs(1);
    const MAX_BYTES: usize = 1 << 20;
    /// For the table's slot and the entity tag.
    const BYTES_PER_ENTRY: usize = 512;

    fn get(&mut self, path: &Path) -> Option<(Bytes, Version)> {
        if self.expiry.is_some_and(|expiry| expiry <= Instant::now()) {
            *self = Self::default();
        }
        self.files.get(path).cloned()
    }

    fn remember(&mut self, path: &Path, contents: &Bytes, version: &Version) {
        let bytes = self.bytes + contents.len() + path.as_os_str().len() + Self::BYTES_PER_ENTRY;
        if bytes <= Self::MAX_BYTES {
            self.bytes = bytes;
            (self.expiry).get_or_insert_with(|| Instant::now() + Self::LIFETIME);
            (self.files).insert(path.into(), (contents.clone(), version.clone()));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const LONGEST_FILE: u64 = Recent::LONGEST_FILE;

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
        assert!((1..=Recent::MAX_BYTES).contains(&held()));
        tokio::time::sleep(Recent::LIFETIME).await;
        assert!(root.recall("199".as_ref()).is_none());
        assert_eq!(held(), 0);
    }
}
