//! Runs what may wait for a disk on another thread, so that it never stalls a worker.

use std::io;

use tokio::{sync::Semaphore, task::spawn_blocking};

thread_local! {
    /// Bounds each worker's threads, also when clients abandon requests to a dead disk.
    static TURNS: std::sync::Arc<Semaphore> = Semaphore::new(64).into();
}

pub(super) async fn wait_for<T: Send + 'static>(
    access: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let turn = TURNS.with(Clone::clone).acquire_owned().await;
    spawn_blocking(move || {
        let _turn = turn;
        access()
    })
    .await?
}
