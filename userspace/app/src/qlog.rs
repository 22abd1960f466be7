//! A qlog file for each connection.

use std::{
    collections::HashSet,
    fs::File,
    io::{self, BufWriter, ErrorKind, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use anyhow::{Result, ensure};
use nix::sys::signal::{SigSet, Signal};
use quinn::{ConnectionId, QlogConfig, QlogStream};

use crate::{
    lock,
    log_file::{LogFile, drop_lines},
};

/// Anyone can make a connection, and so a file.
const MAX_FILES: usize = 1000;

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
        let file = File::create_new(&path).inspect_err(|error| self.failures.report(&path, error));
        let writer = Writer {
            file: file.ok().map(LogFile::new),
            path,
            failures: self.failures.clone(),
        };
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

/// Reports its first failure and counts what follows as lost, where quinn would try again for each event.
struct Writer {
    file: Option<LogFile<File>>,
    path: PathBuf,
    failures: Arc<Failures>,
}

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self.file.as_mut().map(|file| append(file, bytes)) {
            Some(Ok(())) => {}
            Some(Err(error)) => {
                self.failures.report(&self.path, &error);
                self.file = None;
            }
            None => drop_lines(bytes),
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn append(log: &mut LogFile<File>, bytes: &[u8]) -> io::Result<()> {
    prepare(&log.file).inspect_err(|_| drop_lines(bytes))?;
    log.append(bytes)
}

fn prepare(file: &File) -> io::Result<()> {
    // At the limit on a file's size, the signal would end the process.
    SigSet::from(Signal::SIGXFSZ).thread_block()?;
    if file.metadata()?.nlink() == 0 {
        return Err(io::Error::new(ErrorKind::NotFound, "it was removed"));
    }
    Ok(())
}
