//! Workers, shutdown and failure, through the public API.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
    time::Duration,
};

use quicpath::{Builder, Error};
use quicpath_app::perf::request;
use quinn::ConnectionError;
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::support::*;

fn own_cpus() -> Vec<usize> {
    let mask = sched_getaffinity(None).unwrap();
    (0..CpuSet::MAX_CPU)
        .filter(|&cpu| mask.is_set(cpu))
        .collect()
}

#[tokio::test]
async fn each_worker_is_pinned_and_has_an_endpoint_for_each_port() {
    let (lab, seen, cpus) = (lab(), Arc::new(Mutex::new(BTreeSet::new())), own_cpus());
    let datapath = bind(
        &lab,
        Builder::new()
            .workers(3)
            .listen(V4)
            .listen("[::]:0".parse().unwrap()),
    );
    let addresses = datapath.local_addrs().to_vec();
    let noted = seen.clone();
    let server = datapath.serve(server_config(), move |endpoint, worker| {
        let seen = noted.clone();
        async move {
            let blocking_cpus = tokio::task::spawn_blocking(own_cpus).await?;
            seen.lock().unwrap().insert((
                worker.index(),
                endpoint.local_addr()?,
                own_cpus(),
                blocking_cpus,
            ));
            worker.stopping().await;
            Ok(())
        }
    });
    eventually("six endpoints", || seen.lock().unwrap().len() == 6).await;
    let expected =
        (0..3).flat_map(|worker| addresses.iter().map(move |&address| (worker, address)));
    let expected = expected.map(|(worker, address)| {
        (
            worker,
            address,
            vec![cpus[worker % cpus.len()]],
            cpus.clone(),
        )
    });
    assert_eq!(*seen.lock().unwrap(), expected.collect());
    drop(server.unwrap());
    expect_no_program(&lab).await;
}

#[tokio::test]
async fn shutdown_lets_connections_finish_and_ignores_new_ones() {
    let lab = lab();
    let datapath = bind(&lab, Builder::new().workers(2).shutdown_grace(2 * PATIENCE));
    let server = datapath.serve(server_config(), serve_perf).unwrap();
    let connection = Client::on(&lab.client).perf(V4).await;
    server.shutdown();
    transfer(&connection, 0, 20_000_000).await;
    let late = Client::on(&lab.client).dial(V4, &[quicpath_app::perf::ALPN]);
    assert!(
        tokio::time::timeout(Duration::from_millis(500), late)
            .await
            .is_err()
    );
    connection.close(0u32.into(), b"");
    soon(server.stopped()).await;
    server.wait().unwrap();
}

#[tokio::test]
async fn connections_are_closed_when_the_grace_period_ends() {
    let lab = lab();
    let datapath = bind(
        &lab,
        Builder::new().shutdown_grace(Duration::from_millis(100)),
    );
    let server = datapath.serve(server_config(), serve_perf).unwrap();
    let connection = Client::on(&lab.client).perf(V4).await;
    transfer(&connection, 0, 1).await;
    server.shutdown();
    assert!(matches!(
        soon(connection.closed()).await,
        ConnectionError::ApplicationClosed(_)
    ));
    server.wait().unwrap();
}

#[tokio::test]
async fn a_workers_panic_or_error_stops_the_server_and_is_reported() {
    for panics in [true, false] {
        let lab = lab();
        let server = bind(&lab, Builder::new().workers(3)).serve(
            server_config(),
            move |endpoint, worker| async move {
                let Some(incoming) = endpoint.accept().await else {
                    return Ok(());
                };
                let connection = incoming.await?;
                let _request = connection.accept_bi().await?;
                assert!(!panics, "bug in {}", worker.index());
                Err(format!("bug in {}", worker.index()).into())
            },
        );
        let (server, connection) = (server.unwrap(), Client::on(&lab.client).perf(V4).await);
        soon(request(&connection, 0, 1)).await.unwrap_err();
        assert!(matches!(
            soon(connection.closed()).await,
            ConnectionError::ApplicationClosed(_)
        ));
        soon(server.stopped()).await;
        let (worker, message) = match server.wait().unwrap_err() {
            Error::WorkerPanicked {
                worker, message, ..
            } if panics => (worker, message),
            Error::WorkerFailed { worker, cause, .. } if !panics => (worker, cause.to_string()),
            other => panic!("{other}"),
        };
        assert_eq!(message, format!("bug in {worker}"));
        expect_no_program(&lab).await;
    }
}

#[test]
fn errors_are_typed() {
    let lab = lab();
    let _there = lab.server.enter().unwrap();
    let _taken = Builder::new().bind().unwrap();
    assert!(matches!(
        Builder::new().bind(),
        Err(Error::AddressInUse { .. })
    ));
    assert!(matches!(
        Builder::new().interface("eth9").bind(),
        Err(Error::UnknownInterface { .. })
    ));
    assert!(matches!(
        Builder::new().workers(0).bind(),
        Err(Error::InvalidSettings(_))
    ));
}

#[tokio::test]
async fn cpus_can_be_chosen_and_pinning_turned_off() {
    let (all, last) = (own_cpus(), *own_cpus().last().unwrap());
    for (builder, expected) in [
        (Builder::new().cpus([last]), vec![vec![last]]),
        (
            Builder::new().cpus([last]).pin(false).workers(2),
            vec![vec![last]; 2],
        ),
        (Builder::new().pin(false).workers(1), vec![all]),
    ] {
        let (lab, (seen, of_threads)) = (lab(), std::sync::mpsc::channel());
        let server = bind(&lab, builder).serve(server_config(), move |_, worker| {
            seen.send(std::thread::spawn(own_cpus).join().unwrap())
                .unwrap();
            async move {
                worker.stopping().await;
                Ok(())
            }
        });
        drop(server.unwrap());
        assert_eq!(Vec::from_iter(of_threads), expected);
    }
    for builder in [Builder::new().cpus(0..), Builder::new().cpus([])] {
        assert!(matches!(builder.check(), Err(Error::InvalidSettings(_))));
    }
}

#[tokio::test]
async fn the_server_has_flags_for_its_cpus() {
    let cpus = own_cpus();
    let pinned_to = |flags: &str| {
        let served = Served::new(lab(), flags);
        let threads = std::fs::read_dir(format!("/proc/{}/task", served.process.id())).unwrap();
        let worker = threads
            .flatten()
            .find(|it| std::fs::read(it.path().join("comm")).unwrap() == b"quicpath-0\n");
        let id = worker
            .unwrap()
            .file_name()
            .to_str()
            .unwrap()
            .parse()
            .unwrap();
        let mask = sched_getaffinity(rustix::process::Pid::from_raw(id)).unwrap();
        Vec::from_iter(cpus.iter().copied().filter(|&cpu| mask.is_set(cpu)))
    };
    let last = *cpus.last().unwrap();
    assert_eq!(pinned_to(&format!("--cpus {last}-{last},{last}")), [last]);
    assert_eq!(pinned_to("--pin off"), cpus);
}
