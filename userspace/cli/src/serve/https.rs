//! The TCP ports of `--https`. A takeover passes them on, so none refuses a client meanwhile.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use quicpath::observe::TcpPort;

use crate::serve_flags::Args;

/// The same as the UDP ports, or none.
pub(super) fn ports(args: &Args) -> Result<Vec<TcpPort>> {
    let addresses = if args.https { &args.listen[..] } else { &[] };
    let port = |&address: &SocketAddr| {
        ensure!(
            address.port() != 0,
            "--https needs the same port for TCP and UDP; name one"
        );
        let only_v6 = (addresses.iter()).any(|it| it.is_ipv4() && it.port() == address.port());
        let port = TcpPort { address, only_v6 };
        let overlaps = |other| covers(other, port) || covers(port, other);
        ensure!(
            !args.metrics.map(TcpPort::new).is_some_and(overlaps),
            "--metrics and --https overlap on TCP {address}; give --metrics another port"
        );
        Ok(port)
    };
    addresses.iter().map(port).collect()
}

fn covers(
    TcpPort {
        address: wide,
        only_v6,
    }: TcpPort,
    other: TcpPort,
) -> bool {
    let other = other.address;
    let has_family = wide.is_ipv4() == other.is_ipv4() || wide.is_ipv6() && !only_v6;
    wide == other || wide.port() == other.port() && wide.ip().is_unspecified() && has_family
}
