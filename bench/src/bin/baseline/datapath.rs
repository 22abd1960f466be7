//! The flags that put a server on quicpath, as those of `quicpath serve` would.

use std::net::SocketAddr;

use quicpath::{Backend, Builder, Tx};

#[derive(clap::Args)]
pub(crate) struct Flags {
    #[arg(long, value_parser = ["xdp", "uring", "udp"])]
    backend: Option<String>,
    #[arg(long, requires = "backend")]
    iface: Option<String>,
    #[arg(long, requires = "backend", value_parser = ["xdp"])]
    tx: Option<String>,
}

impl Flags {
    /// `None` without a back end.
    pub(crate) fn builder(&self, address: SocketAddr) -> Option<Builder> {
        let backend = match self.backend.as_deref()? {
            "xdp" => Backend::Xdp,
            "uring" => Backend::Uring,
            _ => Backend::Udp,
        };
        let tx = if self.tx.is_some() { Tx::Xdp } else { Tx::Auto };
        let builder = Builder::new().listen(address).backend(backend).tx(tx);
        Some(self.iface.iter().fold(builder, Builder::interface))
    }
}
