//! Linux 6.1.

use quicpath::{Builder, Tx};

use super::virtio;
use crate::support::*;

#[tokio::test]
#[ignore = "runs in `cargo xtask vm`"]
async fn zero_copy_is_refused_with_the_reason_and_the_least_privilege_suffices() {
    let lab = virtio(1);
    let mut insisting = quicpath(&lab.server, "serve --iface eth0 --zero-copy on");
    assert_names(&complaint(&mut insisting), &["eth0", "zero-copy"]);

    let served = Served::launched(lab, "--iface eth0 --workers 2", |lab, _| {
        lab.server.command_with(&AS_SERVICE, built("quicpath"))
    });
    assert!(
        served
            .process
            .ready_line()
            .contains("backend=xdp zero_copy=false"),
        "{}",
        served.process.log()
    );
    served.expect_fast_flow(V4).await;
    for kind in ["socket_programs", "socket_filter"] {
        assert_eq!(served.fallback(kind), None);
    }

    // A client's port has the program that the one call's socket has.
    let mut client = (served.lab.client).command_with(&AS_SERVICE, built("quicpath"));
    let words = format!("perf {V4} -n 10 --iface eth0 --backend xdp");
    let ended = client.args(words.split(' ')).output().unwrap();
    let log = String::from_utf8_lossy(&ended.stderr);
    assert!(ended.status.success() && !log.contains("BPF"), "{log}");
}

#[tokio::test]
#[ignore = "runs in `cargo xtask vm`"]
async fn every_back_end_carries_http3_and_uploads_and_sheds_junk() {
    for flags in BACKENDS {
        let served = Served::new(virtio(2), &format!("{flags} --workers 2"));
        served
            .http3(V6)
            .await
            .expect_file(&served.put_file(1_000_000))
            .await;
        transfer(&served.perf(V4).await, 1_000_000, 0).await;
        served.send_short_initial();
        eventually("a drop", || served.outcome("drop_short_initial") == 1).await;
    }
}

/// This kernel sends 32 frames for each kick, and does not say so until the last.
#[tokio::test]
#[ignore = "runs in `cargo xtask vm`"]
async fn the_last_flush_empties_the_tx_ring() {
    let lab = virtio(1);
    let builder = Builder::new().interface("eth0").lease(LONG_LEASE);
    let (server, mut client, hello) = Raw::pair(&lab, builder.tx(Tx::Xdp)).await;
    let before = server.count("tx_ring");
    for _ in 0..2 {
        let train = hello.reply([0x40; 50 * 100]);
        server.send_train(&train, Some(100)).await;
    }
    assert_eq!(server.count("tx_ring") - before, 100);
    drop(server);
    for _ in 0..100 {
        assert_eq!(client.receive().await.payload.len(), 100);
    }
}
