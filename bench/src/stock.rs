//! The baseline: stock quinn on its own UDP socket, with GSO, GRO and raised buffers.
//!
//! It has the same perf server, TLS provider, transport settings, allocator and kind of runtime
//! as `quicpath serve`, so that only the datapath differs.

use std::{
    net::{Ipv6Addr, SocketAddr, UdpSocket},
    path::PathBuf,
    sync::Arc,
};

use anyhow::Result;
use quinn::{
    Endpoint, EndpointConfig, Runtime, ServerConfig, TokioRuntime, crypto::rustls::QuicServerConfig,
};
use rustix::net::sockopt;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};

use crate::one_by_one::OneByOne;

pub(crate) const PORT: u16 = 4433;
/// What quicpath gives its own sockets.
const BUFFER_SIZE: usize = 4 << 20;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[arg(long)]
    cert: PathBuf,
    #[arg(long)]
    key: PathBuf,
    #[arg(long)]
    one_by_one: bool,
}

pub(crate) async fn serve(args: &Args) -> Result<()> {
    let chain = vec![CertificateDer::from_pem_file(&args.cert)?];
    let mut tls = rustls::ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, PrivateKeyDer::from_pem_file(&args.key)?)?;
    tls.alpn_protocols = vec![quicpath_perf::ALPN.into()];
    let config = ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls)?));
    let socket = socket((Ipv6Addr::UNSPECIFIED, PORT).into())?;
    let socket = match args.one_by_one {
        true => Arc::new(OneByOne::new(socket)?),
        false => TokioRuntime.wrap_udp_socket(socket)?,
    };
    println!(
        "ready backend=quinn-udp gso_segments={}",
        socket.max_transmit_segments()
    );
    let endpoint = Endpoint::new_with_abstract_socket(
        EndpointConfig::default(),
        Some(config),
        socket,
        Arc::new(TokioRuntime),
    )?;
    while let Some(incoming) = endpoint.accept().await {
        tokio::spawn(async move {
            if let Ok(connection) = incoming.await {
                quicpath_perf::serve(connection).await;
            }
        });
    }
    Ok(())
}

pub(crate) fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

pub(crate) fn socket(address: SocketAddr) -> Result<UdpSocket> {
    let socket = UdpSocket::bind(address)?;
    sockopt::set_socket_recv_buffer_size_force(&socket, BUFFER_SIZE)?;
    sockopt::set_socket_send_buffer_size_force(&socket, BUFFER_SIZE)?;
    Ok(socket)
}
