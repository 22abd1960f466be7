//! Runs what may wait for a disk on another thread, so that it never stalls a worker.

use std::{
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::Duration,
};

use tokio::{
    sync::Semaphore,
    task::{JoinHandle, spawn_blocking},
    time::timeout,
};

/// For each worker and kind of disk. It holds even when clients abandon requests to a dead one.
const MAX_THREADS: usize = 64;
const PERMIT_TIMEOUT: Duration = Duration::from_secs(10);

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
