//! `quicpath serve`.

use std::{net::SocketAddr, path::PathBuf, sync::Arc};

use anyhow::{Context, Result};
use clap::ValueEnum;
use quicpath::{Builder, Datapath, Server, Worker};
use quinn::{Endpoint, Incoming, crypto::rustls::HandshakeData};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::{control, http3, site::Site, tls};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The interface to attach XDP to [default: no XDP]
    #[arg(long, value_name = "IF")]
    iface: Option<String>,

    /// An address to listen on; may be repeated [default: IPv6 and IPv4, port 4433]
    #[arg(long, value_name = "ADDR")]
    listen: Vec<SocketAddr>,

    /// The folder to serve [default: a built-in page]
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,

    /// The certificate chain, as PEM [default: a self-signed one, held in memory]
    #[arg(long, value_name = "FILE", requires = "key")]
    cert: Option<PathBuf>,

    /// The certificate's private key, as PEM
    #[arg(long, value_name = "FILE", requires = "cert")]
    key: Option<PathBuf>,

    /// The number of workers [default: one for each CPU in the affinity mask]
    #[arg(long, value_name = "N")]
    workers: Option<usize>,

    /// How packets move
    #[arg(long, default_value = "auto")]
    backend: Backend,

    /// Whether AF_XDP runs in zero-copy mode
    #[arg(long, default_value = "auto")]
    zero_copy: ZeroCopy,

    /// How AF_XDP sends: xdp keeps long trains on the TX ring in copy mode too
    #[arg(long, default_value = "auto")]
    tx: Tx,

    /// Also serve the QUIC perf protocol, which gives anyone unlimited downloads
    #[arg(long)]
    perf: bool,
}

/// Declares a flag's values, which have the names of one of the library's enums.
macro_rules! choices {
    ($name:ident: $($value:ident),*) => {
        #[derive(Clone, Copy, ValueEnum)]
        enum $name { $($value),* }

        impl From<$name> for quicpath::$name {
            fn from(choice: $name) -> Self {
                match choice { $($name::$value => Self::$value),* }
            }
        }
    };
}

choices!(Backend: Auto, Xdp, Udp);
choices!(ZeroCopy: Auto, On, Off);
choices!(Tx: Auto, Xdp);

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
    let config = tls::server_config(identity, &protocols)?;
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
    println!("{ready}");
    supervise(server, signals).await
}

impl Args {
    fn builder(&self) -> Builder {
        let mut builder = Builder::new()
            .backend(self.backend.into())
            .zero_copy(self.zero_copy.into())
            .tx(self.tx.into());
        builder = self.listen.iter().copied().fold(builder, Builder::listen);
        builder = self.iface.iter().fold(builder, Builder::interface);
        self.workers.into_iter().fold(builder, Builder::workers)
    }
}

fn ready_line(datapath: &Datapath) -> String {
    let addresses: Vec<String> = datapath
        .local_addrs()
        .iter()
        .map(ToString::to_string)
        .collect();
    format!(
        "ready backend={} zero_copy={} workers={} listen={}",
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
