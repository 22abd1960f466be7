//! Answers the new clients of one endpoint.

use std::{rc::Rc, sync::Arc};

use futures_util::FutureExt;
use tokio::task::spawn_local;

use crate::{
    Service, Tally,
    admission::Verdict,
    budget::Account,
    connection::ConnectionTask,
    datagrams::Room,
    engine::{Endpoint, Incoming},
    tally::{HandshakeFailure, count},
};

impl Service {
    /// Serves the endpoint's clients until it is closed, each in a local task of its own. That winds
    /// down when the future from `leaving` resolves.
    pub async fn serve<E: Endpoint, F: Future<Output = ()> + 'static>(
        &self,
        endpoint: E,
        tally: Arc<Tally>,
        leaving: impl Fn() -> F,
    ) {
        let acceptor = Acceptor::<E> {
            service: self,
            room: Rc::new(Room::new(self.0.hall.clone(), tally.clone())),
            tally,
        };
        while let Some(incoming) = endpoint.accept().await {
            if let Some((incoming, account)) = acceptor.admit(incoming) {
                acceptor.accept(incoming, account, leaving());
            }
        }
    }
}

struct Acceptor<'a, E: Endpoint> {
    service: &'a Service,
    tally: Arc<Tally>,
    room: Rc<Room<E::Connection>>,
}

impl<E: Endpoint> Acceptor<'_, E> {
    /// Refuses a client, sends it a Retry, or opens its account.
    fn admit(&self, incoming: E::Incoming) -> Option<(E::Incoming, Account)> {
        let proved = (incoming.remote_address_validated()).then(|| incoming.remote_address().ip());
        match self.service.0.admission.judge(proved, &self.tally) {
            Verdict::Accept(account) => return Some((incoming, account)),
            Verdict::Refuse => {
                count(&self.tally.connections_refused);
                incoming.refuse();
            }
            Verdict::Retry => {
                count(&self.tally.retries_sent);
                incoming.retry();
            }
        }
        None
    }

    fn accept(
        &self,
        incoming: E::Incoming,
        account: Account,
        leaving: impl Future<Output = ()> + 'static,
    ) {
        let (peer, tally) = (incoming.remote_address(), &self.tally);
        let accepted = match self.service.config_with_qlog(incoming.orig_dst_cid()) {
            None => incoming.accept(),
            Some(config) => incoming.accept_with(config.into()),
        };
        let failed = move |error: anyhow::Error| {
            tracing::debug!("connection from {peer} failed: {:?}", error.to_string())
        };
        let connecting = match accepted {
            Ok(connecting) => connecting,
            Err(error) => {
                tally.count_failure(HandshakeFailure::Hello);
                return failed(error.into());
            }
        };
        count(&tally.connections_accepted);
        let place = tally.connections_open.raise();
        let task = ConnectionTask {
            service: self.service.clone(),
            room: self.room.clone(),
            account,
            handshaking: Some(tally.handshakes_open.raise()),
            tally: tally.clone(),
        };
        spawn_local(task.run(connecting, leaving).map(move |ended| {
            drop(place);
            ended.unwrap_or_else(failed);
        }));
    }
}
