//! How a server's Unix sockets are named, and how a caller tells them from a stranger's.
//!
//! The names are abstract, so they belong to the network namespace as the port does, and need no
//! folder. Any user can take such a name. So a server that finds its name taken adds a random ending,
//! and a caller tries each name that the kernel lists until it reaches a user that it trusts.

use std::{
    cell::LazyCell,
    collections::BTreeSet,
    fs, io,
    net::{IpAddr, SocketAddr},
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    thread,
    time::{Duration, Instant},
};

use hex::FromHex;
use nix::sys::socket::{UnixCredentials, getsockopt, sockopt::PeerCredentials};
use rustix::{
    io::Errno,
    net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType},
};

/// The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: i32 = 4096;
/// For a socket with a full backlog, which does not tell whose it is.
const BACKLOG_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(crate) enum SocketName {
    /// For a successor. The newest process has it, and passes it on.
    Takeover,
    /// For a restart. An old process opens it when all newer ones have ended.
    Orphan,
    /// For `quicpath stats` and `quicpath sources`. It is opened before privileges are dropped, so
    /// that it is of the same user as the port.
    Control,
}

/// Whom a call has reached.
pub(super) enum Callee {
    Server(OwnedFd),
    /// Only this user, who is not trusted.
    Stranger(u32),
    Nobody,
}

impl SocketName {
    /// The server's first address follows it.
    fn prefix(self) -> &'static str {
        match self {
            Self::Takeover => "quicpath-takeover/",
            Self::Orphan => "quicpath-orphan/",
            Self::Control => "quicpath/",
        }
    }

    fn socket(self) -> io::Result<OwnedFd> {
        let kind = match self {
            Self::Takeover | Self::Orphan => SocketType::SEQPACKET,
            Self::Control => SocketType::STREAM,
        };
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        Ok(net::socket_with(AddressFamily::UNIX, kind, flags, None)?)
    }

    /// The listener does not block.
    pub(crate) fn listen(self, address: SocketAddr) -> io::Result<OwnedFd> {
        let (listener, plain) = (self.socket()?, format!("{}{address}", self.prefix()));
        let bind = |name: &str| net::bind(&listener, &abstract_name(name)?);
        match bind(&plain) {
            Err(Errno::ADDRINUSE) => bind(&format!("{plain}/{:016x}", rand::random::<u64>()))?,
            bound => bound?,
        }
        net::listen(&listener, BACKLOG)?;
        Ok(listener)
    }

    /// Each name of this kind in the network namespace, with its address. Anyone may have made it.
    fn listed(self) -> BTreeSet<(SocketAddr, String)> {
        let parse = |row: &str| {
            let name = row.split_once(" @")?.1;
            let address = name.strip_prefix(self.prefix())?.split('/').next()?;
            Some((address.parse().ok()?, name.into()))
        };
        socket_table("unix").lines().filter_map(parse).collect()
    }

    /// Root and this process's user are trusted, and whomever `trusts` names. The socket blocks.
    pub(super) fn call(
        self,
        address: SocketAddr,
        trusts: impl Fn(u32) -> bool,
    ) -> io::Result<Callee> {
        let deadline = Instant::now() + BACKLOG_PATIENCE;
        loop {
            let (mut callee, mut is_any_full) = (Callee::Nobody, false);
            let listed = std::iter::once_with(|| self.listed()).flatten();
            let listed = listed.filter_map(|(its, name)| (its == address).then_some(name));
            for name in std::iter::once(format!("{}{address}", self.prefix())).chain(listed) {
                match self.dial(&name, &trusts)? {
                    Some(server @ Callee::Server(_)) => return Ok(server),
                    Some(Callee::Nobody) => {}
                    Some(stranger) => callee = stranger,
                    None => is_any_full = true,
                }
            }
            if !is_any_full || Instant::now() > deadline {
                return Ok(callee);
            }
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// `None` if the backlog is full.
    fn dial(self, name: &str, trusts: impl Fn(u32) -> bool) -> io::Result<Option<Callee>> {
        let socket = self.socket()?;
        if let Err(errno) = abstract_name(name).and_then(|it| net::connect(&socket, &it)) {
            return Ok((errno != Errno::AGAIN).then_some(Callee::Nobody));
        }
        let user = peer(&socket)?.uid();
        if !is_trusted(user) && !trusts(user) {
            return Ok(Some(Callee::Stranger(user)));
        }
        rustix::io::ioctl_fionbio(&socket, false)?;
        Ok(Some(Callee::Server(socket)))
    }
}

/// Whether an upgradable server seems to have this first address. It calls nobody.
pub(crate) fn server_seems_to_run(address: SocketAddr) -> bool {
    (SocketName::Takeover.listed().iter()).any(|&(its, _)| its == address)
        && !port_owners(&udp_table(), address).is_empty()
}

/// Connects to each control socket with this first address, or else to each in the network namespace.
/// Endpoints that share a port have one each. Only root, this user and the owner of the port count as
/// a server.
#[doc(hidden)]
pub fn call_servers(address: Option<SocketAddr>) -> io::Result<Vec<(SocketAddr, UnixStream)>> {
    let (control, table) = (SocketName::Control, LazyCell::new(udp_table));
    let listed = control.listed();
    let addresses: BTreeSet<_> = match address {
        Some(address) => [address].into(),
        None => listed.iter().map(|it| it.0).collect(),
    };
    let mut servers = Vec::new();
    for address in addresses {
        let owns_port = |user| port_owners(&table, address) == [user].into();
        let before = servers.len();
        for (_, name) in listed.iter().filter(|it| it.0 == address) {
            if let Some(Callee::Server(socket)) = control.dial(name, owns_port)? {
                servers.push((address, socket.into()));
            }
        }
        // This waits for a full backlog, and needs no list.
        if servers.len() == before
            && let Callee::Server(socket) = control.call(address, owns_port)?
        {
            servers.push((address, socket.into()));
        }
    }
    Ok(servers)
}

/// Who has made the listener, or who has called. rustix's call cannot represent the process ID of
/// zero that a peer in another container has.
pub(super) fn peer(socket: &impl AsFd) -> io::Result<UnixCredentials> {
    Ok(getsockopt(socket, PeerCredentials)?)
}

pub(super) fn is_trusted(user: u32) -> bool {
    [0, rustix::process::geteuid().as_raw()].contains(&user)
}

fn abstract_name(name: &str) -> rustix::io::Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(name.as_bytes())
}

