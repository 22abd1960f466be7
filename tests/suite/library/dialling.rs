//! The library's client endpoints, and the stateless resets that they get and give.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    sync::{Arc, Mutex},
};

use quicpath::{Backend, Builder, Error};
use quicpath_app::perf;
use quicpath_lab::CLIENT_V4;
use quinn::ConnectionError;

use crate::support::*;

const ANY: IpAddr = IpAddr::V6(Ipv6Addr::UNSPECIFIED);

/// Two servers with one reset key stand for a server that has lost its state.
#[tokio::test]
async fn a_stateless_reset_reaches_each_workers_own_client() {
    let lab = lab_with_queues(4);
    let mut endpoint_config = quinn::EndpointConfig::default();
    endpoint_config.cid_generator(|| Box::new(quinn_proto::RandomConnectionIdGenerator::new(8)));
    endpoint_config.min_reset_interval(std::time::Duration::ZERO);
    let stock_server = |port| {
        let _there = lab.client.enter().unwrap();
        let socket = std::net::UdpSocket::bind((CLIENT_V4, port)).unwrap();
        let runtime = Arc::new(quinn::TokioRuntime);
        quinn::Endpoint::new(
            endpoint_config.clone(),
            Some(server_config()),
            socket,
            runtime,
        )
        .unwrap()
    };
    let (first, _forgetful) = (stock_server(5000), stock_server(5001));
    spawn_perf(first);

    let builder = Builder::new().listen(V4).dial_from(ANY).lease(LONG_LEASE);
    let datapath = bind(&lab, builder.workers(3));
    let (monitor, dialled) = (datapath.monitor(), Arc::new(Mutex::new(Vec::new())));
    assert_eq!(datapath.local_addrs(), [V4]);
    let noted = dialled.clone();
    let server = datapath.serve(server_config(), move |_, worker| {
        let dialled = noted.clone();
        async move {
            let client = worker.client().unwrap();
            let connection = client
                .connect_with(perf_config(), (CLIENT_V4, 5000).into(), "a")?
                .await?;
            perf::request(&connection, 100_000, 100_000).await?;
            dialled
                .lock()
                .unwrap()
                .push((client.local_addr()?.port(), connection));
            worker.stopping().await;
            Ok(())
        }
    });
    eventually("three connections", || dialled.lock().unwrap().len() == 3).await;
    let (ports, connections): (BTreeSet<_>, Vec<_>) = dialled.lock().unwrap().drain(..).unzip();
    assert_eq!(ports.len(), 3);
    let round = async || {
        for connection in &connections {
            perf::request(connection, 100, 100).await.unwrap();
        }
    };
    expect_all_by_xdp(&lab.server, round).await;
    let by_socket = total(&monitor, "rx_socket");

    run(
        &lab.client,
        "nft 'add table ip t
                  add chain ip t in { type filter hook prerouting priority raw; }
                  add chain ip t out { type filter hook output priority raw; }
                  add rule ip t in udp dport 5000 udp dport set 5001
                  add rule ip t out udp sport 5000 drop
                  add rule ip t out udp sport 5001 udp sport set 5000'",
    );
    for connection in connections {
        soon(perf::request(&connection, 100, 1)).await.unwrap_err();
        assert_eq!(connection.close_reason(), Some(ConnectionError::Reset));
    }
    assert_eq!(total(&monitor, "rx_socket"), by_socket);
    drop(server.unwrap());
    expect_no_program(&lab).await;
}

/// Gives every connection the same reset token, so that one datagram must end them all.
struct OneToken;

impl quinn::crypto::HmacKey for OneToken {
    fn sign(&self, _: &[u8], signature: &mut [u8]) {
        signature.fill(7);
    }

    fn signature_len(&self) -> usize {
        32
    }

    fn verify(&self, _: &[u8], _: &[u8]) -> Result<(), quinn::crypto::CryptoError> {
        Ok(())
    }
}

#[tokio::test]
async fn a_stateless_reset_reaches_every_worker_that_dials_from_the_servers_port() {
    for backend in [Backend::Xdp, Backend::Udp] {
        let (lab, peer) = (lab(), SocketAddr::from((CLIENT_V4, 5000)));
        let socket = inside(&lab.client, || std::net::UdpSocket::bind(peer).unwrap());
        let stock = quinn::Endpoint::new(
            quinn::EndpointConfig::new(Arc::new(OneToken)),
            Some(server_config()),
            socket.try_clone().unwrap(),
            Arc::new(quinn::TokioRuntime),
        );
        spawn_perf(stock.unwrap());
        let dialled = Arc::new(Mutex::new(Vec::new()));
        let noted = dialled.clone();
        let datapath = bind(&lab, Builder::new().backend(backend).workers(4));
        let _server = (datapath.serve(server_config(), move |endpoint, worker| {
            let dialled = noted.clone();
            async move {
                let connection = endpoint.connect_with(perf_config(), peer, "a")?.await?;
                perf::request(&connection, 100, 100).await?;
                dialled.lock().unwrap().push(connection);
                worker.stopping().await;
                Ok(())
            }
        }))
        .unwrap();
        eventually("four connections", || dialled.lock().unwrap().len() == 4).await;

        // One ID in 4,096 passes for a dead process's, but not two.
        for id in [1, 2] {
            let reset = [&[0x40][..], &[id; 20], &[7; 16]].concat();
            socket.send_to(&reset, V4).unwrap();
        }
        let connections = std::mem::take(&mut *dialled.lock().unwrap());
        for connection in connections {
            assert_eq!(soon(connection.closed()).await, ConnectionError::Reset);
        }
    }
}

