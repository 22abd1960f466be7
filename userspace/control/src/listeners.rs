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
    pub async fn serve(self, subject: Arc<impl Subject>, lists: Arc<Lists>) -> Infallible {
        let (subject, lists) = (&subject, &lists);
        let control = accept_clients(self.control, async |listener| {
            Ok(socket::answer(
                listener.accept().await?.0,
                subject.clone(),
                lists.clone(),
            ))
        });
        let metrics = accept_clients(self.metrics, async |listener| {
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

struct Clients(JoinSet<()>);

impl Drop for Clients {
    fn drop(&mut self) {
        self.0.detach_all();
    }
}

/// Runs what `accept` returns for each client, a few at a time and each for a short while.
async fn accept_clients<L, F>(
    listener: Option<L>,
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
        tokio::select! {
            accepted = accept(&listener), if clients.0.len() < MAX_CLIENTS => match accepted {
                Ok(answer) => _ = clients.0.spawn(async { _ = timeout(CLIENT_TIMEOUT, answer).await }),
                // Out of descriptors, it fails again at once.
                Err(_) => sleep(Duration::from_millis(100)).await,
            },
            Some(_) = clients.0.join_next() => {}
        }
    }
}
