//! Finds what a start would refuse, in the start's own words, and changes nothing.
//!
//! A start may run these checks too, so none may refuse what could work. What a running server
//! holds is no mistake, because a takeover gets it.

use std::{io, net::SocketAddr, path::Path};

use rustix::{
    fs::{Access, AtFlags, CWD, accessat},
    io::Errno,
};

use super::{backend::Backend, builder::Builder, config::Config, observer::Observer};
use crate::{
    bpf::steering::{check_slot, require_bpf},
    error::Error,
    host::{link::Link, nic::Nic, privilege},
    io::{
        udp::{
            bind::check_listener,
            uring::probe::{UringFeatures, UringOptions},
        },
        xsk::{
            interface::check_kind,
            modes::{Modes, ZeroCopy, offers_zero_copy},
        },
    },
    lane::pcapng::{own_capture_path, unwritable_capture},
    packet::listener::Listener,
    takeover::{key_file, names::server_seems_to_run},
};

impl Builder {
    /// Looks for what [`Self::bind`] would refuse: in the settings, the files that they name, the
    /// addresses, the privileges and the interface. It changes nothing, and passes beside a
    /// running server, so it does not tell whether a port or the XDP hook is free.
    pub fn check(&self) -> Result<(), Error> {
        check(&Config::new(self.clone())?)
    }

    /// Runs `trial` as the user of [`Self::run_as`], if there is one, on a thread that alone has
    /// become that user. It is for checking the files that the program will need once it serves.
    pub fn try_as_user<T: Send>(&self, trial: impl FnOnce() -> T + Send) -> Result<T, Error> {
        match &self.user {
            Some(user) => user.try_as(trial),
            None => Ok(trial()),
        }
    }
}

fn check(config: &Config) -> Result<(), Error> {
    let nics = config.nics()?;
    if let Some(path) = &config.identity.key_file
        && key_file::read(path)?.is_none()
    {
        check_writable(path).map_err(|cause| key_file::unwritable(path, &cause))?;
    }
    check_addresses(config)?;
    for link in nics.iter().filter(|_| config.backend == Backend::Xdp) {
        check_xdp(link, config.zero_copy)?;
        if let Some(slot) = &config.slot {
            check_slot(slot, &link.name)?;
        }
    }
    match &config.user {
        Some(user) => user.try_as(|| check_as_serving_user(config))?,
        None => check_as_serving_user(config),
    }
}

fn has_predecessor(config: &Config) -> bool {
    (config.addresses.first().copied()).is_some_and(server_seems_to_run)
}

fn check_addresses(config: &Config) -> Result<(), Error> {
    let addresses = &config.addresses;
    check_overlap(addresses)?;
    if let Some(observation) = config.observation {
        Observer::check(observation, has_predecessor(config))?;
    }
    if !has_predecessor(config) {
        for &address in addresses {
            check_listener(Listener::new(address, addresses))?;
        }
    }
    (config.client_ip).map_or(Ok(()), |ip| check_listener(Listener::client(ip, 0)))
}

/// The kernel would say that the second is in use. IPv6 leaves IPv4 to a listener of its own.
pub(super) fn check_overlap(addresses: &[SocketAddr]) -> Result<(), Error> {
    for (position, first) in addresses.iter().enumerate() {
        let overlaps = |second: &&SocketAddr| {
            let has_wildcard = first.ip().is_unspecified() || second.ip().is_unspecified();
            (first.port(), first.is_ipv4()) == (second.port(), second.is_ipv4())
                && first.port() != 0
                && (has_wildcard || first == *second)
        };
        if let Some(second) = addresses[position + 1..].iter().find(overlaps) {
            return Err(Error::InvalidSettings(format!(
                "the addresses {first} and {second} overlap; listen on only one of them"
            )));
        }
    }
    Ok(())
}

fn check_xdp(link: &Link, zero_copy: ZeroCopy) -> Result<(), Error> {
    let nic = Nic::named(&link.name);
    require_bpf(privilege::FOR_XDP, "AF_XDP")?;
    privilege::require_xdp_socket()?;
    check_kind(link, &nic)?;
    let modes = Modes::of(zero_copy, link, &nic)?;
    if zero_copy == ZeroCopy::On {
        modes.require_zero_copy(link, &nic)?;
    }
    if zero_copy == ZeroCopy::On && offers_zero_copy(link) == Some(false) {
        return Err(nic.lacks_zero_copy());
    }
    Ok(())
}

/// What a start does after it has dropped its privileges.
fn check_as_serving_user(config: &Config) -> Result<(), Error> {
    if config.backend == Backend::Uring {
        // Not SQPOLL, whose thread would outlast this call.
        UringFeatures::probe(
            UringOptions {
                sqpoll: false,
                ..config.uring
            },
            &Default::default(),
        )?;
    }
    if let Some(path) = &config.capture {
        let path = own_capture_path(path, has_predecessor(config));
        check_writable(&path).map_err(|cause| unwritable_capture(&path, &cause))?;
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
