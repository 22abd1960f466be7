//! `quicpath serve`: check the flags, take the ports, start the workers, and supervise them.

mod files;
mod https;
mod status;
mod supervisor;

use std::{
    rc::Rc,
    sync::{Arc, Once},
    time::Duration,
};

use anyhow::{Context, Result};
use futures_util::future::join_all;
use quicpath::{
    BoxError, Builder, Datapath, Predecessor, Server, Sources, Worker, observe::TcpPort,
};
use quicpath_app::{Service, engine::Endpoint};
use sd_notify::NotifyState;
use tokio::{net::TcpListener, task::spawn_local, time::sleep};

use crate::{
    backend_flags::Engine,
    memory::{self, Guard, Reclaimer},
    serve_flags::Args,
};
use status::Status;
use supervisor::{Supervisor, notify};

pub(crate) async fn run(args: Args) -> Result<()> {
    memory::use_small_pages();
    // A check that is cut short has not passed, and an appliance must power off instead.
    let early_status = (args.check || !args.appliance).then_some(args.check.into());
    let supervisor = Supervisor::new(early_status)?;

    // Files first: a mistake in one must not cost the interface an attach.
    let user = args.user()?;
    let builder = args.builder(user.as_ref())?;
    let service = prepare(&args, &builder)?;
    if let Err(error) = quicpath_app::raise_open_file_limit() {
        tracing::warn!("cannot raise the limit on open files: {error}; raise `ulimit -n`");
    }
    let predecessor = find_predecessor(&args, user.map(|it| it.uid.into()))?;
    if args.check {
        check_ports(&args, &builder, predecessor)?;
        if let Some(reason) = crate::control::why_no_xdp(&builder) {
            tracing::warn!("there will be no AF_XDP: {reason}");
        }
        return crate::print("ok\n");
    }

    if args.appliance {
        crate::appliance::start()?;
    }
    let (mut datapath, listeners) = take_ports(&args, builder, predecessor)?;
    crate::log::detach()?;
    let status = Arc::new(Status::new(
        service,
        args.backend.engine,
        datapath.workers(),
    ));
    // With this handle it also answers while only HTTPS still drains.
    let observer = datapath
        .observer()
        .context("the datapath is not observed")?;
    observer.watch(status.clone());

    let (announce, end_of_start) = (announcer(&datapath), supervisor.end_of_start());
    datapath.before_commit({
        let (announce, end_of_start) = (announce.clone(), end_of_start.clone());
        move || {
            announce();
            end_of_start();
        }
    });
    let sources = datapath.sources();
    let server = start_workers(&args, datapath, status.clone())?;
    // A predecessor has retired by now, so no failure may end this process.
    end_of_start();
    announce();

    let https = serve_https(listeners, &sources, &status);
    (supervisor.run(server, https, &status, args.drain_time)).await
}

/// Reads the files, and looks for mistakes in them and in the flags. It changes nothing.
pub(crate) fn prepare(args: &Args, builder: &Builder) -> Result<Service> {
    let service = Service::new(args.service())?;
    builder.check()?;
    files::check(args, builder)?;
    args.limits.check()?;
    Ok(service)
}

fn find_predecessor(args: &Args, user: Option<u32>) -> Result<Option<Predecessor>> {
    if !args.takeover {
        return Ok(None);
    }
    let address = args.listen[0];
    let found = Predecessor::find(address, user)?;
    if found.is_none() {
        tracing::info!("there is no server to take over with {address} as its first address");
    }
    Ok(found)
}

/// Foresees what [`take_ports`] would refuse, whoever has the ports now.
pub(crate) fn check_ports(
    args: &Args,
    builder: &Builder,
    mut predecessor: Option<Predecessor>,
) -> Result<()> {
    let metrics = args.metrics.map(TcpPort::new);
    for port in https::ports(args)?.into_iter().chain(metrics) {
        port.check(predecessor.as_mut())?;
    }
    Ok(predecessor.map_or(Ok(()), |old| builder.check_take_over(&old))?)
}

