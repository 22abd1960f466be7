//! Loads the XDP program. The ones in the s2n-quic-xdp crate are only Git LFS pointers.

use std::net::{Ipv4Addr, UdpSocket};

use anyhow::{Context, Result};
use aya::{
    Ebpf, EbpfLoader, include_bytes_aligned,
    maps::XskMap,
    programs::{Xdp, XdpMode},
};

use super::Queue;

/// While this lives, a port's datagrams go to the queues' sockets.
pub(crate) struct Redirect {
    _program: Ebpf,
    _port_reservation: UdpSocket,
}

impl Redirect {
    pub(crate) fn attach(interface: &str, port: u16, queues: &[Queue]) -> Result<Self> {
        let reservation = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port))
            .with_context(|| format!("cannot bind UDP port {port}; choose another --port"))?;
        let object = include_bytes_aligned!(concat!(env!("OUT_DIR"), "/redirect.bpf.o"));
        let mut ebpf = EbpfLoader::new()
            .override_global("port", &port.to_be(), true)
            .map_max_entries("sockets", queues.len().try_into()?)
            .load(object)
            .context("cannot load the XDP program; run as root")?;

        let mut sockets = XskMap::try_from(ebpf.map_mut("sockets").context("no socket map")?)?;
        for (index, queue) in (0..).zip(queues) {
            sockets.set(index, queue.socket.clone(), 0)?;
        }

        let program: &mut Xdp = (ebpf.program_mut("redirect").context("no program")?).try_into()?;
        program.load()?;
        program
            .attach(interface, XdpMode::Driver)
            .with_context(|| {
                format!("cannot attach to {interface}; it needs native XDP and no other program")
            })?;
        Ok(Self {
            _program: ebpf,
            _port_reservation: reservation,
        })
    }
}
