//! Opens files below the root. The kernel itself refuses every way out, symbolic links included.

use std::{
    fs::File,
    io,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use rustix::{
    fs::{FsWord, Mode, OFlags, ResolveFlags, fstatfs, openat2},
    io::Errno,
};
use tokio::time::timeout;

use super::{
    body::Body,
    conditions::Version,
    disk::{Disk, on_thread},
    recent,
    stamp::Stamp,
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
        let look_up = || {
            let flags = OFlags::PATH | OFlags::CLOEXEC;
            let found = openat2(
                &*self.folder,
                path,
                flags,
                Mode::empty(),
                CONFINED | AT_ONCE,
            );
            File::from(found.ok()?).metadata().ok()
        };
        let (contents, version) = self.is_local.then(|| recent::recall(path, look_up))??;
        Some(Entry::File(Body::Bytes(contents), Some(version)))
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
        && body.len() <= recent::LONGEST_FILE
        && let Ok(contents) = body.peek(recent::LONGEST_FILE).await
    {
        recent::remember(path, &contents, version);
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
