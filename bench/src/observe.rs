//! The measurements that look at one contender alone.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use serde_json::Value;
use tokio::time::sleep;

use crate::{
    case::Load,
    metric::Readings,
    server::{Part, Request},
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
        packets += sample.packets as f64;
        bytes += sample.bytes as f64;
    }
    let shares: BTreeMap<Part, f64> = side.server.ask(&Request::EndProfile)?;
    let total = 1e9 * cpu / packets;
    let parts = Part::NAMES.map(|(part, name)| (name, total * shares.get(&part).unwrap_or(&0.0)));
    let beside = [
        (TOTAL_NANOS, total),
        (PAYLOAD_BYTES, bytes / packets),
        (AEAD_NANOS, side.server.ask(&Request::AeadNanos)?),
    ];
    Ok(parts
        .into_iter()
        .chain(beside)
        .map(|(name, value)| (name.into(), value))
        .collect())
}

/// `idle` holds the size without connections, once that has been seen.
pub(crate) async fn memory(
    side: &mut Side,
    connections: usize,
    idle: &mut Option<f64>,
) -> Result<Readings> {
    side.client.connect(connections, Some(1024)).await?;
    sleep(SETTLING_TIME).await;
    let bytes: f64 = side.server.ask(&Request::ResidentBytes)?;
    let each = (bytes - *idle.get_or_insert(bytes)) / connections as f64;
    let each = (connections > 0).then(|| ("KB a connection".into(), each / 1e3));
    Ok([(RESIDENT.into(), bytes / 1e6)]
        .into_iter()
        .chain(each)
        .collect())
}

pub(crate) async fn migration(side: &mut Side, load: Load) -> Result<Readings> {
    let accepted = per_worker(&side.server.ask(&Request::Stats)?, "connections_accepted")?;
    side.warm_up(load).await?;
    let mut readings = vec![
        (
            "fewest connections on a worker",
            accepted.iter().copied().fold(f64::INFINITY, f64::min),
        ),
        ("most", accepted.iter().copied().fold(0.0, f64::max)),
        (
            "% off the fast path at first",
            detour_percent(side, load).await?,
        ),
    ];
    side.client.change_ports()?;
    side.warm_up(load).await?;
    readings.push(("% after migration", detour_percent(side, load).await?));
    Ok(readings
        .into_iter()
        .map(|(name, value)| (name.into(), value))
        .collect())
}

pub(crate) async fn shares(side: &mut Side, load: Load) -> Result<Readings> {
    side.warm_up(load).await?;
    let [rx_xsk, rx_socket, tx_ring, tx_socket] =
        rises(side, load, ["rx_xsk", "rx_socket", "tx_ring", "tx_socket"]).await?;
    Ok(vec![
        (
            "% in by AF_XDP".into(),
            100.0 * rx_xsk / (rx_xsk + rx_socket),
        ),
        ("% out".into(), 100.0 * tx_ring / (tx_ring + tx_socket)),
    ])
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

/// By how much one run raises the workers' counters.
async fn rises<const N: usize>(side: &mut Side, load: Load, names: [&str; N]) -> Result<[f64; N]> {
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
