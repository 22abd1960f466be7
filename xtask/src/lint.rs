//! `cargo xtask lint`: the formatters and linters of Rust, C, shell, Python and Go.

use std::process::Command;

use anyhow::{Context, Result};

use crate::{
    cargo,
    command::{WORKSPACE, complete, shell},
    interop, layers,
    packages::{self, Purpose},
    peers,
};

const C_FILES: &str = "ebpf/bpf/* ebpf/examples/* bench/peers/s2n-quic/bpf/* bench/peers/*/*.[ch]";
const SCRIPTS: &str = "tests/interop/curl tests/lab/src/*.sh bench/peers/nginx/launch bench/peers/c/build xtask/src/vm/guest/*";

pub(crate) fn run(all: bool) -> Result<()> {
    packages::ensure(&[Purpose::Build, Purpose::Lint])?;
    complete(
        cargo::anywhere("fmt")
            .args(["--all", "--check"])
            .current_dir(WORKSPACE),
    )?;
    shell("tests/ports", "rustfmt --check --edition 2024 src/main.rs")?;
    shell("", &format!("clang-format --dry-run --Werror {C_FILES}"))?;
    shell("", &format!("for it in {SCRIPTS}; do sh -n $it; done"))?;
    layers::check()?;
    // The first also compiles the C, which always has -Wall -Wextra -Werror.
    for flags in [
        "--all-targets",
        "--manifest-path userspace/quicpath/Cargo.toml --no-default-features",
        "--package quicpath-fuzz --no-default-features",
        "--package quicpath-examples --package quinn-client",
    ] {
        let mut clippy = cargo::command("clippy");
        complete(
            clippy
                .args(flags.split(' '))
                .args(["--", "--deny", "warnings"]),
        )?;
    }
    let mut doc = cargo::command("doc");
    complete(doc.arg("--no-deps").env("RUSTDOCFLAGS", "--deny warnings"))?;
    python()?;
    if all { other_stacks() } else { Ok(()) }
}

fn python() -> Result<()> {
    let python = interop::python_with("requirements.txt", "aioquic")?;
    let linters = interop::python_with("linters.txt", "linters")?;
    let cache = cargo::target_folder()?.join("interop/mypy-cache");
    for words in [
        "ruff format --no-cache --diff",
        "ruff check --no-cache",
        "mypy --strict .",
    ] {
        let mut linter = Command::new(&linters);
        linter.arg("-m").args(words.split(' '));
        if words.starts_with("mypy") {
            linter.arg("--python-executable").arg(&python);
            linter.arg("--cache-dir").arg(&cache);
        }
        complete(linter.current_dir(interop::source("aioquic"))).context(words)?;
    }
    Ok(())
}

fn other_stacks() -> Result<()> {
    packages::ensure(&[Purpose::Msquic])?;
    let mut build = peers::cargo_build(true, &cargo::target_folder()?.join("peers"));
    // `cargo clippy` would compile every dependency again, for its metadata alone.
    build.env("RUSTC_WORKSPACE_WRAPPER", "clippy-driver");
    complete(build.env("CLIPPY_ARGS", "--deny=warnings"))?;
    peers::lint_go(&interop::source("quic-go"))?;
    peers::lint_go(&peers::source("quic-go"))
}
