//! Either process is killed, stalled or cancelled at each step of a takeover. The test finds the steps
//! by following the process's system calls with ptrace.

use std::{
    fs,
    path::PathBuf,
    process::Command,
    sync::{
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc,
    },
    thread,
};

use libc::{SYS_accept4, SYS_bind, SYS_bpf, SYS_recvmsg, SYS_sendmsg, SYS_setsockopt, SYS_write};
use nix::{
    sys::{
        ptrace,
        signal::{Signal, kill},
        wait::{WaitPidFlag, WaitStatus, waitpid},
    },
    unistd::Pid,
};
use quicpath_lab::Process;
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::support::*;

/// A system call, and the position and value of an argument that tells it from others.
type Call = (libc::c_long, Option<(usize, i32)>);
type Step = (&'static str, Call);

const SEND: Call = (SYS_sendmsg, Some((2, libc::MSG_NOSIGNAL)));
const RECEIVE: Call = (SYS_recvmsg, Some((2, libc::MSG_CMSG_CLOEXEC)));
const BPF_LINK_UPDATE: i32 = 29;
const SOCKADDR_XDP_LEN: i32 = size_of::<libc::sockaddr_xdp>() as i32;

const fn set_option(name: i32) -> Call {
    (SYS_setsockopt, Some((2, name)))
}

#[rustfmt::skip]
const OF_THE_NEW: &[Step] = &[
    ("reads the offer", RECEIVE),
    ("asks for the queues", SEND),
    ("gets the BPF link", RECEIVE),
    ("replaces the XDP program", (SYS_bpf, Some((0, BPF_LINK_UPDATE)))),
    ("binds a queue", (SYS_bind, Some((2, SOCKADDR_XDP_LEN)))),
    ("replaces the steering", set_option(libc::SO_ATTACH_REUSEPORT_EBPF)),
    ("removes the filter", set_option(libc::SO_DETACH_FILTER)),
    ("attaches its filter", set_option(libc::SO_ATTACH_BPF)),
    ("asks for the pause", SEND),
    ("hears of the pause", RECEIVE),
    ("prints `ready`", (SYS_write, Some((0, 1)))),
];

const OF_THE_OLD: &[Step] = &[
    ("accepts the call", (SYS_accept4, None)),
    ("makes its offer", SEND),
    ("is asked for the queues", RECEIVE),
    ("closes the queues", (SYS_bpf, None)),
    ("passes the BPF link", SEND),
    ("is asked for the pause", RECEIVE),
    ("says that it pauses", SEND),
    ("hears of the commit", RECEIVE),
];

#[derive(Debug, Clone, Copy, PartialEq)]
enum Victim {
    Old,
    New,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Fault {
    /// Before the step's call.
    Kill,
    /// After it, as is the next.
    Stall,
    Cancel,
}

#[test]
fn a_fault_in_either_process_at_any_step_leaves_one_healthy_server() {
    let without_xdp = [&OF_THE_NEW[..3], &OF_THE_NEW[5..]].concat();
    let table = [
        (XDP, Victim::New, Fault::Kill, OF_THE_NEW),
        (XDP, Victim::New, Fault::Stall, OF_THE_NEW),
        (XDP, Victim::New, Fault::Cancel, OF_THE_NEW),
        (XDP, Victim::Old, Fault::Kill, OF_THE_OLD),
        (XDP, Victim::Old, Fault::Stall, OF_THE_OLD),
        (XDP, Victim::Old, Fault::Cancel, OF_THE_OLD),
        // The stalled process has an io_uring on each socket.
        (URING, Victim::New, Fault::Stall, &without_xdp),
    ];
    // With more at once, a slow machine misses the protocol's own deadlines.
    for rows in table.chunks(4) {
        thread::scope(|scope| {
            for &(backend, victim, fault, steps) in rows {
                scope.spawn(move || try_each_step(backend, victim, fault, steps));
            }
        });
    }
}

/// The server that survives one step's fault is the old one for the next.
fn try_each_step(backend: &str, victim: Victim, fault: Fault, steps: &[Step]) {
    let flags = format!("{backend} --workers 2 --lease 200ms --https --metrics");
    let (runtime, mut served) = (Runtime::new().unwrap(), Served::new(lab(), &flags));
    let (mut replaced, mut old_held) = (Vec::new(), None::<Held>);
    for (number, (step, _)) in steps.iter().enumerate() {
        eprintln!("{backend}: {fault:?} as the {victim:?} process {step}");
        let signal = match fault {
            Fault::Kill => Signal::SIGKILL,
            Fault::Stall => Signal::SIGSTOP,
            Fault::Cancel => [Signal::SIGTERM, Signal::SIGINT][number % 2],
        };
        // Without a client, an old process that is cancelled ends in the middle of the takeover.
        let client = (victim == Victim::New).then(|| runtime.block_on(served.perf(V4)));
        let (held, is_ready) = (Held::new(), AtomicBool::new(false));
        let old = Pid::from_raw(served.process.id() as i32);
        let new = thread::scope(|scope| {
            scope.spawn(|| {
                let new = runtime.block_on(held.process());
                let guard = KillOnPanic(new);
                let (process, thread) = match victim {
                    Victim::Old => (old, runtime.block_on(handover_thread(old))),
                    Victim::New => (new, new),
                };
                signal_at(thread, &steps[..=number], signal, || held.release());
                if fault == Fault::Stall {
                    runtime.block_on(async {
                        eventually("the stall", || is_stopped(process)).await;
                        let is_waiting = || held.log().contains("waiting");
                        if victim == Victim::Old {
                            eventually("a word", || is_ready.load(SeqCst) || is_waiting()).await;
                        }
                        match victim {
                            Victim::New => expect_service(&served, old).await,
                            Victim::Old if is_waiting() => {}
                            Victim::Old => expect_service(&served, new).await,
                        }
                    });
                    kill(process, Signal::SIGCONT).unwrap();
                }
                drop(guard);
            });
            let new = Process::serve(&mut served.successor(held.command(&served), &flags));
            is_ready.store(true, SeqCst);
            new
        });
        if victim == Victim::Old || fault == Fault::Stall {
            let new = new.unwrap_or_else(|_| panic!("nobody serves: {}", held.log()));
            // Until then it may still take a client.
            if fault == Fault::Stall {
                let log = || old_held.as_ref().map_or(served.process.log(), Held::log);
                runtime.block_on(eventually("its retirement", || {
                    log().contains("taken over")
                }));
            } else {
                served.process.wait().unwrap();
            }
            old_held = Some(held);
            replaced.push(std::mem::replace(&mut served.process, new));
        } else if let Ok(mut new) = new {
            new.wait().unwrap();
        }
        runtime.block_on(async {
            expect_health(&served, backend).await;
            if let Some(client) = client {
                transfer(&client, 1000, 1000).await;
                client.close(0u32.into(), b"");
            }
        });
    }
    for mut process in replaced {
        assert_eq!(process.wait().unwrap().success(), fault != Fault::Kill);
    }
}

/// That process accepts a new client, and answers `stats` and `/healthz`.
async fn expect_service(served: &Served, process: Pid) {
    eventually("its counters", || served.stats()["pid"] == process.as_raw()).await;
    let (before, client) = (served.total("connections_accepted"), served.perf(V4).await);
    transfer(&client, 1000, 1000).await;
    client.close(0u32.into(), b"");
    assert!(served.total("connections_accepted") > before);
    let health = "curl --noproxy '*' -fsSm 50 --retry 20 127.0.0.1:9464/healthz";
    served.run(health);
}

/// It also has all that it had at its start.
async fn expect_health(served: &Served, backend: &str) {
    expect_service(served, Pid::from_raw(served.process.id() as i32)).await;
    if backend == XDP {
        let client = served.perf(V4).await;
        served.expect_fast_path(&client).await;
        client.close(0u32.into(), b"");
    }
    for kind in ["takeover", "socket_programs", "socket_filter", "control"] {
        eventually(kind, || served.fallback(kind).is_none()).await;
    }
}

/// A process that waits before it becomes `quicpath`, and logs to a file.
struct Held(TempDir);

impl Held {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn command(&self, served: &Served) -> Command {
        let script =
            r#"echo $$ > "$0/pid"; while [ -e "$0/pid" ]; do :; done; exec "$@" 2> "$0/log""#;
        let mut command = served.lab.server.command("sh");
        (command.args(["-c", script]).arg(self.0.path())).arg(built("quicpath"));
        command
    }

    async fn process(&self) -> Pid {
        let id = || {
            fs::read_to_string(self.file("pid"))
                .ok()?
                .trim()
                .parse()
                .ok()
        };
        eventually("the new process", || id().is_some()).await;
        Pid::from_raw(id().unwrap())
    }

    fn release(&self) {
        fs::remove_file(self.file("pid")).unwrap();
    }

    fn log(&self) -> String {
        fs::read_to_string(self.file("log")).unwrap_or_default()
    }
}

/// Or else the thread that waits for its `ready` line would go on waiting.
struct KillOnPanic(Pid);

impl Drop for KillOnPanic {
    fn drop(&mut self) {
        if thread::panicking() {
            let _ = kill(self.0, Signal::SIGKILL);
        }
    }
}

fn threads(process: Pid) -> impl Iterator<Item = fs::DirEntry> {
    (fs::read_dir(format!("/proc/{process}/task")).unwrap()).flatten()
}

async fn handover_thread(process: Pid) -> Pid {
    let is_it = |thread: &fs::DirEntry| {
        fs::read_to_string(thread.path().join("comm")).is_ok_and(|name| name == "quicpath-take\n")
    };
    eventually("the thread's name", || {
        threads(process).any(|it| is_it(&it))
    })
    .await;
    let id = threads(process).find(is_it).unwrap().file_name();
    Pid::from_raw(id.to_str().unwrap().parse().unwrap())
}

fn is_stopped(process: Pid) -> bool {
    let mut states = threads(process).flat_map(|it| fs::read_to_string(it.path().join("status")));
    states.all(|status| status.contains("T (stopped)"))
}

/// Follows the thread through these steps, and gives it the signal as it enters the last.
fn signal_at(thread: Pid, steps: &[Step], signal: Signal, start: impl FnOnce()) {
    let (_until_done, done) = mpsc::channel::<()>();
    thread::spawn(move || {
        if done.recv_timeout(PATIENCE) == Err(mpsc::RecvTimeoutError::Timeout) {
            let _ = kill(thread, Signal::SIGKILL);
        }
    });
    let next_stop = || waitpid(thread, Some(WaitPidFlag::__WALL)).unwrap();
    ptrace::seize(thread, ptrace::Options::PTRACE_O_TRACESYSGOOD).unwrap();
    ptrace::interrupt(thread).unwrap();
    next_stop();
    start();
    for (step, call) in steps {
        let mut pending = None;
        loop {
            ptrace::syscall(thread, pending.take()).unwrap();
            match next_stop() {
                WaitStatus::PtraceSyscall(_) if is_in(thread, *call) => break,
                WaitStatus::PtraceSyscall(_) | WaitStatus::PtraceEvent(..) => {}
                WaitStatus::Stopped(_, signal) => pending = Some(signal),
                end => panic!("it never {step}: {end:?}"),
            }
        }
    }
    ptrace::detach(thread, signal).unwrap();
}

fn is_in(thread: Pid, (number, argument): Call) -> bool {
    let line = fs::read_to_string(format!("/proc/{thread}/syscall")).unwrap();
    let mut words = line.split(' ');
    words.next() == Some(&number.to_string())
        && argument.is_none_or(|(at, value)| words.nth(at) == Some(&format!("{value:#x}")))
}

/// Starts a successor, and stalls it as it enters the last of these steps.
async fn stalled_successor(served: &Served, flags: &str, steps: &[Step]) -> std::process::Child {
    let held = Held::new();
    let mut command = served.successor(held.command(served), flags);
    let child = command.stdout(std::process::Stdio::null()).spawn().unwrap();
    let new = held.process().await;
    signal_at(new, steps, Signal::SIGSTOP, || held.release());
    eventually("the stall", || is_stopped(new)).await;
    child
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_stalled_successor_is_named_by_stats_and_to_the_next_one() {
    let flags = format!("{XDP} --workers 2 --user nobody");
    let mut served = Served::new(lab(), &flags);
    let mut stalled = stalled_successor(&served, &flags, &OF_THE_NEW[..10]).await;
    let name = format!("process {}", stalled.id());
    let refusal = complaint(&mut served.successor(served.quicpath(""), &flags));
    assert!(refusal.contains(&name), "{refusal}");
    let summary = quicpath_lab::output(&mut served.stats_command()).unwrap();
    assert!(summary.contains(&name), "{summary}");

    stalled.kill().unwrap();
    stalled.wait().unwrap();
    eventually("the reason why AF_XDP is lost", || {
        served
            .fallback("xdp")
            .is_some_and(|it| it.contains("privileges"))
    })
    .await;
    let _old = served.take_over(&flags);
    served.expect_fast_flow(V4).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_successor_that_waits_for_a_stalled_server_can_be_cancelled() {
    let flags = format!("{XDP} --user nobody");
    let (served, held) = (Served::new(lab(), &flags), Held::new());
    let old = Pid::from_raw(served.process.id() as i32);
    kill(old, Signal::SIGSTOP).unwrap();
    eventually("the stall", || is_stopped(old)).await;
    let mut child = (served.successor(held.command(&served), &flags).spawn()).unwrap();
    let new = held.process().await;
    held.release();
    eventually("a word", || held.log().contains("waiting")).await;
    kill(new, Signal::SIGINT).unwrap();
    assert!(child.wait().unwrap().success(), "{}", held.log());

    kill(old, Signal::SIGCONT).unwrap();
    served.expect_fast_flow(V4).await;
}
