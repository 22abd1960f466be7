//! Writes frames to a pcapng file, on a thread of its own so that no worker waits for a disk.

use std::{
    fs::{File, OpenOptions},
    io::{self, BufWriter, Write},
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
    packet::counters::LaneCounters,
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
pub(super) enum CapturedOn {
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
                match write_all(&file, queue) {
                    Ok(Ending::Complete) => {}
                    Ok(Ending::Removed) => tracing::warn!(
                        "the capture ends here: {path:?} was removed; restart or take over for a new one"
                    ),
                    Err(error) => {
                        let reason = unwritable_capture(&path, &root_cause(&*error));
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

    pub(super) fn queue(&self, way: CapturedOn, mut frame: Vec<u8>, counters: &LaneCounters) {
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
