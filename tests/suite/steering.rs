//! Packets find their worker.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use futures_util::future::join_all;
use http::Method;
use quicpath::{Backend, Builder};
use quicpath_app::perf::request;
use quicpath_lab::{Lab, Profile};

use crate::{library::server_config, support::*};

fn four_queues() -> Lab {
    Lab::with_queues(Profile::Wire, 4, 4).unwrap()
}

/// That many flows make requests until AF_XDP has received all of a round.
async fn expect_flows_by_xdp(served: &Served, flows: usize) {
    let connect = async |_| served.client().perf(V4).await;
    let connections = join_all((0..flows).map(connect)).await;
    let round = async || {
        for connection in &connections {
            request(connection, 0, 10_000).await.unwrap();
        }
    };
    expect_all_by_xdp(&served.lab.server, round).await;
    for _ in 0..10 {
        soon(round()).await;
    }
}

#[tokio::test]
async fn any_number_of_workers_serves_64_flows_on_four_queues() {
    for workers in [1, 2, 4, 6] {
        let served = Served::new(four_queues(), &format!("{XDP} --workers {workers}"));
        let contents = served.put_file(100_000);
        let flows = (0..64).map(|flow| served.http3([V4, V6][flow % 2]));
        let flows = join_all(flows).await;
        let round = async || _ = join_all(flows.iter().map(|it| it.expect_file(&contents))).await;
        expect_all_by_xdp(&served.lab.server, round).await;

        let received = served.per_worker("rx_xsk");
        assert_eq!(received.len(), workers);
        // By chance, one of six may get no flow.
        let busy = received.iter().filter(|&&count| count > 0).count();
        assert!(busy >= workers.min(5), "{received:?}");
    }
}

#[tokio::test]
async fn only_active_queues_are_bound() {
    let served = Served::new(Lab::with_queues(Profile::Wire, 2, 8).unwrap(), XDP);
    assert_eq!(served.stats()["queues"].as_array().unwrap().len(), 2);
    expect_flows_by_xdp(&served, 16).await;
}

/// On AF_XDP, each port's flow earns its inbound lease.
pub(crate) async fn download_while_the_port_changes(served: &Served) {
    let (contents, client) = (served.put_file(32_000_000), served.client());
    let http3 = client.http3(V4).await;
    let mut reply = http3.request(Method::GET, "/file").await;
    let is_on_xdp = served.stats()["backend"] == "xdp";
    let leased = || served.outcome("redirect_by_id") + served.outcome("pass_other_queue");
    for step in 1..16 {
        if is_on_xdp {
            let before = leased();
            busy_until(|| http3.ping(), || leased() > before).await;
        }
        reply.read_to(step * 2_000_000).await.unwrap();
        client.change_port(&served.lab.client);
    }
    reply.read_to(usize::MAX).await.unwrap();
    assert!(reply.body == contents);
    let sent = std::iter::zip(served.per_worker("tx_socket"), served.per_worker("tx_ring"));
    assert_eq!(
        sent.filter(|&sent| sent != (0, 0)).count(),
        1,
        "one worker did it all"
    );
}

#[tokio::test]
async fn a_download_stays_on_its_worker_when_the_port_changes() {
    for flags in BACKENDS {
        let served = Served::new(four_queues(), &format!("{flags} --workers 4 --lease 1s"));
        download_while_the_port_changes(&served).await;
        assert_eq!(served.outcome("redirect_by_id") > 0, flags.contains("xdp"));
        assert_eq!(served.outcome("pass_other_queue"), 0);
        assert_eq!(served.total("strays_forwarded"), 0);
    }
}

#[tokio::test]
async fn a_packet_on_the_wrong_worker_draws_no_reset() {
    for flags in BACKENDS {
        let served = Served::new(lab(), &format!("{flags} --workers 4"));
        // The kernel steers a GSO batch by its first datagram, which here is a Handshake packet of no
        // connection. One short header in 4,096 would pass for a dead process's, and draw a reset.
        let behind_a_decoy = |packet: Vec<u8>| {
            let mut decoy = vec![0xe0, 0, 0, 0, 1, 8];
            decoy.resize_with(packet.len(), || fastrand::u8(..));
            vec![vec![decoy, packet]]
        };
        let host = &served.lab.server;
        let relay = Relay::new(host, "127.0.0.1:4433".parse().unwrap(), behind_a_decoy);
        let connection = Client::on(host).perf(relay.address).await;
        for _ in 0..50 {
            soon(request(&connection, 1000, 1000)).await.unwrap();
        }
        assert!(connection.close_reason().is_none());
        assert!(served.total("strays_received") > 10);
        assert_eq!(
            served
                .per_worker("tx_socket")
                .iter()
                .filter(|&&sent| sent > 0)
                .count(),
            1
        );
    }
}