#[tokio::test]
async fn a_lone_client_and_a_server_are_not_mistaken_for_each_other() {
    let lab = lab();
    let _there = lab.server.enter().unwrap();
    let client = || Builder::new().dial_from(ANY);
    assert_eq!(client().bind().unwrap().fallbacks(), [""; 0]);
    let served = client()
        .bind()
        .unwrap()
        .serve(server_config(), |_, _| async { Ok(()) });
    assert!(matches!(served, Err(Error::InvalidSettings(_))));
    for builder in [client().workers(2), Builder::new().workers(1)] {
        assert!(matches!(
            builder.bind().unwrap().into_client(),
            Err(Error::InvalidSettings(_))
        ));
    }
}

/// quinn answers an Initial with a stateless reset wherever it has no server configuration.
#[tokio::test]
async fn no_port_reveals_the_reset_token_of_another() {
    let folder = tempfile::tempdir().unwrap();
    let closed = SocketAddr::new(V4.ip(), 4434);
    let builder = Builder::new().listen(V4).listen(closed).dial_from(ANY);
    for builder in [
        builder.clone(),
        builder.key_file(folder.path().join("keys")),
    ] {
        let lab = lab();
        let datapath = inside(&lab.server, || builder.workers(1).bind().unwrap());
        let (noted, mut ports) = tokio::sync::mpsc::unbounded_channel();
        let server = datapath.serve(server_config(), move |endpoint, worker| {
            let noted = noted.clone();
            async move {
                if endpoint.local_addr()? == closed {
                    endpoint.set_server_config(None);
                    noted.send([worker.client().unwrap().local_addr()?.port(), closed.port()])?;
                }
                while let Some(incoming) = endpoint.accept().await {
                    tokio::spawn(perf::serve(incoming.await?));
                }
                Ok(())
            }
        });
        let _server = server.unwrap();

        // The client's packets pass through here, so that their connection ID can be read.
        let (client, mut path) = (
            Client::on(&lab.client),
            Raw::plain(&lab.client, "0.0.0.0:5000"),
        );
        let client_address = (CLIENT_V4, client.0.local_addr().unwrap().port()).into();
        let mut id = Vec::new();
        let connection = tokio::select! {
            never = relay_and_note_id(&mut path, client_address, &mut id) => never,
            connection = async {
                let connection = client.perf((CLIENT_V4, 5000).into()).await;
                transfer(&connection, 1, 1).await;
                connection
            } => connection,
        };
        for port in soon(ports.recv()).await.unwrap() {
            let mut initial = [&[0xc0, 0, 0, 0, 1, 12], &id[..], &[0, 0, 0x44, 0]].concat();
            initial.resize(1200, 0);
            let mut asker = Raw::plain(&lab.client, "0.0.0.0:0");
            asker
                .send(&Datagram::to((V4.ip(), port).into(), initial))
                .await;
            let answer = asker.receive().await.payload;
            path.send(&Datagram::to(client_address, answer)).await;
            tokio::select! {
                never = relay_and_note_id(&mut path, client_address, &mut id) => never,
                answered = soon(perf::request(&connection, 1, 1)) => {
                    assert!(answered.is_ok(), "port {port}: {:?}", connection.close_reason());
                }
            }
        }
        let stopped = async {
            connection.close(0u32.into(), b"");
            soon(client.0.wait_idle()).await;
        };
        tokio::select! {
            never = relay_and_note_id(&mut path, client_address, &mut id) => never,
            () = stopped => {}
        }
    }
}

/// Passes datagrams between a client and the server, and notes the server's connection ID.
async fn relay_and_note_id<T>(path: &mut Raw, client: SocketAddr, id: &mut Vec<u8>) -> T {
    loop {
        let Datagram { peer, payload, .. } = path.receive().await;
        if peer == client && payload[0] & 0x80 == 0 {
            *id = payload[1..13].into();
        }
        let to = if peer == client { V4 } else { client };
        path.send(&Datagram::to(to, payload)).await;
    }
}
