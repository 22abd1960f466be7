//! The measurements that look at one contender alone.

use std::{
    net::IpAddr,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use serde_json::Value;
use tokio::time::sleep;

use crate::{
    catalog::Load,
    server::{PARTS, Readings, Request},
    side::Side,
};

pub(crate) const TOTAL_NANOS: &str = "total";
pub(crate) const PAYLOAD_BYTES: &str = "payload bytes";
pub(crate) const AEAD_NANOS: &str = "AES-GCM alone";
pub(crate) const RESIDENT: &str = "MB";

/// Long enough for the last acknowledgements, after which buffers are freed.
const SETTLING_TIME: Duration = Duration::from_millis(200);
/// A server whose thread is this little busy gives perf no sample.
const SHORTEST_PROFILE: Duration = Duration::from_millis(50);

/// Nanoseconds of the server's CPU for each packet.
pub(crate) async fn profile(side: &mut Side, load: Load, budget: Duration) -> Result<Readings> {
    side.warm_up(load).await?;
    side.server.ask::<()>(&Request::StartProfile)?;
    let (start, mut cpu, mut packets, mut bytes) = (Instant::now(), 0.0, 0.0, 0.0);
    while start.elapsed() < budget || cpu < SHORTEST_PROFILE.as_secs_f64() {
        let sample = side.sample(load).await?;
        cpu += sample.server_cpu;
        packets += sample.lab.packets as f64;
        bytes += sample.bytes as f64;
    }
    let shares: [f64; PARTS.len()] = side.server.ask(&Request::EndProfile)?;
    let total = 1e9 * cpu / packets;
    let parts = PARTS.into_iter().zip(shares.map(|share| total * share));
    Ok(readings(parts.chain([
        (TOTAL_NANOS, total),
        (PAYLOAD_BYTES, bytes / packets),
        (AEAD_NANOS, side.server.ask(&Request::AeadNanos)?),
    ])))
}

/// What the server does outside the kernel for each request, or for each datagram that it delivers.
///
/// The simulator makes the server much slower than its client, so every turn finds a full batch,
/// however busy the machine is.
pub(crate) async fn counts(side: &mut Side, load: Load) -> Result<Readings> {
    side.warm_up(load).await?;
    // The first run fills the simulated caches, and lets both ends learn the longer round trip.
    let mut requests = 0;
    for _ in 0..2 {
        side.server.ask::<()>(&Request::StartCounts)?;
        requests = side.sample(load).await?.requests;
    }
    let totals: Readings = side.server.ask(&Request::EndCounts)?;
    let each = |(name, total)| (name, total / requests as f64);
    Ok(totals.into_iter().map(each).collect())
}

/// `idle` holds the size without connections, once that has been seen.
pub(crate) async fn memory(
    side: &mut Side,
    load: Load,
    idle: &mut Option<f64>,
) -> Result<Readings> {
    let connections = load.requests.unwrap_or(0);
    side.client
        .connect(connections, Some(load.download))
        .await?;
    sleep(SETTLING_TIME).await;
    let bytes: f64 = side.server.ask(&Request::ResidentBytes)?;
    let each = (bytes - *idle.get_or_insert(bytes)) / connections as f64;
    let each = (connections > 0).then_some(("KB a connection", each / 1e3));
    Ok(readings([(RESIDENT, bytes / 1e6)].into_iter().chain(each)))
}

pub(crate) async fn migration(side: &mut Side, load: Load) -> Result<Readings> {
    let accepted = per_worker(&side.server.ask(&Request::Stats)?, "connections_accepted")?;
    let [fewest, most] =
        [f64::min, f64::max].map(|pick| accepted.iter().copied().fold(f64::NAN, pick));
    let at_first = detour_percent(side, load).await?;
    side.client.change_ports()?;
    Ok(readings([
        ("fewest connections on a worker", fewest),
        ("most", most),
        ("% off the fast path at first", at_first),
        ("% after migration", detour_percent(side, load).await?),
    ]))
}

pub(crate) async fn shares(side: &mut Side, load: Load) -> Result<Readings> {
    let [rx_xsk, rx_socket, tx_ring, tx_socket] =
        rises(side, load, ["rx_xsk", "rx_socket", "tx_ring", "tx_socket"]).await?;
    Ok(readings([
        ("% in by AF_XDP", 100.0 * rx_xsk / (rx_xsk + rx_socket)),
        ("% out", 100.0 * tx_ring / (tx_ring + tx_socket)),
    ]))
}

pub(crate) fn xdp_program(side: &mut Side, server: IpAddr) -> Result<Readings> {
    side.server.ask(&Request::XdpCost(server))
}

fn readings<'a>(named: impl IntoIterator<Item = (&'a str, f64)>) -> Readings {
    Vec::from_iter(named.into_iter().map(|(name, value)| (name.into(), value)))
}

/// Received packets that took the kernel socket beside AF_XDP, or else another worker's socket.
async fn detour_percent(side: &mut Side, load: Load) -> Result<f64> {
    let [xsk, socket, strays] =
        rises(side, load, ["rx_xsk", "rx_socket", "strays_received"]).await?;
    let detour = if side.contender.attaches_xdp() {
        socket
    } else {
        strays
    };
    Ok(100.0 * detour / (xsk + socket))
}

/// By how much one run, after its warm-up, raises the workers' counters.
async fn rises<const N: usize>(side: &mut Side, load: Load, names: [&str; N]) -> Result<[f64; N]> {
    side.warm_up(load).await?;
    let before: Value = side.server.ask(&Request::Stats)?;
    side.sample(load).await?;
    let (after, mut rises) = (side.server.ask(&Request::Stats)?, [0.0; N]);
    for (rise, name) in rises.iter_mut().zip(names) {
        let total = |stats| anyhow::Ok(per_worker(stats, name)?.iter().sum::<f64>());
        *rise = total(&after)? - total(&before)?;
    }
    Ok(rises)
}

fn per_worker(stats: &Value, counter: &str) -> Result<Vec<f64>> {
    let workers = stats["workers"].as_array().into_iter().flatten();
    (workers
        .map(|worker| worker[counter].as_f64())
        .collect::<Option<_>>())
    .with_context(|| format!("no {counter} in the stats"))
}
