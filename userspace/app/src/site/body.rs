//! A response's body, read one chunk at a time so that memory does not grow with the file.
//! What may wait for a disk runs on another thread, so that it never stalls a worker.

use std::{
    fs::File,
    io::{self, IoSliceMut},
    ops::Range,
    os::unix::fs::FileExt,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::{Buf, Bytes};
use rustix::io::{ReadWriteFlags, preadv2};
use tokio::{
    sync::Semaphore,
    task::{JoinHandle, spawn_blocking},
    time::timeout,
};

use super::version::Stamp;
use crate::budget::Charge;

/// Chunks double, so that a client which takes nothing holds little.
const FIRST_CHUNK_LEN: u64 = 32 * 1024;
const MAX_CHUNK_LEN: u64 = 256 * 1024;
/// How long a request waits for a file that keeps changing.
const REST_TIMEOUT: Duration = Duration::from_secs(1);
/// For each worker and kind of disk. It holds even when clients abandon requests to a dead one.
const MAX_THREADS: usize = 64;
const PERMIT_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) enum Body {
    Bytes(Bytes),
    File(OpenFile),
}

pub(crate) struct OpenFile {
    /// `None` only once dropped.
    file: Option<Arc<File>>,
    stamp: Stamp,
    offset: u64,
    end: u64,
    chunk_len: u64,
    disk: Disk,
    descriptor: Option<Charge>,
}

impl Body {
    pub(super) fn file(file: File, stamp: Stamp, disk: Disk) -> Self {
        Self::File(OpenFile {
            file: Some(Arc::new(file)),
            stamp,
            offset: 0,
            end: stamp.len,
            chunk_len: FIRST_CHUNK_LEN,
            disk,
            descriptor: None,
        })
    }

    /// Waits until nobody is writing the file. Only then does its stamp stand for its contents.
    pub(super) async fn come_to_rest(&mut self) -> io::Result<Option<Stamp>> {
        let Self::File(open) = self else {
            return Ok(None);
        };
        let mut start = None;
        while let Some(wait) = open.stamp.time_to_rest()
            && let Some(file) = open.file.clone()
        {
            if start.get_or_insert_with(Instant::now).elapsed() > REST_TIMEOUT + wait {
                return Err(io::Error::other(
                    "it keeps changing; replace files by renaming new ones over them",
                ));
            }
            let disk = open.disk;
            let watch = async move || {
                tokio::time::sleep(wait).await;
                disk.wait_for(move || Stamp::after_writes(&file)).await
            };
            let stamp = *open.stamp.sequel().get_or_try_init(watch).await?;
            if stamp == open.stamp {
                break;
            }
            (open.stamp, open.end) = (stamp, stamp.len);
        }
        Ok(Some(open.stamp))
    }

    /// Keeps the charge for its descriptor until the file is closed.
    pub(super) fn hold(&mut self, descriptor: Charge) {
        if let Self::File(file) = self {
            file.descriptor = Some(descriptor);
        }
    }

    /// What is still to be read.
    pub(crate) fn len(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::File(file) => file.end - file.offset,
        }
    }

    /// The range is within the body, of which nothing has been read.
    pub(super) fn narrow(&mut self, range: Range<u64>) {
        match self {
            Self::Bytes(bytes) => *bytes = bytes.slice(range.start as usize..range.end as usize),
            Self::File(file) => (file.offset, file.end) = (range.start, range.end),
        }
    }

    /// The length that the next chunk should have, if there is room.
    pub(crate) fn next_len(&self) -> u64 {
        match self {
            Self::Bytes(_) => self.len(),
            Self::File(file) => self.len().min(file.chunk_len),
        }
    }

    /// Up to `max_len` bytes of what comes next, which stay unread. A file that has changed since it
    /// came to rest is an error.
    pub(super) async fn peek(&mut self, max_len: u64) -> io::Result<Bytes> {
        let len = self.next_len().min(max_len);
        match self {
            Self::Bytes(bytes) => Ok(bytes.slice(..len as usize)),
            Self::File(file) => file.read(len).await,
        }
    }

    pub(crate) async fn next_chunk(&mut self, max_len: u64) -> io::Result<Option<Bytes>> {
        let chunk = self.peek(max_len).await?;
        match self {
            Self::Bytes(bytes) => bytes.advance(chunk.len()),
            Self::File(file) => {
                file.offset += chunk.len() as u64;
                file.chunk_len = MAX_CHUNK_LEN.min(2 * file.chunk_len);
            }
        }
        Ok(Some(chunk).filter(|chunk| !chunk.is_empty()))
    }
}

impl From<&'static str> for Body {
    fn from(text: &'static str) -> Self {
        Self::Bytes(text.into())
    }
}

impl OpenFile {
    async fn read(&mut self, len: u64) -> io::Result<Bytes> {
        let Some(file) = self.file.as_ref().filter(|_| len > 0) else {
            return Ok(Bytes::new());
        };
        let (offset, mut chunk) = (self.offset, vec![0; len as usize]);
        // A copy from the page cache takes less in all than a hand-over to another thread.
        if self.disk == Disk::Local {
            let buffers = &mut [IoSliceMut::new(&mut chunk)];
            if preadv2(file, buffers, offset, ReadWriteFlags::NOWAIT) == Ok(len as usize) {
                self.stamp = self.stamp.confirm(file)?;
                return Ok(chunk.into());
            }
        }
        let (file, stamp) = (file.clone(), self.stamp);
        let read = move || {
            let read = file.read_exact_at(&mut chunk, offset);
            let stamp = stamp.confirm(&file)?;
            read.map(|()| (chunk, stamp))
        };
        let (chunk, stamp) = self.disk.wait_for(read).await?;
        self.stamp = stamp;
        Ok(chunk.into())
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        if self.disk == Disk::Other && tokio::runtime::Handle::try_current().is_ok() {
            let file = (self.file.take(), self.descriptor.take());
            drop(on_thread(move || drop(file)));
        }
    }
}

/// Each kind has threads of its own, so that a dead mount cannot take those of the root's disk.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Disk {
    /// The root's own file system, if it is a local one.
    Local,
    /// A network or FUSE file system, or another mount, where even closing a file may wait.
    Other,
}

impl Disk {
    pub(super) async fn wait_for<T: Send + 'static>(
        self,
        access: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        thread_local! {
            static PERMITS: [Arc<Semaphore>; 2] = [0; 2].map(|_| Semaphore::new(MAX_THREADS).into());
        }
        let permits = PERMITS.with(|permits| permits[self as usize].clone());
        let permit = timeout(PERMIT_TIMEOUT, permits.acquire_owned()).await?;
        on_thread(move || {
            let _permit = permit;
            access()
        })?
        .await?
    }
}

/// tokio panics if it has no thread and may start none, which must cost only this request.
pub(super) fn on_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    catch_unwind(AssertUnwindSafe(|| spawn_blocking(work)))
        .map_err(|_| io::Error::other("cannot start a thread; raise the limit on processes"))
}
