//! What no library would send: floods of datagrams that only look like QUIC, and HTTP/3 requests as
//! bytes.

use std::{
    fs::File,
    io::Write,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use etherparse::{EtherType, Ethernet2Header, IpNumber, Ipv4Header, UdpHeader};

use crate::{CLIENT_MAC, CLIENT_V4, Lab, SERVER_MAC, SERVER_V4};

/// A flood from the lab's client. It ends when it is dropped, or its time is up.
#[derive(Debug)]
pub struct Junk {
    is_over: Arc<AtomicBool>,
    thread: Option<JoinHandle<u64>>,
}

impl Junk {
    /// Sends as fast as the calling thread's CPUs allow, but yields them to any other thread.
    pub fn start(lab: &Lab, port: u16, seed: u64, at_most: Duration) -> Result<Self> {
        let (wire, is_over) = (
            lab.client.packet_socket("eth0")?,
            Arc::new(AtomicBool::new(false)),
        );
        let (deadline, stop) = (Instant::now() + at_most, is_over.clone());
        let thread = thread::spawn(move || {
            let _ = rustix::process::nice(19);
            flood(wire, port, seed, || {
                stop.load(Relaxed) || Instant::now() > deadline
            })
        });
        Ok(Self {
            is_over,
            thread: Some(thread),
        })
    }

    /// Ends it, and returns how many datagrams the link took.
    pub fn stop(mut self) -> Result<u64> {
        self.join()
            .ok_or_else(|| anyhow!("the sender of junk panicked"))
    }

    fn join(&mut self) -> Option<u64> {
        self.is_over.store(true, Relaxed);
        self.thread.take()?.join().ok()
    }
}

impl Drop for Junk {
    fn drop(&mut self) {
        self.join();
    }
}

fn flood(mut wire: File, port: u16, seed: u64, is_over: impl Fn() -> bool) -> u64 {
    let (mut rng, mut frame, mut sent) = (fastrand::Rng::with_seed(seed), Vec::new(), 0);
    let mut payload = [0; 1200];
    rng.fill(&mut payload);
    while !is_over() {
        let len = disguise(&mut payload, &mut rng);
        write_frame(&mut frame, port, &payload[..len], &mut rng).expect("a frame fits a Vec");
        sent += u64::from(wire.write(&frame).is_ok());
    }
    sent
}

/// Gives the payload a fresh header, and returns its length. Half are well-formed Initials, which
/// cost a server the most.
fn disguise(payload: &mut [u8; 1200], rng: &mut fastrand::Rng) -> usize {
    rng.fill(&mut payload[..64]);
    let kind = rng.u8(..8);
    if kind < 5 {
        // Version 1, two IDs of eight bytes, no token, and a length that fills the datagram.
        payload[..6].copy_from_slice(&[0xc0 | rng.u8(..16), 0, 0, 0, 1, 8]);
        payload[14] = 8;
        payload[23..26].copy_from_slice(&[0, 0x44, 0x96]);
    }
    match kind {
        0..4 => payload.len(),
        4 => rng.usize(26..payload.len()),
        5 => rng.usize(..21),
        _ => rng.usize(21..=payload.len()),
    }
}

/// From 198.18.0.0/15, which is set aside for benchmarks, or from the client's own address.
fn write_frame(
    frame: &mut Vec<u8>,
    port: u16,
    payload: &[u8],
    rng: &mut fastrand::Rng,
) -> Result<()> {
    let source = match rng.u8(..4) {
        0 => CLIENT_V4.octets(),
        _ => [198, rng.u8(18..20), rng.u8(..), rng.u8(..)],
    };
    // No client has a port this low, so a reply reaches nobody.
    let udp = UdpHeader::without_ipv4_checksum(rng.u16(1024..4096), port, payload.len())?;
    let ip = Ipv4Header::new(udp.length, 64, IpNumber::UDP, source, SERVER_V4.octets())?;
    let ethernet = Ethernet2Header {
        source: CLIENT_MAC,
        destination: SERVER_MAC,
        ether_type: EtherType::IPV4,
    };
    frame.clear();
    ethernet.write(frame)?;
    ip.write(frame)?;
    udp.write(frame)?;
    frame.extend_from_slice(payload);
    Ok(())
}

/// The start of a HEADERS frame that declares 30,000 bytes.
pub const UNFINISHED_HEADERS: [u8; 5] = [0x01, 0x80, 0x00, 0x75, 0x30];

/// The HEADERS frame of a GET. The path has at most 50 bytes, so that each length fits in one.
pub fn get_request(path: &str) -> Vec<u8> {
    assert!(path.len() <= 50, "{path} is too long");
    // From QPACK's static table: GET, https, and the names :authority and :path.
    let start = [0, 0, 0xd1, 0xd7, 0x50, 1, b'a', 0x51, path.len() as u8];
    let len = (start.len() + path.len()) as u8;
    [&[0x01, len][..], &start, path.as_bytes()].concat()
}
