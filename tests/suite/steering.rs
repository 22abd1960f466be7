//! Packets find their worker: on any number of queues, and behind a load balancer.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use futures_util::future::join_all;
use http::Method;
use quicpath::Backend;
use quicpath_app::perf::{self, request};
use quicpath_lab::{Host, Lab, Process, Profile, Quicpath};

use crate::support::*;

/// That many flows make requests until AF_XDP has received all of a round.
async fn expect_flows_by_xdp(served: &Served, flows: usize) {
    let connect = async |_| served.perf(V4).await;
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
        let served = Served::new(lab_with_queues(4), &format!("{XDP} --workers {workers}"));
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
        let served = Served::new(
            lab_with_queues(4),
            &format!("{flags} --workers 4 --lease 1s"),
        );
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
            transfer(&connection, 1000, 1000).await;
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
        let builder = xdp().backend(backend).workers(4);
        let datapath = bind(&lab, builder.shutdown_grace(Duration::ZERO));
        let server = datapath.serve(server_config(), move |endpoint, _| {
            let attempts = counted.clone();
            async move {
                while let Some(incoming) = endpoint.accept().await {
                    if retry && !incoming.remote_address_validated() {
                        incoming.retry()?;
                        continue;
                    }
                    attempts.fetch_add(1, SeqCst);
                    tokio::spawn(async { incoming.await.map(|c| tokio::spawn(perf::serve(c))) });
                }
                Ok(())
            }
        });
        let _server = server.unwrap();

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
            let protocols = [&padding, &padding, &padding, &padding, perf::ALPN];
            let connection = soon(Client::on(&lab.client).dial(relay.address, &protocols))
                .await
                .unwrap();
            transfer(&connection, 0, 10).await;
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
        let served = Served::new(
            lab_with_queues(4),
            &format!("{flags} --workers 2 {listeners}"),
        );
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
    let connection = served.perf(relay.address).await;
    transfer(&connection, 5000, 10).await;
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
    let lab = lab_with_queues(4);
    run(&lab.server, "ethtool -L eth0 tx 2");
    let served = Served::new(lab, &format!("{XDP_RING} --workers 4"));
    expect_flows_by_xdp(&served, 32).await;
    assert_eq!(served.per_worker("tx_ring")[2..], [0, 0]);
    assert!(served.total("tx_ring") > 0);
}

#[tokio::test]
async fn junk_does_not_disturb_a_worker() {
    for flags in BACKENDS {
        let served = Served::new(lab(), &format!("{flags} --workers 2"));
        let connection = served.perf(V4).await;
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
                transfer(&connection, 10, 10).await;
            }
        }
        transfer(&served.perf(V6).await, 10, 10).await;
    }
}

const RULES: &str = include_str!("../../docs/balancer.nft");
const SERVER_IDS: [&str; 3] = ["c4605e", "c4605f", "c46060"];

/// A host behind the lab's server, which routes.
fn add_back_end(lab: &Lab, number: usize) -> Host {
    let (host, router, link) = (Host::new().unwrap(), &lab.server, format!("to{number}"));
    router.connect(&link, &host, "eth0", 1).unwrap();
    router.bring_up(&link, Profile::Wire).unwrap();
    host.bring_up("eth0", Profile::Wire).unwrap();
    router
        .run(&format!("ip address add 10.78.{number}.1/24 dev {link}"))
        .unwrap();
    host.run(&format!(
        "ip address add 10.78.{number}.2/24 dev eth0; ip route add default via 10.78.{number}.1"
    ))
    .unwrap();
    host.await_carrier("eth0").unwrap();
    router.await_carrier(&link).unwrap();
    host
}

fn accepted(host: &Host) -> u64 {
    let stats = Quicpath::on(host, built("quicpath")).stats().unwrap();
    stats.total("connections_accepted").unwrap()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn three_servers_share_an_address_while_clients_migrate_and_one_is_replaced() {
    let lab = lab();
    let hosts = [1, 2, 3].map(|number| add_back_end(&lab, number));
    run(
        &lab.server,
        &format!("echo 1 > /proc/sys/net/ipv4/ip_forward; nft -f - <<'END'\n{RULES}END"),
    );
    let start = |index: usize| {
        let flags = format!(
            "serve --perf --takeover --workers 2 {} --server-id {}",
            [XDP, XDP, URING][index],
            SERVER_IDS[index]
        );
        Process::serve(&mut quicpath(&hosts[index], &flags)).unwrap()
    };
    let mut servers = [0, 1, 2].map(start);
    let connect = async |count| {
        let mut clients = Vec::new();
        for client in (0..count).map(|_| Client::on(&lab.client)) {
            clients.push((client.perf(V4).await, client));
        }
        clients
    };
    let migrate = async |clients: &[(quinn::Connection, Client)]| {
        for (connection, client) in [clients, clients].into_iter().flatten() {
            transfer(connection, 20_000, 20_000).await;
            client.change_port(&lab.client);
            transfer(connection, 20_000, 20_000).await;
        }
    };
    let first = connect(40).await;
    migrate(&first).await;
    let counts = hosts.each_ref().map(accepted);
    assert!(
        counts.iter().sum::<u64>() == 40 && !counts.contains(&0),
        "{counts:?}"
    );

    let mut replaced = std::mem::replace(&mut servers[1], start(1));
    let second = connect(40).await;
    migrate(&first).await;
    for (connection, _) in &first {
        connection.close(0u32.into(), b"");
    }
    replaced.finish().unwrap();
    migrate(&second).await;
    assert!(accepted(&hosts[1]) > 0);
}

#[tokio::test]
async fn workers_are_found_under_an_encrypted_server_id() {
    let flags = format!(
        "{XDP} --workers 4 --lease 400ms --server-id ed793a --lb-config 2 --lb-key 8f95f09245765f80256934e50c66207f"
    );
    let served = Served::new(lab_with_queues(4), &flags);
    download_while_the_port_changes(&served).await;
    assert!(served.outcome("redirect_by_id") > 0);
    for miss in ["pass_no_id", "socket_unknown_id"] {
        assert_eq!(served.outcome(miss), 0, "{miss}");
    }
}

#[tokio::test]
async fn sixty_four_queues_take_less_than_512_mb_and_a_migration_takes_the_kernel_socket() {
    let lab = lab_with_queues(64);
    let served = Served::new(lab, &format!("{XDP} --workers 64 --lease 1s"));
    let frames = ["rx_frames", "tx_frames"].map(|name| served.per_queue(name));
    assert_eq!(frames[0].len(), 64);
    assert!(frames.concat().iter().sum::<u64>() * 2048 < 512_000_000);

    download_while_the_port_changes(&served).await;
    assert!(served.outcome("pass_other_queue") > 0);
    for _ in 0..8 {
        served.expect_fast_flow(V6).await;
    }
}
