//! `cargo xtask interop`: installs the other stacks, and runs the matrix.

use std::{
    env,
    ffi::OsString,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};

use crate::{
    cargo, complete, debian,
    packages::{self, Purpose},
    peers, replace_with, root,
};

pub(crate) fn run(args: &[OsString]) -> Result<()> {
    packages::ensure(&[Purpose::Build])?;
    let quick = env::var_os("QUICPATH_UNOPTIMISED").is_some();
    let programs = cargo::build(&["quicpath-interop", "quicpath"], quick)?;
    let matrix = programs.join("quicpath-interop");
    if args.iter().any(|arg| arg == "--help" || arg == "-h") {
        return replace_with(Command::new(matrix).args(args));
    }

    let needs = (Command::new(&matrix).arg("--needs").args(args))
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(needs.status.success(), "the matrix did not start");
    let stacks = stacks_folder()?;
    install(
        &Vec::from_iter(str::from_utf8(&needs.stdout)?.lines()),
        quick,
        &stacks,
    )?;
    replace_with(
        root::command(matrix)
            .arg("--quicpath")
            .arg(programs.join("quicpath"))
            .arg("--stacks")
            .arg(stacks)
            .args(args),
    )
}

/// Checks the drivers for quinn, quic-go and aioquic, and the shell scripts.
pub(crate) fn lint() -> Result<()> {
    let stacks = stacks_folder()?;
    complete((cargo::anywhere("fmt").arg("--check")).current_dir(source("quinn")))?;
    // `cargo clippy` would compile every dependency again, for its metadata alone.
    complete(
        cargo_build_quinn(&stacks)
            .env("RUSTC_WORKSPACE_WRAPPER", "clippy-driver")
            .env("CLIPPY_ARGS", "--deny=warnings"),
    )?;
    peers::lint_go(&source("quic-go"))?;
    for script in ["curl", "src/certificates.sh"] {
        complete(Command::new("sh").arg("-n").arg(source(script)))?;
    }

    let python = python_with("requirements.txt", &stacks.join("aioquic"))?;
    let linters = python_with("linters.txt", &stacks.join("linters"))?;
    let linter = |args: &[&str]| {
        let mut command = Command::new(&linters);
        command.arg("-m").args(args).current_dir(source("aioquic"));
        command
    };
    complete(&mut linter(&["ruff", "format", "--no-cache", "--diff"])).context("run ruff")?;
    complete(&mut linter(&["ruff", "check", "--no-cache"])).context("run ruff")?;
    complete(
        linter(&["mypy", "--strict", ".", "--python-executable"])
            .arg(python)
            .env("MYPY_CACHE_DIR", stacks.join("mypy-cache")),
    )
    .context("run mypy")
}

fn install(clients: &[&str], quick: bool, stacks: &Path) -> Result<()> {
    let mut purposes = vec![Purpose::Lab, Purpose::Interop];
    purposes.extend(clients.contains(&"chromium").then_some(Purpose::Chromium));
    packages::ensure(&purposes)?;
    for &client in clients {
        match client {
            "ngtcp2" | "chromium" => Ok(()),
            // Debian 13's is the first with HTTP/3, and Debian 14's the first on ngtcp2.
            "curl" => unpack_curl("trixie", &stacks.join(client)),
            "curl-ngtcp2" => unpack_curl("forky", &stacks.join(client)),
            "quinn" => build_quinn(stacks),
            "quic-go" => peers::build_go(&source("quic-go"), quick, &stacks.join("quic-go")),
            "aioquic" => install_aioquic(stacks),
            _ => bail!("there is no client {client}"),
        }
        .with_context(|| format!("cannot install {client}"))?;
    }
    Ok(())
}

fn source(name: &str) -> PathBuf {
    Path::new(cargo::WORKSPACE).join("tests/interop").join(name)
}

fn stacks_folder() -> Result<PathBuf> {
    peers::prepare(&cargo::target_folder()?.join("interop"))
}

fn unpack_curl(suite: &str, program: &Path) -> Result<()> {
    let mut packages = program.as_os_str().to_owned();
    packages.push("-packages");
    debian::unpack(suite, &["curl"], true, packages.as_ref())?;
    peers::replace(&source("curl"), program)
}

/// It moves little data, so it is never optimised.
fn build_quinn(stacks: &Path) -> Result<()> {
    complete(&mut cargo_build_quinn(stacks))?;
    let program = stacks.join("quinn-build/debug/quinn-client");
    peers::replace(&program, &stacks.join("quinn"))
}

fn cargo_build_quinn(stacks: &Path) -> Command {
    let mut command = cargo::command("build");
    (command.current_dir(source("quinn")).arg("--target-dir")).arg(stacks.join("quinn-build"));
    command
}

fn install_aioquic(stacks: &Path) -> Result<()> {
    let python = python_with("requirements.txt", &stacks.join("aioquic"))?;
    // This compiles just the modules in use, and as the user, who can then remove them.
    complete(Command::new(python).args(["-E", "-c", "import aioquic.h3.connection"]))
}

/// Makes `folder` a virtual environment with the packages of a list, and returns its Python.
fn python_with(list: &str, folder: &Path) -> Result<PathBuf> {
    packages::ensure(&[Purpose::Python])?;
    let list = source("aioquic").join(list);
    // The linters may run beside the matrix.
    let lock = File::open(&list)?;
    lock.lock()?;
    let (python, stamp) = (folder.join("bin/python"), folder.join("installed.txt"));
    if !python.exists() || fs::read(&stamp).ok() != Some(fs::read(&list)?) {
        // Giving it a pip of its own would take longer than all the rest.
        let venv = ["-m", "venv", "--clear", "--without-pip"];
        complete(Command::new("python3").args(venv).arg(folder))?;
        complete(
            Command::new("python3")
                .args(["-m", "pip", "--python"])
                .arg(&python)
                .args(["install", "--quiet", "--no-compile", "--requirement"])
                .arg(&list)
                .stdout(io::stderr()),
        )?;
        fs::copy(list, stamp)?;
    }
    Ok(python)
}
