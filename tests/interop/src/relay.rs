//! A NAT on the client's host, which applies a fault and records every datagram.

use std::{
    collections::VecDeque,
    io::IoSliceMut,
    net::{Ipv4Addr, SocketAddr, UdpSocket},
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use quicpath_lab::{CLIENT_V4, Host, SERVER_V4};
use quinn_udp::{EcnCodepoint, RecvMeta, Transmit, UdpSocketState};
use rustix::event::{PollFd, PollFlags, poll};

use crate::{
    faults::{Fault, Network},
    testbed::{PORT, SECOND_CLIENT_V4},
    wire::{Datagram, Fate, Side},
};

const LONGEST_SLEEP: Duration = Duration::from_millis(20);

/// Gives `client` an address that leads to the server, and returns what crossed meanwhile, with
/// how the client fared.
pub(crate) fn record(
    host: &Host,
    fault: Fault,
    client: impl FnOnce(SocketAddr) -> Result<()>,
) -> Result<(Vec<Datagram>, Result<()>)> {
    let _here = host.enter()?;
    let relay = Relay {
        front: Socket::bind(Ipv4Addr::LOCALHOST)?,
        mappings: Vec::new(),
        network: Network::new(fault),
        in_flight: VecDeque::new(),
        record: Vec::new(),
    };
    let (address, is_over) = (relay.front.address, AtomicBool::new(false));
    thread::scope(|scope| {
        let relaying = scope.spawn(|| relay.run(&is_over));
        let outcome = client(address);
        is_over.store(true, Ordering::Relaxed);
        let record = relaying.join().map_err(|_| anyhow!("the relay panicked"))?;
        Ok((record?, outcome))
    })
}

struct Relay {
    front: Socket,
    /// The last one for a client's socket is in force.
    mappings: Vec<Mapping>,
    network: Network,
    /// When each is due, its mapping, and its place in the record.
    in_flight: VecDeque<(Instant, usize, usize)>,
    record: Vec<Datagram>,
}

struct Mapping {
    client: SocketAddr,
    back: Socket,
    is_forgotten: bool,
}

impl Relay {
    fn run(mut self, is_over: &AtomicBool) -> Result<Vec<Datagram>> {
        loop {
            let is_last_turn = is_over.load(Ordering::Relaxed);
            for (client, ecn, bytes) in self.front.drain() {
                let mapping = self.mapping_for(client)?;
                self.admit(Side::Client, mapping, ecn, bytes);
            }
            for mapping in 0..self.mappings.len() {
                for (_, ecn, bytes) in self.mappings[mapping].back.drain() {
                    self.admit(Side::Server, mapping, ecn, bytes);
                }
            }
            while let Some((_, mapping, place)) =
                (self.in_flight).pop_front_if(|(due, ..)| is_last_turn || *due <= Instant::now())
            {
                self.deliver(mapping, place);
            }
            if is_last_turn {
                return Ok(self.record);
            }
            self.sleep()?;
        }
    }

    fn mapping_for(&mut self, client: SocketAddr) -> Result<usize> {
        let mut address = CLIENT_V4;
        if let Some(known) = self.mappings.iter().rposition(|it| it.client == client) {
            if !self.network.rebinds(Instant::now()) {
                return Ok(known);
            }
            self.mappings[known].is_forgotten = true;
            if self.network.fault == Fault::NewAddress {
                address = SECOND_CLIENT_V4;
            }
        }
        self.mappings.push(Mapping {
            client,
            back: Socket::bind(address)?,
            is_forgotten: false,
        });
        Ok(self.mappings.len() - 1)
    }

    fn admit(&mut self, sender: Side, mapping: usize, ecn: Option<EcnCodepoint>, bytes: Vec<u8>) {
        let now = Instant::now();
        let fate = if self.mappings[mapping].is_forgotten {
            Fate::Dropped
        } else {
            self.network.fate(sender, &bytes, now)
        };
        if fate != Fate::Dropped {
            let due = now + self.network.latency();
            self.in_flight.push_back((due, mapping, self.record.len()));
        }
        self.record.push(Datagram {
            sender,
            path: self.mappings[mapping].back.address,
            ecn,
            bytes,
            fate,
        });
    }

    fn deliver(&mut self, mapping: usize, place: usize) {
        let (mapping, datagram) = (&self.mappings[mapping], &self.record[place]);
        let mut contents = datagram.bytes.clone();
        if datagram.fate == Fate::Corrupted {
            self.network.corrupt(&mut contents);
        }
        let (from, destination) = match datagram.sender {
            Side::Client => (&mapping.back, (SERVER_V4, PORT).into()),
            Side::Server => (&self.front, mapping.client),
        };
        let transmit = Transmit {
            destination,
            ecn: datagram.ecn,
            contents: &contents,
            segment_size: None,
            src_ip: None,
        };
        // An MTU probe that is too long is lost, as on any path.
        _ = from.state.try_send((&from.socket).into(), &transmit);
    }

    fn sleep(&self) -> Result<()> {
        let time = (self.in_flight.front()).map_or(LONGEST_SLEEP, |(due, ..)| {
            due.saturating_duration_since(Instant::now())
        });
        let sockets = self.mappings.iter().map(|it| &it.back).chain([&self.front]);
        let mut sockets = Vec::from_iter(sockets.map(|it| PollFd::new(&it.socket, PollFlags::IN)));
        let time = time.try_into()?;
        rustix::io::retry_on_intr(|| poll(&mut sockets, Some(&time)))?;
        Ok(())
    }
}

/// A non-blocking socket that keeps ECN marks.
struct Socket {
    socket: UdpSocket,
    state: UdpSocketState,
    address: SocketAddr,
}

impl Socket {
    fn bind(address: Ipv4Addr) -> Result<Self> {
        let socket = UdpSocket::bind((address, 0))?;
        // The record is to be whole even if this thread is starved.
        rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket, 8 << 20)?;
        Ok(Self {
            state: UdpSocketState::new((&socket).into())?,
            address: socket.local_addr()?,
            socket,
        })
    }

    fn drain(&self) -> Vec<(SocketAddr, Option<EcnCodepoint>, Vec<u8>)> {
        let (mut buffer, mut batch) = ([0; 1 << 16], [RecvMeta::default()]);
        let mut datagrams = Vec::new();
        let socket = || (&self.socket).into();
        while let Ok(1) =
            (self.state).recv(socket(), &mut [IoSliceMut::new(&mut buffer)], &mut batch)
        {
            let [batch] = batch;
            let segments = buffer[..batch.len].chunks(batch.stride.max(1));
            datagrams.extend(segments.map(|bytes| (batch.addr, batch.ecn, bytes.into())));
        }
        datagrams
    }
}