fn socket_table(protocol: &str) -> String {
    let table = fs::read(format!("/proc/thread-self/net/{protocol}")).unwrap_or_default();
    String::from_utf8_lossy(&table).into()
}

fn udp_table() -> String {
    socket_table("udp") + &socket_table("udp6")
}

/// The users who have made the UDP sockets on exactly this address.
fn port_owners(table: &str, address: SocketAddr) -> BTreeSet<u32> {
    let owner = |row: &str| {
        let mut columns = row.split_whitespace();
        let (ip, port) = columns.nth(1)?.split_once(':')?;
        let is_there = u16::from_str_radix(port, 16) == Ok(address.port())
            && parse_ip(ip) == Some(address.ip());
        columns.nth(5).filter(|_| is_there)?.parse().ok()
    };
    table.lines().filter_map(owner).collect()
}

/// The kernel prints each four bytes as a number of this machine.
fn parse_ip(text: &str) -> Option<IpAddr> {
    let printed = Vec::from_hex(text).ok()?;
    let words = printed.as_chunks().0.iter();
    let octets = Vec::from_iter(words.flat_map(|&word| u32::from_be_bytes(word).to_ne_bytes()));
    (<[u8; 4]>::try_from(&*octets).map(IpAddr::from))
        .or(<[u8; 16]>::try_from(&*octets).map(IpAddr::from))
        .ok()
}
