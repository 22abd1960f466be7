//! Keeps the process's real memory in step with the clients' budget.

use std::{
    convert::Infallible,
    fs::File,
    io,
    os::unix::fs::FileExt,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use quicpath::Worker;
use quicpath_app::Budget;
use tokio::{
    sync::{Notify, watch},
    time::sleep,
};

const TICK: Duration = Duration::from_millis(100);
/// While clients keep giving memory back, it is about to be used again.
const QUIET_PERIOD: Duration = Duration::from_millis(500);
/// But a trickle of clients must not keep the memory of a peak.
const LONGEST_DELAY: Duration = Duration::from_secs(5);

/// What a worker's buffers and tables take once they are used. No client is charged for those.
const WORKER_MEMORY: u64 = 12 << 20;

/// With transparent huge pages, one small block that lives long keeps 2 MiB from being returned.
pub(crate) fn use_small_pages() {
    mimalloc::option_set_enabled(mimalloc::sys::mi_option_allow_thp, false);
    // The heap is mapped already. If this fails, the kernel joins some of its pages again.
    let _ = rustix::thread::disable_transparent_huge_pages(true);
}

/// Has every thread return its freed memory to the system. mimalloc does that only while it
/// allocates, and each thread has a heap of its own.
#[derive(Clone, Default)]
pub(crate) struct Reclaimer(watch::Sender<()>);

impl Reclaimer {
    /// Runs on each thread that serves clients.
    pub(crate) async fn collect_on_request(self) {
        let mut requests = self.0.subscribe();
        while requests.changed().await.is_ok() {
            mimalloc::collect(true);
        }
    }

    /// Makes the request after clients have given memory back.
    pub(crate) async fn run(self, budget: Budget) {
        loop {
            budget.memory_returned().await;
            let start = Instant::now();
            sleep(QUIET_PERIOD).await;
            while start.elapsed() < LONGEST_DELAY
                && budget.memory_returned().now_or_never().is_some()
            {
                sleep(QUIET_PERIOD).await;
            }
            self.0.send_replace(());
        }
    }
}

/// Has the budget audited while the process is larger than the budget explains, and still grows.
///
/// A client can make quinn hold more than its window was charged, by sending tiny pieces out of order.
#[derive(Clone, Default)]
pub(crate) struct Guard {
    traffic: Arc<Notify>,
}

impl Guard {
    /// Runs on each worker, so that the guard sleeps while nothing comes.
    pub(crate) async fn report_traffic<E>(self, worker: Worker<E>) {
        loop {
            worker.next_datagram().await;
            self.traffic.notify_one();
            sleep(TICK).await;
        }
    }

    pub(crate) async fn run(self, budget: Budget, limit: u64, workers: usize) {
        let watch = async {
            let statm = File::open("/proc/self/statm")?;
            let mut before = resident(&statm)?;
            let ceiling = before + WORKER_MEMORY * workers as u64 + limit;
            loop {
                self.traffic.notified().await;
                sleep(TICK).await;
                let now = resident(&statm)?;
                if now > ceiling.max(before) {
                    budget.audit();
                }
                before = now;
            }
        };
        let Err(error): io::Result<Infallible> = watch.await;
        tracing::warn!(
            "cannot read this process's size: {error}; mount /proc, or clients can pass --max-memory"
        );
    }
}

fn resident(statm: &File) -> io::Result<u64> {
    let mut text = [0; 128];
    let len = statm.read_at(&mut text, 0)?;
    let text = String::from_utf8_lossy(&text[..len]);
    let pages = text.split(' ').nth(1).unwrap_or_default().parse::<u64>();
    Ok(pages.map_err(io::Error::other)? * rustix::param::page_size() as u64)
}
