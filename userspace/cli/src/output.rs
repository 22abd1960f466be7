//! Where a download goes. A file is replaced only by a whole one.

use std::{
    fs::{self, File, Permissions},
    io::{self, BufWriter, IsTerminal, Write},
    os::{fd::AsFd, unix::fs::PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Result, anyhow, ensure};
use bytes::Bytes;
use tempfile::TempPath;
use tokio::{sync::mpsc, task::JoinHandle};

/// Chunks are about a packet each.
const QUEUE_LEN: usize = 1024;
const BUFFER_LEN: usize = 256 * 1024;

pub(crate) struct Output {
    pub(crate) is_terminal: bool,
    name: String,
    chunks: mpsc::Sender<Bytes>,
    /// On another thread, so that a slow disk or pipe does not silence the connection.
    writer: JoinHandle<io::Result<()>>,
    /// The file being written, which goes when this is dropped, and the name that it is to get.
    rename: Option<(TempPath, PathBuf)>,
}

impl Output {
    /// No path, or `-`, is standard output.
    pub(crate) fn open(path: Option<&Path>) -> Result<Self> {
        let path = path.filter(|path| *path != Path::new("-"));
        let name = path.map_or("standard output".into(), |path| format!("{path:?}"));
        let (file, rename) = open_file(path).map_err(|error| unwritable(&name, &error))?;
        let (chunks, queue) = mpsc::channel(QUEUE_LEN);
        Ok(Self {
            is_terminal: file.is_terminal(),
            writer: tokio::task::spawn_blocking(move || write_all(queue, file)),
            name,
            chunks,
            rename,
        })
    }

    /// False if writing has failed, for the reason that [`Self::finish`] gives.
    pub(crate) async fn write(&self, chunk: Bytes) -> Result<bool> {
        ensure!(
            !(self.is_terminal && chunk.contains(&0)),
            "the response is binary and would garble the terminal; save it with --output"
        );
        Ok(self.chunks.send(chunk).await.is_ok())
    }

    pub(crate) async fn finish(self) -> Result<()> {
        drop(self.chunks);
        let result = match (self.writer.await?, self.rename) {
            (Ok(()), Some((written, path))) => written.persist(path).map_err(|failed| failed.error),
            // The reader has seen enough, as `head` does.
            (Err(error), None) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            (result, _) => result,
        };
        result.map_err(|error| unwritable(&self.name, &error))
    }
}

fn open_file(path: Option<&Path>) -> io::Result<(File, Option<(TempPath, PathBuf)>)> {
    let Some(path) = path else {
        return Ok((io::stdout().as_fd().try_clone_to_owned()?.into(), None));
    };
    let existing = fs::metadata(path).ok();
    // Such as /dev/null, which a rename would replace.
    if existing.as_ref().is_some_and(|found| !found.is_file()) {
        return Ok((File::create(path)?, None));
    }
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    // Not the set-user-ID bit: the new file may have another owner.
    let mode = existing.map_or(0o666, |found| found.permissions().mode() & 0o777);
    let (file, written) = tempfile::Builder::new()
        .prefix(".quicpath-")
        .permissions(Permissions::from_mode(mode))
        .tempfile_in(path.parent().unwrap_or(&path))?
        .into_parts();
    Ok((file, Some((written, path))))
}

fn write_all(mut queue: mpsc::Receiver<Bytes>, file: File) -> io::Result<()> {
    let (mut file, mut chunks) = (BufWriter::with_capacity(BUFFER_LEN, file), Vec::new());
    while queue.blocking_recv_many(&mut chunks, QUEUE_LEN) > 0 {
        for chunk in chunks.drain(..) {
            file.write_all(&chunk)?;
        }
        file.flush()?;
    }
    Ok(())
}

fn unwritable(name: &str, error: &io::Error) -> anyhow::Error {
    anyhow!(
        "cannot write {name}: {}; check its folder, its permissions and the free space",
        error.kind()
    )
}
