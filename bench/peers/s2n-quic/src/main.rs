//! A perf server on s2n-quic.
//!
//! An s2n-quic endpoint is one task, so each worker thread has endpoints of its own.

mod datagrams;
mod endpoint;
mod perf;
mod socket;
mod xdp;

use std::{future, thread};

use anyhow::Result;
use clap::Parser;
use tokio::runtime::{self, Runtime};

use endpoint::Identity;

/// Answers the QUIC perf protocol with s2n-quic
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    flags: peer_common::Flags,
    /// Serve through AF_XDP on this interface, with at most one worker for each of its queues
    #[arg(long, value_name = "IFACE")]
    xdp: Option<String>,
}

fn main() -> Result<()> {
    let Args { flags, xdp } = Args::parse();
    let identity = Identity::load(&flags.cert, &flags.key)?;
    let version = env!("S2N_QUIC_VERSION");

    let Some(interface) = xdp else {
        let workers = runtimes(flags.workers.get())?;
        for worker in &workers {
            let _here = worker.enter();
            endpoint::start(socket::provider(flags.port)?, &identity, &flags)?;
        }
        let count = workers.len();
        run(
            workers,
            &format!("backend=s2n-quic version={version} workers={count}"),
        );
    };

    let queues = xdp::Queue::open_all(&interface)?;
    let _redirect = xdp::Redirect::attach(&interface, flags.port, &queues)?;
    let workers = runtimes(flags.workers.get().min(queues.len()))?;
    let description = format!(
        "backend=s2n-quic-xdp version={version} workers={} queues={} zero_copy={}",
        workers.len(),
        queues.len(),
        queues.iter().all(|queue| queue.zero_copy),
    );
    for (queue, worker) in queues.into_iter().zip(workers.iter().cycle()) {
        let _here = worker.enter();
        endpoint::start(queue.provider()?, &identity, &flags)?;
    }
    run(workers, &description)
}

fn runtimes(count: usize) -> Result<Vec<Runtime>> {
    (0..count)
        .map(|_| {
            Ok(runtime::Builder::new_current_thread()
                .enable_all()
                .build()?)
        })
        .collect()
}

fn run(workers: Vec<Runtime>, description: &str) -> ! {
    for worker in workers {
        thread::spawn(move || worker.block_on(future::pending::<()>()));
    }
    println!("ready {description}");
    loop {
        thread::park();
    }
}
