//! All workers behind one handle.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use quicpath::{Acceptor, Builder};
use quicpath_lab::Lab;
use quinn::{ConnectionError, TransportConfig};

use super::{echo, is_port_free};
use crate::support::*;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn each_connections_packets_and_timers_stay_on_the_worker_that_has_its_client() {
    for builder in each_back_end() {
        let lab = lab();
        let datapath = bind(&lab, builder.workers(3));
        let (monitor, mut workers) = (datapath.monitor(), BTreeSet::new());
        let acceptor = datapath.into_acceptor(server_config()).unwrap();
        while workers.len() < 3 {
            // The thread of each packet that the connection sends.
            let senders = Arc::new(Mutex::new(Vec::new()));
            let noted = senders.clone();
            let note = move || {
                noted
                    .lock()
                    .unwrap()
                    .push(thread::current().name().unwrap().to_owned())
            };
            let (mut config, mut transport) = (server_config(), TransportConfig::default());
            transport.congestion_controller_factory(FixedWindow::new(100_000, note));
            transport.keep_alive_interval(Some(Duration::from_millis(5)));
            config.transport_config(transport.into());
            let sent_by = || {
                let stats = monitor.stats().unwrap().workers;
                Vec::from_iter(
                    stats
                        .iter()
                        .map(|it| it.get("tx_ring").unwrap() + it.get("tx_socket").unwrap()),
                )
            };
            let before = sent_by();

            let dialling = Client::on(&lab.client).dial(V4, &[quicpath_app::perf::ALPN]);
            let accepted = soon(acceptor.accept())
                .await
                .unwrap()
                .accept_with(config.into());
            echo!(accepted.unwrap());
            let connection = soon(dialling).await.unwrap();
            expect_echo(&connection, 200_000).await;
            let sends = || senders.lock().unwrap().len();
            let until_now = sends();
            eventually("the timer's pings", || sends() > until_now + 5).await;
            connection.close(0u32.into(), b"");

            let threads = BTreeSet::from_iter(senders.lock().unwrap().clone());
            let after = sent_by();
            let busiest = (0..3)
                .max_by_key(|&worker| after[worker] - before[worker])
                .unwrap();
            assert_eq!(threads, [format!("quicpath-{busiest}")].into());
            workers.insert(busiest);
        }
    }
}

async fn with_one_client(lab: &Lab, builder: Builder) -> (Acceptor, quinn::Connection) {
    let builder = builder.workers(2).shutdown_grace(2 * PATIENCE);
    let acceptor = bind(lab, builder).into_acceptor(server_config()).unwrap();
    let dialling = Client::on(&lab.client).dial(V4, &[quicpath_app::perf::ALPN]);
    let incoming = soon(acceptor.accept()).await.unwrap();
    echo!(incoming);
    (acceptor, soon(dialling).await.unwrap())
}

/// The connection's own task is on this runtime's one thread, so a call that blocked would hang.
#[tokio::test]
async fn shutting_down_and_waiting_block_no_thread() {
    for builder in each_back_end() {
        let lab = lab();
        let (acceptor, connection) = with_one_client(&lab, builder).await;
        let shut_down = async { acceptor.shutdown() };
        let (none, ()) = soon(async { tokio::join!(acceptor.accept(), shut_down) }).await;
        assert!(none.is_none());
        let finish = async {
            expect_echo(&connection, 1_000_000).await;
            connection.close(0u32.into(), b"");
        };
        soon(async { tokio::join!(acceptor.finished(), finish) })
            .await
            .0
            .unwrap();
        eventually("a free port", || is_port_free(&lab)).await;
    }
}

#[tokio::test]
async fn an_acceptor_that_is_dropped_lets_its_connections_finish() {
    let lab = lab();
    let (acceptor, connection) = with_one_client(&lab, Builder::new()).await;
    drop(acceptor);
    expect_echo(&connection, 1_000_000).await;
    connection.close(0u32.into(), b"");
    expect_no_program(&lab).await;
    eventually("a free port", || is_port_free(&lab)).await;
}

#[tokio::test]
async fn a_client_that_is_held_past_the_end_keeps_no_port_and_fails_at_once() {
    for builder in each_back_end() {
        let lab = lab();
        let acceptor = bind(&lab, builder).into_acceptor(server_config()).unwrap();
        let _dialling = Client::on(&lab.client).dial(V4, &[quicpath_app::perf::ALPN]);
        let incoming = soon(acceptor.accept()).await.unwrap();
        acceptor.shutdown();
        soon(acceptor.finished()).await.unwrap();
        eventually("a free port", || is_port_free(&lab)).await;
        let error = soon(incoming).await.unwrap_err();
        assert!(
            matches!(error, ConnectionError::TransportError(_)),
            "{error}"
        );
    }
}
