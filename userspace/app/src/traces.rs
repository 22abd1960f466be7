//! The files that show a debugger what connections did: TLS's secrets, and qlog.
//!
//! rustls's `KeyLogFile` and quinn's qlog writer would block on a pipe, or fail in silence for each
//! line. These files are given up at their first failure, which is told once.

use std::{
    collections::HashSet,
    env,
    fs::{File, OpenOptions},
    io::{self, BufWriter, ErrorKind, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::{
        Arc, LazyLock, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use anyhow::{Result, ensure};
use quinn::{ConnectionId, QlogConfig, QlogStream};
use rustix::{fs::OFlags, io::Errno};
use rustls::{KeyLog, NoKeyLog};

use crate::{
    lock,
    log_file::{LogFile, drop_lines},
};

/// Anyone can make a connection, and so a qlog file.
const MAX_FILES: usize = 1000;

/// Reports its first failure, and counts the lines that follow as lost.
struct Trace {
    file: Option<LogFile<File>>,
    report: Box<dyn Fn(&io::Error) + Send + Sync>,
}

impl Trace {
    fn new(opened: io::Result<File>, report: impl Fn(&io::Error) + Send + Sync + 'static) -> Self {
        Self {
            file: opened.inspect_err(&report).ok().map(LogFile::new),
            report: Box::new(report),
        }
    }

    fn append(&mut self, lines: &[u8]) {
        match self.file.as_mut().map(|file| file.append(lines)) {
            Some(Ok(())) => {}
            Some(Err(error)) => self.give_up(&error),
            None => drop_lines(lines),
        }
    }

    fn give_up(&mut self, error: &io::Error) {
        self.file = None;
        (self.report)(error);
    }
}

/// Writes each connection's secrets to the file that `SSLKEYLOGFILE` names, if it is set.
pub(crate) fn key_log() -> Arc<dyn KeyLog> {
    static KEY_LOG: LazyLock<Arc<dyn KeyLog>> =
        LazyLock::new(
            || match env::var_os("SSLKEYLOGFILE").filter(|path| !path.is_empty()) {
                Some(path) => Arc::new(Secrets::open(path.into())),
                None => Arc::new(NoKeyLog),
            },
        );
    KEY_LOG.clone()
}

struct Secrets(Mutex<Trace>);

impl Secrets {
    fn open(path: PathBuf) -> Self {
        let opened = (OpenOptions::new().append(true).create(true).mode(0o600))
            // A pipe that nobody reads must not stop the workers.
            .custom_flags(OFlags::NONBLOCK.bits() as i32)
            .open(&path);
        if opened.is_ok() {
            tracing::warn!(
                "whoever reads {path:?} can decrypt this traffic; unset SSLKEYLOGFILE to stop that"
            );
        }
        let report = move |error: &io::Error| {
            let cause = match Errno::from_io_error(error) {
                Some(Errno::NXIO | Errno::AGAIN | Errno::PIPE) => {
                    format!("nothing reads it ({error})")
                }
                _ => error.to_string(),
            };
            tracing::warn!(
                "cannot write secrets to {path:?}: {cause}; going on without, so mend that or change \
         SSLKEYLOGFILE, and start again"
            );
        };
        Self(Mutex::new(Trace::new(opened, report)))
    }
}

impl KeyLog for Secrets {
    fn log(&self, label: &str, client_random: &[u8], secret: &[u8]) {
        let [random, secret] = [client_random, secret].map(hex::encode);
        lock(&self.0).append(format!("{label} {random} {secret}\n").as_bytes());
    }
}

impl std::fmt::Debug for Secrets {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("SSLKEYLOGFILE")
    }
}

/// A folder with a qlog file for each connection.
pub(crate) struct Qlog {
    folder: PathBuf,
    files: AtomicUsize,
    failures: Arc<Failures>,
}

impl Qlog {
    pub(crate) fn new(folder: PathBuf) -> Result<Self> {
        ensure!(
            folder.is_dir(),
            "{folder:?} is no folder; make it, or give --qlog another"
        );
        Ok(Self {
            folder,
            files: 0.into(),
            failures: Arc::default(),
        })
    }

    /// The file is named for the ID that the client chose, and never replaces another.
    pub(crate) fn stream(&self, id: ConnectionId) -> Option<QlogStream> {
        match self.files.fetch_add(1, Relaxed) {
            ..MAX_FILES => {}
            MAX_FILES => {
                tracing::warn!(
                    "qlog ends after {MAX_FILES} connections; restart or take over for more"
                );
                return None;
            }
            _ => return None,
        }
        let path = self.folder.join(format!("{id}.sqlog"));
        let (created, failures) = (File::create_new(&path), self.failures.clone());
        let writer = QlogFile(Trace::new(created, move |error| {
            failures.report(&path, error)
        }));
        let mut config = QlogConfig::default();
        config
            .writer(Box::new(BufWriter::new(writer)))
            .title(Some("quicpath".into()));
        config.into_stream()
    }
}

/// The causes that have been logged. Each would otherwise come up for every connection.
#[derive(Default)]
struct Failures(Mutex<HashSet<ErrorKind>>);

impl Failures {
    fn report(&self, path: &Path, error: &io::Error) {
        let mut seen = lock(&self.0);
        if !seen.insert(error.kind()) {
            return;
        }
        let remedy = match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
                "free some space, or choose another disk"
            }
            ErrorKind::FileTooLarge => "raise `ulimit -f`",
            ErrorKind::NotFound => "make its folder again, if that is gone too",
            ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => {
                "choose a folder that this user may write"
            }
            ErrorKind::AlreadyExists => "a client has used its ID twice, so read the first file",
            _ => "check the disk and `ulimit -n`",
        };
        tracing::warn!("cannot write the qlog {path:?}, and perhaps later ones: {error}; {remedy}");
    }
}

struct QlogFile(Trace);

impl Write for QlogFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let status = (self.0.file.as_ref()).and_then(|log| log.file.metadata().ok());
        if status.is_some_and(|status| status.nlink() == 0) {
            (self.0).give_up(&io::Error::new(ErrorKind::NotFound, "it was removed"));
        }
        self.0.append(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
