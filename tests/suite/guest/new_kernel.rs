//! Zero-copy mode on virtio_net, huge pages, NUMA and interrupts.

use std::{fs, sync::Arc};

use quicpath::{Builder, ZeroCopy};
use quicpath_app::perf::request;
use quicpath_lab::{Process, SERVER_V4};
use rustix::process::Signal;

use super::{
    host_traffic::{await_ping, expect_tcp},
    set_machine_wide, virtio,
};
use crate::support::*;

const ZERO_COPY: &str = "--iface eth0 --zero-copy on";
/// This NIC segments UDP, so by default a download would take the kernel socket.
const TX_RING: &str = "--iface eth0 --zero-copy on --tx xdp";
const LEN: usize = 50_000_000;
/// What `cargo xtask vm` gives each of the NIC's receive rings.
const DRIVER_RING: u64 = 1024;

/// All frames are the kernel's to receive into, or back from sending.
fn is_accounted_for(gauge: impl Fn(&str) -> Vec<u64>) -> bool {
    let held = gauge("rx_frames")
        .into_iter()
        .zip(gauge("rx_frames_in_fill_ring"))
        .map(|(all, free)| all - free);
    held.into_iter().all(|held| held <= DRIVER_RING)
        && gauge("tx_frames_in_flight").iter().all(|&count| count == 0)
}

#[tokio::test]
#[ignore = "runs in `cargo xtask vm`"]
async fn ngtcp2_downloads_intact_by_the_tx_ring_with_two_workers_on_one_queue() {
    let served = Served::new(virtio(1), &format!("{TX_RING} --workers 2"));
    assert_eq!(served.process.ready_field("zero_copy"), Some("true"));
    assert!(
        served
            .per_queue("zero_copy")
            .iter()
            .all(|&confirmed| confirmed == 1)
    );
    let contents = served.put_file(LEN);
    served.expect_file_by_ngtcp2(SERVER_V4.into(), &contents);
    assert!(served.total("tx_ring") > served.total("tx_socket"));
    eventually("every frame", || {
        is_accounted_for(|name| served.per_queue(name))
    })
    .await;
}

#[tokio::test]
#[ignore = "runs in `cargo xtask vm`"]
async fn an_upload_is_intact_on_several_queues() {
    let (lab, contents) = (virtio(2), Arc::new(random_bytes(LEN)));
    let datapath = bind(&lab, Builder::new().zero_copy(ZeroCopy::On).workers(1));
    assert!(datapath.is_zero_copy());
    let (monitor, expected) = (datapath.monitor(), contents.clone());
    let _server = datapath.serve(server_config(), move |endpoint, _| {
        let expected = expected.clone();
        async move {
            let connection = endpoint.accept().await.unwrap().await?;
            let (mut send, mut receive) = connection.accept_bi().await?;
            let mut offset = 0;
            while let Some(chunk) = receive.read_chunk(usize::MAX, true).await? {
                assert!(expected[offset..].starts_with(&chunk.bytes));
                offset += chunk.bytes.len();
            }
            send.write_all(&offset.to_be_bytes()).await?;
            send.finish()?;
            connection.closed().await;
            endpoint.accept().await;
            Ok(())
        }
    });
    let connection = Client::on(&lab.client).perf(V6).await;
    let (mut send, mut receive) = connection.open_bi().await.unwrap();
    for part in contents.chunks(1 << 20) {
        soon(send.write_all(part)).await.unwrap();
    }
    send.finish().unwrap();
    assert_eq!(
        soon(receive.read_to_end(8)).await.unwrap(),
        LEN.to_be_bytes()
    );
    assert!(total(&monitor, "rx_xsk") > total(&monitor, "rx_socket"));

    let gauge = |name: &str| {
        monitor
            .stats()
            .unwrap()
            .queues
            .iter()
            .map(|queue| queue.get(name).unwrap())
            .collect::<Vec<_>>()
    };
    assert_eq!(gauge("zero_copy"), [1, 1]);
    eventually("every frame", || is_accounted_for(gauge)).await;
    connection.close(0u32.into(), b"");
    tokio::time::sleep(std::time::Duration::from_millis(100)).await;
}

#[tokio::test]
#[ignore = "runs in `cargo xtask vm`"]
async fn http3_works_on_several_queues_with_busy_polling_and_through_a_flap() {
    // Under emulation, one turn of a worker can outlast the default window.
    let flags = format!("{TX_RING} --workers 2 --busy-poll=200ms");
    let mut served = Served::new(virtio(2), &flags);
    let (contents, client) = (served.put_file(4_000_000), served.http3(V4).await);
    let flap = || _ = served.run("ip link set eth0 down; ip link set eth0 up");
    client.expect_file_despite(&contents, &[&flap]).await;
    let before = served.total("tx_ring");
    soon(async {
        while served.total("tx_ring") < before + 2500 {
            client.expect_file(&contents).await;
        }
    })
    .await;
    assert_ne!(served.total("busy_polls"), 0);
    client.quic.close(0x100u32.into(), b"");
    eventually("every frame", || {
        is_accounted_for(|name| served.per_queue(name))
    })
    .await;

    let connection = served.perf(V4).await;
    tokio::spawn(async move { request(&connection, 0, u64::MAX).await });
    let before = served.total("tx_ring");
    eventually("load", || served.total("tx_ring") > before + 200).await;
    served.run("ip link set eth0 down");
    served.process.terminate().unwrap();
}

