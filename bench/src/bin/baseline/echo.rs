//! Sends each datagram back, through quinn's socket trait and without QUIC.

use std::{
    future::poll_fn,
    io::{ErrorKind, IoSliceMut},
    net::SocketAddr,
    sync::Arc,
};

use anyhow::Result;
use quicpath::{Backend, Builder, Tx};
use quicpath_bench::Port;
use quinn::{
    AsyncUdpSocket,
    udp::{BATCH_SIZE, RecvMeta, Transmit},
};

use crate::batching::Batching;

const BUFFER_LEN: usize = 1 << 16;

#[derive(clap::Args)]
#[group(id = "echo_flags")]
pub(crate) struct Args {
    #[arg(long)]
    pub(crate) echo: bool,
    /// Run on quicpath, as `quicpath serve` would with these flags
    #[arg(long, requires = "echo", value_parser = ["xdp", "uring", "udp"])]
    backend: Option<String>,
    #[arg(long, requires = "backend")]
    iface: Option<String>,
    #[arg(long, requires = "backend", value_parser = ["xdp"])]
    tx: Option<String>,
}

pub(crate) async fn serve(args: &Args, address: SocketAddr) -> Result<()> {
    let socket = open(args, address)?;
    let (mut storage, mut metas) = (
        vec![0; BATCH_SIZE * BUFFER_LEN],
        [RecvMeta::default(); BATCH_SIZE],
    );
    let mut buffers: Vec<_> = storage
        .chunks_mut(BUFFER_LEN)
        .map(IoSliceMut::new)
        .collect();
    let mut poller = socket.clone().create_io_poller();
    loop {
        let count = poll_fn(|cx| socket.poll_recv(cx, &mut buffers, &mut metas)).await?;
        for (meta, buffer) in metas.iter().zip(&buffers).take(count) {
            let reply = Transmit {
                destination: meta.addr,
                ecn: None,
                contents: &buffer[..meta.len],
                segment_size: (meta.stride < meta.len).then_some(meta.stride),
                src_ip: meta.dst_ip,
            };
            while socket
                .try_send(&reply)
                .is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
            {
                poll_fn(|cx| poller.as_mut().poll_writable(cx)).await?;
            }
        }
        // As quinn's driver does, so that the flush task gets its turn.
        tokio::task::consume_budget().await;
    }
}

fn open(args: &Args, address: SocketAddr) -> Result<Arc<dyn AsyncUdpSocket>> {
    let backend = match args.backend.as_deref() {
        None => {
            let socket = Batching::Gso.wrap(quicpath_bench::socket(address, Port::Exclusive)?)?;
            println!("ready backend=quinn-gso workers=1");
            return Ok(socket);
        }
        Some("xdp") => Backend::Xdp,
        Some("uring") => Backend::Uring,
        Some(_) => Backend::Udp,
    };
    let tx = if args.tx.is_some() { Tx::Xdp } else { Tx::Auto };
    let mut builder = Builder::new()
        .whole_batches(true)
        .listen(address)
        .workers(1)
        .junk_rate(None)
        .backend(backend)
        .tx(tx);
    if let Some(name) = &args.iface {
        builder = builder.interface(name);
    }
    let datapath = builder.bind()?;
    println!(
        "ready backend={backend} zero_copy={} workers=1",
        datapath.is_zero_copy()
    );
    Ok(datapath.into_sockets()?.remove(0).open()?.0)
}
