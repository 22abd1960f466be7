//! The same, one layer up: on every back end, both engines put on the wire what stock quinn puts
//! there from a plain socket.

use std::{cell::RefCell, collections::BTreeSet, net::SocketAddr};

use quicpath::{BoxError, Builder, Monitor, Server};
use quicpath_app::engine::{Connection, Endpoint, Incoming, RecvStream, SendStream};
use quicpath_lab::{Lab, in_vm};
use quinn::udp::EcnCodepoint;
use tokio::task::spawn_local;

use super::{await_local_route, back_ends, has_udp_sockets, lab_with};
use crate::support::*;

const WILDCARD: &str = "[::]:4433";
/// Where quinn's MTU discovery ends.
const LONGEST_DATAGRAM: usize = 1452;
/// Longer datagrams may be MTU probes, which have no ECN mark.
const SHORT_DATAGRAM: usize = 1200;

/// What a relay beside the client sees of one connection, and what the server says.
#[derive(Debug, Default, PartialEq, Eq)]
struct Observed {
    client_as_server_sees_it: String,
    sources_of_replies: BTreeSet<SocketAddr>,
    longest_reply: usize,
    /// The client stops marking if the server does not report the marks that it has received.
    last_marks_of_client_and_server: [Option<EcnCodepoint>; 2],
}

/// Answers each stream with its own bytes, and then the client's address.
async fn echo<E: Endpoint>(endpoint: E) -> Result<(), BoxError> {
    while let Some(incoming) = endpoint.accept().await {
        let connecting = incoming.accept()?;
        spawn_local(async move {
            let quic = connecting.await?;
            while let Ok((mut send, mut receive)) = quic.accept_bi().await {
                while let Some(chunk) = receive.read_chunk(usize::MAX, true).await? {
                    send.write_chunk(chunk.bytes).await?;
                }
                let client = quic.remote_address().to_string();
                send.write_all(client.as_bytes()).await?;
            }
            Ok::<_, BoxError>(())
        });
    }
    Ok(())
}

async fn relay(mut ends: [Raw; 2], server: SocketAddr, seen: &RefCell<Observed>) {
    let mut client = server;
    loop {
        let [front, back] = &mut ends;
        let (from, datagram) = tokio::select! {
            request = front.receive() => (0, request),
            reply = back.receive() => (1, reply),
        };
        let len = datagram.payload.len();
        if len < SHORT_DATAGRAM {
            seen.borrow_mut().last_marks_of_client_and_server[from] = datagram.ecn;
        }
        if from == 0 {
            client = datagram.peer;
        } else {
            let mut seen = seen.borrow_mut();
            seen.sources_of_replies.insert(datagram.peer);
            seen.longest_reply = seen.longest_reply.max(len);
        }
        let onward = Datagram {
            peer: [server, client][from],
            local: None,
            ..datagram
        };
        ends[1 - from].send(&onward).await;
    }
}

/// The relay sends from `port`. With AF_XDP, the last echo comes after the flow has earned its leases.
async fn observe(lab: &Lab, server: SocketAddr, port: u16, xdp: Option<&Monitor>) -> Observed {
    let is_link_local = matches!(server, SocketAddr::V6(it) if it.ip().is_unicast_link_local());
    let progress = || {
        let monitor = xdp.filter(|_| !is_link_local)?;
        let sent = total(monitor, "tx_ring") + total(monitor, "off_ring_trains");
        Some([total(monitor, "rx_xsk"), sent])
    };
    let at_first = progress();
    let any = if server.is_ipv4() { "0.0.0.0" } else { "[::]" };
    let ends = ["127.0.0.1:0", &format!("{any}:{port}")].map(|at| Raw::plain(&lab.client, at));
    let (front, seen) = (ends[0].socket.local_addr().unwrap(), RefCell::default());
    let client = inside(&lab.client, || {
        quinn::Endpoint::client("127.0.0.1:0".parse().unwrap()).unwrap()
    });
    let talk = async {
        let config = perf_config();
        let dialling = client.connect_with(config, front, "localhost").unwrap();
        let (quic, request) = (dialling.await.unwrap(), random_bytes(30_000));
        loop {
            let is_settled = (progress().zip(at_first))
                .is_none_or(|(now, first)| now[0] > first[0] && now[1] > first[1]);
            let (mut send, mut receive) = quic.open_bi().await.unwrap();
            send.write_all(&request).await.unwrap();
            send.finish().unwrap();
            let reply = receive.read_to_end(usize::MAX).await.unwrap();
            let address = reply.strip_prefix(&request[..]).expect("a wrong echo");
            let seen: &mut Observed = &mut seen.borrow_mut();
            if is_settled && seen.longest_reply >= LONGEST_DATAGRAM {
                seen.client_as_server_sees_it = String::from_utf8(address.into()).unwrap();
                return;
            }
        }
    };
    tokio::select! {
        () = soon(talk) => seen.take(),
        () = relay(ends, server, &seen) => unreachable!(),
    }
}

