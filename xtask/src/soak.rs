//! `cargo xtask soak`: builds the server and the soak, and runs the soak as root.

use std::ffi::OsString;

use anyhow::Result;

use crate::{
    cargo,
    packages::{self, Purpose},
    replace_with, root,
};

const SOAK: &str = "quicpath-soak";

pub(crate) fn run(args: &[OsString]) -> Result<()> {
    packages::ensure(&[Purpose::Build, Purpose::Lab, Purpose::Test])?;
    let quick = std::env::var_os("QUICPATH_UNOPTIMISED").is_some();
    let folder = cargo::build(&[SOAK, "quicpath"], quick)?;
    replace_with(root::command(folder.join(SOAK)).args(args))
}
