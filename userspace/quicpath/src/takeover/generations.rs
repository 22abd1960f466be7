//! Which other processes share this one's ports, and how datagrams are forwarded to the older ones.

use std::{
    collections::HashMap,
    io::IoSlice,
    net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6},
    os::fd::OwnedFd,
    sync::{
        Arc, RwLock,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
};

use rustix::net::{SendFlags, sendmsg};

use crate::{
    lane::misrouted::{Inbox, OtherProcesses},
    packet::datagram::{Ecn, RecvMeta},
    sync::{read_lock, write_lock},
};

/// By generation.
type Channels = HashMap<u32, Arc<OwnedFd>>;

#[derive(Default)]
pub(crate) struct Generations {
    /// A bit for each generation that may have connections.
    running: AtomicU64,
    is_retired: AtomicBool,
    older: RwLock<Channels>,
}

impl OtherProcesses for Generations {
    fn running(&self) -> u64 {
        self.running.load(SeqCst)
    }

    fn is_retired(&self) -> bool {
        self.is_retired.load(SeqCst)
    }

    fn forward(&self, generation: u32, lane: u32, meta: &RecvMeta, bytes: &[u8]) -> bool {
        let envelope = seal_envelope(lane, meta);
        let parts = [IoSlice::new(&envelope), IoSlice::new(bytes)];
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        (read_lock(&self.older).get(&generation))
            .is_some_and(|channel| sendmsg(channel, &parts, &mut Default::default(), flags).is_ok())
    }
}

impl Generations {
    /// Takes the generations with these bits to be running, beside the older ones.
    pub(super) fn expect_newer(&self, newer: u64) {
        let all =
            (read_lock(&self.older).keys()).fold(newer, |bits, generation| bits | 1 << generation);
        self.running.store(all, SeqCst);
    }

    /// Whether the lanes with these inboxes read the kernel sockets, or leave them to another process.
    pub(super) fn set_reading(&self, reads: bool, inboxes: &[Inbox]) {
        self.is_retired.store(!reads, SeqCst);
        for inbox in inboxes {
            inbox.wake();
        }
    }

    pub(super) fn older(&self) -> Channels {
        read_lock(&self.older).clone()
    }

    pub(super) fn change_older(&self, change: impl FnOnce(&mut Channels)) {
        change(&mut write_lock(&self.older));
        self.expect_newer(0);
    }
}

/// No JSON starts with it, so an envelope can come among a takeover's messages.
const MARK: u8 = 0;
/// The mark, the lane, the stride, the peer's port and scope, ECN, and two addresses.
pub(super) const ENVELOPE_LEN: usize = 1 + 4 + 2 + 2 + 4 + 1 + 2 * ADDRESS_LEN;
/// The version of IP, or zero for none, and the address.
const ADDRESS_LEN: usize = 17;

/// What goes ahead of forwarded datagrams.
fn seal_envelope(lane: u32, meta: &RecvMeta) -> [u8; ENVELOPE_LEN] {
    let scope = match meta.source {
        SocketAddr::V4(_) => 0,
        SocketAddr::V6(peer) => peer.scope_id(),
    };
    let fields: [&[u8]; 8] = [
        &[MARK],
        &lane.to_le_bytes(),
        &(meta.stride as u16).to_le_bytes(),
        &meta.source.port().to_le_bytes(),
        &scope.to_le_bytes(),
        &[Ecn::bits(meta.ecn)],
        &write_address(Some(meta.source.ip())),
        &write_address(meta.destination),
    ];
    let mut bytes = fields.into_iter().flatten();
    std::array::from_fn(|_| bytes.next().copied().unwrap_or(0))
}

/// The lane, and the datagrams with what is known of them.
pub(super) fn open_envelope(mut message: &[u8]) -> Option<(u32, RecvMeta, &[u8])> {
    take(&mut message).filter(|&mark| mark == [MARK])?;
    let lane = u32::from_le_bytes(take(&mut message)?);
    let stride = u16::from_le_bytes(take(&mut message)?).into();
    let port = u16::from_le_bytes(take(&mut message)?);
    let scope = u32::from_le_bytes(take(&mut message)?);
    let [ecn] = take(&mut message)?;
    let source = match read_address(take(&mut message)?)? {
        IpAddr::V4(ip) => (ip, port).into(),
        IpAddr::V6(ip) => SocketAddrV6::new(ip, port, 0, scope).into(),
    };
    let meta = RecvMeta {
        destination: read_address(take(&mut message)?),
        len: message.len(),
        ecn: Ecn::from_bits(ecn),
        source,
        stride,
    };
    // A stack would never get through a batch without a stride.
    (stride > 0).then_some((lane, meta, message))
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

fn write_address(ip: Option<IpAddr>) -> [u8; ADDRESS_LEN] {
    let mut bytes = [0; ADDRESS_LEN];
    let [version, octets @ ..] = &mut bytes;
    (*version, *octets) = match ip {
        None => (0, [0; _]),
        Some(IpAddr::V4(ip)) => (4, ip.to_ipv6_mapped().octets()),
        Some(IpAddr::V6(ip)) => (6, ip.octets()),
    };
    bytes
}

fn read_address([version, octets @ ..]: [u8; ADDRESS_LEN]) -> Option<IpAddr> {
    match (version, Ipv6Addr::from(octets)) {
        (4, ip) => ip.to_ipv4_mapped().map(IpAddr::V4),
        (6, ip) => Some(ip.into()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_that_a_stack_reads_survives_and_a_cut_envelope_does_not_open() {
        for (peer, local) in [
            ("10.0.0.2:5000", Some("10.0.0.1")),
            ("[::ffff:10.0.0.2]:1", Some("::ffff:10.0.0.1")),
            ("[fe80::2%7]:2", None),
        ] {
            let meta = RecvMeta {
                source: peer.parse().unwrap(),
                len: 5,
                stride: 3,
                ecn: Some(Ecn::Ce),
                destination: local.map(|ip| ip.parse().unwrap()),
            };
            let message = [&seal_envelope(9000, &meta)[..], b"hello"].concat();
            let (lane, opened, bytes) = open_envelope(&message).unwrap();
            assert_eq!(
                (lane, format!("{opened:?}"), bytes),
                (9000, format!("{meta:?}"), &b"hello"[..])
            );
            assert!((0..ENVELOPE_LEN).all(|len| open_envelope(&message[..len]).is_none()));
        }
    }
}
