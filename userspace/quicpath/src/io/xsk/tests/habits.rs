//! The TX ring under the habits of zero-copy drivers that we cannot run. The rings are real, and the
//! test stands between the sender's kicks and the kernel.

use std::{
    mem,
    os::{fd::OwnedFd, unix::net::UnixDatagram},
    sync::Arc,
};

use etherparse::PacketBuilder;
use quicpath_lab::{CLIENT_MAC, CLIENT_V4, Lab, Profile, SERVER_MAC, SERVER_V4};
use rustix::net::{SendFlags, send};

use super::{Frames, LANES, PORT, TxRing, World, attach, eventually};
use crate::{
    host::drivers::XskMode,
    packet::{
        cid::CidCodec,
        datagram::{Backlog, MAX_SEGMENTS},
    },
};

/// Sends only when it [runs](Self::run), and reports those frames at its next run, as ice does.
struct LateDriver {
    socket: Arc<OwnedFd>,
    kicks: UnixDatagram,
    unreported: Frames,
}

impl LateDriver {
    fn take_over(tx: &mut TxRing) -> Self {
        let (theirs, kicks) = UnixDatagram::pair().unwrap();
        kicks.set_nonblocking(true).unwrap();
        tx.mode = XskMode::ZeroCopy;
        Self {
            socket: mem::replace(&mut tx.fd, Arc::new(theirs.into())),
            kicks,
            unreported: tx.queue.empty_frame_list(),
        }
    }

    /// Does nothing unless it was kicked. Returns how often it was.
    fn run(&mut self, tx: &mut TxRing) -> usize {
        let kicks = std::iter::from_fn(|| self.kicks.recv(&mut []).ok()).count();
        if kicks > 0 {
            tx.spare.take_all(&mut self.unreported);
            eventually("all frames to be sent", || {
                let _ = send(&self.socket, &[], SendFlags::DONTWAIT);
                tx.queue.reclaim(tx.sender, 0, &mut self.unreported);
                tx.queue.sent().in_flight() == 0
            });
            tx.queue.reclaim(tx.sender, 0, &mut self.unreported);
        }
        kicks
    }
}

fn write(tx: &mut TxRing, count: usize) {
    let mut bytes = Vec::new();
    PacketBuilder::ethernet2(SERVER_MAC, CLIENT_MAC)
        .ipv4(SERVER_V4.octets(), CLIENT_V4.octets(), 64)
        .udp(PORT, PORT)
        .write(&mut bytes, b"late")
        .unwrap();
    for _ in 0..count {
        assert!(tx.write(bytes.len(), |frame| frame.copy_from_slice(&bytes)));
    }
}

fn with_world(test: impl FnOnce(&mut World)) {
    let (lab, codec) = (Lab::new(Profile::Veth).unwrap(), CidCodec::random(1, LANES));
    let fast_path = attach(&lab, &codec);
    test(&mut World::new(&lab, &fast_path, &codec, 0));
}

#[test]
fn a_ring_that_drains_later_takes_one_kick_and_no_timer() {
    with_world(
        |World {
             lanes,
             counters,
             client,
             ..
         }| {
            let tx = &mut lanes[0].tx;
            let mut driver = LateDriver::take_over(tx);
            write(tx, 10);
            for _ in 0..3 {
                assert_eq!(tx.flush(counters), Backlog::Empty);
            }
            assert_eq!((tx.unsent(), driver.run(tx)), (10, 1));
            for _ in 0..10 {
                assert_eq!(client.recv(&mut [0; 9]).unwrap(), 4);
            }
        },
    );
}

#[test]
fn a_sender_without_frames_wakes_the_driver_for_its_completions() {
    with_world(
        |World {
             lanes, counters, ..
         }| {
            let tx = &mut lanes[0].tx;
            let mut driver = LateDriver::take_over(tx);
            write(tx, tx.spare());
            tx.flush(counters);
            driver.run(tx);
            assert!(!tx.reserve(MAX_SEGMENTS, counters) && tx.unsent() == 0);
            driver.run(tx);
            assert!(tx.reserve(MAX_SEGMENTS, counters));
        },
    );
}

#[test]
fn a_kick_that_is_refused_for_lack_of_a_carrier_is_repeated() {
    with_world(
        |World {
             lanes, counters, ..
         }| {
            let tx = &mut lanes[0].tx;
            let mut driver = LateDriver::take_over(tx);
            let refusing = Arc::new(UnixDatagram::unbound().unwrap().into());
            let with_carrier = mem::replace(&mut tx.fd, refusing);
            write(tx, 10);
            for _ in 0..3 {
                assert_eq!(tx.flush(counters), Backlog::Left);
            }
            tx.fd = with_carrier;
            assert_eq!(tx.flush(counters), Backlog::Empty);
            assert_eq!((driver.run(tx), tx.unsent()), (1, 0));
        },
    );
}
