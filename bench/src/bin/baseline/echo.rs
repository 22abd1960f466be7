//! Sends each datagram back, through quinn's socket trait and without QUIC.

use std::{
    future::poll_fn,
    io::{ErrorKind, IoSliceMut},
    net::SocketAddr,
    sync::Arc,
};

use anyhow::Result;
use quicpath::Builder;
use quicpath_bench::Port;
use quinn::{
    AsyncUdpSocket,
    udp::{BATCH_SIZE, RecvMeta, Transmit},
};

use crate::batching::Batching;

const BUFFER_LEN: usize = 1 << 16;

pub(crate) async fn serve(builder: Option<Builder>, address: SocketAddr) -> Result<()> {
    let socket = open(builder, address)?;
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

fn open(builder: Option<Builder>, address: SocketAddr) -> Result<Arc<dyn AsyncUdpSocket>> {
    let Some(builder) = builder else {
        let socket = Batching::Gso.wrap(quicpath_bench::socket(address, Port::Exclusive)?)?;
        println!("ready backend=quinn-gso workers=1");
        return Ok(socket);
    };
    let datapath = builder.workers(1).junk_rate(None).bind()?;
    println!(
        "ready backend={} zero_copy={} workers=1",
        datapath.backend(),
        datapath.is_zero_copy()
    );
    Ok(datapath.into_sockets()?.remove(0).open()?.0)
}
