//! A path that loses, repeats and reorders datagrams in both directions, as a seed decides.

use std::{net::SocketAddr, time::Duration};

use fastrand::Rng;
use quicpath_lab::Host;
use tokio::task::spawn_local;

use crate::support::*;

/// A held datagram leaves after this long, unless others overtake it sooner.
const LONGEST_HOLD: Duration = Duration::from_millis(5);

/// Returns the address on `host` that leads to `server`. The path lasts as long as the runtime.
pub(super) fn unreliable_path(host: &Host, server: SocketAddr, seed: u64) -> SocketAddr {
    let mut ends = [
        Raw::plain(host, "127.0.0.1:0"),
        Raw::plain(host, "0.0.0.0:0"),
    ];
    let address = ends[0].socket.local_addr().unwrap();
    spawn_local(async move {
        let (mut rng, mut client, mut held) = (Rng::with_seed(seed), address, Vec::new());
        loop {
            let [front, back] = &mut ends;
            let arrival = tokio::select! {
                request = front.receive() => {
                    client = request.peer;
                    Some((1, Datagram::to(server, request.payload)))
                }
                reply = back.receive() => Some((0, Datagram::to(client, reply.payload))),
                () = tokio::time::sleep(LONGEST_HOLD), if !held.is_empty() => None,
            };
            let leaving = match (arrival, rng.u8(..100)) {
                (None, _) => std::mem::take(&mut held),
                (Some(_), 0..3) => Vec::new(),
                (Some(arrival), 3..5) => vec![arrival.clone(), arrival],
                (Some(arrival), 5..10) => {
                    held.push(arrival);
                    Vec::new()
                }
                (Some(arrival), _) => [arrival].into_iter().chain(held.pop()).collect(),
            };
            for (end, datagram) in leaving {
                ends[end].send(&datagram).await;
            }
        }
    });
    address
}
