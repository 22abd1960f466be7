//! `cargo xtask`: everything that is needed to run, test and measure quicpath.

mod bench;
mod cargo;
mod debian;
mod demo;
mod examples;
mod fuzz;
mod install;
mod interop;
mod layers;
mod memcheck;
mod packages;
mod peers;
mod root;
mod soak;
mod vm;

use std::{
    ffi::OsString,
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Command, ExitCode},
};

use anyhow::{Context, Result, ensure};
use clap::Parser;

use packages::Purpose;

/// Runs, tests and measures quicpath, installing what is missing
#[derive(Parser)]
#[command(name = "cargo xtask")]
enum Task {
    /// Serve with the flags of `quicpath serve`; without any, serve a download and requests in a private lab
    Run(Forwarded),
    /// Run the tests, with the arguments of `cargo test`
    Test(Forwarded),
    /// Compare quicpath with stock quinn and other servers; --help and `instructions --help` tell more
    Bench(Forwarded),
    /// Run other QUIC stacks against quicpath, and print the matrix; --help tells more
    Interop(Forwarded),
    /// Build the example programs, and run outside clients against them on each back end
    Examples(Forwarded),
    /// Test zero-copy mode and old kernels in QEMU, and boot the appliance
    Vm(vm::Args),
    /// Install from git and from the packaged crates, and build the README's example elsewhere
    InstallTest,
    /// Verify transfers under faults for 20 minutes, and look for leaks; --help tells more
    Soak(Forwarded),
    /// Run the tests that exercise unsafe code under valgrind
    Memcheck,
    /// Fuzz the parsers, side by side
    Fuzz(fuzz::Args),
    /// Check formatting, lints, the library's layers and documentation
    Lint,
    /// The part of `run` that needs root.
    #[command(hide = true)]
    Demo { quicpath: PathBuf },
    /// cargo's runner for the test programs.
    #[command(hide = true)]
    AsRoot(Forwarded),
}

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
struct Forwarded {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    args: Vec<OsString>,
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Run(Forwarded { args }) if args.is_empty() => run_demo(),
        Task::Run(Forwarded { args }) => run_server(&args),
        // clap drops a leading `--`, which `cargo test` needs.
        Task::Test(_) => test(&Vec::from_iter(std::env::args_os().skip(2))),
        Task::Bench(Forwarded { args }) if args.first().is_some_and(|it| it == "instructions") => {
            vm::count::run(&args)
        }
        Task::Bench(Forwarded { args }) => bench::run(&args),
        Task::Interop(Forwarded { args }) => interop::run(&args),
        Task::Examples(Forwarded { args }) => examples::run(&args),
        Task::Vm(args) => vm::run(&args),
        Task::InstallTest => install::run(),
        Task::Soak(Forwarded { args }) => soak::run(&args),
        Task::Memcheck => memcheck::run(),
        Task::Fuzz(args) => fuzz::run(&args),
        Task::Lint => lint(),
        Task::Demo { quicpath } => demo::run(&quicpath),
        Task::AsRoot(Forwarded { args }) => (args.split_first().context("no program was given"))
            .and_then(|(program, args)| replace_with(root::command(program).args(args))),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run_server(args: &[OsString]) -> Result<()> {
    packages::ensure(&[Purpose::Build])?;
    let quicpath = build_server()?;
    let wants_xdp = args
        .iter()
        .any(|arg| arg.as_encoded_bytes().starts_with(b"--iface"));
    let mut server = if wants_xdp {
        root::with_network_capabilities(&quicpath)
    } else {
        Command::new(&quicpath)
    };
    replace_with(server.arg("serve").args(args))
}

fn run_demo() -> Result<()> {
    packages::ensure(&[Purpose::Build, Purpose::Lab])?;
    let quicpath = build_server()?;
    replace_with(
        root::command(cargo::this_program()?)
            .arg("demo")
            .arg(quicpath),
    )
}

fn test(args: &[OsString]) -> Result<()> {
    packages::ensure(&[Purpose::Build, Purpose::Lab, Purpose::Test])?;
    // Installing its package would start a Prometheus server.
    let prometheus = cargo::target_folder()?.join("prometheus");
    debian::unpack("bookworm", &["prometheus"], false, &prometheus)?;
    // Not this program's own file, which cargo replaces when it builds the workspace.
    let runner = tempfile::tempdir_in(cargo::this_program()?.parent().context("no folder")?)?;
    let runner = runner.path().join("xtask");
    std::fs::copy(cargo::this_program()?, &runner)?;
    let runner = format!("target.'cfg(all())'.runner = [{runner:?}, 'as-root']");
    complete(cargo::command("build").arg("--all-targets"))?;
    complete(
        cargo::command("test")
            .args(["--no-fail-fast", "--config", &runner])
            .args(args),
    )
}

/// CI sets the variable, to save itself the minutes of an optimised build.
fn build_server() -> Result<PathBuf> {
    let quick = std::env::var_os("QUICPATH_UNOPTIMISED").is_some();
    Ok(cargo::build(&["quicpath"], quick)?.join("quicpath"))
}

fn lint() -> Result<()> {
    packages::ensure(&[Purpose::Build, Purpose::Lint])?;
    let in_workspace = |program: &str| {
        let mut command = Command::new(program);
        command.current_dir(cargo::WORKSPACE);
        command
    };
    complete(in_workspace("cargo").args(["fmt", "--all", "--check"]))?;
    complete(in_workspace("sh").args([
        "-c",
        "clang-format --dry-run --Werror ebpf/bpf/* ebpf/examples/*",
    ]))?;
    // This also compiles the C, which always has -Wall -Wextra -Werror.
    complete(cargo::command("clippy").args(["--all-targets", "--", "--deny", "warnings"]))?;
    let without_xdp = [
        "--manifest-path",
        "userspace/quicpath/Cargo.toml",
        "--no-default-features",
    ];
    complete(
        cargo::command("clippy")
            .args(without_xdp)
            .args(["--", "--deny", "warnings"]),
    )?;
    layers::check()?;
    complete(
        cargo::command("doc")
            .arg("--no-deps")
            .env("RUSTDOCFLAGS", "--deny warnings"),
    )?;
    examples::lint()?;
    interop::lint()?;
    fuzz::lint()?;
    peers::lint(&cargo::target_folder()?.join("peers"))
}

/// Becomes the command, so that signals and the exit status are its own.
fn replace_with(command: &mut Command) -> Result<()> {
    Err(command.exec()).with_context(|| format!("cannot run {:?}", command.get_program()))
}

fn complete(command: &mut Command) -> Result<()> {
    let status = command
        .status()
        .with_context(|| format!("cannot run {:?}", command.get_program()))?;
    let first = command.get_args().next().unwrap_or_default();
    ensure!(
        status.success(),
        "{} {} failed",
        command.get_program().display(),
        first.display()
    );
    Ok(())
}
