//! DATAGRAM frames: echoed, or passed on to every other connection of the fan-out.

use std::{
    future::poll_fn,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    task::Poll,
};

use anyhow::Result;
use bytes::Bytes;
use peer_common::FAN_OUT_ALPN;
use s2n_quic::{
    connection::Handle,
    provider::datagram::default::{Endpoint, Receiver, Sender},
};

const QUEUE_LEN: usize = 64;

static FAN_OUT: Mutex<Vec<Arc<Handle>>> = Mutex::new(Vec::new());

pub(crate) fn provider() -> Result<Endpoint> {
    let queues = Endpoint::builder()
        .with_send_capacity(QUEUE_LEN)?
        .with_recv_capacity(QUEUE_LEN)?;
    Ok(queues.build()?)
}

pub(crate) async fn serve(connection: Handle) {
    if (connection.application_protocol()).is_ok_and(|name| name == FAN_OUT_ALPN) {
        return fan_out(connection).await;
    }
    while let Some(datagram) = receive(&connection).await {
        send(&connection, datagram);
    }
}

async fn fan_out(connection: Handle) {
    let own = Arc::new(connection);
    members().push(own.clone());
    while let Some(datagram) = receive(&own).await {
        for member in members().iter().filter(|it| !Arc::ptr_eq(it, &own)) {
            send(member, datagram.clone());
        }
    }
    members().retain(|it| !Arc::ptr_eq(it, &own));
}

fn members() -> MutexGuard<'static, Vec<Arc<Handle>>> {
    FAN_OUT.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns nothing once the connection has ended.
async fn receive(connection: &Handle) -> Option<Bytes> {
    poll_fn(|context| {
        let polled =
            connection.datagram_mut(|queue: &mut Receiver| queue.poll_recv_datagram(context));
        polled.map_or(Poll::Ready(None), |polled| polled.map(Result::ok))
    })
    .await
}

/// A datagram that cannot be sent is the client's to count as lost.
fn send(connection: &Handle, datagram: Bytes) {
    _ = connection.datagram_mut(|queue: &mut Sender| queue.send_datagram(datagram));
}
