//! Gives a program other facts about a NIC than the true ones, from outside.

use std::{
    fs::File,
    io::Write,
    os::fd::AsRawFd,
    process::{self, Command},
    sync::LazyLock,
};

use quicpath_lab::Lab;
use rustix::fs::{MemfdFlags, memfd_create};

use super::built;

/// In memory, so that nothing is left to clean up.
static LIBRARY: LazyLock<File> = LazyLock::new(|| {
    let mut file = File::from(memfd_create("posing", MemfdFlags::CLOEXEC).unwrap());
    let code = include_bytes!(concat!(env!("OUT_DIR"), "/posing.so"));
    file.write_all(code).unwrap();
    file
});

/// `quicpath`, made to take the NIC for one of another driver. See `posing.c`.
pub(crate) fn posing_as(lab: &Lab, driver: &str) -> Command {
    let library = format!("/proc/{}/fd/{}", process::id(), LIBRARY.as_raw_fd());
    let mut command = lab.server.command(built("quicpath"));
    command
        .env("LD_PRELOAD", library)
        .env("POSED_DRIVER", driver);
    command
}