/// Each server gets new ports, since a closing connection may still send to the last one's.
async fn observe_all(
    lab: &Lab,
    addresses: &[SocketAddr],
    run: u16,
    xdp: Option<&Monitor>,
) -> Vec<Observed> {
    // igb resets its link whenever an XDP program comes or goes.
    lab.server.await_carrier("eth0").unwrap();
    let mut all = Vec::new();
    for (port, &address) in (5000 + 10 * run..).zip(addresses) {
        let mut seen = observe(lab, address, port, xdp).await;
        let host = seen
            .client_as_server_sees_it
            .strip_suffix(&format!(":{port}"));
        seen.client_as_server_sees_it = host.expect("a wrong port").into();
        all.push(seen);
    }
    all
}

/// The usual addresses, a second one of each family, and a link-local one.
async fn add_addresses(lab: &Lab) -> Vec<SocketAddr> {
    for address in ["10.77.0.9/24", "fd77::9/64 nodad", "fe80::1/64 nodad"] {
        let command = format!("ip address replace dev eth0 {address}");
        run(&lab.server, &command);
    }
    let command = "ip address replace dev eth0 fe80::2/64 nodad";
    run(&lab.client, command);
    await_local_route(&lab.server, "fd77::9").await;
    await_local_route(&lab.server, "fe80::1").await;
    await_local_route(&lab.client, "fe80::2").await;
    let index = &lab.client.link("eth0").unwrap()["ifindex"];
    let more = [
        "10.77.0.9:4433",
        "[fd77::9]:4433",
        &format!("[fe80::1%{index}]:4433"),
    ];
    [&[V4, V6][..], &more.map(|address| address.parse().unwrap())].concat()
}

fn serve(lab: &Lab, builder: Builder, is_direct: bool) -> (Server, Monitor) {
    let _there = lab.server.enter().unwrap();
    let builder = builder.listen(WILDCARD.parse().unwrap()).local_tasks(true);
    let datapath = builder.bind().unwrap();
    let monitor = datapath.monitor();
    let server = if is_direct {
        datapath.serve_direct(server_config(), |endpoint, _| echo(endpoint))
    } else {
        datapath.serve(server_config(), |endpoint, _| echo(endpoint))
    };
    (server.unwrap(), monitor)
}

#[tokio::test(flavor = "local")]
async fn addresses_ecn_and_mtu_discovery_are_stock_quinns() {
    if !in_vm() && passed_alone() {
        return;
    }
    let lab = lab_with(1);
    // A reset of the link would remove added IPv6 addresses.
    let addresses = if in_vm() {
        vec![V4, V6]
    } else {
        add_addresses(&lab).await
    };
    let stock = inside(&lab.server, || {
        quinn::Endpoint::server(server_config(), WILDCARD.parse().unwrap()).unwrap()
    });
    spawn_local(echo(stock.clone()));
    let oracle = observe_all(&lab, &addresses, 0, None).await;
    for (seen, &address) in oracle.iter().zip(&addresses) {
        assert_eq!(seen.sources_of_replies, [address].into());
        let marks = [Some(EcnCodepoint::Ect0); 2];
        assert_eq!(seen.last_marks_of_client_and_server, marks);
    }
    stock.close(0u32.into(), b"");
    drop(stock);

    let servers = back_ends(1).into_iter();
    let servers = servers.flat_map(|it| [(it.clone(), true), (it, false)]);
    for (run, ((builder, workers), is_direct)) in (1..).zip(servers) {
        eventually("a free port", || !has_udp_sockets(&lab.server)).await;
        let what = format!("direct: {is_direct}, {builder:?}");
        let builder = builder.workers(workers).shutdown_grace(Default::default());
        let (server, monitor) = serve(&lab, builder, is_direct);
        let xdp = Some(&monitor).filter(|it| !it.stats().unwrap().queues.is_empty());
        assert_eq!(
            observe_all(&lab, &addresses, run, xdp).await,
            oracle,
            "{what}"
        );
        server.shutdown();
        server.wait().unwrap();
    }
}
