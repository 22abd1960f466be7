//! Checks the files that a server opens later, as the user that it will be by then.

use std::{
    fs::{self, DirEntry},
    os::fd::OwnedFd,
    path::Path,
};

use anyhow::{Result, ensure};
use quicpath::Builder;
use rustix::{
    fd::AsFd,
    fs::{Access, AtFlags, CWD, Mode, OFlags, ResolveFlags, accessat, openat2},
    io::Errno,
};

use crate::serve_flags::Args;

/// A root with more entries passes if it can be entered.
const MOST_ENTRIES: usize = 1000;

pub(super) fn check(args: &Args, builder: &Builder) -> Result<()> {
    let root = args.root.as_deref().map(Root::open).transpose()?;
    builder.try_as_user(|| {
        root.as_ref().map_or(Ok(()), Root::check)?;
        if let Some(path) = &args.qlog {
            ensure!(
                !is_denied(CWD, path, Access::WRITE_OK | Access::EXEC_OK),
                "the serving user may not write to {path:?}; allow that, or give --qlog another folder"
            );
        }
        // These are open or read already, and a key that only root can read is a fair choice.
        let files = (args.cert.iter().chain(&args.key)).filter(|path| is_denied(CWD, path, Access::READ_OK));
        let root = (args.root.iter()).filter(|path| is_denied(CWD, path, Access::EXEC_OK));
        for path in files.chain(root) {
            tracing::warn!(
                "SIGHUP will not reload {path:?}; let the serving user read it, or take over instead"
            );
        }
        Ok(())
    })?
}

/// The server opens it before it changes its user, so the folders above it do not count.
struct Root<'a> {
    path: &'a Path,
    folder: OwnedFd,
    entries: Vec<DirEntry>,
}

impl<'a> Root<'a> {
    fn open(path: &'a Path) -> Result<Self> {
        let entries = fs::read_dir(path).into_iter().flatten().flatten();
        // A root with only these is as good as empty.
        let entries = entries.filter(|entry| {
            let name = entry.file_name();
            name != "lost+found" && !name.as_encoded_bytes().starts_with(b".")
        });
        Ok(Self {
            path,
            folder: rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?,
            entries: entries.take(MOST_ENTRIES).collect(),
        })
    }

    fn check(&self) -> Result<()> {
        let is_closed = |entry: &DirEntry| {
            let needed = match entry.file_type() {
                Ok(kind) if kind.is_file() => Access::READ_OK,
                Ok(kind) if kind.is_dir() => Access::EXEC_OK,
                _ => Access::EXISTS,
            };
            // Another file system may never answer, and must not hold up the start.
            let (name, here) = (entry.file_name(), ResolveFlags::NO_XDEV);
            let flags = OFlags::PATH | OFlags::CLOEXEC;
            let found = openat2(&self.folder, &name, flags, Mode::empty(), here);
            !matches!(found, Err(Errno::XDEV)) && is_denied(&self.folder, name.as_ref(), needed)
        };
        let has_only_closed =
            (1..MOST_ENTRIES).contains(&self.entries.len()) && self.entries.iter().all(is_closed);
        ensure!(
            !has_only_closed && !is_denied(&self.folder, ".".as_ref(), Access::EXEC_OK),
            "the serving user can read nothing in {:?}; let that user enter the folder and read its files",
            self.path
        );
        Ok(())
    }
}

/// Any other failure, such as a seccomp filter's, says nothing about the file.
fn is_denied(folder: impl AsFd, path: &Path, wanted: Access) -> bool {
    let verdict = accessat(folder, path, wanted, AtFlags::EACCESS);
    matches!(verdict, Err(Errno::ACCESS | Errno::ROFS))
}
