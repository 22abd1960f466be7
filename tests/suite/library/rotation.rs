//! One call gives every worker a new certificate.

use std::{
    sync::{Arc, Mutex, mpsc},
    time::Duration,
};

use quicpath::Builder;
use quicpath_lab::Lab;
use rustls::pki_types::CertificateDer;
use tokio::sync::oneshot;

use super::{echo, serve_echo};
use crate::support::*;

pub(super) fn certificate(connection: &quinn::Connection) -> CertificateDer<'static> {
    let chain = connection.peer_identity().unwrap();
    chain.downcast::<Vec<CertificateDer>>().unwrap().remove(0)
}

/// An open connection goes on, and clients on all workers get the same new certificate.
pub(super) async fn expect_rotation(lab: &Lab, rotate: impl FnOnce()) {
    let connect = async || Client::on(&lab.client).perf(V4).await;
    let old = connect().await;
    rotate();
    let new = certificate(&connect().await);
    assert_ne!(new, certificate(&old));
    for _ in 0..12 {
        assert_eq!(certificate(&connect().await), new);
    }
    expect_echo(&old, 1000).await;
}

fn builder(workers: usize) -> Builder {
    Builder::new()
        .workers(workers)
        .shutdown_grace(Duration::ZERO)
}

#[tokio::test]
async fn at_every_step() {
    let one_call = lab();
    let endpoint = bind(&one_call, builder(1))
        .into_server(server_config())
        .unwrap();
    tokio::spawn(serve_echo(endpoint.clone()));
    expect_rotation(&one_call, || {
        endpoint.set_server_config(Some(server_config()))
    })
    .await;

    let all_cores = lab();
    let acceptor = Arc::new(
        bind(&all_cores, builder(3))
            .into_acceptor(server_config())
            .unwrap(),
    );
    let accepting = acceptor.clone();
    tokio::spawn(async move {
        while let Some(incoming) = accepting.accept().await {
            echo!(incoming);
        }
    });
    expect_rotation(&all_cores, || acceptor.set_server_config(server_config())).await;

    let closure = lab();
    let server = bind(&closure, builder(3))
        .serve(server_config(), |endpoint, _| serve_echo(endpoint))
        .unwrap();
    expect_rotation(&closure, || server.set_server_config(server_config())).await;

    let direct = lab();
    let server = bind(&direct, builder(3)).serve_direct(server_config(), async |endpoint, _| {
        while let Some(incoming) = endpoint.accept().await {
            tokio::task::spawn_local(async move {
                let connection = incoming.await.ok()?;
                let (mut send, mut receive) = connection.accept_bi().await.ok()?;
                tokio::io::copy(&mut receive, &mut send).await.ok()?;
                drop(send);
                Some(connection.closed().await)
            });
        }
        Ok(())
    });
    let server = server.unwrap();
    expect_rotation(&direct, || server.set_server_config(server_config())).await;
}

#[tokio::test]
async fn a_retry_token_from_before_holds_afterwards() {
    let (lab, keys) = (lab(), tempfile::tempdir().unwrap());
    let pause = Arc::new(Mutex::new(
        None::<(oneshot::Sender<()>, mpsc::Receiver<()>)>,
    ));
    let pause_of_worker = pause.clone();
    let datapath = bind(&lab, builder(1).key_file(keys.path().join("keys")));
    let server = datapath.serve(server_config(), move |endpoint, _| {
        let pause = pause_of_worker.clone();
        async move {
            while let Some(incoming) = endpoint.accept().await {
                if incoming.remote_address_validated() {
                    echo!(incoming);
                    continue;
                }
                incoming.retry()?;
                // The token is made, and the Retry cannot leave while this thread blocks.
                if let Some((retried, rotated)) = pause.lock().unwrap().take() {
                    retried.send(()).unwrap();
                    rotated.recv()?;
                }
            }
            Ok(())
        }
    });
    let server = server.unwrap();
    let old = certificate(&Client::on(&lab.client).perf(V4).await);

    let ((retried, has_retried), (rotated, has_rotated)) = (oneshot::channel(), mpsc::channel());
    *pause.lock().unwrap() = Some((retried, has_rotated));
    let dialling = Client::on(&lab.client).dial(V4, &[quicpath_app::perf::ALPN]);
    soon(has_retried).await.unwrap();
    server.set_server_config(server_config());
    rotated.send(()).unwrap();
    assert_ne!(certificate(&soon(dialling).await.unwrap()), old);
}
