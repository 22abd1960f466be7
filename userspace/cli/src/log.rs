//! The log on standard error. Once a server runs, a reader that stalls cannot stall its workers.

use std::{
    io::{self, Write},
    sync::{
        LazyLock, Mutex, OnceLock, PoisonError,
        mpsc::{SyncSender, channel, sync_channel},
    },
    thread,
    time::Duration,
};

use quicpath_app::{
    ACCESS_LOG,
    log_file::{LogFile, drop_lines},
};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

const QUEUE_LEN: usize = 4096;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

type Job = Box<dyn FnOnce() + Send>;

static QUEUE: OnceLock<SyncSender<Job>> = OnceLock::new();
static FILE: LazyLock<Mutex<LogFile<io::Stderr>>> =
    LazyLock::new(|| LogFile::new(io::stderr()).into());

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

pub(crate) fn start(verbose: bool, access: bool, format: LogFormat) {
    let level = |is_on, on, off| if is_on { on } else { off };
    // Any peer can make the protocol libraries warn, and so could fill the disk.
    let targets = Targets::new()
        .with_default(level(verbose, LevelFilter::WARN, LevelFilter::ERROR))
        .with_target(
            "quicpath",
            level(verbose, LevelFilter::DEBUG, LevelFilter::INFO),
        )
        .with_target(
            ACCESS_LOG,
            level(access, LevelFilter::INFO, LevelFilter::OFF),
        );
    let lines = fmt::layer().with_writer(|| Stderr).with_target(false);
    let lines = match format {
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
        LogFormat::Text => lines.boxed(),
    };
    tracing_subscriber::registry()
        .with(lines)
        .with(targets)
        .init();
}

/// Has a thread write the lines from now on. It would keep any privileges that are yet to be dropped.
pub(crate) fn detach() -> io::Result<()> {
    let (queue, jobs) = sync_channel::<Job>(QUEUE_LEN);
    thread::Builder::new()
        .name("quicpath-log".into())
        .spawn(move || {
            for job in jobs {
                job();
            }
        })?;
    QUEUE.get_or_init(|| queue);
    Ok(())
}

pub(crate) fn flush() {
    let (done, flushed) = channel();
    if let Some(queue) = QUEUE.get() {
        match queue.try_send(Box::new(move || _ = done.send(()))) {
            Ok(()) => _ = flushed.recv_timeout(FLUSH_TIMEOUT),
            Err(_) => thread::sleep(FLUSH_TIMEOUT),
        }
    }
}

struct Stderr;

impl Write for Stderr {
    /// Each call has one whole line. A log that cannot be written is no reason to stop serving.
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let owned = line.to_vec();
        let write = move || {
            _ = FILE
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .append(&owned)
        };
        match QUEUE.get() {
            None => write(),
            Some(queue) => {
                if queue.try_send(Box::new(write)).is_err() {
                    drop_lines(line);
                }
            }
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