/// Those of HTTPS come first, since the datapath drops the privilege that a low port needs.
fn take_ports(
    args: &Args,
    builder: Builder,
    mut predecessor: Option<Predecessor>,
) -> Result<(Datapath, Vec<TcpListener>)> {
    let (mut listeners, mut bequests) = (Vec::new(), Vec::new());
    for port in https::ports(args)? {
        let listener = port.open(predecessor.as_mut())?;
        bequests.push(TcpPort::bequest(&listener)?);
        listeners.push(TcpListener::from_std(listener)?);
    }
    // A mistake in the flags is told before the news that a UDP port is in use.
    if let (Some(address), None) = (args.metrics, &predecessor) {
        TcpPort::new(address).check(None)?;
    }
    let builder = builder.observe(args.metrics);
    let mut datapath = match predecessor {
        Some(predecessor) => builder.take_over(predecessor)?,
        None => builder.bind()?,
    };
    for (name, descriptor) in bequests {
        datapath.bequeath(name, descriptor);
    }
    Ok((datapath, listeners))
}

/// The first call of the result prints the `ready` line and tells systemd.
fn announcer(datapath: &Datapath) -> impl Fn() + Clone + use<> {
    let addresses = Vec::from_iter(datapath.local_addrs().iter().map(ToString::to_string));
    let (workers, addresses) = (datapath.workers(), addresses.join(","));
    let mut rest = format!("workers={workers} listen={addresses}");
    if let Some(address) = datapath.observer().and_then(|it| it.metrics_addr()) {
        rest += &format!(" metrics={address}");
    }
    let (once, monitor) = (Arc::new(Once::new()), datapath.monitor());
    let at_bind = (datapath.backend(), datapath.is_zero_copy());
    move || {
        once.call_once(|| {
            // A worker's io_uring may have failed since the bind.
            let now = monitor.stats().map(|it| (it.backend, it.zero_copy));
            let (backend, zero_copy) = now.unwrap_or(at_bind);
            let line = format!("ready backend={backend} zero_copy={zero_copy} {rest}\n");
            if let Err(error) = crate::print(&line) {
                tracing::warn!("{error:#}");
            }
            notify(NotifyState::Ready);
        });
    }
}

/// Also sets the clients' limits, and starts the tasks that keep memory within them.
fn start_workers(args: &Args, datapath: Datapath, status: Arc<Status>) -> Result<Server> {
    let (budget, workers) = (status.service.budget(), datapath.workers());
    args.limits.apply(budget, workers, args.qlog.is_some());
    let (reclaimer, guard) = (Reclaimer::default(), Guard::default());
    tokio::spawn(reclaimer.clone().run(budget.clone()));
    tokio::spawn(reclaimer.clone().collect_on_request());
    tokio::spawn((guard.clone()).run(budget.clone(), args.limits.memory(), workers));

    let config = status.service.config();
    let work = Work {
        status,
        reclaimer,
        guard,
        retire_time: args.retire_time,
    };
    Ok(match args.backend.engine {
        Engine::Direct => datapath.serve_direct(config, move |endpoint, worker| {
            work.clone().run(endpoint, worker)
        }),
        Engine::Quinn => datapath.serve(config, move |endpoint, worker| {
            work.clone().run(endpoint, worker)
        }),
    }?)
}

/// What a worker does for each of its endpoints.
#[derive(Clone)]
struct Work {
    status: Arc<Status>,
    reclaimer: Reclaimer,
    guard: Guard,
    retire_time: Duration,
}

impl Work {
    async fn run<E: Endpoint>(self, endpoint: E, worker: Worker<E>) -> Result<(), BoxError> {
        spawn_local(self.reclaimer.collect_on_request());
        spawn_local(self.guard.report_traffic(worker.clone()));
        spawn_local(self.status.clone().answer_health_checks(worker.index()));
        let (tally, worker) = (self.status.tallies[worker.index()].clone(), Rc::new(worker));
        let leaving = || leaving(worker.clone(), self.retire_time);
        self.status.service.serve(endpoint, tally, leaving).await;
        Ok(())
    }
}

/// Resolves when a connection should wind down.
async fn leaving<E>(worker: Rc<Worker<E>>, retire_time: Duration) {
    let retired = async {
        worker.retiring().await;
        sleep(retire_time).await;
    };
    tokio::select! {
        () = worker.stopping() => {}
        () = retired => {}
    }
}

/// On the main thread. The result resolves when the last response has ended, once the server is closing.
fn serve_https(
    listeners: Vec<TcpListener>,
    sources: &Sources,
    status: &Status,
) -> impl Future + use<> {
    join_all(listeners.into_iter().map(|listener| {
        let (service, sources) = (status.service.clone(), sources.clone());
        let (tally, closing) = (status.https.clone(), status.closing.subscribe());
        let admits = move |source| sources.admits(source);
        tokio::spawn(service.serve_https(listener, admits, tally, closing))
    }))
}
