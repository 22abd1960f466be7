//! How a flow earns, keeps and loses its lease on the way in. The test plays the host: it runs a
//! frame through XDP, and then delivers its datagram to the filtered socket, or does not.

use std::{
    net::{SocketAddr, UdpSocket},
    thread,
    time::{Duration, Instant},
};

use quicpath_lab::{CLIENT_V4, SERVER_V4};
use rustix::net::{self, AddressFamily};

use super::{
    filter::await_that,
    fixtures::{IP, PEER_PORT, Rig, TERM, edit, v4},
};
use crate::{
    bpf::rules::Rules,
    host::sys,
    packet::{
        cid::tests::{long_packet, short_packet},
        lease::{Asker, FIRST_PACKETS, FIRST_RUN, HEADROOM, NoLease},
    },
};

/// How far XDP's clock can lag.
const TICK: Duration = Duration::from_millis(10);
const LONGEST_RUN: Duration = TERM.saturating_add(Duration::from_millis(100));

struct Flow {
    rig: Rig,
    peer: UdpSocket,
    server: UdpSocket,
    ends: (SocketAddr, SocketAddr),
    sent: u64,
}

#[derive(Clone, Copy)]
enum Host {
    Delivers,
    Drops,
    /// Another packet arrives in its place, as from another device.
    Swaps,
    /// It arrives without the ECN mark that it had.
    ClearsEcn,
}

impl Flow {
    fn new() -> Self {
        let rig = Rig::new(1, 1);
        let _there = rig.lab.server.enter().unwrap();
        let server = UdpSocket::bind((SERVER_V4, 4433)).unwrap();
        rig.fast_path.steering.attach_filter(&[&server]).unwrap();
        let peer = sys::udp_socket(AddressFamily::INET).unwrap();
        sys::set_option(&peer, libc::IPPROTO_IP, libc::IP_TRANSPARENT, [1]).unwrap();
        net::bind(&peer, &SocketAddr::from((CLIENT_V4, PEER_PORT))).unwrap();
        Self {
            ends: rig.add_flow(&v4(&[])),
            peer: peer.into(),
            server,
            rig,
            sent: 0,
        }
    }

    /// Returns whether the packet was redirected.
    fn send(&mut self, host: Host) -> bool {
        self.sent += 1;
        let mut packet = short_packet(&self.rig.codec.issue(0));
        packet.extend(self.sent.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_be_bytes());
        let ecn = 2 * u8::from(matches!(host, Host::ClearsEcn));
        if self
            .rig
            .run(&edit(v4(&packet), IP + 1, &[ecn]), 0)
            .1
            .is_some()
        {
            return true;
        }
        match host {
            Host::Drops => return false,
            Host::Swaps => packet.push(0),
            Host::Delivers | Host::ClearsEcn => {}
        }
        let outcomes = || self.rig.fast_path.steering.outcomes().unwrap();
        let before = outcomes();
        self.peer
            .send_to(&packet, self.server.local_addr().unwrap())
            .unwrap();
        await_that(|| outcomes() != before);
        false
    }

    /// When the first packet was redirected, if one was within that time.
    fn first_redirect(&mut self, time: Duration, host: impl Fn(u64) -> Host) -> Option<Duration> {
        let start = Instant::now();
        while start.elapsed() < time {
            if self.send(host(self.sent)) {
                return Some(start.elapsed());
            }
            thread::sleep(Duration::from_millis(1));
        }
        None
    }

    fn earn(&mut self) -> Duration {
        (self.first_redirect(Duration::from_secs(60), |_| Host::Delivers)).unwrap()
    }

    fn why_no_lease(&self, memo: &mut u64) -> Option<NoLease> {
        (self.rig.fast_path.steering).why_no_lease(self.ends.0, self.ends.1, TERM, memo)
    }
}

#[test]
fn a_lease_takes_a_whole_run_and_a_ban_ends_it_with_the_term() {
    let mut flow = Flow::new();
    assert_eq!(flow.why_no_lease(&mut 0), Some(NoLease::Unseen));
    assert!(flow.earn() >= TERM - TICK || flow.sent > FIRST_PACKETS.into());
    assert_eq!(flow.why_no_lease(&mut 0), None);
    thread::sleep(TERM + TICK);
    assert!(!flow.send(Host::Delivers), "it must be renewed");
    flow.earn();

    thread::sleep(TERM + TICK);
    assert_eq!(flow.first_redirect(LONGEST_RUN, |_| Host::Drops), None);
}

