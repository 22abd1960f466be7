//! igb resets its link for each attach and detach, so a takeover must do without them.

use std::{mem, time::Duration};

use quicpath_app::perf::{self, request};
use quicpath_lab::{Lab, Process};
use quinn::TransportConfig;
use tokio::sync::watch;

use super::igb::{DEFAULT, Mode, expect_mode_and_mtu, igb};
use crate::support::*;

fn carrier_changes(lab: &Lab) -> u64 {
    let links = lab.server.json("ip -j -s -s link show eth0").unwrap();
    links[0]["stats64"]["tx"]["carrier_changes"]
        .as_u64()
        .unwrap()
}

/// Before each takeover a client connects, and it keeps asking until the next but one.
pub(super) async fn expect_takeovers_without_a_reset(count: usize, idle_timeout: Duration) {
    let (lab, flags) = (igb(2), format!("{DEFAULT} --workers 2 --user nobody"));
    let at_first = carrier_changes(&lab);
    let mut served = Served::new(lab, &flags);
    assert_eq!(
        carrier_changes(&served.lab),
        at_first + 2,
        "one reset, which is over"
    );

    let ((takeovers, _), mut clients, mut old) = (watch::channel(0), Vec::new(), Vec::new());
    for takeover in 1..=count {
        let mut transport = TransportConfig::default();
        transport.max_idle_timeout(Some(idle_timeout.try_into().unwrap()));
        let dialling = served.client().dial_with(V4, &[perf::ALPN], transport);
        let (connection, done) = (soon(dialling).await.unwrap(), takeovers.subscribe());
        // The first stays to the end.
        let last = if takeover == 1 { count } else { takeover + 1 };
        clients.push(tokio::spawn(async move {
            while *done.borrow() <= last {
                soon(request(&connection, 2000, 20_000)).await.unwrap();
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
            connection.close(0u32.into(), b"");
        }));
        let new = Process::serve(&mut served.successor(served.quicpath(""), &flags)).unwrap();
        assert_eq!(new.ready_field("zero_copy"), Some("true"), "{}", new.log());
        old.push(mem::replace(&mut served.process, new));
        takeovers.send_replace(takeover);
    }
    takeovers.send_replace(usize::MAX);
    for client in clients {
        soon(client).await.unwrap();
    }
    for mut process in old {
        assert!(process.wait().unwrap().success());
    }
    expect_mode_and_mtu(&served, Mode::ZeroCopy, 1500).await;
    assert_eq!(carrier_changes(&served.lab), at_first + 2);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "runs in `cargo xtask vm`"]
async fn a_start_resets_the_link_once_and_a_takeover_never() {
    expect_takeovers_without_a_reset(2, PATIENCE).await;
}
