//! In the steady state, the library allocates nothing to receive or send a datagram.

use std::{future::poll_fn, hint::black_box, io::IoSliceMut, net::SocketAddr};

use quicpath::{Backend, Builder, Tx};
use quinn::{
    AsyncUdpSocket,
    udp::{RecvMeta, Transmit},
};

use crate::support::*;

const DATAGRAM_LEN: usize = 1200;
/// Each takes another send path. The last is more than one GSO train holds.
const TRAINS: [usize; 4] = [1, 2, 10, 60];
const ROUNDS: usize = 200;
const DATAGRAMS: u64 = (ROUNDS * (1 + 2 + 10 + 60)) as u64;
/// For what goes by the clock, such as reviewing the flows. One for each train would be 800.
const OCCASIONAL: u64 = 10;

/// Sends trains to the server and has it return them, without allocating anything itself.
struct Echo<'a> {
    server: &'a dyn AsyncUdpSocket,
    client: &'a dyn AsyncUdpSocket,
    address: SocketAddr,
    storage: Vec<u8>,
}

impl Echo<'_> {
    async fn run(&mut self) {
        for train in TRAINS.into_iter().flat_map(|train| [train; ROUNDS]) {
            send(self.client, self.address, train);
            let peer = receive(self.server, &mut self.storage, train).await;
            send(self.server, peer, train);
            receive(self.client, &mut self.storage, train).await;
        }
    }
}

/// In pieces of the size that quinn hands over.
fn send(socket: &dyn AsyncUdpSocket, destination: SocketAddr, datagrams: usize) {
    static TRAIN: [u8; 60 * DATAGRAM_LEN] = [0x40; _];
    for contents in TRAIN[..datagrams * DATAGRAM_LEN].chunks(10 * DATAGRAM_LEN) {
        let transmit = Transmit {
            destination,
            ecn: None,
            contents,
            segment_size: (contents.len() > DATAGRAM_LEN).then_some(DATAGRAM_LEN),
            src_ip: None,
        };
        socket.try_send(&transmit).unwrap();
    }
}

async fn receive(socket: &dyn AsyncUdpSocket, storage: &mut [u8], datagrams: usize) -> SocketAddr {
    let (mut left, mut metas) = (datagrams * DATAGRAM_LEN, [RecvMeta::default()]);
    while left > 0 {
        let mut buffers = [IoSliceMut::new(storage)];
        let count = soon(poll_fn(|cx| socket.poll_recv(cx, &mut buffers, &mut metas))).await;
        assert_eq!(count.unwrap(), 1);
        left -= metas[0].len;
    }
    metas[0].addr
}

/// The runtime has one thread, so the count covers the library's tasks as well as its calls.
fn expect_no_allocation_per_packet(builder: Builder, counters: &[&str]) {
    let allocations = |run: &mut dyn FnMut()| allocation_counter::measure(run).count_total;
    assert_eq!(allocations(&mut || drop(black_box(Box::new(1)))), 1);

    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    let (lab, _inside) = (lab(), runtime.enter());
    let builder = builder
        .listen("[::]:4433".parse().unwrap())
        .lease(LONG_LEASE);
    let mut server = Raw::quicpath(&lab.server, builder);
    let mut client = Raw::plain(&lab.client, "[::]:5000");
    runtime.block_on(server.meet(&mut client, V6));
    let mut echo = Echo {
        server: &*server.socket,
        client: &*client.socket,
        address: V6,
        storage: vec![0; 1 << 16],
    };
    runtime.block_on(echo.run());

    let carried = || Vec::from_iter(counters.iter().map(|counter| server.count(counter)));
    let before = carried();
    let count = allocations(&mut || runtime.block_on(echo.run()));
    println!("{count} allocations for {DATAGRAMS} datagrams each way, by {counters:?}");
    assert!(count <= OCCASIONAL);
    for ((counter, before), after) in counters.iter().zip(before).zip(carried()) {
        assert!(after - before >= ROUNDS as u64, "too few took {counter}");
    }
}

#[test]
fn none_on_any_way_to_send() {
    for (builder, counters) in [
        (xdp().tx(Tx::Xdp), &["rx_xsk", "tx_ring"][..]),
        (xdp(), &["rx_xsk", "off_ring_trains"]),
        (
            Builder::new().backend(Backend::Uring),
            &["rx_socket", "tx_socket", "uring_enters"],
        ),
        (
            Builder::new().backend(Backend::Udp),
            &["rx_socket", "tx_socket"],
        ),
    ] {
        expect_no_allocation_per_packet(builder, counters);
    }
}
