//! `cargo xtask bench instructions`: counts all that a guest executes to serve a client outside it.
//!
//! The guest's clock advances a nanosecond with each instruction, so its busy time is the count.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use quicpath_lab::{Host, output, pair_igb_queues};

use super::{
    image::{Image, Kernel},
    machine::{Machine, Nic, Processor, tap},
    qemu::Guest,
};
use crate::{
    cargo,
    packages::{self, Purpose},
    root,
};

const PATIENCE: Duration = Duration::from_secs(300);
/// In the order of [`Driver`].
const NICS: [Nic; 2] = [Nic::Igb, Nic::Virtio { queues: 1 }];

/// Counts the instructions of a whole guest for each request and each KB, on emulated NICs
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench instructions")]
struct Args {
    #[arg(long, value_delimiter = ',', default_values = ["igb", "virtio"])]
    nics: Vec<Driver>,

    /// The ratios are to the first
    #[arg(long, value_delimiter = ',', default_values = ["quinn", "udp", "uring", "copy", "zero-copy", "zero-copy-quinn"])]
    servers: Vec<Server>,

    #[arg(long, value_delimiter = ',', default_values = ["rpc", "download"])]
    loads: Vec<Load>,

    /// How often each server has its turn
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,

    /// Show in which functions the instructions are; the counts then include the profiler's
    #[arg(long)]
    functions: bool,

    /// Run for a moment, unoptimised, to show that it works
    #[arg(long)]
    smoke: bool,

    /// The part that needs root, with the images in this folder.
    #[arg(long, hide = true)]
    built: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Driver {
    Igb,
    Virtio,
}

#[derive(Clone, Copy, ValueEnum)]
enum Server {
    /// Stock quinn
    Quinn,
    Udp,
    Uring,
    Copy,
    ZeroCopy,
    /// Zero-copy mode with `--engine quinn`
    ZeroCopyQuinn,
    /// Zero-copy mode with `--tx xdp`
    RingOnly,
}

#[derive(Clone, Copy, ValueEnum)]
enum Load {
    /// 64 connections with a socket each, and answers of 1 KB
    Rpc,
    /// One connection
    Download,
}

fn name(value: &impl ValueEnum) -> String {
    (value.to_possible_value()).map_or(String::new(), |value| value.get_name().into())
}

impl Server {
    /// Only zero-copy mode needs more than the one queue that a guest with one CPU starts with.
    fn igb_queues(self, nic: &str) -> String {
        match self {
            Self::ZeroCopy | Self::ZeroCopyQuinn | Self::RingOnly => pair_igb_queues(nic, 1),
            _ => format!("ethtool -L {nic} combined 1"),
        }
    }

    fn command(self, nic: &str) -> String {
        let flags = match self {
            Self::Quinn => return "baseline --port 4433".into(),
            Self::Udp => "--backend udp".into(),
            Self::Uring => "--backend uring".into(),
            Self::Copy => format!("--backend xdp --iface {nic} --zero-copy off"),
            Self::ZeroCopy => format!("--iface {nic} --zero-copy on"),
            Self::ZeroCopyQuinn => format!("--iface {nic} --zero-copy on --engine quinn"),
            Self::RingOnly => format!("--iface {nic} --zero-copy on --tx xdp"),
        };
        format!("quicpath serve --perf {flags}")
    }
}

impl Load {
    /// The client's flags for so many requests or KB.
    fn flags(self, units: u32) -> String {
        match self {
            Self::Rpc => format!("-c 64 --workers 64 --download 1000 -n {units}"),
            Self::Download => format!("--download {units}KB -n 1"),
        }
    }

