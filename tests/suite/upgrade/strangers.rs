//! Another user of the host takes the names of a server's Unix sockets first, or crowds them.

use std::{io::ErrorKind, thread};

use quicpath_lab::{Lab, Process, output};
use rustix::{process::Uid, thread::set_thread_res_uid};
use socket2::{Domain, SockAddr, Socket, Type};

use super::upgrade_thrice_and_kill_the_newest;
use crate::support::*;

const STRANGER: u32 = 12345;

/// Listeners under each plain name and under a longer one, and some whose backlog is full. They stand
/// for a server on another port too, which the stranger does not have.
fn take_the_names(lab: &Lab, has_full_ones: bool) -> (Vec<Socket>, Vec<Socket>) {
    as_stranger(lab, || {
        let (mut listeners, mut others) = (Vec::new(), Vec::new());
        for (prefix, kind) in [
            ("quicpath", Type::STREAM),
            ("quicpath-takeover", Type::SEQPACKET),
            ("quicpath-orphan", Type::SEQPACKET),
        ] {
            let socket = || Socket::new(Domain::UNIX, kind.nonblocking(), None).unwrap();
            let listen = |ending: &str, backlog| {
                let name = SockAddr::unix(format!("\0{prefix}/[::]:{ending}")).unwrap();
                let listener = socket();
                listener.bind(&name).unwrap();
                listener.listen(backlog).unwrap();
                (listener, name)
            };
            listeners.extend(["4433", "4433/0", "443"].map(|ending| listen(ending, 4096).0));
            if has_full_ones {
                let ((full, name), filler) = (listen("4433/00", 0), socket());
                filler.connect(&name).unwrap();
                others.extend([full, filler]);
            }
        }
        (listeners, others)
    })
}

fn as_stranger<T: Send>(lab: &Lab, work: impl FnOnce() -> T + Send) -> T {
    let on_own_thread = || {
        let _there = lab.server.enter().unwrap();
        set_thread_res_uid(None, Uid::from_raw(STRANGER), None).unwrap();
        let result = work();
        set_thread_res_uid(None, Uid::ROOT, None).unwrap();
        result
    };
    thread::scope(|scope| scope.spawn(on_own_thread).join().unwrap())
}

/// Callers have hung up without a word.
fn expect_nothing_said_to(listeners: &[Socket]) {
    for listener in listeners {
        let calls = std::iter::from_fn(|| match listener.accept() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => None,
            accepted => Some(accepted.unwrap().0),
        });
        for mut call in calls {
            call.set_read_timeout(Some(PATIENCE)).unwrap();
            assert_eq!(std::io::Read::read(&mut call, &mut [0]).unwrap(), 0);
        }
    }
}

#[test]
fn stats_sources_and_takeovers_reach_the_server_and_never_the_stranger() {
    let (_folder, program) = public_copy();
    let (root, third_user): (&[&str], _) = (&[], ["--reuid=1", "--regid=1", "--clear-groups"]);
    for (starter, flags) in [
        (root, ""),
        (root, "--user nobody"),
        (&AS_NOBODY, ""),
        (&AS_NOBODY, "--listen [::]:4433 --listen 0.0.0.0:4433"),
    ] {
        let lab = lab();
        let (listeners, _full) = take_the_names(&lab, true);
        let mut served = Served::launched(lab, flags, |lab, _| {
            lab.server.command_with(starter, &program)
        });
        let command =
            |served: &Served, user: &[&str]| served.lab.server.command_with(user, &program);
        output(command(&served, root).args(["sources", "--listen", "4433", "--deny", "192.0.2.1"]))
            .unwrap();
        let new = Process::serve(&mut served.successor(command(&served, starter), flags)).unwrap();
        let _old = std::mem::replace(&mut served.process, new);
        for user in [root, &AS_NOBODY, &third_user] {
            let stats = output(command(&served, user).args(["stats", "--json"])).unwrap();
            let stats: serde_json::Value = serde_json::from_str(&stats).unwrap();
            assert_eq!(stats["pid"], served.process.id());
        }
        let sources = output(command(&served, root).arg("sources")).unwrap();
        assert_eq!(sources, "deny 192.0.2.1/32\n");
        complaint(command(&served, root).args(["sources", "--listen", "443", "--deny", "::1"]));
        expect_nothing_said_to(&listeners);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_restart_finds_the_old_processes() {
    let (lab, flags) = (lab(), "--workers 2 --drain-time 1h --user nobody");
    let (listeners, _) = take_the_names(&lab, false);
    let mut served = Served::new(lab, flags);
    let contents = served.put_file(3_000_000);
    let (_old, downloads) = upgrade_thrice_and_kill_the_newest(&mut served, flags).await;
    served.process = Process::serve(&mut served.quicpath(&format!("serve {flags}"))).unwrap();
    for download in downloads {
        assert!(download.await == contents);
    }
    expect_nothing_said_to(&listeners);
}

#[test]
fn idle_callers_do_not_keep_the_operator_out() {
    let served = Served::new(lab(), UDP);
    let call = |_| {
        let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None).unwrap();
        let name = SockAddr::unix("\0quicpath/[::]:4433").unwrap();
        socket.connect(&name).map(|()| socket).unwrap()
    };
    let _idle = as_stranger(&served.lab, || Vec::from_iter((0..200).map(call)));
    output(&mut served.quicpath("sources --deny 192.0.2.1")).unwrap();
}
