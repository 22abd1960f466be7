//! Compiles the XDP program, and finds out which version of s2n-quic is built.

use std::{env, error::Error, fs, path::Path, process::Command};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() {
    println!("cargo:rerun-if-changed=bpf");
    println!("cargo:rerun-if-changed=../../../Cargo.lock");
    println!("cargo:rerun-if-env-changed=CLANG");
    if let Err(error) = compile_program().and_then(|()| export_version()) {
        println!("cargo::error={error}");
    }
}

fn compile_program() -> Result<()> {
    let clang = env::var("CLANG").unwrap_or_else(|_| "clang".into());
    let arch = env::var("CARGO_CFG_TARGET_ARCH")?;
    let status = Command::new(&clang)
        .args(["-target", "bpf", "-O2", "-g", "-Wall", "-Wextra", "-Werror"])
        // Debian keeps <asm/types.h> here, where clang does not look for a BPF target.
        .arg(format!("-idirafter/usr/include/{arch}-linux-gnu"))
        .args(["-c", "bpf/redirect.bpf.c", "-o"])
        .arg(Path::new(&env::var("OUT_DIR")?).join("redirect.bpf.o"))
        .status()
        .map_err(|error| format!("cannot run {clang}: {error}; install clang or set CLANG"))?;
    if !status.success() {
        return Err(format!("{clang} could not compile the XDP program").into());
    }
    Ok(())
}

/// The crate has no constant for it.
fn export_version() -> Result<()> {
    let lock = fs::read_to_string("../../../Cargo.lock")?;
    let (version, _) = (lock.split_once("name = \"s2n-quic\"\nversion = \""))
        .and_then(|(_, rest)| rest.split_once('"'))
        .ok_or("Cargo.lock does not name s2n-quic")?;
    println!("cargo:rustc-env=S2N_QUIC_VERSION={version}");
    Ok(())
}
