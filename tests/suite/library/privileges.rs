//! Giving up capabilities in a program with many threads, and the example that does so.

use std::{
    env, fs,
    io::{Read, Write, pipe},
    process::Command,
    sync::{
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc,
    },
    thread,
};

use nix::sys::signal::{SigSet, Signal};
use quicpath::{Backend, Builder};
use quicpath_lab::{Lab, Process, output};

use super::serve_echo;
use crate::support::*;

const WAY: &str = "QUICPATH_TEST_WAY";

/// The distinct values of a field of `/proc/PID/task/*/status`.
fn of_threads(process: u32, field: &str) -> Vec<u64> {
    let threads = fs::read_dir(format!("/proc/{process}/task")).unwrap();
    let statuses = threads.flat_map(|it| fs::read_to_string(it.unwrap().path().join("status")));
    let value = |status: String| {
        let value = status.lines().find_map(|line| line.strip_prefix(field));
        u64::from_str_radix(value.unwrap().trim(), 16).unwrap()
    };
    let mut values = Vec::from_iter(statuses.map(value));
    values.dedup();
    values
}

fn expect_no_capabilities(process: u32) {
    for field in ["CapEff:", "CapPrm:", "CapInh:", "CapAmb:"] {
        assert_eq!(of_threads(process, field), [0], "{field}");
    }
    assert_eq!(of_threads(process, "NoNewPrivs:"), [1]);
}

/// The calling test again, as a program in the lab that any user can run.
pub(super) fn this_test(folder: &tempfile::TempDir, lab: &Lab, user: &[&str]) -> Command {
    let program = folder.path().join("suite");
    if !program.exists() {
        let mut install = Command::new("install");
        output(install.arg(env::current_exe().unwrap()).arg(&program)).unwrap();
    }
    let mut command = lab.server.command_with(user, program);
    command.args(["--nocapture", "--exact", thread::current().name().unwrap()]);
    command
}

/// Each link of the chain starts the next and ends, so threads come and go throughout.
fn keep_starting_threads(is_over: &'static AtomicBool, last: mpsc::Sender<bool>) {
    thread::spawn(move || {
        if !is_over.load(Relaxed) {
            thread::sleep(std::time::Duration::from_micros(200));
            return keep_starting_threads(is_over, last);
        }
        let held = rustix::thread::capabilities(None).unwrap();
        last.send(held.permitted.is_empty()).unwrap();
    });
}

