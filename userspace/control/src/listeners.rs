//! Accepts the clients of the control socket and of the metrics.

use std::{
    convert::Infallible,
    io, net,
    os::{fd::OwnedFd, unix},
    sync::Arc,
    time::Duration,
};

use tokio::{
    net::{TcpListener, UnixListener},
    sync::{Semaphore, watch},
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{BoxError, Journal, Lists, Subject, routes, socket};

const MAX_CLIENTS: usize = 64;
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);

/// The control socket and the metrics' port, where there are any.
pub struct Listeners {
    control: Option<UnixListener>,
    metrics: Option<TcpListener>,
}

impl Listeners {
    /// On the current tokio runtime. Neither may block.
    pub fn new(
        control: Option<unix::net::UnixListener>,
        metrics: Option<net::TcpListener>,
    ) -> io::Result<Self> {
        Ok(Self {
            control: control.map(UnixListener::from_std).transpose()?,
            metrics: metrics.map(TcpListener::from_std).transpose()?,
        })
    }

    /// Answers clients until it is dropped. Those that it has accepted then still get their answers.
    /// While `paused` is true, it leaves new ones to a successor.
    pub async fn serve(
        self,
        subject: Arc<impl Subject>,
        lists: Arc<Lists>,
        paused: watch::Receiver<bool>,
    ) -> Infallible {
        let (subject, lists) = (&subject, &lists);
        let seats = Arc::new(Semaphore::new(MAX_CLIENTS / 2));
        let control = accept_clients(self.control, paused.clone(), async |listener| {
            Ok(socket::answer(
                listener.accept().await?.0,
                subject.clone(),
                lists.clone(),
                seats.clone(),
            ))
        });
        let metrics = accept_clients(self.metrics, paused, async |listener| {
            Ok(routes::answer(listener.accept().await?.0, subject.clone()))
        });
        tokio::join!(control, metrics).0
    }
}

/// Copies of the listeners and of the journal, under the names that a successor asks for.
pub fn for_successor<'a>(
    control: Option<&unix::net::UnixListener>,
    tcp: impl IntoIterator<Item = &'a net::TcpListener>,
    lists: &Lists,
) -> io::Result<Vec<(String, OwnedFd)>> {
    let mut descriptors = vec![(Journal::NAME.into(), lists.journal()?)];
    if let Some(control) = control {
        descriptors.push((socket::SOCKET.into(), control.try_clone()?.into()));
    }
    for listener in tcp {
        descriptors.push((
            listener.local_addr()?.to_string(),
            listener.try_clone()?.into(),
        ));
    }
    Ok(descriptors)
}

/// Foresees a refusal of the address, or of the privilege for its port. Whether the port is free
/// does not count.
pub fn check_tcp<T>(
    mut address: net::SocketAddr,
    bind: impl FnOnce(net::SocketAddr) -> io::Result<T>,
) -> io::Result<()> {
    const FIRST_UNPRIVILEGED_PORT: u16 = 1024;
    if address.port() >= FIRST_UNPRIVILEGED_PORT {
        address.set_port(0);
    }
    match bind(address) {
        Err(cause) if cause.kind() != io::ErrorKind::AddrInUse => Err(cause),
        _ => Ok(()),
    }
}

/// What to do about a TCP address that cannot be bound.
pub fn tcp_remedy(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::AddrInUse => "see who listens with `ss -tlpn`, or choose another port",
        io::ErrorKind::PermissionDenied => "grant CAP_NET_BIND_SERVICE, or choose a port from 1024",
        _ => "choose an address that `ip -brief address` lists",
    }
}

struct Clients(JoinSet<()>);

impl Drop for Clients {
    fn drop(&mut self) {
        self.0.detach_all();
    }
}

/// Runs what `accept` returns for each client, a few at a time and each for a short while.
async fn accept_clients<L, F>(
    listener: Option<L>,
    mut paused: watch::Receiver<bool>,
    accept: impl AsyncFn(&L) -> io::Result<F>,
) -> Infallible
where
    F: Future<Output = Result<(), BoxError>> + Send + 'static,
{
    let Some(listener) = listener else {
        return std::future::pending().await;
    };
    let mut clients = Clients(JoinSet::new());
    loop {
        let may_accept = !*paused.borrow_and_update() && clients.0.len() < MAX_CLIENTS;
        tokio::select! {
            biased;
            Ok(()) = paused.changed() => {}
            Some(_) = clients.0.join_next() => {}
            accepted = accept(&listener), if may_accept => match accepted {
                Ok(answer) => _ = clients.0.spawn(async { _ = timeout(CLIENT_TIMEOUT, answer).await }),
                // Out of descriptors, it fails again at once.
                Err(_) => sleep(Duration::from_millis(100)).await,
            },
            else => std::future::pending().await,
        }
    }
}
