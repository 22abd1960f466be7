//! How a worker waits for packets: by busy polling, and asleep when there are none.

use std::{fs, time::Duration};

use crate::support::*;

#[tokio::test]
async fn busy_polling_is_preferred_where_the_host_defers_interrupts() {
    let flags = format!("{XDP} --busy-poll");
    let setting = "napi_defer_hard_irqs";
    Served::new(lab(), &flags).await_log(setting).await;

    // The lab's own sysfs is seen only in a mount namespace.
    let defer = "mount -t sysfs lab /sys; cd /sys/class/net/eth0
        echo 2 > napi_defer_hard_irqs; echo 200000 > gro_flush_timeout; cd /";
    let served = Served::after_script(lab(), &flags, defer);
    served.await_log("interrupts").await;
    assert!(!served.process.log().contains(setting));
    let connection = served.perf(V4).await;
    served.expect_fast_path(&connection).await;
    transfer(&connection, 1_000_000, 1_000_000).await;
}

#[tokio::test]
async fn with_busy_polling_io_uring_polls_the_driver_or_says_that_it_cannot() {
    let served = Served::new(lab(), &format!("{URING} --workers 1 --busy-poll"));
    let connection = served.perf(V4).await;
    for _ in 0..50 {
        transfer(&connection, 1000, 1000).await;
    }
    // The kernel leaves the line out while the ring is in use.
    eventually("a registered NAPI", || {
        served.descriptor_info("NAPI:") == ["enabled"]
            || served.fallback("uring_busy_poll").is_some()
    })
    .await;
}

#[tokio::test]
async fn busy_polling_stops_when_traffic_does() {
    for flags in [XDP, URING, UDP] {
        let served = Served::new(lab(), &format!("{flags} --busy-poll=20ms"));
        let connection = served.perf(V4).await;
        transfer(&connection, 1_000_000, 1_000_000).await;
        soon(async {
            let mut polls = 0;
            while polls == 0 || polls != served.total("busy_polls") {
                polls = served.total("busy_polls");
                tokio::time::sleep(std::time::Duration::from_millis(300)).await;
            }
        })
        .await;
    }
}

/// Side by side, since each takes seconds of silence.
#[test]
fn without_traffic_no_thread_wakes() {
    std::thread::scope(|scope| {
        for flags in BACKENDS {
            scope.spawn(|| expect_sleep(flags));
        }
    });
}

#[tokio::main(flavor = "current_thread")]
async fn expect_sleep(flags: &str) {
    let served = Served::new(lab(), flags);
    let connection = served.perf(V4).await;
    if flags.contains("xdp") {
        served.expect_fast_path(&connection).await;
    }
    transfer(&connection, 1_000_000, 1_000_000).await;
    tokio::time::sleep(Duration::from_secs(1)).await;

    let fields = ["voluntary_ctxt_switches", "nonvoluntary_ctxt_switches"];
    let activity = || {
        let switches: u64 = fields
            .iter()
            .flat_map(|field| served.thread_status(field))
            .sum();
        let stat = fs::read_to_string(format!("/proc/{}/stat", served.process.id())).unwrap();
        let ticks = stat
            .split(' ')
            .skip(13)
            .take(2)
            .map(|ticks| ticks.parse::<u64>().unwrap());
        switches + ticks.sum::<u64>()
    };
    let before = activity();
    tokio::time::sleep(Duration::from_secs(2)).await;
    // The kernel may announce a change to a neighbour.
    assert!(activity() - before <= 3, "{flags}");
}
