//! An ordinary quinn or noq program, as it is and after each step of moving it to quicpath.
//!
//! It has a task for each connection and stream, rustls at its defaults, and one room behind a
//! mutex. With one worker its runtime is a current-thread one, and with more a multi-thread one.

use std::{
    fs::{self, DirEntry},
    net::SocketAddr,
    path::Path,
    sync::Arc,
};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use quicpath::Datapath;
use quicpath_app::{
    measure::{load::FAN_OUT_ALPN, stock},
    perf,
};
use rustix::{
    fs::getxattr,
    thread::{CapabilitySet, capabilities, set_capabilities},
};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Step {
    Unchanged,
    OneCall,
    Acceptor,
    Closure,
    NoqUnchanged,
    NoqOneCall,
}

/// Makes a module with the application for a stack. Both have the same names.
macro_rules! application {
    ($module:ident, $stack:ident, $read_chunks:ident) => {
        mod $module {
            use std::sync::{Arc, PoisonError, RwLock};

            use anyhow::Result;
            use bytes::Bytes;
            use $stack::{
                Connection, Endpoint, Incoming, RecvStream, SendStream, ServerConfig,
                crypto::rustls::{HandshakeData, QuicServerConfig},
            };

            static FILLER: [u8; 1 << 20] = [0; _];
            static ROOM: RwLock<Vec<Connection>> = RwLock::new(Vec::new());

            pub(super) fn config(tls: rustls::ServerConfig) -> Result<ServerConfig> {
                Ok(ServerConfig::with_crypto(Arc::new(
                    QuicServerConfig::try_from(tls)?,
                )))
            }

            pub(super) async fn serve(endpoint: Endpoint) {
                while let Some(incoming) = endpoint.accept().await {
                    tokio::spawn(serve_client(incoming));
                }
            }

            pub(super) async fn serve_client(incoming: Incoming) -> Option<()> {
                let connection = incoming.await.ok()?;
                let handshake = connection
                    .handshake_data()?
                    .downcast::<HandshakeData>()
                    .ok()?;
                if handshake.protocol? == super::FAN_OUT_ALPN {
                    return fan_out(connection).await;
                }
                tokio::spawn(echo(connection.clone()));
                loop {
                    let (send, receive) = connection.accept_bi().await.ok()?;
                    tokio::spawn(respond(send, receive));
                }
            }

            async fn echo(connection: Connection) -> Option<()> {
                loop {
                    connection
                        .send_datagram(connection.read_datagram().await.ok()?)
                        .ok()?;
                }
            }

            async fn fan_out(connection: Connection) -> Option<()> {
                ROOM.write()
                    .unwrap_or_else(PoisonError::into_inner)
                    .push(connection.clone());
                loop {
                    let datagram = connection.read_datagram().await.ok()?;
                    for member in &*ROOM.read().unwrap_or_else(PoisonError::into_inner) {
                        if member.stable_id() != connection.stable_id() {
                            let _ = member.send_datagram(datagram.clone());
                        }
                    }
                }
            }

            async fn respond(mut send: SendStream, mut receive: RecvStream) -> Option<()> {
                let mut size = [0; 8];
                receive.read_exact(&mut size).await.ok()?;
                let mut chunks = [const { Bytes::new() }; 16];
                while receive.$read_chunks(&mut chunks).await.ok()?.is_some() {}
                let mut left = u64::from_be_bytes(size) as usize;
                while left > 0 {
                    let chunk = &FILLER[..left.min(FILLER.len())];
                    send.write_chunk(Bytes::from_static(chunk)).await.ok()?;
                    left -= chunk.len();
                }
                send.finish().ok()
            }
        }
    };
}

application!(on_quinn, quinn, read_chunks);
application!(on_noq, noq, read_many_chunks);

pub(crate) fn tls(cert: &Path, key: &Path) -> Result<rustls::ServerConfig> {
    let chain = CertificateDer::pem_file_iter(cert)?.collect::<Result<_, _>>()?;
    let provider = rustls::crypto::aws_lc_rs::default_provider();
    let mut tls = rustls::ServerConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, PrivateKeyDer::from_pem_file(key)?)?;
    tls.alpn_protocols = vec![perf::ALPN.into(), FAN_OUT_ALPN.into()];
    Ok(tls)
}

/// On a socket with raised buffers, which `Endpoint::server` would not have.
pub(crate) async fn serve_on_socket(
    step: Step,
    tls: rustls::ServerConfig,
    address: SocketAddr,
    wants_xdp: bool,
) -> Result<()> {
    let socket = stock::listen(address, None)?;
    if !wants_xdp {
        let mut held = capabilities(None)?;
        held.effective = CapabilitySet::empty();
        set_capabilities(None, held)?;
    }
    let is_moved = matches!(step, Step::OneCall | Step::NoqOneCall);
    if matches!(step, Step::NoqUnchanged | Step::NoqOneCall) {
        let (config, runtime) = (Some(on_noq::config(tls)?), Arc::new(noq::TokioRuntime));
        let new = if is_moved {
            quicpath::noq_endpoint
        } else {
            noq::Endpoint::new
        };
        let endpoint = new(Default::default(), config, socket, runtime)?;
        announce("noq", is_moved, wants_xdp)?;
        on_noq::serve(endpoint).await;
    } else {
        let (config, runtime) = (Some(on_quinn::config(tls)?), Arc::new(quinn::TokioRuntime));
        let new = if is_moved {
            quicpath::endpoint
        } else {
            quinn::Endpoint::new
        };
        let endpoint = new(Default::default(), config, socket, runtime)?;
        announce("quinn", is_moved, wants_xdp)?;
        on_quinn::serve(endpoint).await;
    }
    Ok(())
}

/// The one call never fails for want of AF_XDP, so this looks for the sockets.
fn announce(stack: &str, is_moved: bool, wants_xdp: bool) -> Result<()> {
    let is_xdp = |file: &DirEntry| {
        let mut protocol = [0; 32];
        getxattr(file.path(), "system.sockprotoname", &mut protocol).is_ok()
            && protocol.starts_with(b"XDP")
    };
    let has_xdp = fs::read_dir("/proc/self/fd")?
        .flatten()
        .any(|it| is_xdp(&it));
    ensure!(has_xdp == wants_xdp, "AF_XDP is not as it was asked for");
    match (is_moved, has_xdp) {
        (false, _) => println!("ready backend={stack}-gso"),
        (true, false) => println!("ready backend=udp"),
        (true, true) => println!("ready backend=xdp"),
    }
    Ok(())
}

pub(crate) async fn serve_on_workers(
    step: Step,
    tls: rustls::ServerConfig,
    datapath: Datapath,
) -> Result<()> {
    match step {
        Step::Acceptor => {
            let acceptor = datapath.into_acceptor(on_quinn::config(tls)?)?;
            while let Some(incoming) = acceptor.accept().await {
                tokio::spawn(on_quinn::serve_client(incoming));
            }
        }
        _ => {
            let serve = async |endpoint, _| {
                on_quinn::serve(endpoint).await;
                Ok(())
            };
            datapath
                .serve(on_quinn::config(tls)?, serve)?
                .finished()
                .await?;
        }
    }
    Ok(())
}
