//! A middlebox that tampers with what one client sends.

use std::net::SocketAddr;

use quicpath_lab::Host;
use tokio::task::JoinHandle;

use super::{Datagram, Raw};

pub(crate) struct Relay {
    /// What the client dials, on the relay's own host.
    pub(crate) address: SocketAddr,
    task: JoinHandle<()>,
}

impl Relay {
    /// For each of the client's datagrams, `tamper` returns the trains to send instead. The
    /// datagrams of a train are of one size, and leave as one GSO batch.
    pub(crate) fn new(
        host: &Host,
        server: SocketAddr,
        mut tamper: impl FnMut(Vec<u8>) -> Vec<Vec<Vec<u8>>> + Send + 'static,
    ) -> Self {
        let (mut front, mut back) = (
            Raw::plain(host, "127.0.0.1:0"),
            Raw::plain(host, "0.0.0.0:0"),
        );
        let address = front.socket.local_addr().unwrap();
        let task = tokio::spawn(async move {
            let mut client = address;
            loop {
                tokio::select! {
                    request = front.receive() => {
                        client = request.peer;
                        for train in tamper(request.payload) {
                            let size = (train.len() > 1).then(|| train[0].len());
                            back.send_train(&Datagram::to(server, train.concat()), size).await;
                        }
                    }
                    reply = back.receive() => front.send(&Datagram::to(client, reply.payload)).await,
                }
            }
        });
        Self { address, task }
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.task.abort();
    }
}
