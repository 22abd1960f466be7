//! Writes each connection's secrets to the file that `SSLKEYLOGFILE` names, if it is set.
//!
//! rustls's own writer says nothing of a failure.

use std::{
    env, fmt,
    fs::{File, OpenOptions},
    io,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    sync::{Arc, LazyLock, Mutex},
};

use rustix::{
    fs::OFlags,
    io::Errno,
    process::{Resource, getrlimit},
};
use rustls::{KeyLog, NoKeyLog};

use crate::{
    lock,
    log_file::{LogFile, drop_lines},
};

/// The one for the whole process, so that a failure is told once.
pub(crate) fn key_log() -> Arc<dyn KeyLog> {
    static KEY_LOG: LazyLock<Arc<dyn KeyLog>> = LazyLock::new(open);
    KEY_LOG.clone()
}

fn open() -> Arc<dyn KeyLog> {
    let Some(path) = env::var_os("SSLKEYLOGFILE").filter(|path| !path.is_empty()) else {
        return Arc::new(NoKeyLog);
    };
    let path = PathBuf::from(path);
    let opened = (OpenOptions::new().append(true).create(true).mode(0o600))
        // A pipe that nobody reads must not stop the workers.
        .custom_flags(OFlags::NONBLOCK.bits() as i32)
        .open(&path);
    match &opened {
        Ok(_) => tracing::warn!(
            "whoever reads {path:?} can decrypt this traffic; unset SSLKEYLOGFILE to stop that"
        ),
        Err(error) => report(&path, error),
    }
    let file = Mutex::new(opened.ok().map(LogFile::new));
    Arc::new(KeyFile { path, file })
}

fn report(path: &Path, error: &io::Error) {
    let cause = match Errno::from_io_error(error) {
        Some(Errno::NXIO | Errno::AGAIN | Errno::PIPE) => format!("nothing reads it ({error})"),
        _ => error.to_string(),
    };
    tracing::warn!(
        "cannot write secrets to {path:?}: {cause}; going on without, so mend that or change \
         SSLKEYLOGFILE, and start again"
    );
}

#[derive(Debug)]
struct KeyFile {
    path: PathBuf,
    /// Closed at the first failure.
    file: Mutex<Option<LogFile<File>>>,
}

impl KeyLog for KeyFile {
    fn log(&self, label: &str, client_random: &[u8], secret: &[u8]) {
        let mut place = lock(&self.file);
        let line = format!("{label} {} {}\n", Hex(client_random), Hex(secret));
        let Some(file) = place.as_mut() else {
            return drop_lines(line.as_bytes());
        };
        if let Err(error) = append(file, &line) {
            *place = None;
            report(&self.path, &error);
        }
    }
}

fn append(log: &mut LogFile<File>, line: &str) -> io::Result<()> {
    check_room(&log.file, line).inspect_err(|_| drop_lines(line.as_bytes()))?;
    log.append(line.as_bytes())
}

fn check_room(file: &File, line: &str) -> io::Result<()> {
    // A write past `ulimit -f` would end the process with SIGXFSZ.
    if let Some(limit) = getrlimit(Resource::Fsize).current {
        let status = file.metadata()?;
        if status.is_file() && status.len() + line.len() as u64 > limit {
            return Err(Errno::FBIG.into());
        }
    }
    Ok(())
}

struct Hex<'a>(&'a [u8]);

impl fmt::Display for Hex<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for byte in self.0 {
            write!(f, "{byte:02x}")?;
        }
        Ok(())
    }
}