    /// About a thousand million instructions, of which the guest's clock shows each hundredth.
    fn units(self) -> u32 {
        match self {
            Self::Rpc => 40_000,
            Self::Download => 150_000,
        }
    }
}

/// `words` start with the scenario's name.
pub(crate) fn run(words: &[OsString]) -> Result<()> {
    let args = Args::parse_from(words);
    if let Some(folder) = &args.built {
        return compare(&args, folder);
    }
    ensure!(cfg!(target_arch = "x86_64"), "the VM is for x86-64 only");
    packages::ensure(&[Purpose::Build, Purpose::Lab, Purpose::Vm])?;
    if args.functions {
        packages::ensure(&[Purpose::Profile])?;
    }
    let folder = cargo::target_folder()?.join("vm");
    let programs = cargo::build(&["quicpath", "baseline"], args.smoke)?;
    Machine::new(&folder, &NICS)?;
    Image::new(&folder, Kernel::NewGeneric)?.build_for_counting(&programs, args.functions)?;
    root::go_on_with(&folder)
}

fn compare(args: &Args, folder: &Path) -> Result<()> {
    let mut rig = Rig::boot(args, folder)?;
    let mut rows = Vec::new();
    for &driver in &args.nics {
        // For each server and load, each round's count.
        let mut counts = vec![vec![Vec::new(); args.loads.len()]; args.servers.len()];
        for _ in 0..args.rounds {
            for (&server, counts) in args.servers.iter().zip(&mut counts) {
                rig.start(server, driver)?;
                for (&load, counts) in args.loads.iter().zip(counts) {
                    let count = rig.count(load, driver)?;
                    eprintln!(
                        "{} {} {}: {count:.0}",
                        name(&driver),
                        name(&server),
                        name(&load)
                    );
                    counts.push(count);
                }
                rig.guest
                    .obey("kill $server; wait $server; true", PATIENCE)?;
            }
        }
        for (server, own) in args.servers.iter().zip(&counts) {
            let cells = Vec::from_iter(
                own.iter()
                    .zip(&counts[0])
                    .map(|(own, first)| cell(own, first)),
            );
            rows.push(format!(
                "| {} | {} | {} |",
                name(&driver),
                name(server),
                cells.join(" | ")
            ));
        }
    }
    let loads = Vec::from_iter(args.loads.iter().map(name));
    println!(
        "| NIC | Server | {} |\n|---|---|{}",
        loads.join(" | "),
        "---|".repeat(loads.len())
    );
    println!("{}", rows.join("\n"));
    Ok(())
}

/// The median count, and the median and range of the rounds' ratios.
fn cell(own: &[f64], first: &[f64]) -> String {
    let sorted = |mut values: Vec<f64>| {
        values.sort_by(f64::total_cmp);
        let middle = (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0;
        [middle, values[0], values[values.len() - 1]]
    };
    let [count, ..] = sorted(own.into());
    let [ratio, least, most] = sorted(
        first
            .iter()
            .zip(own)
            .map(|(first, own)| first / own)
            .collect(),
    );
    format!("{count:.0}, {ratio:.2}× ({least:.2}–{most:.2})")
}

struct Rig<'a> {
    guest: Guest,
    /// The client's.
    host: Host,
    client: PathBuf,
    args: &'a Args,
}

impl<'a> Rig<'a> {
    fn boot(args: &'a Args, folder: &Path) -> Result<Self> {
        let (image, host) = (Image::new(folder, Kernel::NewGeneric)?, Host::new()?);
        let mut machine = Machine::new(folder, &NICS)?;
        machine.processor = Processor::Counting;
        for (number, nic) in NICS.iter().enumerate() {
            let tap = tap(number);
            host.run(&nic.add_tap(&tap))?;
            host.run(&format!(
                "ip address add 10.77.{number}.2/24 dev {tap}; ip link set {tap} up"
            ))?;
        }
        let mut guest = Guest::boot(
            &host,
            &machine,
            &image.kernel()?,
            &image.for_counting(),
            "rdinit=/obey",
        )?;
        guest.is_quiet = true;
        eprintln!("{}", guest.await_line("obeying ", PATIENCE)?);
        for number in 0..NICS.len() {
            let command = format!(
                "ip address add 10.77.{number}.1/24 dev nic{number}; ip link set nic{number} up"
            );
            guest.obey(&command, PATIENCE)?;
        }
        let profile = if args.smoke { "debug" } else { "release" };
        Ok(Self {
            guest,
            host,
            client: cargo::target_folder()?.join(profile).join("quicpath"),
            args,
        })
    }

    fn start(&mut self, server: Server, driver: Driver) -> Result<()> {
        let (number, await_ready) = (
            driver as usize,
            "until grep -qs ^ready /log; do sleep 0.1; kill -0 $server || break; done",
        );
        let nic = format!("nic{number}");
        if matches!(driver, Driver::Igb) {
            // The kernel takes its time to free the queues of the server before.
            let queues = server.igb_queues(&nic);
            (self.guest).obey(&format!("until {queues}; do sleep 0.1; done"), PATIENCE)?;
        }
        let command = server.command(&nic);
        let start = format!(
            "rm -f /log; {command} --workers 1 --cert /cert.pem --key /key.pem >/log 2>&1 & server=$!"
        );
        self.guest.obey(
            &format!("{start}; {await_ready}; cat /log; kill -0 $server"),
            PATIENCE,
        )?;
        let await_link = format!("until ping -c 1 -W 1 10.77.{number}.2; do sleep 0.1; done");
        self.guest.obey(&await_link, PATIENCE).map(drop)
    }

    /// The instructions for each unit of the load. A run starts with handshakes, and with flows that
    /// have no lease yet, so this is what a long run takes more than a short one.
    fn count(&mut self, load: Load, driver: Driver) -> Result<f64> {
        let units = load.units() / if self.args.smoke { 50 } else { 1 };
        self.drive(load, driver, units / 10)?;
        let short = self.drive(load, driver, units)?;
        if self.args.functions {
            let record =
                "perf record -q -a -e cpu-clock -c 1000000 -o /samples & recorder=$!; sleep 1";
            self.guest.obey(record, PATIENCE)?;
        }
        let count = (self.drive(load, driver, 3 * units)? - short) / f64::from(2 * units);
        if self.args.functions {
            let report = "kill $recorder; wait $recorder; perf report -q -i /samples -n --stdio --sort dso,sym | head -n 90";
            eprintln!("{}", self.guest.obey(report, PATIENCE)?.join("\n"));
        }
        // The figure would otherwise be that of a mode which the server has left.
        self.guest
            .obey("! grep 'leaving zero-copy' /log", PATIENCE)?;
        Ok(count)
    }

    /// Returns the guest's instructions.
    fn drive(&mut self, load: Load, driver: Driver, units: u32) -> Result<f64> {
        let before = self.instructions()?;
        let flags = format!(
            "perf 10.77.{}.1 --backend udp {}",
            driver as usize,
            load.flags(units)
        );
        output(self.host.command(&self.client).args(flags.split(' ')))?;
        Ok(self.instructions()? - before)
    }

    /// Since the boot.
    fn instructions(&mut self) -> Result<f64> {
        let lines = (self.guest).obey("read -r times </proc/uptime; echo $times", PATIENCE)?;
        let times = lines.last().and_then(|line| line.split_once(' '));
        let (up, idle) = times.context("the guest did not tell its uptime")?;
        Ok((up.parse::<f64>()? - idle.parse::<f64>()?) * 1e9)
    }
}
