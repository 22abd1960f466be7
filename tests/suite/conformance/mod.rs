//! Every back end behaves as a plain socket does, for quinn and for noq. Each case returns what both ends observed, and
//! that must equal what they observed with a plain socket as the server.

mod engines;

use std::net::SocketAddr;

use quicpath::{Backend, Builder, Tx, ZeroCopy};
use quicpath_lab::{Host, Lab, Profile, in_vm};
use quinn::udp::EcnCodepoint::{Ce, Ect0, Ect1};

use crate::support::*;

const END: [u8; 30] = [0x7f; 30];

struct Fixture<'a> {
    server: Raw,
    client: Raw,
    /// What the client dials.
    address: SocketAddr,
    /// A datagram from the client, to reply to.
    hello: Datagram,
    seen: Vec<Datagram>,
    lab: &'a Lab,
}

impl Fixture<'_> {
    fn request(&self, payload: impl Into<Vec<u8>>) -> Datagram {
        Datagram::to(self.address, payload)
    }

    fn listens_on_wildcard(&self) -> bool {
        let address = self.server.socket.local_addr().unwrap();
        address.ip().is_unspecified()
    }

    async fn server_receives(&mut self) -> Datagram {
        let datagram = self.server.receive().await;
        self.seen.push(datagram.clone());
        datagram
    }

    async fn reply(&self, payload: impl Into<Vec<u8>>) {
        self.server.send(&self.hello.reply(payload)).await;
    }

    /// Notes everything that the server has sent so far.
    async fn client_receives_all(&mut self) {
        self.reply(END).await;
        while self.seen.last().is_none_or(|last| last.payload != END) {
            self.seen.push(self.client.receive().await);
        }
        self.seen.pop();
    }

    async fn echo(&mut self, request: Datagram) {
        self.client.send(&request).await;
        let received = self.server_receives().await;
        self.server.send(&received).await;
        self.seen.push(self.client.receive().await);
    }
}

/// Each with its number of workers, by the lab's number of queues.
fn back_ends(queues: u32) -> Vec<(Builder, usize)> {
    let xdp = xdp();
    let (uring, udp) = (
        Builder::new().backend(Backend::Uring),
        Builder::new().backend(Backend::Udp),
    );
    match (in_vm(), queues) {
        (true, _) if crate::guest::has_zero_copy() => vec![(xdp.zero_copy(ZeroCopy::On), 2)],
        (true, 1) => vec![(xdp, 2), (uring, 1)],
        (true, _) => Vec::new(),
        (false, 1) => vec![
            (xdp.clone(), 1),
            (xdp.tx(Tx::Xdp), 2),
            (uring.clone(), 1),
            (uring.clone().uring_zero_copy(true), 1),
            (uring.uring_sqpoll(true), 1),
            (udp, 1),
        ],
        (false, _) => vec![(xdp.busy_poll(std::time::Duration::from_micros(50)), 2)],
    }
}

fn lab_with(queues: u32) -> Lab {
    let profile = if in_vm() {
        Profile::Virtio
    } else {
        Profile::Wire
    };
    Lab::with_queues(profile, queues, queues).unwrap()
}

