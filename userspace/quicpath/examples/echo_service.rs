//! A QUIC echo server as it would run in production, with `echo.service` as its systemd unit.
//!
//! It starts as an ordinary user with four capabilities, and has none by the time it serves.
//! `quicpath stats` shows it.

use std::{env, net::UdpSocket, sync::Arc};

use quicpath::BoxError;
use quinn::rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use tokio::signal::unix::{SignalKind, signal};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let [_, address, chain, key] = &Vec::from_iter(env::args())[..] else {
        return Err("give an address with a port, a certificate chain and its key".into());
    };
    let chain = CertificateDer::pem_file_iter(chain)?.collect::<Result<_, _>>()?;
    let config = quinn::ServerConfig::with_single_cert(chain, PrivateKeyDer::from_pem_file(key)?)?;
    let (socket, runtime) = (UdpSocket::bind(address)?, Arc::new(quinn::TokioRuntime));

    let endpoint = quicpath::endpoint(Default::default(), Some(config), socket, runtime)?;
    quicpath::drop_capabilities()?;

    let mut stop = signal(SignalKind::terminate())?;
    println!("ready on {address}");
    loop {
        tokio::select! {
            Some(incoming) = endpoint.accept() => tokio::spawn(echo(incoming)),
            _ = stop.recv() => break,
        };
    }
    // Clients learn of the stop at once, and not by a timeout.
    endpoint.close(0u32.into(), b"stopping");
    endpoint.wait_idle().await;
    Ok(())
}

async fn echo(incoming: quinn::Incoming) -> Result<(), BoxError> {
    let connection = incoming.await?;
    loop {
        let (mut send, mut receive) = connection.accept_bi().await?;
        tokio::spawn(async move { tokio::io::copy(&mut receive, &mut send).await });
    }
}
