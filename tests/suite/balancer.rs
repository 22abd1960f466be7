//! Several servers behind one address, with QUIC-LB connection IDs.

use quicpath_app::perf::request;
use quicpath_lab::{Host, Lab, Process, Profile, output};
use serde_json::Value;

use crate::{steering::download_while_the_port_changes, support::*};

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
    let stats = output(host.command(built("quicpath")).args(["stats", "--json"])).unwrap();
    let stats: Value = serde_json::from_str(&stats).unwrap();
    let workers = stats["workers"].as_array().unwrap().iter();
    workers
        .map(|worker| worker["connections_accepted"].as_u64().unwrap())
        .sum()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn three_servers_share_an_address_while_clients_migrate_and_one_is_replaced() {
    let lab = lab();
    let hosts = [1, 2, 3].map(|number| add_back_end(&lab, number));
    lab.server
        .run(&format!(
            "echo 1 > /proc/sys/net/ipv4/ip_forward; nft -f - <<'END'\n{RULES}END"
        ))
        .unwrap();
    let start = |index: usize| {
        let flags = format!(
            "serve --perf --takeover --workers 2 {} --server-id {}",
            [XDP, XDP, URING][index],
            SERVER_IDS[index]
        );
        Process::serve(
            hosts[index]
                .command(built("quicpath"))
                .args(flags.split(' ')),
        )
        .unwrap()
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
            soon(request(connection, 20_000, 20_000)).await.unwrap();
            client.change_port(&lab.client);
            soon(request(connection, 20_000, 20_000)).await.unwrap();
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
    assert!(replaced.wait().unwrap().success());
    migrate(&second).await;
    assert!(accepted(&hosts[1]) > 0);
}

#[tokio::test]
async fn workers_are_found_under_an_encrypted_server_id() {
    let flags = format!(
        "{XDP} --workers 4 --lease 400ms --server-id ed793a --lb-config 2 --lb-key 8f95f09245765f80256934e50c66207f"
    );
    let served = Served::new(Lab::with_queues(Profile::Wire, 4, 4).unwrap(), &flags);
    download_while_the_port_changes(&served).await;
    assert!(served.outcome("redirect_by_id") > 0);
    for miss in ["pass_no_id", "socket_unknown_id"] {
        assert_eq!(served.outcome(miss), 0, "{miss}");
    }
}
