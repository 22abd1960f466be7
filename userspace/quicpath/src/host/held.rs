//! Where `quicpath hold` keeps the BPF link of a NIC, and how a server gets the use of it.
//!
//! The link is pinned in a BPF file system of our own, because only root may enter the usual one.
//! Whoever can open a link can swap or detach its program, so only root and one chosen user can.
//! Beside the pin is an empty folder, which each server that uses the link keeps locked. The kernel
//! unlocks it when they have ended, however that happens.

use std::{
    fs::{self, DirBuilder, File, Permissions},
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, chown},
    },
    path::{Path, PathBuf},
};

use nix::mount::{MsFlags, mount};
use rustix::{
    fs::{FlockOperation, StatFs, flock, fstatfs, statfs},
    net::AddressFamily,
};

use super::{
    link::Link,
    sys::{self, libbpf},
};
use crate::error::{During, Error};

const FOLDER: &str = "/run/quicpath-held";

/// The pinned link of a NIC, open.
pub(crate) struct Held {
    pub(crate) bpf_link: OwnedFd,
    lock: File,
}

impl Held {
    /// `None` if the NIC is not held. It fails if it is held for another user.
    pub(crate) fn open(link: &Link) -> Result<Option<Self>, Error> {
        let open = || {
            let pin = pin_of(link)?;
            let (bpf_link, lock) = (libbpf::open_pin(&pin)?, File::open(lock_of(&pin))?);
            // The device may have gone, or moved to another namespace, and another may have its index.
            let now = Link::with_index(link.index).and_then(|it| Some((it.index, it.xdp_program?)));
            let is_attached = now == Some(libbpf::read_link(bpf_link.as_fd())?);
            io::Result::Ok(is_attached.then_some(Self { bpf_link, lock }))
        };
        if link.xdp_program.is_none() || !statfs(FOLDER).is_ok_and(is_bpf) {
            return Ok(None);
        }
        let name = &link.name;
        match open() {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(cause) if cause.raw_os_error() == Some(libc::EACCES) => Err(Error::unavailable(
                format!("{name} is held for another user"),
                format!(
                    "as root, run `quicpath hold --iface {name} --user {}`",
                    rustix::process::geteuid().as_raw()
                ),
            )),
            opened => opened.during("open the BPF link of a held NIC"),
        }
    }

    /// Succeeds if no server uses the link. From then on this one does, until `self` is dropped.
    pub(crate) fn claim(&self) -> bool {
        // Linux changes the kind of a lock in one step.
        flock(&self.lock, FlockOperation::NonBlockingLockExclusive).is_ok() && self.join()
    }

    /// Uses the link beside the server that has handed it over.
    pub(crate) fn join(&self) -> bool {
        flock(&self.lock, FlockOperation::NonBlockingLockShared).is_ok()
    }
}

/// Makes the file system if it is missing, and clears it of links whose devices have gone.
pub(crate) fn prepare() -> Result<(), Error> {
    mount_once()?;
    let entries = fs::read_dir(FOLDER).during("list the held NICs")?.flatten();
    // Some kernels pin links of their own in each new file system.
    for pin in entries.filter(|entry| lock_of(&entry.path()).exists()) {
        let bpf_link = libbpf::open_pin(&pin.path());
        if let Ok((0, _)) = bpf_link.and_then(|it| libbpf::read_link(it.as_fd())) {
            remove(&pin.path()).during("remove the pin of a NIC that has gone")?;
        }
    }
    Ok(())
}

fn is_bpf(file_system: StatFs) -> bool {
    file_system.f_type as u32 == libc::BPF_FS_MAGIC as u32
}

fn mount_once() -> Result<(), Error> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(FOLDER);
    let folder = (made.and_then(|()| File::open(FOLDER))).during("make a folder in /run")?;
    // Two units may start at once. Only root can open the folder under the mount, and so lock it.
    if fstatfs(&folder).is_ok_and(is_bpf) {
        return Ok(());
    }
    folder.lock().during("lock a folder in /run")?;
    if statfs(FOLDER).is_ok_and(is_bpf) {
        return Ok(());
    }
    if !mounts_outlive_process() {
        return Err(Error::unavailable(
            format!("a mount on {FOLDER} would end with this command, whose mounts are its own"),
            "put `nsenter --target 1 --mount` before it",
        ));
    }
    let (bpf, flags) = (Some("bpf"), MsFlags::MS_NOSUID | MsFlags::MS_NODEV);
    (mount(bpf, FOLDER, bpf, flags, Some("mode=755")).map_err(io::Error::from))
        .during("mount a BPF file system")
}

fn mounts_outlive_process() -> bool {
    let namespace =
        |process: u32| Some(fs::metadata(format!("/proc/{process}/ns/mnt")).ok()?.ino());
    let (this, entries) = (std::process::id(), fs::read_dir("/proc"));
    (entries.into_iter().flatten().flatten())
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .any(|process| process != this && namespace(process) == namespace(this))
}

/// Keeps the link attached when its last descriptor is closed.
pub(crate) fn pin(link: &Link, bpf_link: &OwnedFd) -> Result<(), Error> {
    let pinned = pin_of(link).and_then(|pin| {
        remove(&pin)?;
        (DirBuilder::new().recursive(true).mode(0o500)).create(lock_of(&pin))?;
        libbpf::pin(bpf_link.as_fd(), &pin)
    });
    pinned.during("pin a BPF link")
}

/// The user cannot remove or replace either, since the folder above them is root's.
pub(crate) fn give(link: &Link, user: u32) -> Result<(), Error> {
    let given = pin_of(link).and_then(|pin| {
        for (path, mode) in [(lock_of(&pin), 0o500), (pin, 0o600)] {
            chown(&path, Some(user), None)?;
            // An earlier user may have opened it to others.
            fs::set_permissions(path, Permissions::from_mode(mode))?;
        }
        Ok(())
    });
    given.during("give a held NIC to its user")
}

/// A server that uses the link keeps it attached until that server ends.
pub(crate) fn unpin(link: &Link) -> Result<(), Error> {
    (pin_of(link).and_then(|pin| remove(&pin))).during("remove the pin of a held NIC")
}

fn remove(pin: &Path) -> io::Result<()> {
    match fs::remove_file(pin).and_then(|()| fs::remove_dir_all(lock_of(pin))) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

/// No two network namespaces have the same cookie, not even one after the other.
fn pin_of(link: &Link) -> io::Result<PathBuf> {
    let namespace = sys::namespace_of(sys::udp_socket(AddressFamily::UNIX)?)?;
    Ok(format!("{FOLDER}/net{namespace}_if{}", link.index).into())
}

fn lock_of(pin: &Path) -> PathBuf {
    format!("{}_lock", pin.display()).into()
}
