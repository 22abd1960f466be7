//! The front end for noq. The conformance suite tests its socket.

use std::{sync::Arc, time::Duration};

use noq::{
    PathStatus, TransportConfig,
    crypto::rustls::{QuicClientConfig, QuicServerConfig},
};
use quicpath::{BoxError, Builder};
use quicpath_app::{Trust, perf::ALPN};

use super::{echo, expect_echoes, expect_echoes_by_xdp, rotation::expect_rotation};
use crate::support::*;

fn multipath() -> Arc<TransportConfig> {
    let mut transport = TransportConfig::default();
    transport.max_concurrent_multipath_paths(8);
    transport.into()
}

fn config() -> noq::ServerConfig {
    let mut config =
        noq::ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(server_tls()).unwrap()));
    config.transport_config(multipath());
    config
}

async fn serve_echo(endpoint: noq::Endpoint) -> Result<(), BoxError> {
    while let Some(incoming) = endpoint.accept().await {
        echo!(incoming);
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn one_call_serves_on_every_back_end() {
    let inferred = lab();
    let endpoint = inside(&inferred.server, || {
        quicpath::noq_server(config(), V4).unwrap()
    });
    tokio::spawn(serve_echo(endpoint));
    expect_echoes_by_xdp(&inferred, 4, 1_000_000).await;

    for builder in each_back_end() {
        let lab = lab();
        tokio::spawn(serve_echo(
            bind(&lab, builder.workers(1))
                .into_noq_server(config())
                .unwrap(),
        ));
        expect_echoes(&lab, 4, 1_000_000).await;
    }
}

#[tokio::test]
async fn workers_retry_with_the_key_file_and_rotate_their_certificate() {
    let (lab, keys) = (lab(), tempfile::tempdir().unwrap());
    let builder = Builder::new().workers(3).key_file(keys.path().join("keys"));
    let server = bind(&lab, builder.shutdown_grace(Duration::ZERO)).serve_noq(
        config(),
        async |endpoint, _| {
            while let Some(incoming) = endpoint.accept().await {
                if incoming.remote_address_validated() {
                    echo!(incoming);
                } else {
                    incoming.retry()?;
                }
            }
            Ok(())
        },
    );
    let server = server.unwrap();
    expect_rotation(&lab, || server.set_server_config(config())).await;
    server.shutdown();
    soon(server.finished()).await.unwrap();
}

#[tokio::test]
async fn every_path_of_a_multipath_connection_is_steered_to_its_worker() {
    for builder in each_back_end() {
        let lab = lab_with_queues(4);
        let others = Vec::from_iter((10..16).map(|host| format!("10.77.0.{host}")));
        for ip in &others {
            run(&lab.server, &format!("ip address add {ip}/24 dev eth0"));
        }
        let datapath = bind(&lab, builder.workers(4).shutdown_grace(Duration::ZERO));
        let monitor = datapath.monitor();
        let _server = datapath
            .serve_noq(config(), |endpoint, _| serve_echo(endpoint))
            .unwrap();

        let client = inside(&lab.client, || {
            noq::Endpoint::client("0.0.0.0:0".parse().unwrap()).unwrap()
        });
        let tls = QuicClientConfig::try_from(Trust::Anyone.client_config(ALPN).unwrap());
        let mut settings = noq::ClientConfig::new(Arc::new(tls.unwrap()));
        settings.transport_config(multipath());
        let connection = soon(client.connect_with(settings, V4, "localhost").unwrap())
            .await
            .unwrap();
        let expect_echo = async || {
            let (mut send, mut receive) = connection.open_bi().await.unwrap();
            send.write_all(&random_bytes(100_000)).await.unwrap();
            send.finish().unwrap();
            assert!(soon(receive.read_to_end(100_000)).await.unwrap() == random_bytes(100_000));
        };
        // The server's IDs for further paths have come by the end of this.
        expect_echo().await;
        if monitor.stats().unwrap().backend == quicpath::Backend::Xdp {
            expect_all_by_xdp(&lab.server, expect_echo).await;
        }

        let mut in_use = connection.path(noq::PathId::ZERO).unwrap();
        for ip in &others {
            let address = std::net::SocketAddr::new(ip.parse().unwrap(), V4.port());
            let path = soon(connection.open_path(address, PathStatus::Available))
                .await
                .unwrap();
            in_use.set_status(PathStatus::Backup).unwrap();
            expect_echo().await;
            let stats = path.stats();
            assert!(
                stats.udp_tx.bytes > 50_000 && stats.udp_rx.bytes > 0,
                "{stats:?}"
            );
            in_use = path;
        }

        let workers = monitor.stats().unwrap().workers;
        let has_received = |worker: &&quicpath::Counters| {
            worker.get("rx_xsk") > Some(0) || worker.get("rx_socket") > Some(0)
        };
        assert_eq!(
            workers.iter().filter(has_received).count(),
            1,
            "{workers:?}"
        );
        assert_eq!(total(&monitor, "strays_forwarded"), 0);
    }
}
