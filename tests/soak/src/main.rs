//! `cargo xtask soak`: rounds of verified transfers under faults, each followed by a rest in which
//! the server must have given everything back.

mod client;
mod faults;
mod greed;
mod journal;
mod memory;
mod server;
mod site;
mod tally;

use std::{
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Parser;
use fastrand::Rng;
use futures_util::future::{try_join, try_join_all};
use quicpath_lab::{Lab, Profile};

use client::Client;
use faults::Faults;
use journal::Journal;
use server::{Backend, Server};
use site::Site;
use tally::{Event, Tally};

const CLIENTS: usize = 4;
const LONGEST_ROUND: Duration = Duration::from_secs(30);

/// Serves verified transfers through migration, loss, junk, link flaps, stalls and greedy clients
#[derive(Parser)]
#[command(bin_name = "cargo xtask soak", args_override_self = true)]
struct Args {
    /// How long to go on
    #[arg(long, default_value = "20m", value_parser = humantime::parse_duration)]
    time: Duration,

    /// Decides the files, the requests and the faults [default: a random one]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,

    /// How the server moves packets
    #[arg(long, value_enum, default_value = "xdp")]
    backend: Backend,

    /// What drives the server's connections
    #[arg(long, default_value = "direct", value_parser = ["direct", "quinn"])]
    engine: String,

    /// The quicpath program [default: the one beside this]
    #[arg(long, value_name = "FILE")]
    server: Option<PathBuf>,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let seed = args.seed.unwrap_or_else(|| fastrand::u32(..).into());
    let program = match args.server {
        Some(program) => program,
        None => std::env::current_exe()?.with_file_name("quicpath"),
    };
    let mut rng = Rng::with_seed(seed);
    let lab = Lab::with_queues(Profile::Wire, 2, 2)?;
    let site = Site::new(&mut rng)?;
    let mut server = Server::start(&lab, program, &args.engine, args.backend, &site.published)?;
    println!("seed {seed}: {}", server.process.ready_line());

    let (tally, journal) = (Tally::default(), Journal::default());
    let soak = Soak {
        lab: &lab,
        site: &site,
        server: &server,
        tally: &tally,
        journal: &journal,
        start: Instant::now(),
    };
    let outcome = soak.run(args.time, &mut rng);
    print!("\n{tally}\n{}", journal.attempts());
    let outcome = outcome.and_then(|()| server.stop());
    if outcome.is_err() {
        eprintln!("the server's log:\n{}", server.process.log());
    }
    outcome.with_context(|| format!("the soak failed with --seed {seed}"))?;
    println!("\npassed: no wrong byte, no failed transfer, no leaked frame or descriptor");
    Ok(())
}

#[derive(Clone, Copy)]
struct Soak<'a> {
    lab: &'a Lab,
    site: &'a Site,
    server: &'a Server,
    tally: &'a Tally,
    journal: &'a Journal,
    start: Instant,
}

impl Soak<'_> {
    fn seconds(self) -> f64 {
        self.start.elapsed().as_secs_f64()
    }

    fn run(self, time: Duration, rng: &mut Rng) -> Result<()> {
        let faults = Faults::new(self)?;
        greed::add_address(&self.lab.client)?;
        let (start, mut resident) = (self.start, Vec::new());
        while resident.is_empty() || start.elapsed() < time {
            let left = time.saturating_sub(start.elapsed());
            let round_start = self.seconds();
            let outcome = self.round(&faults, left.min(LONGEST_ROUND), rng);
            if outcome.is_err() {
                let faults = self.journal.faults_since(round_start);
                eprintln!("this round's faults:\n{faults}");
                eprintln!("{}", self.server.counters().unwrap_or_default());
            }
            outcome?;
            let rest = self.server.await_rest()?;
            println!("{:>5} s  {rest}", start.elapsed().as_secs());
            resident.push(rest.resident_kib);
        }
        faults.count_losses()?;
        println!("\n{}", self.server.counters()?);
        for event in Event::ALL {
            ensure!(self.tally.get(event) > 0, "no {}", event.name());
        }
        println!("{}", memory::judge(&resident)?);
        Ok(())
    }

    /// The faults begin once a flow is on the back end, so that they hit that too. The clients go on
    /// until the faults have ended and the server has reached its limit, and then finish what they began.
    fn round(self, faults: &Faults, time: Duration, rng: &mut Rng) -> Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let (is_over, mut fault_rng) = (AtomicBool::new(false), rng.fork());
        let mut greedy_rng = rng.fork();
        let clients = (0..CLIENTS).map(|_| Client::new(self, rng.fork()).run(&is_over));
        let clients = try_join_all(clients);
        let regular = Client::new(self, rng.fork()).run_as_regular(&is_over);
        thread::scope(|scope| {
            let injector = scope.spawn(|| {
                let outcome = (self.server.await_backend(&is_over))
                    .and_then(|()| faults.inject(time, &mut fault_rng, &is_over))
                    .and_then(|()| self.server.await_refusal(&is_over));
                is_over.store(true, Relaxed);
                outcome
            });
            let greedy = scope.spawn(|| greed::run(self, &mut greedy_rng, &is_over));
            let transfers = runtime.block_on(try_join(clients, regular));
            is_over.store(true, Relaxed);
            let injected = injector.join().map_err(|_| anyhow!("a thread panicked"))?;
            let greedy_outcome = greedy.join().map_err(|_| anyhow!("a thread panicked"))?;
            injected.and(greedy_outcome).and(transfers.map(drop))
        })
    }
}
