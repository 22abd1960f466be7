//! What a program can do that would cost it clients: to a worker's endpoint, to its sockets, or by
//! starting a process that inherits them.

use std::{collections::BTreeSet, fs, io::ErrorKind, thread, time::Duration};

use quicpath::Builder;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};
use tokio::sync::mpsc;

use super::{expect_echoes, serve_echo};
use crate::support::*;

#[tokio::test]
async fn a_configuration_that_is_set_during_a_drain_lets_no_client_in() {
    for builder in each_back_end() {
        let (lab, (has_set, sets)) = (lab(), mpsc::unbounded_channel());
        let datapath = bind(&lab, builder.workers(1).shutdown_grace(2 * PATIENCE));
        let (monitor, mut sets) = (datapath.monitor(), sets);
        let server = datapath.serve(server_config(), move |endpoint, worker| {
            let (has_set, own) = (has_set.clone(), endpoint.clone());
            tokio::spawn(async move {
                worker.stopping().await;
                tokio::time::sleep(Duration::from_millis(10)).await;
                own.set_server_config(Some(server_config()));
                has_set.send(())
            });
            serve_echo(endpoint)
        });
        let (server, open) = (server.unwrap(), Client::on(&lab.client).perf(V4).await);
        server.shutdown();
        soon(sets.recv()).await;
        tokio::select! {
            late = Client::on(&lab.client).dial(V4, &[quicpath_app::perf::ALPN]) => panic!("{late:?}"),
            () = eventually("a counted drop", || total(&monitor, "drop_rx_draining") > 0) => {}
        }
        expect_echo(&open, 1_000_000).await;
        open.close(0u32.into(), b"");
        soon(server.finished()).await.unwrap();
    }
}

#[tokio::test]
async fn rebinding_a_workers_endpoint_is_refused_and_costs_no_client() {
    let lab = lab();
    let datapath = bind(
        &lab,
        Builder::new().workers(2).shutdown_grace(Duration::ZERO),
    );
    let _there = lab.server.enter().unwrap();
    let server = datapath.serve(server_config(), |endpoint, _| {
        let error = endpoint
            .rebind(std::net::UdpSocket::bind("[::]:0").unwrap())
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert_names(&error.to_string(), &["rebind"]);
        serve_echo(endpoint)
    });
    expect_echoes(&lab, 8, 1000).await;
    let server = server.unwrap();
    server.shutdown();
    soon(server.finished()).await.unwrap();
}

#[tokio::test]
async fn the_other_sockets_take_the_clients_of_one_that_was_dropped() {
    if passed_alone() {
        return;
    }
    for (builder, was_opened) in each_back_end()
        .into_iter()
        .flat_map(|it| [(it.clone(), false), (it, true)])
    {
        let lab = lab();
        let mut sockets = bind(&lab, builder.workers(3)).into_sockets().unwrap();
        let dropped = sockets.remove(1);
        drop(was_opened.then(|| dropped.open().unwrap()));
        for socket in sockets {
            tokio::spawn(serve_echo(endpoint_on(socket)));
        }
        expect_echoes(&lab, 24, 10_000).await;
    }
}

/// Kills the process at the first call of this thread, or of one that it starts, that would make an
/// inheritable descriptor. So a flag that is set a moment later does not pass.
fn forbid_inheritable_descriptors() {
    let rule = |argument, test, value: i32| {
        let condition =
            SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value as u64);
        vec![SeccompRule::new(vec![condition.unwrap()]).unwrap()]
    };
    // Each of these calls has its own name for the same bit.
    let lacks_flag = |argument| rule(argument, SeccompCmpOp::MaskedEq(libc::O_CLOEXEC as u64), 0);
    let rules = [
        (libc::SYS_socket, lacks_flag(1)),
        (libc::SYS_socketpair, lacks_flag(1)),
        (libc::SYS_accept4, lacks_flag(3)),
        (libc::SYS_openat, lacks_flag(2)),
        (libc::SYS_eventfd2, lacks_flag(1)),
        (libc::SYS_epoll_create1, lacks_flag(0)),
        (libc::SYS_timerfd_create, lacks_flag(1)),
        (libc::SYS_pipe2, lacks_flag(1)),
        (libc::SYS_dup3, lacks_flag(2)),
        (libc::SYS_fcntl, rule(1, SeccompCmpOp::Eq, libc::F_DUPFD)),
        (libc::SYS_accept, vec![]),
        (libc::SYS_dup, vec![]),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_open, lacks_flag(1)),
    ];
    let filter = SeccompFilter::new(
        rules.into(),
        SeccompAction::Allow,
        SeccompAction::KillProcess,
        std::env::consts::ARCH.try_into().unwrap(),
    );
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
}

/// For those whose flags the kernel chooses: maps, programs, links and io_urings.
fn inheritable_descriptors() -> BTreeSet<String> {
    let entries = fs::read_dir("/proc/self/fdinfo").unwrap().flatten();
    let inheritable = entries.filter_map(|entry| {
        let info = fs::read_to_string(entry.path()).ok()?;
        let flags = info.lines().find_map(|it| it.strip_prefix("flags:"));
        let flags = i32::from_str_radix(flags.unwrap().trim(), 8).unwrap();
        (flags & libc::O_CLOEXEC == 0).then(|| format!("{:?}", entry.file_name()))
    });
    inheritable.collect()
}

#[tokio::test]
async fn no_descriptor_is_inheritable_even_for_a_moment() {
    if passed_alone() {
        return;
    }
    for builder in each_back_end() {
        let (lab, config, before) = (lab(), server_config(), inheritable_descriptors());
        let start = |builder: Builder| {
            let _there = lab.server.enter().unwrap();
            forbid_inheritable_descriptors();
            let builder = builder.workers(2).upgradable(true).observe(None);
            let datapath = builder.shutdown_grace(Duration::ZERO).bind().unwrap();
            datapath.serve(config, |endpoint, _| serve_echo(endpoint))
        };
        let server = thread::scope(|scope| scope.spawn(|| start(builder)).join());
        let server = server.unwrap().unwrap();
        expect_echoes(&lab, 4, 100_000).await;
        assert_eq!(inheritable_descriptors(), before);
        server.shutdown();
        soon(server.finished()).await.unwrap();
    }
}
