//! A qlog file for each connection.

use std::{
    fs::File,
    io::BufWriter,
    path::PathBuf,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use anyhow::{Result, ensure};
use quinn::{ConnectionId, QlogConfig, QlogStream};

/// Anyone can make a connection, and so a file.
const MAX_FILES: usize = 1000;

pub(crate) struct Qlog {
    folder: PathBuf,
    files: AtomicUsize,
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
        let file = File::create_new(&path).inspect_err(|error| {
            tracing::warn!("cannot write {path:?}: {error}; check its folder's permissions")
        });
        let mut config = QlogConfig::default();
        config
            .writer(Box::new(BufWriter::new(file.ok()?)))
            .title(Some("quicpath".into()));
        config.into_stream()
    }
}
