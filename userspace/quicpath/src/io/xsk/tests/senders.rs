//! Which sockets have a TX ring, and how long it is, as the kernel sees it.

use std::{os::fd::AsFd, task::Waker};

use quicpath_lab::{Lab, Profile, SERVER_V4};
use rustix::net::xdp::XDP_PGOFF_TX_RING;

use super::{CidCodec, FastPath, Listener, PATIENCE, PORT, Topology, gauge};
use crate::io::xsk::mapped::Mapping;

/// The kernel maps no more than a ring has. Its header and its last page hide fewer than 256 entries.
fn has_tx_ring_of(socket: impl AsFd, entries: usize) -> bool {
    let len = entries * size_of::<libc::xdp_desc>();
    Mapping::of_socket(socket.as_fd(), XDP_PGOFF_TX_RING, len).is_ok()
}

#[test]
fn only_senders_have_a_tx_ring_and_a_queues_first_holds_the_frames_of_all() {
    const WORKERS: u32 = 6;
    let lab = Lab::with_queues(Profile::Veth, 2, 2).unwrap();
    let _there = lab.server.enter().unwrap();
    let topology = Topology {
        listeners: 1,
        workers: WORKERS,
        ..Topology::default()
    };
    let address = (SERVER_V4, PORT).into();
    let (listeners, codec) = (
        [Listener::new(address, &[address])],
        CidCodec::random(1, WORKERS),
    );
    let fast_path = FastPath::for_test(topology, &listeners, &codec, PATIENCE);
    for (worker, mailbox) in fast_path.mailboxes.iter().enumerate() {
        let rings = mailbox.take(Waker::noop()).0.pop().unwrap();
        let has_tx_ring = Vec::from_iter(rings.rx.iter().map(|rx| has_tx_ring_of(&rx.fd, 1)));
        assert_eq!(has_tx_ring, [worker % 2 == 0, worker % 2 == 1]);
        let tx = rings.tx.unwrap();
        let all_frames = gauge(&tx.queue, "tx_frames");
        assert_eq!(all_frames, 3 * tx.quota as usize);
        assert_eq!(has_tx_ring_of(&tx.fd, all_frames), worker < 2);
    }
}
