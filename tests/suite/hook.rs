//! The interface's XDP hook, as it passes from one process to another.

use std::mem;

use quicpath_app::perf::request;
use quicpath_lab::Process;
use rustix::process::Signal;

use crate::support::*;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_takeover_replaces_the_program_in_the_same_link() {
    let flags = format!("{XDP} --user nobody");
    let mut served = Served::new(lab(), &flags);
    let (link, program) = (
        served.descriptor_info("link_id:"),
        served.lab.server.xdp_program().unwrap(),
    );
    assert_eq!(link.len(), 1);
    let old_connection = served.client().perf(V4).await;

    // It fails after it has put its own program into the link.
    let socket = served.root().join("socket");
    std::os::unix::net::UnixDatagram::bind(&socket).unwrap();
    let failing = format!("{flags} --capture {}", socket.display());
    assert!(complaint(&mut served.successor(served.quicpath(""), &failing)).contains("capture"));
    eventually("the old program", || {
        served.lab.server.xdp_program().unwrap() == program
    })
    .await;

    let new = Process::serve(&mut served.successor(served.quicpath(""), &flags)).unwrap();
    let _old = mem::replace(&mut served.process, new);
    assert_eq!(served.descriptor_info("link_id:"), link);
    assert_ne!(served.lab.server.xdp_program().unwrap(), program);
    served
        .expect_fast_path(&served.client().perf(V4).await)
        .await;
    soon(request(&old_connection, 1000, 1000)).await.unwrap();

    served.process.stop(Signal::KILL).unwrap();
    expect_no_program(&served.lab).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_successor_on_another_back_end_leaves_no_program() {
    let served = Served::new(lab(), XDP);
    let _keeps_the_old_one = served.client().perf(V4).await;
    let _new = Process::serve(&mut served.successor(served.quicpath(""), URING)).unwrap();
    expect_no_program(&served.lab).await;
}

#[tokio::test]
async fn a_server_that_found_the_hook_taken_moves_to_af_xdp_when_it_is_free() {
    let lab = lab();
    let mut other = lab.server.command(built("quicpath"));
    let mut other =
        Process::serve(other.args(["serve", "--iface", "eth0", "--listen", "[::]:443"])).unwrap();
    let served = Served::new(lab, "--iface eth0");
    assert_eq!(served.process.ready_field("backend"), Some("uring"));
    let connection = served.client().perf(V4).await;
    soon(request(&connection, 100_000, 100_000)).await.unwrap();

    other.stop(Signal::TERM).unwrap();
    served.expect_fast_path(&connection).await;
    served.await_log("has come free").await;
    soon(request(&connection, 1_000_000, 1_000_000))
        .await
        .unwrap();
}

#[tokio::test]
async fn the_log_and_the_doctor_tell_beforehand_that_the_link_will_go_down() {
    let (lab, cost) = (lab(), "the link goes down for some seconds");
    let report =
        quicpath_lab::output(posing_as(&lab, "ixgbe").args(["doctor", "--iface", "eth0"])).unwrap();
    assert!(
        report.contains(cost) && report.contains("read in Linux 6.1 and 7.3"),
        "{report}"
    );
    let served = Served::launched(lab, XDP, |lab, _| posing_as(lab, "ixgbe"));
    served
        .await_log(&format!("{cost}, now and when this server stops"))
        .await;
}

#[test]
fn the_doctor_tells_which_drivers_interrupt_traffic_at_a_takeover_too() {
    let lab = lab();
    for (driver, does) in [("bnxt_en", true), ("mana", true), ("ice", false)] {
        let report =
            quicpath_lab::output(posing_as(&lab, driver).args(["doctor", "--iface", "eth0"]));
        assert_eq!(
            report.unwrap().contains("also at a takeover"),
            does,
            "{driver}"
        );
    }
}

#[tokio::test]
async fn a_link_that_the_operator_detaches_is_announced_and_left_so() {
    let served = Served::new(lab(), XDP);
    let connection = served.client().perf(V4).await;
    let id = &served.descriptor_info("link_id:")[0];
    served
        .lab
        .server
        .run(&format!("bpftool link detach id {id}"))
        .unwrap();
    soon(async {
        while !served.process.log().contains("was detached from eth0") {
            request(&connection, 1000, 1000).await.unwrap();
        }
    })
    .await;
    soon(request(&connection, 100_000, 100_000)).await.unwrap();
    assert!(served.per_queue("rx_frames").is_empty());
    assert_eq!(served.lab.server.xdp_program().unwrap(), None);
}

#[tokio::test]
async fn mlx5_at_a_jumbo_mtu_gets_the_flag_that_it_needs() {
    let (lab, remedy) = (lab(), "ethtool --set-priv-flags eth0 rx_striding_rq off");
    lab.server.run("ip link set eth0 mtu 9000").unwrap();
    let report =
        quicpath_lab::output(posing_as(&lab, "mlx5_core").args(["doctor", "--iface", "eth0"]))
            .unwrap();
    assert!(report.contains(remedy), "{report}");
    Served::launched(lab, XDP, |lab, _| posing_as(lab, "mlx5_core"))
        .await_log(remedy)
        .await;
}
