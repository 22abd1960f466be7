//! The headers of the UDP packets that reach a host.

use std::{
    collections::{BTreeSet, HashMap},
    net::SocketAddr,
    os::fd::{AsRawFd, OwnedFd},
    sync::{Arc, Mutex, PoisonError, Weak},
    thread,
    time::Duration,
};

use anyhow::Result;
use etherparse::{LaxNetSlice, LaxSlicedPacket, TransportSlice};
use nix::{
    libc::PACKET_HOST,
    net::if_::if_indextoname,
    sys::socket::{AddressFamily, LinkAddr, SockFlag, SockProtocol, SockType, recvfrom, socket},
};
use rustix::net::sockopt::{Timeout, set_socket_timeout};

use crate::Host;

/// What two packets share if the same host treated them alike.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Headers {
    /// The interface that it was addressed to. A packet in a VLAN, bond or tunnel has two.
    pub device: String,
    /// The sender's hardware address.
    pub mac: Option<[u8; 6]>,
    /// The sender's address and port.
    pub source: SocketAddr,
    /// Or IPv6's hop limit.
    pub ttl: u8,
    /// The upper six bits of the traffic class.
    pub dscp: u8,
    /// The lower two.
    pub ecn: u8,
    /// Not the label itself, which is a hash with a secret.
    pub flow_label: FlowLabel,
}

/// How a packet's flow label compares with that of its flow's first packet.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum FlowLabel {
    /// It is zero, or the packet is IPv4.
    Absent,
    /// It is the same.
    Steady,
    /// It is another.
    Changed,
}

/// Listens on all of a host's interfaces until it is dropped.
#[derive(Debug)]
pub struct Tap(Arc<Mutex<BTreeSet<Headers>>>);

impl Tap {
    /// Starts to listen.
    pub fn on(host: &Host) -> Result<Self> {
        let _there = host.enter()?;
        let socket = socket(
            AddressFamily::Packet,
            SockType::Datagram,
            SockFlag::SOCK_CLOEXEC,
            SockProtocol::EthAll,
        )?;
        set_socket_timeout(&socket, Timeout::Recv, Some(Duration::from_millis(200)))?;
        let seen = Arc::default();
        let noted = Arc::downgrade(&seen);
        thread::spawn(move || listen(&socket, &noted));
        Ok(Self(seen))
    }

    /// Each kind of packet that has come since the last call.
    pub fn take(&self) -> BTreeSet<Headers> {
        std::mem::take(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

fn listen(socket: &OwnedFd, seen: &Weak<Mutex<BTreeSet<Headers>>>) {
    let (mut packet, mut labels) = ([0; 128], HashMap::new());
    while let Some(seen) = seen.upgrade() {
        if let Ok((len, Some(link))) = recvfrom::<LinkAddr>(socket.as_raw_fd(), &mut packet)
            && link.pkttype() == PACKET_HOST
            && let Some(headers) = read(&packet[..len], &link, &mut labels)
        {
            (seen.lock().unwrap_or_else(PoisonError::into_inner)).insert(headers);
        }
    }
}

fn read(
    packet: &[u8],
    link: &LinkAddr,
    labels: &mut HashMap<(SocketAddr, u16), u32>,
) -> Option<Headers> {
    let packet = LaxSlicedPacket::from_ip(packet).ok()?;
    let TransportSlice::Udp(udp) = packet.transport? else {
        return None;
    };
    let (source, ttl, class, label) = match packet.net? {
        LaxNetSlice::Ipv4(ip) => {
            let ip = ip.header();
            (ip.source_addr().into(), ip.ttl(), ip.slice()[1], 0)
        }
        LaxNetSlice::Ipv6(ip) => {
            let (ip, label) = (ip.header(), ip.header().flow_label().value());
            let source = ip.source_addr().into();
            (source, ip.hop_limit(), ip.traffic_class(), label)
        }
        LaxNetSlice::Arp(_) => return None,
    };
    let source = SocketAddr::new(source, udp.source_port());
    let flow = (source, udp.destination_port());
    let first_label = *labels.entry(flow).or_insert(label);
    let device = if_indextoname(link.ifindex().try_into().ok()?).ok()?;
    Some(Headers {
        device: device.into_string().ok()?,
        mac: link.addr().filter(|_| link.halen() == 6),
        source,
        ttl,
        dscp: class >> 2,
        ecn: class & 3,
        flow_label: match label {
            0 => FlowLabel::Absent,
            _ if label == first_label => FlowLabel::Steady,
            _ => FlowLabel::Changed,
        },
    })
}
