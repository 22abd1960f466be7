//! TCP listeners that pass from one process to the next, so that a takeover refuses no client.

use std::{
    io,
    net::{SocketAddr, TcpListener},
    os::fd::OwnedFd,
    thread,
    time::{Duration, Instant},
};

use rustix::{
    io::Errno,
    net::{self, AddressFamily, SocketFlags, SocketType, sockopt},
};

use crate::{error::Error, host::link::is_or_will_be_local, takeover::predecessor::Predecessor};

const BACKLOG: i32 = 1024;
const FIRST_UNPRIVILEGED_PORT: u16 = 1024;
/// For a server that has ended instead of handing over, and has yet to close its ports.
const PORT_PATIENCE: Duration = Duration::from_secs(3);

/// A TCP address to listen on beside a datapath, as for the metrics or for HTTPS.
#[derive(Debug, Clone, Copy)]
pub struct TcpPort {
    /// Any that a datapath could listen on.
    pub address: SocketAddr,
    /// Whether an IPv6 listener leaves IPv4 to another one.
    pub only_v6: bool,
}

impl TcpPort {
    /// On `[::]` it also takes IPv4.
    pub fn new(address: SocketAddr) -> Self {
        let only_v6 = false;
        Self { address, only_v6 }
    }

    /// Takes the predecessor's listener, or opens one and waits up to three seconds for the port to
    /// come free. The listener does not block.
    pub fn open(self, predecessor: Option<&mut Predecessor>) -> Result<TcpListener, Error> {
        let socket = self.inherit(predecessor).map_or_else(|| self.listen(), Ok);
        socket.map(Into::into).map_err(|cause| self.unusable(cause))
    }

    /// Foresees what [`Self::open`] would refuse. Whether the port is free does not count.
    pub fn check(self, predecessor: Option<&mut Predecessor>) -> Result<(), Error> {
        (self.inherit(predecessor)).map_or_else(|| self.foresee(false), |_| Ok(()))
    }

    /// The arguments for [`Datapath::bequeath`](crate::Datapath::bequeath) that let a successor's
    /// [`Self::open`] find this listener.
    pub fn bequest(listener: &TcpListener) -> io::Result<(String, OwnedFd)> {
        let name = listener.local_addr()?.to_string();
        Ok((name, listener.try_clone()?.into()))
    }

    fn inherit(self, predecessor: Option<&mut Predecessor>) -> Option<OwnedFd> {
        predecessor?.descriptor(&self.address.to_string())
    }

    pub(super) fn foresee(self, may_inherit: bool) -> Result<(), Error> {
        let mut trial = self;
        if self.address.port() >= FIRST_UNPRIVILEGED_PORT {
            trial.address.set_port(0);
        }
        match trial.bind() {
            Ok(_) | Err(Errno::ADDRINUSE) => Ok(()),
            Err(Errno::ACCESS | Errno::PERM) if may_inherit => Ok(()),
            Err(cause) => Err(self.unusable(cause)),
        }
    }

    fn listen(self) -> Result<OwnedFd, Errno> {
        let deadline = Instant::now() + PORT_PATIENCE;
        let socket = loop {
            match self.bind() {
                Err(Errno::ADDRINUSE) if Instant::now() < deadline => {
                    thread::sleep(Duration::from_millis(10));
                }
                bound => break bound?,
            }
        };
        net::listen(&socket, BACKLOG)?;
        Ok(socket)
    }

    fn bind(self) -> Result<OwnedFd, Errno> {
        let family = match self.address {
            SocketAddr::V4(_) => AddressFamily::INET,
            SocketAddr::V6(_) => AddressFamily::INET6,
        };
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let socket = net::socket_with(family, SocketType::STREAM, flags, None)?;
        if self.address.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket, self.only_v6)?;
        }
        sockopt::set_socket_reuseaddr(&socket, true)?;
        match (net::bind(&socket, &self.address), self.address) {
            // The datapath also takes an IPv6 address that is tentative, or the host's by a route.
            (Err(Errno::ADDRNOTAVAIL), SocketAddr::V6(v6))
                if is_or_will_be_local(*v6.ip()).unwrap_or(false) =>
            {
                sockopt::set_ipv6_freebind(&socket, true)?;
                net::bind(&socket, &self.address)?;
            }
            (bound, _) => bound?,
        }
        Ok(socket)
    }

    fn unusable(self, cause: Errno) -> Error {
        let remedy = match cause {
            Errno::ADDRINUSE => "see who listens with `ss -tlpn`, or choose another port",
            Errno::ACCESS | Errno::PERM => "grant CAP_NET_BIND_SERVICE, or choose a port from 1024",
            _ => "choose an address that `ip -brief address` lists",
        };
        let address = self.address;
        Error::unavailable(format!("cannot listen on TCP {address}: {cause}"), remedy)
    }
}