/// A case leaves the lab as it found it.
async fn expect_same_as_plain_socket(case: impl AsyncFn(&mut Fixture<'_>)) {
    // Another test's child holds a copy of each socket for a moment, and so may keep a port busy.
    // valgrind, which would not follow into a child, and the VM run no such test beside this.
    let is_in_valgrind = std::env::var("LD_PRELOAD").is_ok_and(|list| list.contains("vgpreload"));
    if !is_in_valgrind && !in_vm() && passed_alone() {
        return;
    }
    for queues in [1, 2]
        .into_iter()
        .filter(|&queues| !back_ends(queues).is_empty())
    {
        let lab = lab_with(queues);
        let addresses = [
            ("[::]:4433", V4),
            ("[::]:4433", V6),
            ("0.0.0.0:4433", V4),
            ("[fd77::1]:4433", V6),
        ];
        // Each start takes seconds under emulation.
        let count = addresses.len() / queues as usize / if in_vm() { 2 } else { 1 };
        for (listen, address) in addresses.into_iter().take(count) {
            let oracle = observe(&lab, Raw::plain(&lab.server, listen), address, &case).await;
            assert!(!oracle.is_empty());
            let for_quinn = back_ends(queues).into_iter().map(|it| (it, false));
            // What is particular to noq does not depend on the driver or the queues.
            let for_noq = each_back_end()
                .into_iter()
                .filter(|_| queues == 1 && !in_vm());
            for ((builder, workers), is_noq) in for_quinn.chain(for_noq.map(|it| ((it, 1), true))) {
                let what = format!(
                    "{listen} dialled as {address}, {queues} queues, noq: {is_noq}, {builder:?}"
                );
                println!("{what}");
                let open = if is_noq {
                    Raw::through_noq
                } else {
                    Raw::with_workers
                };
                let server = open(
                    &lab.server,
                    builder.listen(listen.parse().unwrap()),
                    workers,
                );
                let seen = observe(&lab, server, address, &case).await;
                assert_eq!(seen.len(), oracle.len(), "{what}");
                for (seen, oracle) in seen.iter().zip(&oracle) {
                    assert_eq!(seen, oracle, "{what}");
                }
            }
        }
    }
}

async fn observe(
    lab: &Lab,
    mut server: Raw,
    address: SocketAddr,
    case: &impl AsyncFn(&mut Fixture<'_>),
) -> Vec<Datagram> {
    let any = if address.is_ipv4() { "0.0.0.0" } else { "[::]" };
    let mut client = Raw::plain(&lab.client, &format!("{any}:5000"));
    // igb resets its link whenever an XDP program comes or goes.
    lab.server.await_carrier("eth0").unwrap();
    let hello = server.meet(&mut client, address).await;
    let mut fixture = Fixture {
        server,
        client,
        address,
        hello,
        seen: Vec::new(),
        lab,
    };
    case(&mut fixture).await;
    let seen = std::mem::take(&mut fixture.seen);
    drop(fixture);
    // A process that another test is starting holds every descriptor for a moment. That goes for
    // a socket that tries the port too, so this only looks.
    eventually("free ports", || {
        !has_udp_sockets(&lab.server) && !has_udp_sockets(&lab.client)
    })
    .await;
    seen
}

fn has_udp_sockets(host: &Host) -> bool {
    let _there = host.enter().unwrap();
    ["udp", "udp6"].iter().any(|table| {
        let table = std::fs::read_to_string(format!("/proc/thread-self/net/{table}")).unwrap();
        table.lines().count() > 1
    })
}

/// Even without DAD, a work queue adds an IPv6 address's route after `ip` has returned. Until then
/// the kernel drops what comes for the address, and counts it in `Ip6InAddrErrors`.
async fn await_local_route(host: &Host, ip: &str) {
    let routes = || host.run("ip -6 route show table local").unwrap();
    eventually("its route", || routes().contains(&format!("local {ip} "))).await;
}

#[tokio::test]
async fn sizes_addresses_and_ecn() {
    expect_same_as_plain_socket(async |fixture| {
        for (len, ecn) in [0, 1, 17, 18, 19, 1199, 1200, 1452]
            .into_iter()
            .zip([None, Some(Ect0), Some(Ect1), Some(Ce)].repeat(2))
        {
            // A long header would keep it off the rings.
            let mut payload = random_bytes(len);
            payload.iter_mut().take(1).for_each(|first| *first &= 0x7f);
            for payload in [payload, vec![0x40; 100]] {
                let request = fixture.request(payload);
                fixture.echo(Datagram { ecn, ..request }).await;
            }
        }
        for len in [0, 1, 17] {
            fixture.reply(vec![1; len]).await;
        }
        fixture.client_receives_all().await;
    })
    .await;
}

#[tokio::test]
async fn trains_keep_their_boundaries_and_order() {
    expect_same_as_plain_socket(async |fixture| {
        for (size, len) in [
            (1200, 2400),
            (1200, 12_001),
            (100, 6400),
            (1452, 14_520),
            (1452, 14_520),
            (1000, 2500),
        ] {
            let mut payload = random_bytes(len);
            // One connection ID, since order is kept only within a worker.
            for datagram in payload.chunks_mut(size) {
                let header_len = datagram.len().min(13);
                datagram[..header_len].fill(0x40);
            }
            fixture
                .server
                .send_train(&fixture.hello.reply(&*payload), Some(size))
                .await;
            payload.truncate(len - len % size % 2);
            fixture
                .client
                .send_train(&fixture.request(&*payload), Some(size))
                .await;
            for _ in payload.chunks(size) {
                fixture.server_receives().await;
            }
        }
        fixture.client_receives_all().await;
    })
    .await;
}

#[tokio::test]
async fn a_datagram_over_the_mtu_is_dropped_not_fragmented() {
    expect_same_as_plain_socket(async |fixture| {
        for len in [1452, 1453, 1472, 1473, 3000] {
            fixture.reply(vec![1; len]).await;
        }
        fixture.client_receives_all().await;
    })
    .await;
}

#[tokio::test]
async fn a_sleeping_receiver_is_woken_every_time() {
    expect_same_as_plain_socket(async |fixture| {
        for round in 0..20 {
            let request = fixture.request([round; 40]);
            let send_later = async {
                tokio::time::sleep(std::time::Duration::from_millis(1)).await;
                fixture.client.send(&request).await;
            };
            let (received, ()) = tokio::join!(biased; fixture.server.receive(), send_later);
            fixture.seen.push(received);
        }
    })
    .await;
}

#[tokio::test]
async fn fragments_are_reassembled() {
    expect_same_as_plain_socket(async |fixture| {
        let fragmenting = inside(&fixture.lab.client, || {
            std::net::UdpSocket::bind("[::]:5001").unwrap()
        });
        fragmenting
            .send_to(&random_bytes(9000), fixture.address)
            .unwrap();
        fixture.server_receives().await;
    })
    .await;
}

#[tokio::test]
async fn a_reply_has_the_source_that_was_dialled_or_else_the_kernels_choice() {
    expect_same_as_plain_socket(async |fixture| {
        let unnamed = Datagram {
            local: None,
            ..fixture.hello.clone()
        };
        // The first is observed, and the others may take the TX ring.
        for _ in 0..3 {
            fixture.server.send(&unnamed).await;
            fixture.seen.push(fixture.client.receive().await);
        }
        if fixture.listens_on_wildcard() {
            let second =
                "ip address add 10.77.0.9/24 dev eth0; ip address add fd77::9/64 dev eth0 nodad";
            run(&fixture.lab.server, second);
            await_local_route(&fixture.lab.server, "fd77::9").await;
            let address = if fixture.address.is_ipv4() {
                "10.77.0.9:4433"
            } else {
                "[fd77::9]:4433"
            };
            let address = address.parse().unwrap();
            let echo = Datagram::to(address, [0x40; 50]);
            fixture.echo(echo.clone()).await;
            // A peer has leases for only one of our addresses at a time.
            fixture.client = Raw::plain(&fixture.lab.client, "[::]:5002");
            fixture.server.meet(&mut fixture.client, address).await;
            fixture.echo(echo).await;
            run(&fixture.lab.server, &second.replace(" add ", " delete "));
        }
    })
    .await;
}

#[tokio::test]
async fn a_link_local_address_keeps_its_scope() {
    expect_same_as_plain_socket(async |fixture| {
        let Lab { server, client, .. } = fixture.lab;
        if fixture.address.is_ipv4() || !fixture.listens_on_wildcard() {
            return fixture.echo(fixture.request(END)).await;
        }
        server
            .run("ip address replace fe80::1/64 dev eth0 nodad")
            .unwrap();
        client
            .run("ip address replace fe80::2/64 dev eth0 nodad")
            .unwrap();
        await_local_route(server, "fe80::1").await;
        await_local_route(client, "fe80::2").await;
        let address = format!("[fe80::1%{}]:4433", client.link("eth0").unwrap()["ifindex"]);
        fixture
            .echo(Datagram::to(address.parse().unwrap(), [0x40; 50]))
            .await;
    })
    .await;
}

#[tokio::test]
async fn a_refused_send_costs_no_other_datagram() {
    expect_same_as_plain_socket(async |fixture| {
        let mut port_zero = fixture.hello.clone();
        port_zero.peer.set_port(0);
        let mut unroutable = fixture.hello.clone();
        let nowhere = if unroutable.peer.is_ipv4() {
            "10.78.0.1"
        } else {
            "fd78::1"
        };
        unroutable.peer.set_ip(nowhere.parse().unwrap());
        for refused in [port_zero, unroutable] {
            fixture.reply([1; 40]).await;
            fixture.server.send(&refused).await;
            fixture.reply([2; 40]).await;
        }
        fixture.client_receives_all().await;
    })
    .await;
}

#[tokio::test]
async fn a_full_socket_holds_the_sender_back_and_loses_nothing() {
    expect_same_as_plain_socket(async |fixture| {
        run(
            &fixture.lab.server,
            "tc qdisc add dev eth0 root tbf rate 400mbit burst 100000 limit 50000000",
        );
        // Emulation is too slow to fill the socket anyway.
        let trains: u16 = if in_vm() { 10 } else { 1200 };
        let (server, hello, client) = (&fixture.server, &fixture.hello, &mut fixture.client);
        let send = async {
            for number in 0..trains {
                server
                    .send_train(&hello.reply(number.to_be_bytes().repeat(6000)), Some(1200))
                    .await;
            }
        };
        let receive = async {
            for _ in 0..10 * trains {
                let datagram = client.receive().await;
                fixture.seen.push(datagram.reply(&datagram.payload[..2]));
            }
        };
        tokio::join!(send, receive);
        run(&fixture.lab.server, "tc qdisc delete dev eth0 root");
        // A qdisc that is served from two CPUs may reorder.
        fixture
            .seen
            .sort_by_key(|datagram| datagram.payload.clone());
    })
    .await;
}

#[tokio::test]
async fn a_dropped_socket_sends_its_last_datagram_and_frees_its_port_at_once() {
    if passed_alone() {
        return;
    }
    let lab = lab_with(1);
    let mut client = Raw::plain(&lab.client, "0.0.0.0:0");
    for (builder, _) in back_ends(1).iter().cycle().take(4 * back_ends(1).len()) {
        let mut server = Raw::quicpath(&lab.server, builder.clone());
        lab.server.await_carrier("eth0").unwrap();
        let hello = server.meet(&mut client, V4).await;
        server.send(&hello.reply(END)).await;
        drop(server);
        drop(Raw::plain(&lab.server, "[::]:4433"));
        assert_eq!(client.receive().await.payload, END);
        assert_eq!(lab.server.xdp_program().unwrap(), None);
    }
}
