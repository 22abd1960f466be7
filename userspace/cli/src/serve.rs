//! `quicpath serve`.

use std::sync::Arc;

use anyhow::{Context, Result};
use quicpath::{Datapath, Server, Worker};
use quinn::{Endpoint, Incoming, crypto::rustls::HandshakeData};
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::{control, http3, serve_flags::Args, site::Site, tls};

pub(crate) fn run(args: Args) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    runtime
        .context("cannot start a tokio runtime")?
        .block_on(serve(args))
}

async fn serve(args: Args) -> Result<()> {
    // Files first: a mistake in one must not cost the interface an attach.
    let site = Arc::new(Site::open(args.root.as_deref())?);
    let mut protocols = vec![http3::ALPN];
    protocols.extend(args.perf.then_some(quicpath_perf::ALPN));
    let identity = args.cert.as_deref().zip(args.key.as_deref());
    let mut config = tls::server_config(identity, &protocols)?;
    if !args.perf {
        config.transport_config(http3::transport().into());
    }
    raise_open_file_limit();
    let signals = [
        signal(SignalKind::interrupt())?,
        signal(SignalKind::terminate())?,
    ];

    let datapath = args.builder().bind()?;
    let ready = ready_line(&datapath);
    control::listen(&datapath);
    let server = datapath.serve(config, move |endpoint, worker| {
        accept(endpoint, worker, site.clone())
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
            std::process::exit(1);
        }
        tracing::info!("finishing open requests; signal again to stop at once");
        server.shutdown();
        is_draining = true;
    }
}

async fn accept(
    endpoint: Endpoint,
    worker: Worker,
    site: Arc<Site>,
) -> Result<(), quicpath::BoxError> {
    while let Some(incoming) = endpoint.accept().await {
        let peer = incoming.remote_address();
        let connection = converse(incoming, worker.clone(), site.clone());
        tokio::spawn(async move {
            if let Err(error) = connection.await {
                tracing::debug!("connection from {peer} failed: {:?}", error.to_string());
            }
        });
    }
    Ok(())
}

async fn converse(incoming: Incoming, worker: Worker, site: Arc<Site>) -> Result<()> {
    let connection = incoming.await?;
    let handshake = connection
        .handshake_data()
        .and_then(|data| data.downcast::<HandshakeData>().ok());
    if handshake.and_then(|data| data.protocol).as_deref() == Some(quicpath_perf::ALPN) {
        // A perf client has no way to be told to finish.
        tokio::select! {
            () = quicpath_perf::serve(connection.clone()) => {}
            () = worker.stopping() => connection.close(0u32.into(), b"shutting down"),
        }
        return Ok(());
    }
    http3::serve(connection, worker, site).await
}
