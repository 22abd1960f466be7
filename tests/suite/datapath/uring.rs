//! io_uring under pressure.

use std::{
    fs,
    net::UdpSocket,
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use quicpath::{Backend, Builder};
use quicpath_lab::Lab;
use rustix::thread::{gettid, sched_getcpu};

use crate::support::*;

#[tokio::test]
async fn receiving_resumes_after_a_burst_empties_the_buffer_ring() {
    const BURST: u64 = 1000;
    const BUFFERS: u64 = 32;
    for sqpoll in [false, true] {
        let lab = lab();
        // Without either option, a caller's socket receives by `recvmmsg`.
        let builder = Builder::new().uring_zero_copy(!sqpoll).uring_sqpoll(sqpoll);
        let (mut server, mut client, _) = Raw::pair(&lab, builder).await;
        for number in 0..BURST {
            client.send(&Datagram::to(V4, number.to_be_bytes())).await;
        }
        for number in 0..BURST {
            assert_eq!(server.receive().await.payload, number.to_be_bytes());
        }
        let idle = tokio::time::timeout(Duration::from_millis(200), server.receive());
        idle.await.unwrap_err();
        assert!((2..=2 + BURST / BUFFERS).contains(&server.count("uring_receives_armed")));
        let enters = server.count("uring_enters");
        assert!(enters < BURST / 5, "{enters} calls, sqpoll: {sqpoll}");
        server.meet(&mut client, V4).await;
    }
}

#[tokio::test]
async fn a_fan_out_takes_one_system_call_for_each_dozen_of_peers() {
    let lab = lab();
    let mut server = Raw::quicpath(&lab.server, Builder::new().backend(Backend::Uring));
    let mut clients: Vec<_> = (0..50)
        .map(|_| Raw::plain(&lab.client, "0.0.0.0:0"))
        .collect();
    let mut hellos = Vec::new();
    for client in &mut clients {
        hellos.push(server.meet(client, V4).await);
    }
    for (peers, calls) in [(11, 1), (50, 5)] {
        let before = server.count("uring_enters");
        for hello in &hellos[..peers] {
            server.send_train(&hello.reply([7; 2000]), Some(1000)).await;
        }
        for client in &mut clients[..peers] {
            assert_eq!(client.receive().await.payload, [7; 1000]);
        }
        assert_eq!(server.count("uring_enters") - before, calls);
    }
}

fn expect_a_free_port_after_the_drop(lab: &Lab, server: Raw) {
    let _there = lab.server.enter().unwrap();
    drop(server);
    UdpSocket::bind("[::]:4433").unwrap();
}

#[tokio::test]
async fn a_drop_frees_the_port_even_if_the_poller_gets_no_cpu_for_a_while() {
    if passed_alone() {
        return;
    }
    let lab = lab();
    let (server, _client, _) = Raw::pair(&lab, Builder::new().uring_sqpoll(true)).await;
    let pollers = || {
        let threads = fs::read_dir("/proc/self/task").unwrap().flatten();
        let is_poller = |thread: &fs::DirEntry| {
            fs::read_to_string(thread.path().join("comm")).is_ok_and(|name| name.contains("sqp"))
        };
        Vec::from_iter(threads.filter(is_poller))
    };
    eventually("the end of the probe's poller", || pollers().len() == 1).await;
    let (poller, cpu) = (pollers()[0].file_name(), sched_getcpu());
    let run = |script: String| run(&lab.server, &script);
    run(format!(
        "taskset -pc {cpu} {poller:?}; chrt --idle -p 0 {poller:?}"
    ));

    let (hogging, is_hogging) = mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(|| {
            let (own, end) = (gettid().as_raw_nonzero(), Duration::from_secs(2));
            run(format!("taskset -pc {cpu} {own}; renice -n -5 -p {own}"));
            let start = Instant::now();
            while start.elapsed() < end / 10 {}
            hogging.send(()).unwrap();
            while start.elapsed() < end {}
            run(format!("chrt --other -p 0 {poller:?} || true"));
        });
        // Work uses up the little time that the scheduler still owes the poller.
        let sender = inside(&lab.client, || UdpSocket::bind("0.0.0.0:0").unwrap());
        while is_hogging.recv_timeout(Duration::from_millis(10)).is_err() {
            sender.send_to(&[0x40; 30], V4).unwrap();
        }
        expect_a_free_port_after_the_drop(&lab, server);
    });
}

#[tokio::test]
async fn a_drop_frees_the_port_even_if_a_zero_copy_send_is_stuck_in_a_qdisc() {
    if passed_alone() {
        return;
    }
    for sqpoll in [false, true] {
        let lab = lab();
        let builder = Builder::new().uring_zero_copy(true).uring_sqpoll(sqpoll);
        let (server, mut client, hello) = Raw::pair(&lab, builder).await;
        let trickle = "tc qdisc add dev eth0 root tbf rate 8kbit burst 2000 limit 100000";
        run(&lab.server, trickle);
        server
            .send_train(&hello.reply([7; 48_000]), Some(1200))
            .await;
        client.receive().await;
        expect_a_free_port_after_the_drop(&lab, server);
    }
}
