//! What a program can do to a worker's endpoint, or to its sockets, that would cost it clients.

use std::{io::ErrorKind, sync::Arc, time::Duration};

use quicpath::Builder;
use tokio::sync::mpsc;

use super::{expect_echo, expect_echoes, serve_echo};
use crate::{
    library::{bind, server_config},
    support::*,
};

#[tokio::test]
async fn a_configuration_that_is_set_during_a_drain_lets_no_client_in() {
    for builder in each_back_end() {
        let (lab, (has_set, sets)) = (lab(), mpsc::unbounded_channel());
        let datapath = bind(&lab, builder.workers(1).shutdown_grace(2 * PATIENCE));
        let (monitor, mut sets) = (datapath.monitor(), sets);
        let server = datapath.serve(server_config(), move |endpoint, worker| {
            let (has_set, own) = (has_set.clone(), endpoint.clone());
            tokio::spawn(async move {
                worker.stopping().await;
                tokio::time::sleep(Duration::from_millis(10)).await;
                own.set_server_config(Some(server_config()));
                has_set.send(())
            });
            serve_echo(endpoint)
        });
        let (server, open) = (server.unwrap(), Client::on(&lab.client).perf(V4).await);
        server.shutdown();
        soon(sets.recv()).await;
        tokio::select! {
            late = Client::on(&lab.client).dial(V4, &[quicpath_app::perf::ALPN]) => panic!("{late:?}"),
            () = eventually("a counted drop", || total(&monitor, "drop_rx_draining") > 0) => {}
        }
        expect_echo(&open, 1_000_000).await;
        open.close(0u32.into(), b"");
        soon(server.finished()).await.unwrap();
    }
}

#[tokio::test]
async fn rebinding_a_workers_endpoint_is_refused_and_costs_no_client() {
    let lab = lab();
    let datapath = bind(
        &lab,
        Builder::new().workers(2).shutdown_grace(Duration::ZERO),
    );
    let _there = lab.server.enter().unwrap();
    let server = datapath.serve(server_config(), |endpoint, _| {
        let error = endpoint
            .rebind(std::net::UdpSocket::bind("[::]:0").unwrap())
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains("start a new datapath"));
        serve_echo(endpoint)
    });
    expect_echoes(&lab, 8, 1000).await;
    let server = server.unwrap();
    server.shutdown();
    soon(server.finished()).await.unwrap();
}

#[tokio::test]
async fn the_other_sockets_take_the_clients_of_one_that_was_dropped() {
    if passed_alone() {
        return;
    }
    for (builder, was_opened) in each_back_end()
        .into_iter()
        .flat_map(|it| [(it.clone(), false), (it, true)])
    {
        let lab = lab();
        let mut sockets = bind(&lab, builder.workers(3)).into_sockets().unwrap();
        let dropped = sockets.remove(1);
        drop(was_opened.then(|| dropped.open().unwrap()));
        for socket in sockets {
            let ((socket, config), runtime) =
                (socket.open().unwrap(), Arc::new(quinn::TokioRuntime));
            let endpoint = quinn::Endpoint::new_with_abstract_socket(
                config,
                Some(server_config()),
                socket,
                runtime,
            );
            tokio::spawn(serve_echo(endpoint.unwrap()));
        }
        expect_echoes(&lab, 24, 10_000).await;
    }
}