async fn be_the_program(way: &str) {
    static IS_OVER: AtomicBool = AtomicBool::new(false);
    let ((last, ended), (mut reader, mut writer)) = (mpsc::channel(), pipe().unwrap());
    keep_starting_threads(&IS_OVER, last);
    let reading = thread::spawn(move || reader.read(&mut [0]).unwrap());
    // As a program does that leaves all signals to one thread.
    let (is_masked, masked) = mpsc::channel();
    let waiting = thread::spawn(move || {
        SigSet::all().thread_block().unwrap();
        is_masked.send(nix::sys::pthread::pthread_self()).unwrap();
        SigSet::all().wait().unwrap()
    });
    let waiter = masked.recv().unwrap();
    let handlers = of_threads(std::process::id(), "SigCgt:");

    let endpoint = if way == "run_as" {
        let builder = xdp().listen(V4).workers(1).run_as(65534, 65534, &[]);
        let datapath = builder.bind().unwrap();
        datapath.into_server(server_config()).unwrap()
    } else {
        let endpoint = quicpath::server(server_config(), V4).unwrap();
        quicpath::drop_capabilities().unwrap();
        endpoint
    };
    expect_no_capabilities(std::process::id());

    IS_OVER.store(true, Relaxed);
    assert!(ended.recv().unwrap());
    writer.write_all(&[1]).unwrap();
    assert_eq!(reading.join().unwrap(), 1);
    nix::sys::pthread::pthread_kill(waiter, Signal::SIGUSR1).unwrap();
    assert_eq!(waiting.join().unwrap(), Signal::SIGUSR1);
    assert_eq!(of_threads(std::process::id(), "SigCgt:"), handlers);
    // glibc needs its signal back for this.
    nix::unistd::setgid(nix::unistd::getgid()).unwrap();
    eprintln!("serving");
    serve_echo(endpoint).await.unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_thread_loses_its_capabilities_undisturbed_and_af_xdp_serves_on() {
    if let Ok(way) = env::var(WAY) {
        return be_the_program(&way).await;
    }
    let folder = public_folder();
    for way in ["drop_capabilities", "run_as"] {
        for user in [&[][..], &AS_SERVICE] {
            let lab = lab();
            let mut program = Process::start(this_test(&folder, &lab, user).env(WAY, way)).unwrap();
            (program.wait_until(|it| Ok(it.log().contains("serving\n")))).unwrap();
            let connection = Client::on(&lab.client).perf(V4).await;
            expect_all_by_xdp(&lab.server, || expect_echo(&connection, 10_000)).await;
            expect_no_capabilities(program.id());
            if user.is_empty() {
                assert_eq!(of_threads(program.id(), "CapBnd:"), [0]);
            }
            let stays_root = user.is_empty() && way != "run_as";
            assert_eq!(program.log().contains("root"), stays_root);
        }
    }
}

/// Returns a connection that has had an echo.
async fn serve_on_io_uring(lab: &Lab, sqpoll: bool) -> quinn::Connection {
    let builder = Builder::new().backend(Backend::Uring).uring_sqpoll(sqpoll);
    let datapath = bind(lab, builder.listen(V4).workers(1));
    tokio::spawn(serve_echo(datapath.into_server(server_config()).unwrap()));
    let connection = Client::on(&lab.client).perf(V4).await;
    expect_echo(&connection, 1_000_000).await;
    connection
}

#[tokio::test]
async fn io_uring_serves_on_too() {
    if passed_alone() {
        return;
    }
    let lab = lab();
    let connection = serve_on_io_uring(&lab, false).await;
    quicpath::drop_capabilities().unwrap();
    expect_echo(&connection, 1_000_000).await;
    expect_no_capabilities(std::process::id());
}

#[tokio::test]
async fn it_changes_nothing_beside_a_kernel_thread_that_would_keep_them() {
    if passed_alone() {
        return;
    }
    let lab = lab();
    let _connection = serve_on_io_uring(&lab, true).await;
    let before = of_threads(std::process::id(), "CapPrm:");
    let refusal = quicpath::drop_capabilities().unwrap_err();
    assert_names(&refusal.to_string(), &["iou-sqp", "Builder::run_as"]);
    assert_eq!(of_threads(std::process::id(), "CapPrm:"), before);
}

#[tokio::test]
async fn the_service_example_restarts_on_a_held_nic_and_serves_without_capabilities() {
    let (lab, mounts, folder) = (lab(), Mounts::new(), public_folder());
    let made = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    let [program, chain, key] = ["echo", "chain", "key"].map(|name| folder.path().join(name));
    fs::write(&chain, made.cert.pem()).unwrap();
    fs::write(&key, made.signing_key.serialize_pem()).unwrap();
    let mut install = Command::new("install");
    output(install.arg(built("examples/echo_service")).arg(&program)).unwrap();
    mounts.run(&lab.server, "hold --iface eth0 --user nobody");

    for _ in 0..2 {
        let mut command = mounts.command(&lab.server, &AS_SERVICE, &program);
        let mut server = Process::serve(command.arg("[::]:4433").args([&chain, &key])).unwrap();
        expect_no_capabilities(server.id());
        let connection = soon(Client::on(&lab.client).dial(V4, &[])).await.unwrap();
        expect_all_by_xdp(&lab.server, || expect_echo(&connection, 10_000)).await;
        mounts.run(&lab.server, "stats");
        let (stopped, _) = tokio::join!(
            tokio::task::spawn_blocking(move || server.terminate()),
            soon(connection.closed())
        );
        stopped.unwrap().unwrap();
        assert!(lab.server.xdp_program().unwrap().is_some());
    }
}

#[test]
fn the_service_examples_unit_suits_systemd() {
    let (folder, unit) = (
        tempfile::tempdir().unwrap(),
        include_str!("../../../userspace/quicpath/examples/echo.service"),
    );
    let (examples, file) = (built("examples"), folder.path().join("echo.service"));
    let unit = unit.replace("=/usr/local/bin", &format!("={}", examples.display()));
    fs::write(&file, unit).unwrap();
    let script = r#"systemd-analyze --version > /dev/null
        systemd-analyze verify "$0" 2>&1 | grep echo || true"#;
    let said = output(Command::new("sh").args(["-ec", script]).arg(file));
    assert_eq!(said.unwrap(), "");
}
