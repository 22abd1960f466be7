//! What every test and harness stands on: hosts in network namespaces, joined by veth pairs, and
//! the programs that run on them.
//!
//! The namespaces have no names: they live for as long as this process holds them, so not even
//! `kill -9` leaves one behind. Making one needs root.

mod host;

mod junk;
mod napi;
mod nics;
mod process;
mod server;
mod tap;

use std::{
    fmt,
    net::{Ipv4Addr, Ipv6Addr},
};

use anyhow::Result;

pub use host::{Entered, Host, UdpCounters};
pub use junk::{Junk, UNFINISHED_HEADERS, get_request};
pub use napi::napi_threads;
pub use nics::{in_vm, pair_igb_queues};
pub use process::{PATIENCE, Process, output, wait_for};
pub use server::{Quicpath, Site, Stats, UDP, URING, XDP, XDP_RING, random_bytes};
pub use tap::{FlowLabel, Headers, Tap};

use nics::Borrowed;

/// The server's IPv4 address.
pub const SERVER_V4: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 1);
/// The client's IPv4 address.
pub const CLIENT_V4: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 2);
/// The server's IPv6 address.
pub const SERVER_V6: Ipv6Addr = Ipv6Addr::new(0xfd77, 0, 0, 0, 0, 0, 0, 1);
/// The client's IPv6 address.
pub const CLIENT_V6: Ipv6Addr = Ipv6Addr::new(0xfd77, 0, 0, 0, 0, 0, 0, 2);
/// The server's hardware address.
pub const SERVER_MAC: [u8; 6] = [2, 0, 0, 0x77, 0, 1];
/// The client's hardware address.
pub const CLIENT_MAC: [u8; 6] = [2, 0, 0, 0x77, 0, 2];

/// What the link between the hosts stands for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Profile {
    /// A cable: frames of at most the MTU, which the receiver's GRO may merge again.
    Wire,
    /// That cable, with each host receiving in [threads of its own](napi_threads). Without them,
    /// the sender's core runs the receiver's network stack.
    Hosts,
    /// veth's defaults: 64 KB batches cross whole, which is the best case for sockets.
    Veth,
    /// The two NICs of `cargo xtask vm`'s guest, which one lab can have at a time.
    Virtio,
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Wire => "wire",
            Self::Hosts => "hosts",
            Self::Veth => "veth",
            Self::Virtio => "virtio",
        })
    }
}

/// Two hosts whose interfaces are both called `eth0`.
#[derive(Debug)]
pub struct Lab {
    /// Has [`SERVER_V4`] and [`SERVER_V6`].
    pub server: Host,
    /// Has [`CLIENT_V4`] and [`CLIENT_V6`].
    pub client: Host,
    _borrowed: Option<Borrowed>,
}

impl Lab {
    /// A lab with one queue.
    pub fn new(profile: Profile) -> Result<Self> {
        Self::with_queues(profile, 1, 1)
    }

    /// A lab whose devices allow `allocated` queues and use `active` of them.
    pub fn with_queues(profile: Profile, active: u32, allocated: u32) -> Result<Self> {
        let (server, client) = (Host::new()?, Host::new()?);
        let (borrowed, channels) = match profile {
            Profile::Virtio => (
                Some(Borrowed::lend_to([&server, &client])?),
                format!("combined {active}"),
            ),
            _ => {
                server.connect("eth0", &client, "eth0", allocated)?;
                (None, format!("rx {active} tx {active}"))
            }
        };
        for (host, mac, v4, v6) in [
            (&server, SERVER_MAC, SERVER_V4, SERVER_V6),
            (&client, CLIENT_MAC, CLIENT_V4, CLIENT_V6),
        ] {
            let mac = mac.map(|byte| format!("{byte:02x}")).join(":");
            host.run(&format!(
                "ethtool -L eth0 {channels}
                 ip link set eth0 address {mac} addrgenmode none
                 ip address add {v4}/24 dev eth0
                 ip address add {v6}/64 dev eth0 nodad"
            ))?;
            // Without a link-local address IPv6 cannot probe a neighbour. It would give up on a
            // good one after 8 s, and drop a burst while it asked again.
            host.run("echo 86400 > /proc/sys/net/ipv6/neigh/eth0/delay_first_probe_time")?;
            host.bring_up("eth0", profile)?;
            if profile == Profile::Hosts {
                host.receive_in_threads("eth0")?;
            }
        }
        if borrowed.is_some() && server.has_igb()? {
            server.run(&pair_igb_queues("eth0", active))?;
        }
        server.await_carrier("eth0")?;
        client.await_carrier("eth0")?;
        Ok(Self {
            server,
            client,
            _borrowed: borrowed,
        })
    }

    /// Turns the client into an IPv4 router, and returns a new host behind its `eth1`.
    pub fn add_far_host(&self, profile: Profile) -> Result<Host> {
        let (far, router) = (Host::new()?, &self.client);
        router.connect("eth1", &far, "eth0", 1)?;
        router
            .run("ip address add 10.77.1.1/24 dev eth1; echo 1 > /proc/sys/net/ipv4/ip_forward")?;
        router.bring_up("eth1", profile)?;
        far.bring_up("eth0", profile)?;
        far.run("ip address add 10.77.1.2/24 dev eth0; ip route add 10.77.0.0/24 via 10.77.1.1")?;
        self.server
            .run(&format!("ip route add 10.77.1.0/24 via {CLIENT_V4}"))?;
        far.await_carrier("eth0")?;
        router.await_carrier("eth1")?;
        Ok(far)
    }
}
