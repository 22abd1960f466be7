//! The server's sockets beside the datapath. A takeover passes them on, so none refuses a client
//! meanwhile.

use std::{
    io,
    net::{SocketAddr, TcpListener},
    os::unix::net::UnixListener,
};

use anyhow::{Result, anyhow, ensure};
use quicpath::{Builder, Datapath, Predecessor};
use quicpath_control::{self as control, Lists};
use socket2::{Domain, Socket, Type};

use crate::serve_flags::Args;

const BACKLOG: i32 = 1024;

pub(crate) struct Listeners {
    pub(crate) https: Vec<TcpListener>,
    pub(crate) metrics: Option<TcpListener>,
    pub(crate) control: Option<UnixListener>,
}

impl Listeners {
    /// Foresees what [`Self::open`] would refuse whoever has the ports.
    pub(crate) fn check(args: &Args) -> Result<()> {
        ensure!(
            !args.https || args.addresses().iter().all(|address| address.port() != 0),
            "--https needs the same port for TCP and UDP; name one"
        );
        Ok(())
    }

    /// Before privileges are dropped, since a low port needs them.
    pub(crate) fn open(args: &Args, mut predecessor: Option<&mut Predecessor>) -> Result<Self> {
        Self::check(args)?;
        let mut inherit = |name: &str| predecessor.as_mut()?.descriptor(name);
        let addresses = if args.https {
            args.addresses()
        } else {
            Vec::new()
        };
        let mut tcp = |address: SocketAddr| {
            let only_v6 = addresses
                .iter()
                .any(|other| other.is_ipv4() && other.port() == address.port());
            inherit(&address.to_string()).map_or_else(|| listen(address, only_v6), |fd| Ok(fd.into())).map_err(|error| {
                anyhow!("cannot listen on TCP {address}: {error}; see who does with `ss -tlpn`, or choose another port")
            })
        };
        Ok(Self {
            https: addresses
                .iter()
                .copied()
                .map(&mut tcp)
                .collect::<Result<_>>()?,
            metrics: args.metrics.map(tcp).transpose()?,
            control: inherit(control::SOCKET).map(Into::into),
        })
    }

    /// The control socket is named for the datapath's first address, which is known only now.
    pub(crate) fn join(&mut self, datapath: &mut Datapath, lists: &Lists) -> io::Result<()> {
        if self.control.is_none() {
            let bound = control::listen(datapath.local_addrs()[0]);
            let unheard = |error| {
                tracing::warn!(
                    "`quicpath stats` will not work: {error}; `ss -xlp` shows who has the socket"
                )
            };
            self.control = bound.map_err(unheard).ok();
        }
        let tcp = self.https.iter().chain(&self.metrics);
        for (name, descriptor) in control::for_successor(self.control.as_ref(), tcp, lists)? {
            datapath.bequeath(name, descriptor);
        }
        Ok(())
    }
}

fn listen(address: SocketAddr, only_v6: bool) -> io::Result<TcpListener> {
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
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}
