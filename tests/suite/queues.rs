//! Many queues, and the ways in which a worker polls one.

use quicpath_app::perf::request;
use quicpath_lab::{Lab, Profile};

use crate::{steering::download_while_the_port_changes, support::*};

#[tokio::test]
async fn sixty_four_queues_take_less_than_512_mb_and_a_migration_takes_the_kernel_socket() {
    let lab = Lab::with_queues(Profile::Wire, 64, 64).unwrap();
    let served = Served::new(lab, &format!("{XDP} --workers 64 --lease 1s"));
    let frames = ["rx_frames", "tx_frames"].map(|name| served.per_queue(name));
    assert_eq!(frames[0].len(), 64);
    assert!(frames.concat().iter().sum::<u64>() * 2048 < 512_000_000);

    download_while_the_port_changes(&served).await;
    assert!(served.outcome("pass_other_queue") > 0);
    for _ in 0..8 {
        served
            .expect_fast_path(&served.client().perf(V6).await)
            .await;
    }
}

#[tokio::test]
async fn busy_polling_is_preferred_where_the_host_defers_interrupts() {
    let flags = format!("{XDP} --busy-poll");
    Served::new(lab(), &flags)
        .await_log("the interrupts of eth0 stay on")
        .await;

    // The lab's own sysfs is seen only in a mount namespace.
    let defer = "mount -t sysfs lab /sys && echo 2 >/sys/class/net/eth0/napi_defer_hard_irqs \
                 && echo 200000 >/sys/class/net/eth0/gro_flush_timeout && exec \"$@\"";
    let served = Served::launched(lab(), &flags, |lab, _| {
        let mut command = lab.server.command("unshare");
        command
            .args(["--mount", "sh", "-c", defer, "sh"])
            .arg(built("quicpath"));
        command
    });
    served
        .await_log("busy polling keeps the interrupts of eth0 off")
        .await;
    let connection = served.client().perf(V4).await;
    served.expect_fast_path(&connection).await;
    soon(request(&connection, 1_000_000, 1_000_000))
        .await
        .unwrap();
}

#[tokio::test]
async fn with_busy_polling_io_uring_polls_the_driver_or_says_that_it_cannot() {
    let served = Served::new(lab(), &format!("{URING} --workers 1 --busy-poll"));
    let connection = served.client().perf(V4).await;
    for _ in 0..50 {
        soon(request(&connection, 1000, 1000)).await.unwrap();
    }
    // The kernel leaves the line out while the ring is in use.
    eventually("a registered NAPI", || {
        served.descriptor_info("NAPI:") == ["enabled"]
            || served.process.log().contains("io_uring does not poll")
    })
    .await;
}
