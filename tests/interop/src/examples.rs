//! Runs each program of `userspace/examples` against an outside client, on each back end.
//!
//! The examples have no flag for the back end, so each is given a host on which `auto` chooses it.

use std::{
    fs,
    iter::zip,
    path::{Path, PathBuf},
    thread,
};

use anyhow::{Context, Result, anyhow, ensure};
use quicpath_lab::{Lab, Process, Profile, Quicpath, SERVER_V4, Site, wait_for};
use rustix::process::Signal;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::{
    case::{Backend, NAME, label},
    clients::{Tools, chromium},
    testbed::PORT,
};

type Check = fn(&mut Run<'_>) -> Result<()>;

const EXAMPLES: [(&str, Check); 3] = [
    ("webtransport", webtransport),
    ("relay", relay),
    ("axum", axum),
];

struct Run<'a> {
    tools: &'a Tools,
    server: Process,
    lab: Lab,
    /// Has the server's certificate and key.
    folder: PathBuf,
}

/// Returns whether all passed. `programs` is the folder that they were built in.
pub(crate) fn run(programs: &Path, backends: &[Backend], tools: &Tools) -> bool {
    let mut all_passed = true;
    for (name, check) in EXAMPLES {
        // The one call never tries io_uring.
        let can_have = |it: &&Backend| name != "webtransport" || **it != Backend::Uring;
        for &backend in backends.iter().filter(can_have) {
            // A seccomp filter stays with its thread.
            let one = || run_one(&programs.join(name), backend, check, tools);
            let result = thread::scope(|scope| scope.spawn(one).join());
            let result = result.unwrap_or(Err(anyhow!("the check panicked")));
            all_passed &= result.is_ok();
            let verdict =
                result.map_or_else(|error| format!("FAILED: {error:#}"), |()| "ok".into());
            println!("{name:<14}{:<7}{verdict}", label(&backend));
        }
    }
    all_passed
}

fn run_one(program: &Path, backend: Backend, check: Check, tools: &Tools) -> Result<()> {
    let (lab, folder) = (Lab::new(Profile::Wire)?, tools.site.scratch()?);
    install_certificate(&tools.site, &folder)?;
    if backend == Backend::Udp {
        deny_io_uring()?;
    }
    let powerless = ["--bounding-set=-bpf,-sys_admin,-net_admin"];
    let setpriv = if backend == Backend::Xdp {
        &[][..]
    } else {
        &powerless
    };
    let mut command = lab.server.command_with(setpriv, program);
    command.current_dir(&folder);
    command.args([&format!("[::]:{PORT}"), "cert.pem", "key.pem"]);
    let server = Process::serve(&mut command)?;
    let has_xdp = lab.server.xdp_program()?.is_some();
    ensure!(
        has_xdp == (backend == Backend::Xdp),
        "whether eth0 has an XDP program: {has_xdp}"
    );
    let mut run = Run {
        tools,
        server,
        lab,
        folder,
    };
    check(&mut run).with_context(|| format!("the server's log: {:?}", run.server.log()))?;

    let log = run.server.log();
    let chosen = match ["AF_XDP", "io_uring"].map(|it| log.contains(&format!("not using {it}"))) {
        [false, _] => Backend::Xdp,
        [true, false] if !program.ends_with("webtransport") => Backend::Uring,
        [true, _] => Backend::Udp,
    };
    ensure!(chosen == backend, "it chose another back end: {log}");
    Ok(())
}

fn install_certificate(site: &Site, folder: &Path) -> Result<()> {
    for name in ["cert.pem", "key.pem", "ca.pem"] {
        fs::copy(site.path(name), folder.join(name))?;
    }
    Ok(())
}

/// As Docker's default profile does.
fn deny_io_uring() -> Result<()> {
    let (calls, deny) = (
        [(libc::SYS_io_uring_setup, vec![])],
        SeccompAction::Errno(libc::EPERM as u32),
    );
    let filter = SeccompFilter::new(
        calls.into(),
        SeccompAction::Allow,
        deny,
        std::env::consts::ARCH.try_into()?,
    )?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}

fn webtransport(run: &mut Run<'_>) -> Result<()> {
    let page = run.folder.join("webtransport.html");
    fs::write(
        &page,
        include_str!("../../../userspace/examples/webtransport.html"),
    )?;
    let url = format!("file://{}#https://{NAME}:{PORT}/", page.display());
    let (site, server) = (&run.tools.site, (SERVER_V4, PORT).into());
    let mut browser = chromium::command(&run.lab.client, site, server, &run.folder)?;
    let report = chromium::report(browser.arg(url))?;
    ensure!(
        report == "echoed 1000000 bytes and the datagram hello",
        "{report}"
    );
    Ok(())
}

fn relay(run: &mut Run<'_>) -> Result<()> {
    let mut python = run
        .lab
        .client
        .command(run.tools.stacks.join("aioquic/bin/python"));
    python.args(["-B", "-c", include_str!("../aioquic/rooms.py")]);
    python.args([&SERVER_V4.to_string(), &PORT.to_string(), NAME, "ca.pem"]);
    let said = Process::start(python.current_dir(&run.folder))?.finish()?;
    ensure!(said.contains("everyone heard the whole room"), "{said}");

    let stats = Quicpath::on(&run.lab.server, &run.tools.quicpath).stats()?;
    let sent = zip(stats.per_worker("tx_ring")?, stats.per_worker("tx_socket")?);
    ensure!(
        sent.filter(|&sent| sent != (0, 0)).count() > 1,
        "the rooms span no workers: {stats:?}"
    );
    run.server.signal(Signal::INT)?;
    run.server.finish().map(drop)
}

fn axum(run: &mut Run<'_>) -> Result<()> {
    let curl = |path: &str, flags: &[&str]| {
        let mut curl = run.lab.client.command(run.tools.stacks.join("curl-ngtcp2"));
        let always = format!(
            "--disable --no-progress-meter --fail --http3-only --noproxy * --cacert ca.pem \
             --resolve {NAME}:{PORT}:{SERVER_V4}"
        );
        curl.args(always.split(' '))
            .args(flags)
            .arg(format!("https://{NAME}:{PORT}{path}"));
        Process::start(curl.current_dir(&run.folder))?.finish()
    };
    let upload = format!("@{}", run.tools.site.path("root/medium").display());
    curl("/echo", &["--data-binary", &upload, "--output", "echo"])?;
    ensure!(
        fs::read(run.folder.join("echo"))? == fs::read(&upload[1..])?,
        "the echo differs"
    );

    // From here on curl trusts only the new certificate.
    let renewed = Site::new()?;
    renewed.certify(NAME)?;
    install_certificate(&renewed, &run.folder)?;
    run.server.signal(Signal::HUP)?;
    wait_for("the new certificate", || {
        Ok(curl("/hello/world", &[]).is_ok())
    })?;
    let greeting = curl("/hello/world", &[])?;
    ensure!(greeting == "Hello, world!\n", "it answered {greeting:?}");
    run.server.signal(Signal::INT)?;
    run.server.finish().map(drop)
}
