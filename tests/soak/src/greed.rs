//! Clients at an address of their own that take all they can, and then close or fall silent.

use std::{
    net::{Ipv4Addr, UdpSocket},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::Result;
use fastrand::Rng;
use futures_util::future::join_all;
use quicpath_app::fetch;
use quicpath_lab::{Host, SERVER_V4, UNFINISHED_HEADERS, get_request};
use quinn::{Connecting, Connection, Endpoint, RecvStream, SendStream, TokioRuntime};
use tokio::time::{sleep, timeout};

use crate::{Soak, client, faults::millis, server::PORT, tally::Event};

const ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 3);
/// Their requests would take more than the server's limits on memory and descriptors.
const CONNECTIONS: usize = 130;
const REQUESTS: usize = 100;
/// The server heeds the client's, so a rest need not wait for its own 30 s.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
enum Behaviour {
    /// Asks for a long file, and grants this much credit for it.
    NeverRead(u32),
    UnfinishedHeaders,
}

pub(crate) fn add_address(host: &Host) -> Result<()> {
    host.run(&format!("ip address add {ADDRESS}/24 dev eth0"))
        .map(drop)
}

/// Sends one wave after another. A refusal or a closed connection is no failure here.
pub(crate) fn run(soak: Soak<'_>, rng: &mut Rng, is_over: &AtomicBool) -> Result<()> {
    let mut falls_silent = true;
    loop {
        // Dropping the runtime stops its connections without a word.
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let _kept = runtime.block_on(wave(soak, rng, falls_silent, is_over))?;
        drop(runtime);
        std::thread::sleep(millis(rng, 3000..8000));
        if is_over.load(Relaxed) {
            return Ok(());
        }
        falls_silent = rng.bool();
    }
}

async fn wave(
    soak: Soak<'_>,
    rng: &mut Rng,
    falls_silent: bool,
    is_over: &AtomicBool,
) -> Result<Vec<StalledClient>> {
    let socket = {
        let _there = soak.lab.client.enter()?;
        UdpSocket::bind((ADDRESS, 0))?
    };
    let endpoint = Endpoint::new(Default::default(), None, socket, Arc::new(TokioRuntime))?;
    let mut stalled = Vec::new();
    // Faults and a slow machine keep some of a crowd out, so the first wave grows until it is enough.
    loop {
        stalled.extend(crowd(soak, rng, &endpoint).await?);
        sleep(millis(rng, 500..3000)).await;
        if is_over.load(Relaxed) || soak.server.has_refused_for_memory()? {
            break;
        }
    }
    soak.tally
        .add(Event::GreedyConnection, stalled.len() as u64);
    if falls_silent {
        soak.tally
            .add(Event::SilentConnection, stalled.len() as u64);
    } else {
        endpoint.close(0x100u32.into(), b"");
        let _ = timeout(TIMEOUT, endpoint.wait_idle()).await;
    }
    Ok(stalled)
}

/// Returns the clients that got their requests out in time.
async fn crowd(soak: Soak<'_>, rng: &mut Rng, endpoint: &Endpoint) -> Result<Vec<StalledClient>> {
    let request = get_request(&format!("/{}", soak.site.long_file().name));
    let mut visits = Vec::new();
    for _ in 0..CONNECTIONS {
        let behaviour = match rng.u8(..16) {
            0 => Behaviour::NeverRead(50_000),
            1..3 => Behaviour::UnfinishedHeaders,
            _ => Behaviour::NeverRead(0),
        };
        let (mut config, mut transport) = (
            client::config(fetch::ALPN)?,
            quinn::TransportConfig::default(),
        );
        transport.max_idle_timeout(Some(IDLE_TIMEOUT.try_into()?));
        transport.keep_alive_interval(Some(IDLE_TIMEOUT / 4));
        let bytes = match behaviour {
            Behaviour::NeverRead(credit) => {
                transport.stream_receive_window(credit.max(100).into());
                request.clone()
            }
            Behaviour::UnfinishedHeaders => [&UNFINISHED_HEADERS[..], &[0; 5000]].concat(),
        };
        config.transport_config(transport.into());
        let connecting = endpoint.connect_with(config, (SERVER_V4, PORT).into(), "localhost")?;
        visits.push(timeout(TIMEOUT, request_without_reading(connecting, bytes)));
    }
    Ok(Vec::from_iter(
        join_all(visits).await.into_iter().flatten().flatten(),
    ))
}

type StalledClient = (Connection, Vec<(SendStream, RecvStream)>);

async fn request_without_reading(
    connecting: Connecting,
    request: Vec<u8>,
) -> Option<StalledClient> {
    let (connection, mut streams) = (connecting.await.ok()?, Vec::new());
    for _ in 0..REQUESTS {
        let (mut send, receive) = connection.open_bi().await.ok()?;
        let _ = send.write_all(&request).await;
        streams.push((send, receive));
    }
    Some((connection, streams))
}
