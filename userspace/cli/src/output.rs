//! Where a download goes. A file is replaced only by a whole one.

use std::{
    fs::{self, File, Permissions},
    io::{self, BufWriter, IsTerminal, Write},
    os::{
        fd::{AsFd, AsRawFd},
        unix::fs::PermissionsExt,
    },
    path::{Path, PathBuf},
};

use anyhow::{Result, anyhow, ensure};
use bytes::Bytes;
use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat};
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
    writer: JoinHandle<io::Result<File>>,
    draft: Option<Draft>,
}

/// A file that gets its name once it is whole.
struct Draft {
    path: PathBuf,
    /// Where it can, the file has no name until then, so that not even SIGKILL leaves it behind.
    temporary_name: Option<TempPath>,
}

impl Output {
    /// No path, or `-`, is standard output.
    pub(crate) fn open(path: Option<&Path>) -> Result<Self> {
        let path = path.filter(|path| *path != Path::new("-"));
        let name = path.map_or("standard output".into(), |path| format!("{path:?}"));
        let (file, draft) = open_file(path).map_err(|error| unwritable(&name, &error))?;
        let (chunks, queue) = mpsc::channel(QUEUE_LEN);
        Ok(Self {
            is_terminal: file.is_terminal(),
            writer: tokio::task::spawn_blocking(move || write_all(queue, file)),
            name,
            chunks,
            draft,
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
        let result = match (self.writer.await?, self.draft) {
            (Ok(file), Some(draft)) => draft.publish(&file),
            // The reader has seen enough, as `head` does.
            (Err(error), None) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            (result, _) => result.map(drop),
        };
        result.map_err(|error| unwritable(&self.name, &error))
    }
}

fn open_file(path: Option<&Path>) -> io::Result<(File, Option<Draft>)> {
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
    let (file, draft) = Draft::create(path, mode)?;
    Ok((file, Some(draft)))
}

impl Draft {
    fn create(path: PathBuf, mode: u32) -> io::Result<(File, Self)> {
        let folder = path.parent().unwrap_or(&path);
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let (file, temporary_name) = match rustix::fs::open(folder, flags, Mode::from(mode)) {
            Ok(file) if link_to(&file).exists() => (file.into(), None),
            // NFS and FAT have no files without a name.
            _ => {
                let named =
                    (hidden().permissions(Permissions::from_mode(mode))).tempfile_in(folder)?;
                let (file, name) = named.into_parts();
                (file, Some(name))
            }
        };
        Ok((
            file,
            Self {
                path,
                temporary_name,
            },
        ))
    }

    fn publish(self, file: &File) -> io::Result<()> {
        // A crash must not cost the old file, and NFS tells of a full disk only now.
        if self.temporary_name.is_some() || self.path.exists() {
            file.sync_data()?;
        }
        let link = |name: &Path| {
            Ok(linkat(
                CWD,
                link_to(file),
                CWD,
                name,
                AtFlags::SYMLINK_FOLLOW,
            )?)
        };
        let name = match self.temporary_name {
            Some(name) => name,
            // A link cannot replace a file.
            None => {
                (hidden().make_in(self.path.parent().unwrap_or(&self.path), link)?).into_temp_path()
            }
        };
        Ok(name.persist(self.path)?)
    }
}

fn hidden() -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(".quicpath-");
    builder
}

fn link_to(file: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

fn write_all(mut queue: mpsc::Receiver<Bytes>, file: File) -> io::Result<File> {
    let (mut file, mut chunks) = (BufWriter::with_capacity(BUFFER_LEN, file), Vec::new());
    while queue.blocking_recv_many(&mut chunks, QUEUE_LEN) > 0 {
        for chunk in chunks.drain(..) {
            file.write_all(&chunk)?;
        }
        file.flush()?;
    }
    Ok(file.into_inner()?)
}

fn unwritable(name: &str, error: &io::Error) -> anyhow::Error {
    anyhow!("cannot write {name}: {error}; check its folder, its permissions and the free space")
}
