//! Runs other QUIC stacks against quicpath in labs, and prints the matrix.

mod case;
mod cell;
mod checks;
mod clients;
mod codes;
mod endings;
mod examples;
mod faults;
mod matrix;
mod relay;
mod testbed;
mod wire;

use std::{
    path::{self, PathBuf},
    process::ExitCode,
    time::Instant,
};

use anyhow::{Result, anyhow};
use clap::{Parser, ValueEnum};

use case::{Backend, Case, label};
use cell::{Cell, Outcome};
use clients::{Client, Forker, Tools};
use matrix::Axes;

/// Runs other QUIC stacks against quicpath, and prints the matrix
#[derive(Parser)]
#[command(name = "cargo xtask interop", bin_name = "cargo xtask interop")]
struct Args {
    /// Only these clients
    #[arg(long, value_delimiter = ',')]
    client: Vec<Client>,
    /// Only these cases
    #[arg(long, value_delimiter = ',')]
    case: Vec<Case>,
    /// Only these back ends
    #[arg(long, value_delimiter = ',')]
    backend: Vec<Backend>,
    /// The engine of `quicpath serve` and `quicpath get`
    #[arg(long, default_value = "direct", value_parser = ["direct", "quinn"])]
    engine: String,
    /// How many cells run at a time
    #[arg(long, default_value_t = 12, value_parser = clap::value_parser!(u16).range(1..))]
    jobs: u16,
    /// The program to test
    #[arg(long, value_name = "FILE", default_value = "target/release/quicpath")]
    quicpath: PathBuf,
    /// The folder with the stacks that are not the system's
    #[arg(long, value_name = "DIR", default_value = "target/interop")]
    stacks: PathBuf,
    /// In place of the matrix, check the example programs in this folder
    #[arg(long, value_name = "DIR", hide = true)]
    examples: Option<PathBuf>,
    /// Print the clients that these filters need, and run nothing
    #[arg(long, hide = true)]
    needs: bool,
}

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    let axes = Axes {
        cases: chosen(&args.case),
        clients: chosen(&args.client),
        backends: chosen(&args.backend),
    };
    if args.needs {
        for client in &axes.clients {
            println!("{}", label(client));
        }
        return Ok(ExitCode::SUCCESS);
    }
    let began = Instant::now();
    let (site, stacks) = (case::site()?, path::absolute(args.stacks)?);
    let tools = Tools {
        engine: args.engine.clone(),
        aioquic: if axes.clients.contains(&Client::Aioquic) {
            Forker::start(&stacks, &site.scratch()?)
        } else {
            Err(anyhow!("aioquic was not asked for"))
        },
        quicpath: path::absolute(args.quicpath)?,
        site,
        stacks,
    };
    if let Some(programs) = args.examples {
        let all_passed = examples::run(&path::absolute(programs)?, &axes.backends, &tools);
        return Ok(ExitCode::from(u8::from(!all_passed)));
    }
    let exists = |cell: &Cell| cell.client.is_tried_in(cell.case);
    let outcomes = matrix::run(axes.cells().filter(exists).collect(), &tools, args.jobs);
    axes.print(&outcomes);

    let count = |is: fn(&&Outcome) -> bool| outcomes.values().filter(is).count();
    let failed = count(|outcome| matches!(outcome, Outcome::Fail(_)));
    println!(
        "{} passed, {failed} failed, in {:.0?}",
        count(|outcome| **outcome == Outcome::Pass),
        began.elapsed()
    );
    Ok(ExitCode::from(u8::from(failed > 0)))
}

/// No filter means everything.
fn chosen<T: ValueEnum + PartialEq>(filter: &[T]) -> Vec<T> {
    let all = T::value_variants().iter().cloned();
    all.filter(|value| filter.is_empty() || filter.contains(value))
        .collect()
}
