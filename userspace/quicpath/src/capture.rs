//! Writes datagrams to a pcapng file, on a thread of its own so that no worker waits for a disk.

use std::{
    fs::{File, OpenOptions},
    io::{self, BufWriter, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex,
        mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel},
    },
    thread,
    time::{Duration, UNIX_EPOCH},
};

use pcap_file::{
    DataLink,
    pcapng::{
        PcapNgWriter,
        blocks::{
            enhanced_packet::EnhancedPacketBlock,
            interface_description::{InterfaceDescriptionBlock, InterfaceDescriptionOption},
        },
    },
};
use quinn::udp::EcnCodepoint;

use crate::{
    BoxError, Error,
    error::{During, is_disk_trouble, root_cause, write_remedy},
    lock,
    stats::LaneCounters,
    sys,
    wire::{Headers, NextHop},
};

/// Bounds the queue's memory, at about a kilobyte and a half for each.
const QUEUE_LEN: usize = 16 * 1024;
/// A longer frame is cut.
const SNAP_LEN: usize = 4096;
/// How long an exit waits for the rest to be written.
const PATIENCE: Duration = Duration::from_secs(5);

/// In the order of [`Way`].
const INTERFACES: [&str; 2] = ["AF_XDP", "kernel socket"];

#[derive(Clone, Copy)]
enum Way {
    Xsk,
    Socket,
}

type Packet = EnhancedPacketBlock<'static>;

pub(crate) struct Capture {
    packets: SyncSender<Packet>,
    /// After `packets`, whose drop ends the thread.
    _thread: AwaitedOnDrop,
}

/// The thread holds the other end.
struct AwaitedOnDrop(Mutex<Receiver<()>>);

impl Drop for AwaitedOnDrop {
    fn drop(&mut self) {
        if lock(&self.0).recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
            tracing::warn!(
                "the capture may lack its end: writing it is too slow; choose a faster disk or reader"
            );
        }
    }
}

impl Capture {
    /// Only a mistake in the path is an error. Trouble with the disk ends the capture alone.
    pub(crate) fn create(
        path: &Path,
        has_predecessor: bool,
        fallbacks: &mut Vec<String>,
    ) -> Result<Option<Arc<Self>>, Error> {
        let (asked, path) = (path, own_path(path, has_predecessor));
        if path != asked {
            tracing::info!("capturing to {path:?}");
        }
        let mut options = OpenOptions::new();
        options.write(true).create(true).truncate(true).mode(0o600);
        let file = match options.open(&path) {
            Ok(file) => file,
            Err(cause) if is_disk_trouble(&cause) => {
                fallbacks.push(unwritable(&path, &cause).to_string());
                return Ok(None);
            }
            Err(cause) => return Err(unwritable(&path, &cause)),
        };
        let ((packets, queue), (running, ended)) = (sync_channel(QUEUE_LEN), sync_channel(0));
        let thread = thread::Builder::new()
            .name("quicpath-pcap".into())
            .spawn(move || {
                let _running = running;
                sys::block_write_signals();
                match write_all(&file, queue) {
                    Ok(Ending::Complete) => {}
                    Ok(Ending::Removed) => tracing::warn!(
                        "the capture ends here: {path:?} was removed; restart or take over for a new one"
                    ),
                    Err(error) => {
                        let reason = unwritable(&path, &root_cause(&*error));
                        tracing::warn!("the capture ends here: {reason}");
                    }
                }
            });
        thread.during("start the capture's thread")?;
        Ok(Some(Arc::new(Self {
            packets,
            _thread: AwaitedOnDrop(ended.into()),
        })))
    }

    pub(crate) fn frame(&self, frame: &[u8], counters: &LaneCounters) {
        self.queue(Way::Xsk, frame.into(), counters);
    }

    /// For the kernel socket, whose real headers are not seen. These have no MACs.
    pub(crate) fn datagrams<'a>(
        &self,
        [from, to]: [SocketAddr; 2],
        ecn: Option<EcnCodepoint>,
        payloads: impl Iterator<Item = &'a [u8]>,
        counters: &LaneCounters,
    ) {
        // A wildcard's family need not be its peer's.
        let like = |address: SocketAddr, other: SocketAddr| match (
            address.ip().to_canonical(),
            other.ip().to_canonical(),
        ) {
            (IpAddr::V6(Ipv6Addr::UNSPECIFIED), IpAddr::V4(_)) => Ipv4Addr::UNSPECIFIED.into(),
            (ip, _) => ip,
        };
        let hop = NextHop {
            mac: [0; 6],
            source_mac: [0; 6],
            vlan: None,
            source: like(from, to),
            hop_limit: 64,
            mtu: u16::MAX,
        };
        let headers = Headers::new(
            &hop,
            from.port(),
            (like(to, from), to.port()).into(),
            ecn.map_or(0, |ecn| ecn as u8),
        );
        for payload in payloads {
            let Some(headers) = &headers else {
                counters.drop_capture.add(1);
                continue;
            };
            let mut frame = vec![0; headers.frame_len(payload.len())];
            headers.write(&mut frame, payload);
            self.queue(Way::Socket, frame, counters);
        }
    }

    fn queue(&self, way: Way, mut frame: Vec<u8>, counters: &LaneCounters) {
        let original_len = frame.len() as u32;
        frame.truncate(SNAP_LEN);
        frame.shrink_to_fit();
        let packet = Packet {
            interface_id: way as u32,
            timestamp: UNIX_EPOCH.elapsed().unwrap_or_default(),
            original_len,
            data: frame.into(),
            options: Vec::new(),
        };
        if self.packets.try_send(packet).is_err() {
            counters.drop_capture.add(1);
        }
    }
}

/// A predecessor may still be writing to the file, so this process then takes another.
pub(crate) fn own_path(path: &Path, has_predecessor: bool) -> PathBuf {
    if has_predecessor && path.is_file() {
        return path.with_added_extension(std::process::id().to_string());
    }
    path.into()
}

pub(crate) fn unwritable(path: &Path, cause: &io::Error) -> Error {
    Error::unavailable(
        format!("cannot write the capture to {path:?}: {cause}"),
        write_remedy(cause),
    )
}

fn start_file(file: &File) -> Result<PcapNgWriter<BufWriter<&File>>, BoxError> {
    let mut writer = PcapNgWriter::new(BufWriter::with_capacity(1 << 18, file))?;
    for name in INTERFACES {
        let mut interface = InterfaceDescriptionBlock::new(DataLink::ETHERNET, SNAP_LEN as u32);
        interface
            .options
            .push(InterfaceDescriptionOption::IfName(name.into()));
        writer.write_pcapng_block(interface)?;
    }
    writer.get_mut().flush()?;
    Ok(writer)
}

enum Ending {
    Complete,
    /// Writes would still succeed, and fill the disk with what nobody can read.
    Removed,
}

/// Flushes whenever the queue is empty, so that the file can be read while it grows.
fn write_all(file: &File, queue: Receiver<Packet>) -> Result<Ending, BoxError> {
    // A file in memory never had a name.
    let had_name = file.metadata()?.nlink() > 0;
    let mut writer = start_file(file)?;
    while let Ok(first) = queue.recv() {
        for packet in [first].into_iter().chain(queue.try_iter().take(QUEUE_LEN)) {
            writer.write_pcapng_block(packet)?;
        }
        writer.get_mut().flush()?;
        let now = file.metadata()?;
        if had_name && now.is_file() && now.nlink() == 0 {
            return Ok(Ending::Removed);
        }
    }
    Ok(Ending::Complete)
}
