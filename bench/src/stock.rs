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
    Endpoint, EndpointConfig, ServerConfig, TokioRuntime, crypto::rustls::QuicServerConfig,
};
use rustix::net::sockopt;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};

pub(crate) const PORT: u16 = 4433;
/// What quicpath gives its own sockets.
const BUFFER_SIZE: usize = 4 << 20;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[arg(long)]
    cert: PathBuf,
    #[arg(long)]
    key: PathBuf,
}

pub(crate) async fn serve(args: &Args) -> Result<()> {
    let chain = vec![CertificateDer::from_pem_file(&args.cert)?];
    let mut tls = rustls::ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, PrivateKeyDer::from_pem_file(&args.key)?)?;
    tls.alpn_protocols = vec![quicpath_perf::ALPN.into()];
    let config = ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls)?));
    let endpoint = endpoint((Ipv6Addr::UNSPECIFIED, PORT).into(), Some(config))?;
    println!("ready backend=quinn-udp");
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

pub(crate) fn endpoint(address: SocketAddr, server: Option<ServerConfig>) -> Result<Endpoint> {
    let socket = UdpSocket::bind(address)?;
    sockopt::set_socket_recv_buffer_size_force(&socket, BUFFER_SIZE)?;
    sockopt::set_socket_send_buffer_size_force(&socket, BUFFER_SIZE)?;
    Ok(Endpoint::new(
        EndpointConfig::default(),
        server,
        socket,
        Arc::new(TokioRuntime),
    )?)
}