#[test]
fn the_first_frame_after_the_filter_has_rested_is_counted() {
    let mut flow = Flow::new();
    flow.earn();
    thread::sleep(TERM.max(Duration::from_secs(1)) + 2 * TICK);
    for _ in 0..3 {
        flow.send(Host::Delivers);
    }
    assert_ne!(flow.why_no_lease(&mut 0), Some(NoLease::Dropped));
    flow.earn();
}

#[test]
fn no_lease_is_granted_unless_that_very_packet_arrives_as_it_was() {
    for host in [Host::Drops, Host::Swaps, Host::ClearsEcn] {
        let mut flow = Flow::new();
        assert_eq!(flow.first_redirect(LONGEST_RUN, |_| host), None);
        assert_eq!(flow.why_no_lease(&mut 0), Some(NoLease::Rewritten));
    }
}

#[test]
fn after_a_loss_a_whole_term_must_pass_without_one() {
    let mut flow = Flow::new();
    let every_other = |sent| [Host::Delivers, Host::Drops][sent as usize % 2];
    assert_eq!(flow.first_redirect(LONGEST_RUN, every_other), None);
    assert_eq!(flow.why_no_lease(&mut 0), Some(NoLease::Dropped));
    flow.send(Host::Drops);
    // A new start is no way round that.
    flow.rig.fast_path.steering.void_leases().unwrap();
    assert!(flow.earn() >= TERM - TICK);
}

#[test]
fn a_flow_that_is_slow_only_while_it_is_observed_gains_little() {
    let mut flow = Flow::new();
    while !flow.send(Host::Delivers) {
        thread::sleep(TERM / FIRST_RUN / 2);
    }
    let (observed, mut redirected) = (flow.sent, 0);
    for _ in 0..1000 {
        redirected += u64::from(flow.send(Host::Drops));
    }
    // Its run has lasted a term, less the pause before the packet that ended it.
    assert!(
        redirected <= 2 * observed * u64::from(HEADROOM),
        "{redirected} after {observed}"
    );
}

#[test]
fn no_frame_overtakes_a_handshake_on_a_leased_flow() {
    let mut flow = Flow::new();
    let handshake = v4(&long_packet(&flow.rig.codec.issue(0)));
    // The end of a term or a stalled test can get in the way of a try.
    let resumed = (0..20).filter(|_| {
        flow.earn();
        assert_eq!(flow.rig.run(&handshake, 0).0, "pass_long_header");
        !flow.send(Host::Delivers) && flow.send(Host::Delivers)
    });
    assert!(resumed.count() > 10);
}

#[test]
fn frames_that_follow_a_handshake_do_not_prolong_the_wait() {
    let mut flow = Flow::new();
    let handshake = v4(&long_packet(&flow.rig.codec.issue(0)));
    assert!((0..20).any(|_| {
        flow.earn();
        flow.rig.run(&handshake, 0);
        (flow.first_redirect(5 * TICK, |_| Host::Drops)).is_some_and(|time| time > TICK)
    }));
}

#[test]
fn a_denied_source_and_tc_filters_end_a_lease_at_once() {
    let mut flow = Flow::new();
    let steering = flow.rig.fast_path.steering.clone();
    let deny = |prefixes: &[_]| steering.set_rules(&Rules::new(&[], prefixes).unwrap());
    flow.earn();
    deny(&[flow.ends.0.ip().into()]).unwrap();
    assert_eq!(flow.first_redirect(LONGEST_RUN, |_| Host::Delivers), None);
    deny(&[]).unwrap();
    flow.earn();
    steering.bar_inbound_leases(1).unwrap();
    assert_eq!(flow.first_redirect(LONGEST_RUN, |_| Host::Delivers), None);
}

#[test]
fn a_flow_stays_until_the_last_lane_has_removed_it() {
    let rig = Rig::new(1, 1);
    let frame = v4(&short_packet(&rig.codec.issue(0)));
    let [.., (peer, local)] = [(); 3].map(|()| rig.add_flow(&frame));
    for outcome in ["pass_observed", "pass_observed", "pass_no_lease"] {
        rig.fast_path
            .steering
            .remove_flow(peer, local, Asker::worker(0, 0));
        assert_eq!(rig.run(&frame, 0).0, outcome);
    }
}
