//! A relay. A client names a room on a stream, and its datagrams go to everyone else in that room.
//!
//! Step 2: there is one accept loop and one table of rooms, and the packets are spread over all cores.

use std::{
    collections::HashMap,
    sync::{Arc, PoisonError, RwLock},
    time::Duration,
};

use anyhow::Result;
use bytes::Bytes;
use quicpath_examples::Args;
use quinn::{Connection, Incoming, TransportConfig};
use tokio::{signal::ctrl_c, sync::Semaphore, time::timeout};

const ALPN: &str = "relay";
const MAX_CLIENTS: usize = 1000;
const MAX_NAME_LEN: usize = 64;
const TIME_TO_JOIN: Duration = Duration::from_secs(10);
/// For each client, in each direction. The oldest datagrams give way.
const BUFFER_LEN: usize = 64 << 10;

#[tokio::main]
async fn main() -> Result<()> {
    let args = Args::read()?;
    let mut config = args.server_config(ALPN)?;
    config.transport_config(transport().into());
    let datapath = args.builder().observe(None).bind()?;
    let acceptor = datapath.into_acceptor(config)?;
    println!("ready on {}", acceptor.local_addrs()[0]);

    let (rooms, seats) = (
        Arc::new(Rooms::default()),
        Arc::new(Semaphore::new(MAX_CLIENTS)),
    );
    let accept = async {
        while let Some(incoming) = acceptor.accept().await {
            let Ok(seat) = seats.clone().try_acquire_owned() else {
                incoming.refuse();
                continue;
            };
            let client = serve(incoming, rooms.clone());
            tokio::spawn(async move { (client.await, seat) });
        }
    };
    tokio::select! {
        () = accept => {}
        _ = ctrl_c() => acceptor.shutdown(),
    }
    Ok(acceptor.finished().await?)
}

fn transport() -> TransportConfig {
    let mut transport = TransportConfig::default();
    transport
        .max_concurrent_bidi_streams(1u8.into())
        .max_concurrent_uni_streams(0u8.into())
        .receive_window(1024u16.into())
        .datagram_receive_buffer_size(Some(BUFFER_LEN))
        .datagram_send_buffer_size(BUFFER_LEN);
    transport
}

async fn serve(incoming: Incoming, rooms: Arc<Rooms>) -> Result<()> {
    let introduce = async {
        let client = incoming.await?;
        let (send, mut receive) = client.accept_bi().await?;
        let name = receive.read_to_end(MAX_NAME_LEN).await?;
        anyhow::Ok((client, name, send))
    };
    let (client, name, welcome) = timeout(TIME_TO_JOIN, introduce).await??;
    rooms.join(&name, &client);
    // The end of the stream tells the client that it is in.
    drop(welcome);
    while let Ok(datagram) = client.read_datagram().await {
        rooms.pass_on(&name, &client, &datagram);
    }
    rooms.leave(&name, &client);
    Ok(())
}

/// A room's members may be on any worker. A `Connection` works from every thread.
#[derive(Default)]
struct Rooms(RwLock<HashMap<Vec<u8>, Vec<Connection>>>);

impl Rooms {
    fn join(&self, name: &[u8], client: &Connection) {
        let mut rooms = self.0.write().unwrap_or_else(PoisonError::into_inner);
        rooms.entry(name.into()).or_default().push(client.clone());
    }

    fn pass_on(&self, name: &[u8], from: &Connection, datagram: &Bytes) {
        let rooms = self.0.read().unwrap_or_else(PoisonError::into_inner);
        let members = rooms.get(name).into_iter().flatten();
        for member in members.filter(|member| member.stable_id() != from.stable_id()) {
            if let Err(error) = member.send_datagram(datagram.clone()) {
                tracing::debug!("{} misses a datagram: {error}", member.remote_address());
            }
        }
    }

    fn leave(&self, name: &[u8], client: &Connection) {
        let mut rooms = self.0.write().unwrap_or_else(PoisonError::into_inner);
        if let Some(members) = rooms.get_mut(name) {
            members.retain(|member| member.stable_id() != client.stable_id());
            if members.is_empty() {
                rooms.remove(name);
            }
        }
    }
}
