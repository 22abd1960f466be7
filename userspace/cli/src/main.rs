//! The `quicpath` command.

mod appliance;
mod backend_flags;
mod config;
mod control;
mod dial;
mod doctor;
mod generate;
mod get;
mod hold;
mod limits;
mod log;
mod memory;
mod output;
mod perf;
mod serve;
mod serve_flags;
mod stats;
mod trial;
mod values;

use std::{
    ffi::OsString,
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Context;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use nix::sys::signal::{SigSet, Signal};

use log::LogFormat;

/// quinn allocates for every received batch and every stream.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// HTTP/3 on a datapath that is faster than a UDP socket
#[derive(Parser)]
#[command(name = "quicpath", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    /// Also log why single connections, requests and sends fail
    #[arg(long, short, global = true)]
    verbose: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Serve files over HTTP/3
    Serve(Box<serve_flags::Args>),
    /// Download a URL over HTTP/3
    Get(get::Args),
    /// Measure a server that speaks the QUIC perf protocol
    Perf(perf::Args),
    /// Find out whether quicpath beats stock quinn on this host, and with which flags
    Trial(trial::Args),
    /// Show the counters of a running server
    Stats(stats::Args),
    /// Show or change which sources a running server lets in
    ///
    /// It is for root and the serving user. A change holds at once, for established connections too.
    /// It lasts until a restart, and a takeover adds it to the new process's lists.
    Sources(control::SourcesArgs),
    /// Show what `serve` would do here with the same flags, and how to mend what the host lacks; changes nothing
    Doctor(doctor::Args),
    /// Keep XDP attached to a NIC, so that starting and stopping a server does not reset its link
    ///
    /// Many drivers reset the NIC when an XDP program is attached or detached. This command attaches
    /// one that passes every packet, and leaves it there until `quicpath release` or a reboot. Any
    /// program that uses quicpath finds it by itself, and only swaps its own in. However that program
    /// ends, the NIC stays attached and passes everything again.
    ///
    /// Run it as root, before the server starts. On a NIC that is held already it only sets the user.
    /// It mounts a BPF file system on /run/quicpath-held, which the server must be able to see.
    Hold(hold::Args),
    /// Undo `quicpath hold`
    ///
    /// A server that runs on the NIC is not disturbed, and the program is detached when it ends.
    /// A NIC that is not held is left as it is.
    Release(hold::Interfaces),
    /// Print shell completions, the man page or the systemd unit
    Generate(generate::Args),
}

fn main() -> ExitCode {
    // A write past `ulimit -f` then fails like any other, where the signal would end the process.
    let _ = SigSet::from(Signal::SIGXFSZ).thread_block();
    let mut words: Vec<_> = std::env::args_os().collect();
    let status = parse_and_run(&mut words);
    // Not from the parsed flags, since a mistake in another must end the same way.
    let has = |flag: &str| words.iter().any(|word| word == flag);
    let mut command = (words.iter().skip(1)).filter(|it| !it.as_encoded_bytes().starts_with(b"-"));
    let is_doctor = command.next().is_some_and(|word| word == "doctor");
    if has("--appliance") && !has("--check") && !is_doctor {
        appliance::power_off();
    }
    status.into()
}

/// Adds the flags of a configuration file to `words`.
fn parse_and_run(words: &mut Vec<OsString>) -> u8 {
    let mut command = config::ignoring_case(Cli::command());
    if let Err(error) = config::complete(command.clone(), words) {
        return fail(&error);
    }
    let cli = (command.try_get_matches_from_mut(&*words)).and_then(|matches| {
        Cli::from_arg_matches(&matches).map_err(|error| error.format(&mut command))
    });
    cli.map(run).unwrap_or_else(|usage| {
        let _ = usage.print();
        usage.exit_code() as u8
    })
}

fn run(cli: Cli) -> u8 {
    let (access_log, format) = match &cli.command {
        Command::Serve(args) => (args.access_log, args.log_format),
        _ => (false, LogFormat::Text),
    };
    log::start(cli.verbose, access_log, format);
    let result = match cli.command {
        Command::Serve(args) => block_on(serve::run(*args)),
        Command::Get(args) => block_on(get::run(&args)),
        Command::Perf(args) => perf::run(&args),
        Command::Trial(args) => trial::run(args),
        Command::Stats(args) => stats::run(&args),
        Command::Sources(args) => control::sources(args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Hold(args) => hold::hold(&args),
        Command::Release(args) => hold::release(&args),
        Command::Generate(args) => generate::run(&args, Cli::command()),
    };
    if format == LogFormat::Json
        && let Err(error) = &result
    {
        tracing::error!("{error:#}");
    }
    log::flush();
    match result {
        Ok(()) => 0,
        Err(_) if format == LogFormat::Json => 1,
        Err(error) => fail(&error),
    }
}

fn fail(error: &anyhow::Error) -> u8 {
    let _ = writeln!(io::stderr(), "error: {error:#}");
    1
}

fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build_local(Default::default())
        .context("cannot start a tokio runtime")?;
    let result = runtime.block_on(work);
    // A write to a stalled pipe must not hold up the exit.
    runtime.shutdown_background();
    result
}

/// Unlike `print!`, this does not panic when the reader has gone, as `head` does.
fn print(text: &str) -> anyhow::Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
