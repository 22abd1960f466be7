//! The Unix socket on which a server tells its counters and takes changes to its sources, as JSON.
//!
//! Anyone in the network namespace may read the counters, as with `/proc/net/snmp`. The sources, and
//! the addresses of clients, are for root and the serving user.

use std::sync::Arc;

use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    sync::Semaphore,
};

use crate::{BoxError, Lists, Subject};

/// Its name among the descriptors of a takeover.
pub const SOCKET: &str = "control";
/// The member of a report that has the addresses of clients.
pub const KERNEL_FLOWS: &str = "kernel_flows";
/// For a request of a trusted user, and for an answer.
pub const MAX_MESSAGE_LEN: u64 = 16 << 20;

/// A client that sends nothing gets the counters. One that is not trusted needs a seat, so that other
/// users cannot crowd out the operator.
pub(crate) async fn answer(
    mut client: UnixStream,
    subject: Arc<impl Subject>,
    lists: Arc<Lists>,
    seats: Arc<Semaphore>,
) -> Result<(), BoxError> {
    let own = rustix::process::geteuid().as_raw();
    let is_trusted = [0, own].contains(&client.peer_cred()?.uid());
    let seat = (!is_trusted).then(|| seats.try_acquire());
    if let Some(Err(_)) = seat {
        let reply = json!({ "error": "too many other users are asking; try again, or use sudo" });
        return Ok(client.write_all(reply.to_string().as_bytes()).await?);
    }
    let mut request = Vec::new();
    (&mut client)
        .take(if is_trusted { MAX_MESSAGE_LEN } else { 4096 })
        .read_to_end(&mut request)
        .await?;
    let reply = if request.is_empty() {
        subject.report().map(|mut report| {
            if !is_trusted {
                report[KERNEL_FLOWS].take();
            }
            report
        })
    } else if is_trusted {
        serde_json::from_slice(&request)
            .map_err(Into::into)
            .and_then(|change| Ok(json!(lists.change(|current| current.after(&change))?)))
    } else {
        Err(format!("the sources are for root and user {own}; use sudo").into())
    };
    let reply = reply.unwrap_or_else(|error| json!({ "error": error.to_string() }));
    Ok(client.write_all(reply.to_string().as_bytes()).await?)
}
