//! `quicpath serve`.

mod files;

use std::{
    rc::Rc,
    sync::{Arc, Once},
    time::Duration,
};

use anyhow::Result;
use futures_util::future::join_all;
use quicpath::{BoxError, Builder, Datapath, Predecessor, Sources, Worker};
use quicpath_app::{Service, engine::Endpoint};
use quicpath_control::{Journal, Lists, Prefixes};
use sd_notify::NotifyState;
use tokio::{net::TcpListener, task::spawn_local, time::sleep};

use crate::{
    backend_flags::Engine,
    listeners::Listeners,
    memory::{self, Guard, Reclaimer},
    serve_flags::Args,
    status::Status,
    supervisor::{Cancellable, Ending, Signals, notify, supervise},
};

pub(crate) async fn run(args: Args) -> Result<()> {
    memory::use_small_pages();
    // A check that is cut short has not passed, and an appliance must power off instead.
    let status = (args.check || !args.appliance).then_some(args.check.into());
    let cancellable = Cancellable::new(status)?;
    let signals = Signals::new()?;
    // Files first: a mistake in one must not cost the interface an attach.
    let (service, user) = (Service::new(args.service())?, args.user()?);
    let (builder, user) = (args.builder(user.as_ref())?, user.map(|it| it.uid.into()));
    let configured = args.prefixes();
    with_sources(builder.clone(), &configured).check()?;
    files::check(&args, &builder)?;
    args.limits.check()?;
    if let Err(error) = quicpath_app::raise_open_file_limit() {
        tracing::warn!("cannot raise the limit on open files: {error}; raise `ulimit -n`");
    }
    let mut predecessor = find_predecessor(&args, user)?;
    if args.check {
        Listeners::check(&args, predecessor.as_mut())?;
        predecessor.map_or(Ok(()), |old| builder.check_take_over(&old))?;
        return crate::print("ok\n");
    }
    if args.appliance {
        crate::appliance::start()?;
    }

    let listeners = Listeners::open(&args, predecessor.as_mut())?;
    let journal =
        (predecessor.as_mut()).and_then(|old| Some(Journal::from(old.descriptor(Journal::NAME)?)));
    let inherited = journal
        .as_ref()
        .map(|journal| journal.applied_to(&configured));
    let builder = with_sources(
        builder,
        inherited.transpose()?.as_ref().unwrap_or(&configured),
    );
    let mut datapath = match predecessor {
        Some(predecessor) => builder.take_over(predecessor)?,
        None => builder.bind()?,
    };
    let lists = Arc::new(Lists::new(configured, datapath.sources())?);
    let control = datapath.take_control_socket();
    listeners.bequeath(&mut datapath, &lists)?;
    crate::log::detach()?;

    let (budget, workers) = (service.budget(), datapath.workers());
    args.limits.apply(budget, workers, args.qlog.is_some());
    let (reclaimer, guard) = (Reclaimer::default(), Guard::default());
    tokio::spawn(reclaimer.clone().run(budget.clone()));
    tokio::spawn(reclaimer.clone().collect_on_request());
    tokio::spawn(
        guard
            .clone()
            .run(budget.clone(), args.limits.memory(), workers),
    );

    let (ready, status, sources) = (
        announcer(&datapath, &listeners),
        Arc::new(Status::new(&datapath, args.backend.engine, service.clone())),
        datapath.sources(),
    );
    let https = listeners.https.into_iter().map(TcpListener::from_std);
    let https = https.collect::<Result<_, _>>()?;
    let observers = quicpath_control::Listeners::new(control, listeners.metrics)?;
    let work = Work {
        service: service.clone(),
        status: status.clone(),
        reclaimer,
        guard,
        retire_time: args.retire_time,
    };
    datapath.before_commit({
        let (ready, cancellable) = (ready.clone(), cancellable.clone());
        move || {
            ready();
            cancellable.end();
        }
    });
    let config = service.config();
    let server = match args.backend.engine {
        Engine::Direct => datapath.serve_direct(config, move |endpoint, worker| {
            work.clone().run(endpoint, worker)
        }),
        Engine::Quinn => datapath.serve(config, move |endpoint, worker| {
            work.clone().run(endpoint, worker)
        }),
    }?;
    // A predecessor has retired by now, so no failure may end this process.
    if let Some(Err(error)) = journal.map(|journal| lists.catch_up(&journal)) {
        tracing::warn!("the last change to the sources may be lost: {error:#}");
    }
    cancellable.end();
    ready();

    let https = serve_https(https, &service, &sources, &status);
    // They also answer while it drains, but not in a successor's stead.
    let observers = async {
        tokio::select! {
            never = observers.serve(status.clone(), lists, server.paused()) => match never {},
            () = server.retiring() => {}
        }
        status.closing.send_replace(true);
        std::future::pending().await
    };
    let ending = tokio::select! {
        ending = supervise(&server, https, signals, &service, &status, args.drain_time) => ending,
        never = observers => never,
    };
    match ending {
        Ending::Drained => Ok(server.wait()?),
        Ending::Cut => {
            // Dropping it would wait for the workers.
            std::mem::forget(server);
            anyhow::bail!("stopped with requests still open")
        }
    }
}