#[tokio::test]
async fn a_client_hello_in_two_reordered_initials_makes_one_connection() {
    let cases = [Backend::Xdp, Backend::Uring, Backend::Udp]
        .map(|backend| [(backend, false), (backend, true)]);
    for &(backend, retry) in cases.as_flattened() {
        let (lab, attempts) = (lab(), Arc::new(AtomicUsize::new(0)));
        let counted = attempts.clone();
        let _server = {
            let _there = lab.server.enter().unwrap();
            let builder = Builder::new().interface("eth0").backend(backend).workers(4);
            let datapath = builder
                .shutdown_grace(std::time::Duration::ZERO)
                .bind()
                .unwrap();
            datapath.serve(server_config(), move |endpoint, _| {
                let attempts = counted.clone();
                async move {
                    while let Some(incoming) = endpoint.accept().await {
                        if retry && !incoming.remote_address_validated() {
                            incoming.retry()?;
                            continue;
                        }
                        attempts.fetch_add(1, SeqCst);
                        tokio::spawn(async {
                            incoming
                                .await
                                .map(|c| tokio::spawn(quicpath_app::perf::serve(c)))
                        });
                    }
                    Ok(())
                }
            })
        }
        .unwrap();

        for connections in 1..=12 {
            let (mut held, mut swaps_left) = (None, 1 + usize::from(retry));
            let relay = Relay::new(&lab.client, V4, move |packet| match held.take() {
                Some(first) => {
                    swaps_left -= 1;
                    assert!(
                        packet.len() >= 1200 && packet[0] & 0xb0 == 0x80,
                        "a second Initial"
                    );
                    vec![vec![packet], vec![first]]
                }
                None if swaps_left > 0 => {
                    held = Some(packet);
                    vec![]
                }
                None => vec![vec![packet]],
            });
            let padding = [b'x'; 250];
            let protocols = [
                &padding,
                &padding,
                &padding,
                &padding,
                quicpath_app::perf::ALPN,
            ];
            let connection = soon(Client::on(&lab.client).dial(relay.address, &protocols))
                .await
                .unwrap();
            soon(request(&connection, 0, 10)).await.unwrap();
            assert_eq!(
                attempts.load(SeqCst),
                connections,
                "{backend}, retry: {retry}"
            );
        }
    }
}

#[tokio::test]
async fn each_listener_has_its_own_endpoints() {
    let listeners = "--listen 0.0.0.0:4433 --listen [::]:4433 --listen 10.77.0.1:443";
    for flags in BACKENDS {
        let served = Served::new(four_queues(), &format!("{flags} --workers 2 {listeners}"));
        let contents = served.put_file(300_000);
        let servers = [V4, V6, (V4.ip(), 443).into()].repeat(4);
        let flows = join_all(servers.into_iter().map(|server| served.http3(server))).await;
        let round = async || _ = join_all(flows.iter().map(|it| it.expect_file(&contents))).await;
        round().await;
        if flags.contains("xdp") {
            expect_all_by_xdp(&served.lab.server, round).await;
        }
    }
}

#[tokio::test]
async fn one_listener_does_not_reset_the_connections_of_another() {
    let served = Served::new(
        lab(),
        &format!("{XDP} --workers 1 --listen [::]:4433 --listen [::]:443"),
    );
    let (copies, mut seen) = tokio::sync::mpsc::unbounded_channel();
    let relay = Relay::new(&served.lab.client, V4, move |packet| {
        let _ = copies.send(packet.clone());
        vec![vec![packet]]
    });
    let connection = served.client().perf(relay.address).await;
    soon(request(&connection, 5000, 10)).await.unwrap();
    let mut packets = std::iter::from_fn(|| seen.try_recv().ok());
    let live = packets
        .find(|packet| packet[0] < 0x80 && packet.len() > 100)
        .unwrap();

    // An unknown version draws a reply too, and a reset would come before it.
    let mut observer = Raw::plain(&served.lab.client, "0.0.0.0:0");
    let unknown_version = [&[0xc0, 9, 9, 9, 9, 8][..], &[0; 1200]].concat();
    for packet in [live, unknown_version] {
        observer
            .send(&Datagram::to((V4.ip(), 443).into(), packet))
            .await;
    }
    assert_eq!(
        observer.receive().await.payload[1..5],
        [0; 4],
        "Version Negotiation"
    );
}

#[tokio::test]
async fn workers_on_queues_that_cannot_send_use_their_kernel_socket() {
    let lab = four_queues();
    lab.server.run("ethtool -L eth0 tx 2").unwrap();
    let served = Served::new(lab, &format!("{XDP_RING} --workers 4"));
    expect_flows_by_xdp(&served, 32).await;
    assert_eq!(served.per_worker("tx_ring")[2..], [0, 0]);
    assert!(served.total("tx_ring") > 0);
}

#[tokio::test]
async fn junk_does_not_disturb_a_worker() {
    for flags in BACKENDS {
        let served = Served::new(lab(), &format!("{flags} --workers 2"));
        let connection = served.client().perf(V4).await;
        let (sender, mut rng) = (
            Raw::plain(&served.lab.client, "[::]:0"),
            fastrand::Rng::with_seed(6),
        );
        for round in 0..5000 {
            let mut junk = vec![
                0;
                rng.choice([0..40, 1190..1210, 0..1452])
                    .map(|len| rng.usize(len))
                    .unwrap()
            ];
            rng.fill(&mut junk);
            if rng.bool()
                && let Some(head) = junk.first_chunk_mut()
            {
                *head = [0xc0 | rng.u8(..64), 0, 0, 0, rng.u8(..2), rng.u8(..24)];
            }
            sender.send(&Datagram::to([V4, V6][round % 2], junk)).await;
            if round % 250 == 0 {
                soon(request(&connection, 10, 10)).await.unwrap();
            }
        }
        soon(request(&served.client().perf(V6).await, 10, 10))
            .await
            .unwrap();
    }
}
