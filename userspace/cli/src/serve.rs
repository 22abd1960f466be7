//! `quicpath serve`.

use anyhow::Result;
use quicpath::{BoxError, Datapath, Server, Worker};
use quicpath_app::Service;
use quinn::Endpoint;
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::{
    control::{self, Accepted},
    serve_flags::Args,
};

pub(crate) async fn run(args: Args) -> Result<()> {
    if args.appliance {
        crate::appliance::start()?;
    }
    // Files first: a mistake in one must not cost the interface an attach.
    let identity = args.cert.as_deref().zip(args.key.as_deref());
    let service = Service::new(args.root.as_deref(), identity, args.perf)?;
    raise_open_file_limit();
    let signals = [
        signal(SignalKind::interrupt())?,
        signal(SignalKind::terminate())?,
    ];

    let datapath = args.builder().bind()?;
    let ready = ready_line(&datapath);
    let accepted = control::listen(&datapath);
    let server = datapath.serve(service.config(), move |endpoint, worker| {
        accept(endpoint, worker, service.clone(), accepted.clone())
    })?;
    crate::print(&ready)?;
    supervise(server, signals).await
}

/// Each response in progress has a file open, and the usual soft limit is only 1,024.
fn raise_open_file_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    if let Err(error) = setrlimit(Resource::Nofile, limit) {
        tracing::warn!("cannot raise the limit on open files: {error}; raise `ulimit -n`");
    }
}

fn ready_line(datapath: &Datapath) -> String {
    let addresses: Vec<String> = datapath
        .local_addrs()
        .iter()
        .map(ToString::to_string)
        .collect();
    format!(
        "ready backend={} zero_copy={} workers={} listen={}\n",
        datapath.backend(),
        datapath.is_zero_copy(),
        datapath.workers(),
        addresses.join(","),
    )
}

/// The first signal drains the server, and the second ends it at once.
async fn supervise(server: Server, [mut interrupt, mut terminate]: [Signal; 2]) -> Result<()> {
    let mut is_draining = false;
    loop {
        tokio::select! {
            () = server.stopped() => return Ok(server.wait()?),
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        if is_draining {
            // Dropping it would wait for the workers.
            std::mem::forget(server);
            anyhow::bail!("stopped with requests still open");
        }
        tracing::info!("finishing open requests; signal again to stop at once");
        server.shutdown();
        is_draining = true;
    }
}

async fn accept(
    endpoint: Endpoint,
    worker: Worker,
    service: Service,
    accepted: Accepted,
) -> Result<(), BoxError> {
    while let Some(incoming) = endpoint.accept().await {
        accepted.count(worker.index());
        let worker = worker.clone();
        service.spawn(incoming, async move { worker.stopping().await });
    }
    Ok(())
}