#[tokio::test]
#[ignore = "runs in `cargo xtask vm`"]
async fn tcp_to_the_host_works_while_every_worker_stalls() {
    let lab = virtio(1);
    let mut server = Raw::with_workers(
        &lab.server,
        Builder::new().interface("eth0").zero_copy(ZeroCopy::On),
        2,
    );
    let mut clients = Vec::new();
    while (server.stats().workers.iter()).any(|worker| worker.get("rx_xsk") == Some(0)) {
        let mut client = Raw::plain(&lab.client, "0.0.0.0:0");
        server.meet_as(clients.len() as u8, &mut client, V4).await;
        clients.push(client);
    }
    let overflowed =
        |worker: &quicpath::Counters| worker.get("drop_rx_ring_full") > Some(2 * DRIVER_RING);
    soon(async {
        while !server.stats().workers.iter().all(overflowed) {
            for client in clients.iter().cycle().take(256) {
                let unique = [&[0x40; 22][..], &fastrand::u64(..).to_be_bytes()].concat();
                client.send(&Datagram::to(V4, unique)).await;
            }
            tokio::task::yield_now().await;
        }
    })
    .await;

    run(&lab.client, "ip neighbour flush all");
    expect_tcp(&lab);
    assert_eq!(server.count("drop_rx_no_frame"), 0);
}

#[tokio::test]
#[ignore = "runs in `cargo xtask vm`"]
async fn zero_copy_frames_grow_with_the_mtu() {
    let served = Served::new(virtio(2), &format!("{ZERO_COPY} --workers 1"));
    // The kernel refuses frames of 2 KiB from 1,767 on, where copy mode's still do.
    for (mtu, needs_larger_frames) in [(1766, false), (1767, true), (3000, true)] {
        let before = served.xdp_sockets();
        set_mtu(&served.lab, mtu);
        if needs_larger_frames {
            served.await_sockets_other_than(&before).await;
        }
        await_ping(&served.lab, mtu).await;
        eventually("both queues", || served.per_queue("zero_copy") == [1, 1]).await;
        assert_eq!(served.xdp_sockets() != before, needs_larger_frames, "{mtu}");
    }
    let rebinds = || served.process.log().matches("with zero_copy=true").count();
    eventually("two rebinds", || rebinds() >= 2).await;
    assert_eq!(rebinds(), 2, "{}", served.process.log());
}

#[tokio::test]
#[ignore = "runs in `cargo xtask vm`"]
async fn the_default_is_copy_mode_with_the_reason_and_it_serves_a_jumbo_network() {
    let lab = virtio(2);
    let doctor = Doctor::ask(quicpath(&lab.server, ""), "");
    assert_names(&doctor.says("zero_copy"), &["virtio_net"]);
    assert_eq!(doctor.verdict(), ("xdp", false));
    let served = Served::new(lab, "--iface eth0 --workers 1");
    assert_names(&served.await_fallback("zero_copy").await, &["virtio_net"]);
    assert_eq!(served.per_queue("zero_copy"), [0, 0]);

    set_mtu(&served.lab, 9000);
    await_ping(&served.lab, 9000).await;
    served.expect_fast_flow(V4).await;
}

#[tokio::test]
#[ignore = "runs in `cargo xtask vm`"]
async fn without_privileges_zero_copy_ends_when_the_mtu_outgrows_its_frames() {
    let served = Served::new(virtio(2), &format!("{ZERO_COPY} --workers 1 --user nobody"));
    assert_eq!(served.process.ready_field("zero_copy"), Some("true"));
    let connection = served.perf(V4).await;
    set_mtu(&served.lab, 3000);
    await_ping(&served.lab, 3000).await;
    served.await_fallback("xdp").await;
    transfer(&connection, 100_000, 100_000).await;
}

#[tokio::test]
#[ignore = "runs in `cargo xtask vm`"]
async fn a_download_outlives_a_nic_that_is_unplugged_and_plugged_in_again() {
    let served = Served::new(virtio(1), &format!("{ZERO_COPY} --workers 1"));
    let (contents, server) = (served.put_file(4_000_000), &served.lab.server);
    let replug = || {
        for file in ["unbind", "bind"] {
            set_machine_wide(
                &format!("/sys/bus/virtio/drivers/virtio_net/{file}"),
                "virtio0",
            );
        }
        server.take_from_vm("eth0", "eth0").unwrap();
        server.run("ip link set eth0 address 02:00:00:77:00:01 up; ip address add 10.77.0.1/24 dev eth0").unwrap();
    };
    served
        .http3(V4)
        .await
        .expect_file_despite(&contents, &[&replug])
        .await;
    served.expect_fast_flow(V4).await;
    assert_eq!(served.per_queue("zero_copy"), [1, 1]);
}

