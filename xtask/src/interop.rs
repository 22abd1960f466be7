//! `cargo xtask interop` and `examples`: installs the other stacks, and runs them against the
//! server or the example programs.

use std::{
    ffi::OsString,
    fs, io,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};

use crate::{
    cargo,
    command::{complete, replace_with},
    debian,
    packages::{self, Purpose},
    peers, root,
};

const EXAMPLES: &str = "quicpath-examples";
const QUINN_CLIENT: &str = "quinn-client";

pub(crate) fn run_examples(args: &[OsString]) -> Result<()> {
    packages::ensure(&[Purpose::Build])?;
    complete(&mut cargo::build_alone(EXAMPLES)?)?;
    let own = [
        "--client=aioquic,chromium,curl-ngtcp2".into(),
        "--examples".into(),
        cargo::outside_target()?.join("debug").into(),
    ];
    run(&[&own, args].concat())
}

pub(crate) fn run(args: &[OsString]) -> Result<()> {
    packages::ensure(&[Purpose::Build])?;
    let quick = cargo::is_quick();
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
            "aioquic" => install_aioquic(),
            _ => bail!("there is no client {client}"),
        }
        .with_context(|| format!("cannot install {client}"))?;
    }
    Ok(())
}

pub(crate) fn source(name: &str) -> PathBuf {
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
    complete(&mut cargo::build_alone(QUINN_CLIENT)?)?;
    let program = cargo::outside_target()?.join("debug").join(QUINN_CLIENT);
    peers::replace(&program, &stacks.join("quinn"))
}

fn install_aioquic() -> Result<()> {
    let python = python_with("requirements.txt", "aioquic")?;
    // This compiles just the modules in use, and as the user, who can then remove them.
    complete(Command::new(python).args(["-E", "-c", "import aioquic.h3.connection"]))
}

/// Makes a virtual environment with the packages of a list, and returns its Python.
pub(crate) fn python_with(list: &str, name: &str) -> Result<PathBuf> {
    packages::ensure(&[Purpose::Python])?;
    let (list, folder) = (source("aioquic").join(list), &stacks_folder()?.join(name));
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
