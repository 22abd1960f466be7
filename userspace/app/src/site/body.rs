//! A response's body, read one chunk at a time so that memory does not grow with the file.

use std::{
    fs::File,
    io::{self, IoSliceMut},
    ops::Range,
    os::unix::fs::FileExt,
    sync::Arc,
};

use bytes::Bytes;
use rustix::io::{ReadWriteFlags, preadv2};

use super::disk::Disk;

/// Chunks double, so that a client which takes nothing holds little.
const FIRST_CHUNK_LEN: u64 = 32 * 1024;
const MAX_CHUNK_LEN: u64 = 256 * 1024;
/// Up to here, a copy from the page cache is quicker than a hand-over to another thread.
const INLINE_LEN: u64 = 64 * 1024;

pub(crate) enum Body {
    Bytes(Bytes),
    File(OpenFile),
}

pub(crate) struct OpenFile {
    /// `None` only once dropped.
    file: Option<Arc<File>>,
    offset: u64,
    end: u64,
    chunk_len: u64,
    disk: Disk,
}

impl Body {
    pub(super) fn file(file: File, len: u64, disk: Disk) -> Self {
        Self::File(OpenFile {
            file: Some(Arc::new(file)),
            offset: 0,
            end: len,
            chunk_len: FIRST_CHUNK_LEN,
            disk,
        })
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

    pub(crate) async fn next_chunk(&mut self) -> io::Result<Option<Bytes>> {
        match self {
            Self::Bytes(bytes) => Ok(Some(std::mem::take(bytes)).filter(|bytes| !bytes.is_empty())),
            Self::File(file) => file.next_chunk().await,
        }
    }
}

impl From<&'static str> for Body {
    fn from(text: &'static str) -> Self {
        Self::Bytes(text.into())
    }
}

impl OpenFile {
    /// A file that has shrunk since it was opened is an error.
    async fn next_chunk(&mut self) -> io::Result<Option<Bytes>> {
        let (offset, len) = (self.offset, self.chunk_len.min(self.end - self.offset));
        let Some(file) = self.file.as_ref().filter(|_| len > 0) else {
            return Ok(None);
        };
        self.offset += len;
        self.chunk_len = MAX_CHUNK_LEN.min(2 * self.chunk_len);
        let mut chunk = vec![0; len as usize];
        if self.disk == Disk::Local && len <= INLINE_LEN {
            let buffers = &mut [IoSliceMut::new(&mut chunk)];
            if preadv2(file, buffers, offset, ReadWriteFlags::NOWAIT) == Ok(len as usize) {
                return Ok(Some(chunk.into()));
            }
        }
        let file = file.clone();
        self.disk
            .wait_for(move || {
                file.read_exact_at(&mut chunk, offset)
                    .map(|()| Some(chunk.into()))
            })
            .await
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        if let (Disk::Other, Ok(runtime)) = (self.disk, tokio::runtime::Handle::try_current()) {
            let file = self.file.take();
            runtime.spawn_blocking(move || drop(file));
        }
    }
}
