//! Writes all that passes the devices to a pcapng file, on a thread of its own so that no worker
//! waits for a disk.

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

use crate::{
    error::{BoxError, During, Error, is_disk_trouble, root_cause, write_remedy},
    fallback::{FallbackKind, Fallbacks},
    host::sys,
    packet::{
        counters::LaneCounters,
        datagram::{Ecn, RecvMeta, Transmit},
        headers::{Headers, NextHop},
    },
    sync::lock,
};

/// Bounds the queue's memory, at about a kilobyte and a half for each.
const QUEUE_LEN: usize = 16 * 1024;
/// A longer frame is cut.
const SNAP_LEN: usize = 4096;
/// How long an exit waits for the rest to be written.
const PATIENCE: Duration = Duration::from_secs(5);

/// In the order of [`CapturedOn`].
const INTERFACES: [&str; 2] = ["AF_XDP", "kernel socket"];

#[derive(Clone, Copy)]
enum CapturedOn {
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
        fallbacks: &Fallbacks,
    ) -> Result<Option<Arc<Self>>, Error> {
        let (asked, path) = (path, own_capture_path(path, has_predecessor));
        if path != asked {
            tracing::info!("capturing to {path:?}");
        }
        let mut options = OpenOptions::new();
        options.write(true).create(true).truncate(true).mode(0o600);
        let file = match options.open(&path) {
            Ok(file) => file,
            Err(cause) if is_disk_trouble(&cause) => {
                let reason = unwritable_capture(&path, &cause);
                fallbacks.note(FallbackKind::Capture, "not capturing", reason);
                return Ok(None);
            }
            Err(cause) => return Err(unwritable_capture(&path, &cause)),
        };
        let ((packets, queue), (running, ended)) = (sync_channel(QUEUE_LEN), sync_channel(0));
        let thread = thread::Builder::new()
            .name("quicpath-pcap".into())
            .spawn(move || {
                let _running = running;
                sys::block_write_signals();
                let ending = write_all(&file, &queue);
                // From here on the lanes count what is left out.
                let unwritten = queue.try_iter().take(QUEUE_LEN).count();
                drop(queue);
                match ending {
                    Ok(Ending::Complete) => {}
                    Ok(Ending::Removed) => tracing::warn!(
                        "the capture ends here: {path:?} was removed, with {unwritten} packets still queued; restart or take over for a new one"
                    ),
                    Err(error) => {
                        let reason = unwritable_capture(&path, &root_cause(&*error));
                        tracing::warn!("the capture ends here: {reason} ({unwritten} packets were still queued)");
                    }
                }
            });
        thread.during("start the capture's thread")?;
        Ok(Some(Arc::new(Self {
            packets,
            _thread: AwaitedOnDrop(ended.into()),
        })))
    }
}

/// A predecessor may still be writing to the file, so this process then takes another.
pub(crate) fn own_capture_path(path: &Path, has_predecessor: bool) -> PathBuf {
    if has_predecessor && path.is_file() {
        return path.with_added_extension(std::process::id().to_string());
    }
    path.into()
}

pub(crate) fn unwritable_capture(path: &Path, cause: &io::Error) -> Error {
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
fn write_all(file: &File, queue: &Receiver<Packet>) -> Result<Ending, BoxError> {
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

/// One lane's way into the capture.
pub(super) struct Tap {
    pub(super) capture: Arc<Capture>,
    pub(super) local_addr: SocketAddr,
    pub(super) counters: Arc<LaneCounters>,
}

impl Tap {
    fn local(&self, ip: Option<IpAddr>) -> SocketAddr {
        (ip.unwrap_or(self.local_addr.ip()), self.local_addr.port()).into()
    }

    pub(super) fn frame(&self, frame: &[u8]) {
        self.queue(CapturedOn::Xsk, frame.into());
    }

    pub(super) fn received(&self, meta: &RecvMeta, batch: &[u8]) {
        let payloads = batch.chunks(meta.stride.max(1));
        self.datagrams(
            meta.source,
            self.local(meta.destination),
            meta.ecn,
            payloads,
        );
    }

    pub(super) fn sent(&self, train: &Transmit<'_>) {
        let payloads = train.contents.chunks(train.segment_size());
        self.datagrams(
            self.local(train.source),
            train.destination,
            train.ecn,
            payloads,
        );
    }

    /// The kernel socket's real headers are not seen. The ones made up here have no MACs.
    fn datagrams<'a>(
        &self,
        from: SocketAddr,
        to: SocketAddr,
        ecn: Option<Ecn>,
        payloads: impl Iterator<Item = &'a [u8]>,
    ) {
        let hop = NextHop {
            mac: [0; 6],
            source_mac: [0; 6],
            vlan: None,
            source: in_family_of(to, from),
            hop_limit: 64,
            dscp_bits: 0,
            flow_label: 0,
            mtu: u16::MAX,
        };
        let destination = (in_family_of(from, to), to.port()).into();
        let headers = Headers::new(&hop, from.port(), destination, Ecn::bits(ecn));
        for payload in payloads {
            let Some(headers) = &headers else {
                self.counters.drop_capture.add(1);
                continue;
            };
            let mut frame = vec![0; headers.frame_len(payload.len())];
            headers.write(&mut frame, payload);
            self.queue(CapturedOn::Socket, frame);
        }
    }

    fn queue(&self, way: CapturedOn, mut frame: Vec<u8>) {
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
        if self.capture.packets.try_send(packet).is_err() {
            self.counters.drop_capture.add(1);
        }
    }
}

/// A wildcard's family need not be its peer's.
fn in_family_of(peer: SocketAddr, address: SocketAddr) -> IpAddr {
    match (address.ip().to_canonical(), peer.ip().to_canonical()) {
        (IpAddr::V6(Ipv6Addr::UNSPECIFIED), IpAddr::V4(_)) => Ipv4Addr::UNSPECIFIED.into(),
        (ip, _) => ip,
    }
}