fn with_sources(builder: Builder, prefixes: &Prefixes) -> Builder {
    let builder = prefixes.allow.iter().copied().fold(builder, Builder::allow);
    prefixes.deny.iter().copied().fold(builder, Builder::deny)
}

fn find_predecessor(args: &Args, user: Option<u32>) -> Result<Option<Predecessor>> {
    if !args.takeover {
        return Ok(None);
    }
    let address = args.addresses()[0];
    let found = Predecessor::find(address, user)?;
    if found.is_none() {
        tracing::info!("there is no server to take over with {address} as its first address");
    }
    Ok(found)
}

/// Only the first call does anything.
fn announcer(datapath: &Datapath, listeners: &Listeners) -> impl Fn() + Clone + use<> {
    let (once, monitor) = (Arc::new(Once::new()), datapath.monitor());
    let at_bind = (datapath.backend(), datapath.is_zero_copy());
    let rest = describe(datapath, listeners);
    move || {
        once.call_once(|| {
            // A worker's io_uring may have failed since the bind.
            let now = monitor
                .stats()
                .map(|stats| (stats.backend, stats.zero_copy));
            let (backend, zero_copy) = now.unwrap_or(at_bind);
            let line = format!("ready backend={backend} zero_copy={zero_copy} {rest}\n");
            if let Err(error) = crate::print(&line) {
                tracing::warn!("{error:#}");
            }
            notify(NotifyState::Ready);
        });
    }
}

fn describe(datapath: &Datapath, listeners: &Listeners) -> String {
    let addresses: Vec<String> = datapath
        .local_addrs()
        .iter()
        .map(ToString::to_string)
        .collect();
    let metrics = listeners
        .metrics
        .as_ref()
        .and_then(|listener| listener.local_addr().ok());
    format!(
        "workers={} listen={}{}",
        datapath.workers(),
        addresses.join(","),
        metrics.map_or_else(String::new, |address| format!(" metrics={address}")),
    )
}

/// The result resolves when the last response has ended, once the server is closing.
fn serve_https(
    listeners: Vec<TcpListener>,
    service: &Service,
    sources: &Sources,
    status: &Status,
) -> impl Future + use<> {
    let mut tasks = Vec::new();
    for listener in listeners {
        let (sources, closing) = (sources.clone(), status.closing.subscribe());
        let admits = move |source| sources.admits(source);
        tasks.push(tokio::spawn(service.clone().serve_https(
            listener,
            admits,
            status.https.clone(),
            closing,
        )));
    }
    join_all(tasks)
}

/// What a worker does for each of its endpoints.
#[derive(Clone)]
struct Work {
    service: Service,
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
        self.service.serve(endpoint, tally, leaving).await;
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