#[tokio::test]
#[ignore = "runs in `cargo xtask vm`"]
async fn the_doctor_names_the_driver_and_zero_copy_can_be_avoided() {
    let lab = virtio(1);
    let doctor = Doctor::ask(quicpath(&lab.server, ""), "");
    assert_names(&doctor.says("driver"), &["virtio_net 1."]);
    assert_names(&doctor.says("xdp_features"), &["with zero-copy"]);
    let served = Served::new(lab, "--iface eth0 --zero-copy off");
    assert!(
        served
            .process
            .ready_line()
            .contains("backend=xdp zero_copy=false")
    );
    served.expect_fast_flow(V4).await;
}

#[tokio::test]
#[ignore = "runs in `cargo xtask vm`"]
async fn a_worker_and_its_huge_pages_are_where_its_interrupt_is() {
    let node_file = |node, name| {
        format!("/sys/devices/system/node/node{node}/hugepages/hugepages-2048kB/{name}")
    };
    let free = || {
        [0, 1].map(|node| {
            fs::read_to_string(node_file(node, "free_hugepages"))
                .unwrap()
                .trim()
                .parse::<u32>()
                .unwrap()
        })
    };
    for node in [0, 1] {
        set_machine_wide(&node_file(node, "nr_hugepages"), "32");
    }
    for cpu in [1, 0] {
        let lab = virtio(1);
        let interrupts = fs::read_to_string("/proc/interrupts").unwrap();
        for row in interrupts.lines().filter(|row| row.contains("-input.")) {
            let number = row.split(':').next().unwrap().trim();
            set_machine_wide(
                &format!("/proc/irq/{number}/smp_affinity_list"),
                &cpu.to_string(),
            );
        }
        // An interrupt moves when it next fires.
        Raw::plain(&lab.server, "[::]:4433")
            .meet(&mut Raw::plain(&lab.client, "0.0.0.0:0"), V4)
            .await;

        let served = Served::new(lab, &format!("{ZERO_COPY} --workers 1"));
        served.expect_fast_flow(V4).await;
        assert!(
            served
                .per_queue("huge_pages")
                .iter()
                .all(|&is_used| is_used == 1)
        );
        assert!(free()[cpu] < 32 && free()[1 - cpu] == 32, "{:?}", free());
        let masks = served.thread_status("Cpus_allowed");
        assert_eq!(
            masks.iter().filter(|&&mask| mask != 3).collect::<Vec<_>>(),
            [&(1 << cpu)]
        );
        drop(served);
        eventually("the pages to come back", || free() == [32, 32]).await;
    }
    for node in [0, 1] {
        set_machine_wide(&node_file(node, "nr_hugepages"), "0");
    }
}

#[test]
#[ignore = "runs in `cargo xtask vm`"]
fn queues_that_only_xdp_turns_on_rule_out_zero_copy() {
    let lab = virtio(1);
    let with_spare_queues = |words: &str| quicpath(&lab.client, &format!("{words} --iface eth0"));
    let remedy = "ethtool -L eth0 combined 4";
    let builder = Builder::new().interface("eth0").zero_copy(ZeroCopy::On);
    let diagnosis = inside(&lab.client, || builder.diagnose().unwrap());
    assert_names(&format!("{diagnosis:?}"), &[remedy]);
    assert_names(
        &complaint(&mut with_spare_queues("serve --zero-copy on")),
        &[remedy],
    );
    for (choice, zero_copy) in [("auto", "false"), ("on", "true"), ("on", "true")] {
        let serve = format!("serve --backend xdp --zero-copy {choice}");
        let mut server = Process::serve(&mut with_spare_queues(&serve)).unwrap();
        assert_eq!(server.ready_field("zero_copy"), Some(zero_copy));
        server.stop(Signal::KILL).unwrap();
        run(
            &lab.client,
            &format!("timeout 60 sh -c 'until {remedy}; do sleep 0.1; done'"),
        );
    }
}

#[tokio::test]
#[ignore = "runs in `cargo xtask vm`"]
async fn a_socket_without_room_for_the_filter_serves_and_names_the_remedy() {
    let lab = virtio(1);
    let shrink = "echo 2048 > /proc/sys/net/core/optmem_max";
    run(&lab.server, shrink);
    let served = Served::new(lab, &format!("{UDP} --workers 1"));
    served.await_log("net.core.optmem_max").await;
    served.perf(V4).await;
}
