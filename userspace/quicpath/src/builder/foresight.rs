//! Finds what a start would refuse, in the start's own words, and changes nothing.
//!
//! A start may run these checks too, so none may refuse what could work. What a running server
//! holds is no mistake, because a takeover gets it.

use std::{io, path::Path};

use rustix::{
    fs::{Access, AtFlags, CWD, accessat},
    io::Errno,
};

use crate::{
    Backend, Builder, Error, ZeroCopy, capture, fast_path,
    kernel::{Features, Listener},
    keys,
    nic::{self, Nic},
    privilege,
    route::Link,
    sources::Rules,
    succession,
};

pub(super) fn check(settings: &Builder) -> Result<(), Error> {
    Rules::new(&settings.allow, &settings.deny)?;
    let link = settings
        .interface
        .as_deref()
        .map(Link::carrier)
        .transpose()?;
    if let Some(path) = &settings.key_file
        && keys::file::read(path)?.is_none()
    {
        check_writable(path).map_err(|cause| keys::unwritable(path, &cause))?;
    }
    check_addresses(settings)?;
    if let (Backend::Xdp, Some(link)) = (settings.backend, &link) {
        check_xdp(link, settings.zero_copy)?;
    }
    match &settings.user {
        Some(user) => user.rehearse(|| check_as_serving_user(settings)),
        None => check_as_serving_user(settings),
    }
}

fn has_predecessor(settings: &Builder) -> bool {
    (settings.addresses.first().copied()).is_some_and(succession::server_runs)
}

fn check_addresses(settings: &Builder) -> Result<(), Error> {
    let addresses = &settings.addresses;
    if !has_predecessor(settings) {
        for &address in addresses {
            Listener::new(address, addresses).check()?;
        }
    }
    (settings.client_ip).map_or(Ok(()), |ip| Listener::client(ip, 0).check())
}

fn check_xdp(link: &Link, zero_copy: ZeroCopy) -> Result<(), Error> {
    let nic = Nic::named(&link.name);
    privilege::require(privilege::FOR_XDP, "AF_XDP")?;
    fast_path::check_kind(link, &nic)?;
    fast_path::Modes::of(zero_copy, link, &nic)?;
    if zero_copy == ZeroCopy::On && nic::offers_zero_copy(link) == Some(false) {
        return Err(nic.lacks_zero_copy());
    }
    Ok(())
}

/// What a start does after it has dropped its privileges.
fn check_as_serving_user(settings: &Builder) -> Result<(), Error> {
    if settings.backend == Backend::Uring {
        // Not SQPOLL, whose thread would outlast this call.
        Features::probe(false, settings.uring_zero_copy, &mut Vec::new())?;
    }
    if let Some(path) = &settings.capture {
        let path = capture::own_path(path, has_predecessor(settings));
        check_writable(&path).map_err(|cause| capture::unwritable(&path, &cause))?;
    }
    Ok(())
}

/// Whether the file could be written, or made if it is missing.
fn check_writable(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        return Err(Errno::ISDIR.into());
    }
    let access = |path: &Path, wanted| accessat(CWD, path, wanted, AtFlags::EACCESS);
    let verdict = match (
        access(path, Access::WRITE_OK),
        std::path::absolute(path)?.parent(),
    ) {
        // A link may lead to any folder.
        (Err(Errno::NOENT), _) if path.is_symlink() => Ok(()),
        (Err(Errno::NOENT), Some(folder)) => access(folder, Access::WRITE_OK | Access::EXEC_OK),
        (verdict, _) => verdict,
    };
    match verdict {
        // A seccomp filter may deny the question itself.
        Err(Errno::PERM | Errno::NOSYS) => Ok(()),
        verdict => Ok(verdict?),
    }
}
