//! A program may start a process on any thread at any time, and that must inherit nothing of ours.

use std::{collections::BTreeSet, fs, thread, time::Duration};

use quicpath::Builder;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use super::{expect_echoes, serve_echo};
use crate::{library::server_config, support::*};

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
