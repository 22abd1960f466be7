//! `quicpath stats` on a program that made the one call.

use std::{
    net::SocketAddr,
    os::{linux::net::SocketAddrExt, unix::net},
    sync::Arc,
};

use quicpath_lab::{Lab, Process, output};
use quinn::{Endpoint, TokioRuntime};
use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};

use super::assert_has;
use crate::{changes::add_cable, support::*};

fn serve_on_shared_port(lab: &Lab, address: SocketAddr) -> Endpoint {
    let _there = lab.server.enter().unwrap();
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None).unwrap();
    socket.set_reuse_port(true).unwrap();
    socket.bind(&address.into()).unwrap();
    let (config, runtime) = (Some(server_config()), Arc::new(TokioRuntime));
    let endpoint = quicpath::endpoint(Default::default(), config, socket.into(), runtime).unwrap();
    spawn_perf(endpoint.clone());
    endpoint
}

fn stats(lab: &Lab, flags: &str) -> Value {
    let report = output(&mut quicpath(&lab.server, &format!("stats --json {flags}")));
    serde_json::from_str(&report.unwrap()).unwrap()
}

fn column(report: &Value, section: &str, name: &str) -> Value {
    let rows = report[section].as_array().unwrap().iter();
    rows.map(|row| row[name].clone()).collect()
}

/// The endpoints answer on the runtime's other threads.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_endpoints_of_a_process_are_one_report() {
    let lab = lab();
    let [local, other] = ["127.0.0.1:4435", "10.77.0.1:4434"].map(|it| it.parse().unwrap());
    let addresses = [local, V4, V4, other];
    let _endpoints = addresses.map(|it| serve_on_shared_port(&lab, it));
    for address in [V4, other] {
        let connection = Client::on(&lab.client).perf(address).await;
        expect_all_by_xdp(&lab.server, || transfer(&connection, 1000, 1000)).await;
        connection.close(0u32.into(), b"");
    }

    let mut report = Value::Null;
    eventually("the endpoints' sum to be the program's count", || {
        report = stats(&lab, "");
        let received = column(&report, "workers", "rx_xsk");
        let received: u64 = received
            .as_array()
            .unwrap()
            .iter()
            .flat_map(Value::as_u64)
            .sum();
        let outcomes = report["steering"].as_object().unwrap().iter();
        let redirected = outcomes.filter(|it| it.0.starts_with("redirect_"));
        received > 0 && received == redirected.flat_map(|it| it.1.as_u64()).sum::<u64>()
    })
    .await;
    assert_eq!(column(&report, "endpoints", "listen"), json!(addresses));
    assert_eq!(
        column(&report, "endpoints", "backend"),
        json!(["udp", "xdp", "xdp", "xdp"])
    );
    assert_eq!(report["backend"], "xdp");
    assert_eq!(report["queues"].as_array().unwrap().len(), 1);
    let shared = stats(&lab, &format!("--listen {V4}"));
    assert_eq!(column(&shared, "endpoints", "listen"), json!([V4, V4]));
    let text = output(&mut quicpath(&lab.server, "stats")).unwrap();
    assert_eq!(text.matches("\nendpoint ").count(), 4, "{text}");
    complaint(&mut quicpath(
        &lab.server,
        &format!("sources --listen {V4}"),
    ));

    let server = Process::serve(&mut quicpath(
        &lab.server,
        &format!("serve {UDP} --listen 443"),
    ));
    let (server, own) = (server.unwrap(), std::process::id().to_string());
    let refusal = complaint(&mut quicpath(&lab.server, "stats"));
    assert_has(&refusal, &["[::]:443", "10.77.0.1:4434", &own, "--pid"]);
    assert_eq!(stats(&lab, "--listen 443")["pid"], server.id());
    assert_eq!(
        stats(&lab, &format!("--pid {own}"))["endpoints"],
        report["endpoints"]
    );
}

#[tokio::test]
async fn clients_that_arrive_on_another_nic_are_found_with_the_variable_that_adds_it() {
    let lab = lab();
    add_cable(&lab);
    run(&lab.client, "ip route add 10.77.0.1 via 10.77.2.1");
    // A process of its own, whose every thread sees the lab's NICs.
    let mut echo = lab.server.command(built("examples/echo_on_quicpath"));
    let _server = Process::serve(echo.arg(V4.to_string())).unwrap();
    let connection = soon(Client::on(&lab.client).dial(V4, &[])).await.unwrap();
    let names_it = || {
        let text = output(&mut quicpath(&lab.server, "stats")).unwrap();
        text.contains("QUICPATH_IFACE=eth0,eth2")
    };
    let traffic = tokio::spawn(async move {
        loop {
            expect_echo(&connection, 10).await;
        }
    });
    eventually("the NIC's name", names_it).await;
    traffic.abort();
}

#[test]
fn an_answer_for_another_address_is_not_believed() {
    let lab = lab();
    let name = net::SocketAddr::from_abstract_name("quicpath/[::]:5000").unwrap();
    let listener = inside(&lab.server, || net::UnixListener::bind_addr(&name).unwrap());
    let answer = json!({ "pid": 1, "listen": ["[::]:4433"], "backend": "xdp", "nics": ["eth0"] });
    std::thread::spawn(move || serde_json::to_writer(listener.accept().unwrap().0, &answer));
    let plan = output(&mut quicpath(&lab.server, "doctor --json")).unwrap();
    assert!(serde_json::from_str::<Value>(&plan).unwrap()["running"].is_null());
}
