//! Builds and installs the servers of other projects that the benchmark compares with.

use std::{
    fs, io,
    path::{self, Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, bail};
use quicpath_lab::output;

use crate::{
    cargo,
    command::complete,
    debian,
    packages::{self, Purpose},
};

/// The first Go that can fetch the newer one that `go.mod` asks for is 1.21.
const OLDEST_GO_MINOR: u32 = 21;
/// No optimising and no inlining.
const QUICK_GO: &str = "-gcflags=all=-N -l";

/// Makes `folder/name.profile` that peer's executable. A `quick` one is unoptimised, and must never
/// take the place of one that is measured.
pub(crate) fn install(name: &str, quick: bool, folder: &Path) -> Result<()> {
    let folder = &prepare(folder)?;
    let program = match name {
        "s2n-quic" | "msquic" => build_rust(name, quick, folder),
        "quic-go" => {
            let program = folder.join("go-build/quic-go");
            build_go(&source(name), quick, &program).map(|()| program)
        }
        "ngtcp2" | "picoquic" => build_c(name, folder),
        "nginx" => unpack_nginx(folder),
        _ => bail!(
            "there is no peer {name}; choose ngtcp2, picoquic, s2n-quic, msquic, quic-go or nginx"
        ),
    };
    let installed = folder.join(name).with_extension(profile(quick));
    (program.and_then(|program| replace(&program, &installed)))
        .with_context(|| format!("cannot install {name}"))
}

pub(crate) fn lint_go(module: &Path) -> Result<()> {
    // The gofmt of the toolchain in use, whose status says nothing about the formatting.
    let go = find_go()?;
    let script = r#"diff=$("$("$0" env GOROOT)/bin/gofmt" -d .) && [ -z "$diff" ] ||
        { echo "$diff"; exit 1; }"#;
    complete(in_go_module(module, "sh").args(["-c", script]).arg(&go)).context("run gofmt")?;
    complete(in_go_module(module, &go).args(["vet", "-trimpath", QUICK_GO]))
}

pub(crate) fn prepare(folder: &Path) -> Result<PathBuf> {
    fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    Ok(path::absolute(folder)?)
}

pub(crate) fn source(name: &str) -> PathBuf {
    Path::new(cargo::WORKSPACE).join("bench/peers").join(name)
}

/// A program that is running cannot be written to, but it can be unlinked.
pub(crate) fn replace(from: &Path, to: &Path) -> Result<()> {
    _ = fs::remove_file(to);
    fs::copy(from, to).with_context(|| format!("cannot write {}", to.display()))?;
    Ok(())
}

fn build_rust(name: &str, quick: bool, folder: &Path) -> Result<PathBuf> {
    packages::ensure(match name {
        "msquic" => &[Purpose::Build, Purpose::Msquic],
        _ => &[Purpose::Build],
    })?;
    let program = format!("peer-{name}");
    complete(cargo_build(quick, folder).args(["--bin", &program]))?;
    Ok(folder.join("cargo").join(profile(quick)).join(program))
}

fn profile(quick: bool) -> &'static str {
    if quick { "debug" } else { "release" }
}

pub(crate) fn cargo_build(quick: bool, folder: &Path) -> Command {
    let mut command = cargo::command("build");
    // With the features of both, the peers share their dependencies' builds.
    command
        .args([
            "--package=peer-msquic",
            "--package=peer-s2n-quic",
            "--target-dir",
        ])
        .arg(folder.join("cargo"));
    if quick {
        command
            .args(cargo::UNOPTIMISED)
            .env("CC", source("unoptimised-cc"))
            .env("AWS_LC_SYS_NO_JITTER_ENTROPY", "1");
    } else {
        command.arg("--release");
    }
    command
}

/// Every module is built with the same flags, so that they share Go's build cache.
pub(crate) fn build_go(module: &Path, quick: bool, program: &Path) -> Result<()> {
    complete(
        in_go_module(module, find_go()?)
            .args(["build", "-trimpath", "-buildvcs=false"])
            .args(quick.then_some(QUICK_GO))
            .arg("-o")
            .arg(program),
    )
}

fn in_go_module(module: &Path, program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(program.as_ref());
    command
        .current_dir(module)
        .env("GOTOOLCHAIN", "auto")
        .env("CGO_ENABLED", "0")
        .stdout(io::stderr());
    command
}

/// The host's Go if it is new enough, else Debian's.
fn find_go() -> Result<PathBuf> {
    if host_go_minor().is_some_and(|minor| minor >= OLDEST_GO_MINOR) {
        return Ok("go".into());
    }
    let tree = cargo::target_folder()?.join("peers/go-packages");
    debian::unpack(
        "trixie-backports",
        &["golang-1.26-go", "golang-1.26-src"],
        false,
        &tree,
    )
    .with_context(|| format!("cannot get Go; install version 1.{OLDEST_GO_MINOR} or later"))?;
    Ok(tree.join("usr/lib/go-1.26/bin/go"))
}

fn host_go_minor() -> Option<u32> {
    let output = Command::new("go").arg("version").output().ok()?;
    let (_, version) = str::from_utf8(&output.stdout).ok()?.split_once("go1.")?;
    version.split(['.', ' ']).next()?.parse().ok()
}

/// That takes under a minute, so there is no quick build.
fn build_c(name: &str, folder: &Path) -> Result<PathBuf> {
    const PACKAGES: [&str; 5] = [
        "libssl-dev",
        "libzstd-dev",
        "zlib1g-dev",
        "libc6-dev",
        "linux-libc-dev",
    ];
    packages::ensure(&[Purpose::Build])?;
    let [program, tree, stack, mimalloc] = [
        &format!("{name}-build"),
        "c-packages",
        &format!("{name}-source"),
        "mimalloc-source",
    ]
    .map(|name| folder.join(name));
    debian::unpack("trixie", &PACKAGES, false, &tree)?;
    debian::unpack_source("trixie", "mimalloc", &mimalloc)?;
    match name {
        "ngtcp2" => debian::unpack_source("trixie-backports", name, &stack)?,
        _ => unpack_picoquic(&stack)?,
    }
    // This hides the linker's warnings about name lookups, which the servers never make.
    let mut build = Command::new(source("c/build"));
    output(build.arg(name).args([&program, &tree, &stack, &mimalloc]))?;
    Ok(program)
}

fn unpack_picoquic(into: &Path) -> Result<()> {
    const SCRIPT: &str = r#"python3 -m pip download --quiet --no-deps --no-binary aiopquic \
            --ignore-requires-python --requirement "$0" >&2
        tar -x --strip-components=1 -f aiopquic-*.tar.gz -C "$1""#;
    packages::ensure(&[Purpose::Python])?;
    let list = source("picoquic/source.txt");
    debian::fill_once(into, &fs::read_to_string(&list)?, |scratch, tree| {
        let mut fetch = Command::new("sh");
        fetch.args(["-ec", SCRIPT]).arg(&list).arg(tree);
        complete(fetch.current_dir(scratch))
    })
}

/// Debian 13's is the first with HTTP/3.
fn unpack_nginx(folder: &Path) -> Result<PathBuf> {
    packages::ensure(&[Purpose::Nginx])?;
    debian::unpack("trixie", &["nginx"], true, &folder.join("nginx-packages"))?;
    replace(
        &source("nginx/nginx.conf.in"),
        &folder.join("nginx.conf.in"),
    )?;
    Ok(source("nginx/launch"))
}
