//! `cargo xtask`: everything that is needed to run, test and measure quicpath.

mod bench;
mod cargo;
mod command;
mod debian;
mod fuzz;
mod install;
mod interop;
mod layers;
mod lint;
mod memcheck;
mod packages;
mod peers;
mod pgo;
mod ports;
mod root;
mod run;
mod test;
mod vm;

use std::{ffi::OsString, path::PathBuf, process::ExitCode};

use clap::Parser;

use command::replace_with;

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
    /// Build target/release/quicpath-pgo, with profile-guided optimisation; about 10 minutes
    Pgo,
    /// Run other QUIC stacks against quicpath, and print the matrix; --help tells more
    Interop(Forwarded),
    /// Build the example programs, and run outside clients against them on each back end
    Examples(Forwarded),
    /// Move published crates to quicpath by one line each, and measure their use of AF_XDP
    Ports(ports::Args),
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
    /// Check formatting, lints, imports and documentation
    Lint {
        /// Also the programs on msquic, s2n-quic and quic-go, which must be built
        #[arg(long)]
        all: bool,
    },
    /// Run the checks that CI leaves out, before a release
    Slow,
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
        Task::Pgo => pgo::run(),
        Task::Run(Forwarded { args }) if args.is_empty() => run::demo_as_root(),
        Task::Run(Forwarded { args }) => run::server(&args),
        // clap drops a leading `--`, which `cargo test` needs.
        Task::Test(_) => test::run(&Vec::from_iter(std::env::args_os().skip(2))),
        Task::Bench(Forwarded { args }) if args.first().is_some_and(|it| it == "instructions") => {
            vm::count::run(&args)
        }
        Task::Bench(Forwarded { args }) => bench::run(&args),
        Task::Interop(Forwarded { args }) => interop::run(&args),
        Task::Examples(Forwarded { args }) => interop::run_examples(&args),
        Task::Ports(args) => ports::run(&args),
        Task::Vm(args) => vm::run(&args),
        Task::InstallTest => install::run(),
        Task::Soak(Forwarded { args }) => test::soak(&args),
        Task::Memcheck => memcheck::run(),
        Task::Fuzz(args) => fuzz::run(&args),
        Task::Lint { all } => lint::run(all),
        Task::Slow => test::slow(),
        Task::Demo { quicpath } => run::demo(&quicpath),
        Task::AsRoot(Forwarded { args }) => test::as_root(&args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
