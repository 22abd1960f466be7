//! `cargo xtask examples`: builds the programs of `userspace/examples`, and has outside clients try them.

use std::{ffi::OsString, path::Path, process::Command};

use anyhow::Result;

use crate::{
    cargo, complete, interop,
    packages::{self, Purpose},
};

pub(crate) fn run(args: &[OsString]) -> Result<()> {
    packages::ensure(&[Purpose::Build])?;
    complete(&mut build()?)?;
    let own = [
        "--client=aioquic,chromium,curl-ngtcp2".into(),
        "--examples".into(),
        cargo::outside_target()?.join("debug").into(),
    ];
    interop::run(&[&own, args].concat())
}

pub(crate) fn lint() -> Result<()> {
    complete(cargo::anywhere("fmt").arg("--check").current_dir(source()))?;
    // `cargo clippy` would compile every dependency again, for its metadata alone.
    complete(
        build()?
            .env("RUSTC_WORKSPACE_WRAPPER", "clippy-driver")
            .env("CLIPPY_ARGS", "--deny=warnings"),
    )
}

fn build() -> Result<Command> {
    let mut command = cargo::outside("build")?;
    command.arg("--locked").current_dir(source());
    Ok(command)
}

fn source() -> impl AsRef<Path> {
    Path::new(cargo::WORKSPACE).join("userspace/examples")
}
