//! The server's sockets beside the datapath. A takeover passes them on, so none refuses a client
//! meanwhile.

use std::{
    io,
    net::{SocketAddr, TcpListener},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Error, Result, anyhow, ensure};
use quicpath::{Builder, Datapath, Predecessor};
use quicpath_control::{self as control, Lists};
use socket2::{Domain, Socket, Type};

use crate::serve_flags::Args;

const BACKLOG: i32 = 1024;
/// For a server that has ended instead of handing over, and has yet to close its ports.
const PORT_PATIENCE: Duration = Duration::from_secs(3);

pub(crate) struct Listeners {
    pub(crate) https: Vec<TcpListener>,
    pub(crate) metrics: Option<TcpListener>,
}

impl Listeners {
    /// Foresees what [`Self::open`] would refuse whoever has the ports.
    pub(crate) fn check(args: &Args, mut predecessor: Option<&mut Predecessor>) -> Result<()> {
        for address in addresses(args)?.into_iter().chain(args.metrics) {
            if inherit(&mut predecessor, address).is_none() {
                control::check_tcp(address, |trial| bind(trial, is_only_v6(args, address)))
                    .map_err(|cause| unusable(address, &cause))?;
            }
        }
        Ok(())
    }

    /// Before privileges are dropped, since a low port needs them.
    pub(crate) fn open(args: &Args, mut predecessor: Option<&mut Predecessor>) -> Result<Self> {
        let mut tcp = |address| {
            (inherit(&mut predecessor, address).map_or_else(|| listen(args, address), Ok))
                .map_err(|cause| unusable(address, &cause))
        };
        Ok(Self {
            https: (addresses(args)?.into_iter().map(&mut tcp)).collect::<Result<_>>()?,
            metrics: args.metrics.map(tcp).transpose()?,
        })
    }

    pub(crate) fn bequeath(&self, datapath: &mut Datapath, lists: &Lists) -> io::Result<()> {
        let tcp = self.https.iter().chain(&self.metrics);
        for (name, descriptor) in control::for_successor(None, tcp, lists)? {
            datapath.bequeath(name, descriptor);
        }
        Ok(())
    }
}

/// Those for HTTPS.
fn addresses(args: &Args) -> Result<Vec<SocketAddr>> {
    let addresses = Vec::from_iter(args.addresses().into_iter().filter(|_| args.https));
    for &address in &addresses {
        ensure!(
            address.port() != 0,
            "--https needs the same port for TCP and UDP; name one"
        );
        let covers = |wide: SocketAddr, other: SocketAddr| {
            let is_dual_stack = wide.is_ipv6() && !is_only_v6(args, wide);
            let has_family = wide.is_ipv4() == other.is_ipv4() || is_dual_stack;
            wide == other || wide.port() == other.port() && wide.ip().is_unspecified() && has_family
        };
        ensure!(
            !(args.metrics).is_some_and(|it| covers(it, address) || covers(address, it)),
            "--metrics and --https overlap on TCP {address}; give --metrics another port"
        );
    }
    Ok(addresses)
}

fn is_only_v6(args: &Args, address: SocketAddr) -> bool {
    let is_ipv4_twin = |other: &SocketAddr| other.is_ipv4() && other.port() == address.port();
    args.https && args.addresses().iter().any(is_ipv4_twin)
}

fn inherit(predecessor: &mut Option<&mut Predecessor>, address: SocketAddr) -> Option<TcpListener> {
    Some((predecessor.as_mut()?.descriptor(&address.to_string())?).into())
}

fn unusable(address: SocketAddr, cause: &io::Error) -> Error {
    let remedy = control::tcp_remedy(cause);
    anyhow!("cannot listen on TCP {address}: {cause}; {remedy}")
}

fn listen(args: &Args, address: SocketAddr) -> io::Result<TcpListener> {
    let deadline = Instant::now() + PORT_PATIENCE;
    let may_wait = || args.takeover && Instant::now() < deadline;
    let socket = loop {
        match bind(address, is_only_v6(args, address)) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse && may_wait() => {
                thread::sleep(Duration::from_millis(10));
            }
            bound => break bound?,
        }
    };
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

fn bind(address: SocketAddr, only_v6: bool) -> io::Result<Socket> {
    let socket = Socket::new(
        Domain::for_address(address),
        Type::STREAM.nonblocking(),
        None,
    )?;
    if address.is_ipv6() {
        socket.set_only_v6(only_v6)?;
    }
    socket.set_reuse_address(true)?;
    match socket.bind(&address.into()) {
        // The datapath also takes an IPv6 address that is tentative, or the host's by a route.
        Err(error)
            if error.kind() == io::ErrorKind::AddrNotAvailable
                && address.is_ipv6()
                && Builder::new().listen(address).check().is_ok() =>
        {
            socket.set_freebind_v6(true)?;
            socket.bind(&address.into())?;
        }
        bound => bound?,
    }
    Ok(socket)
}
