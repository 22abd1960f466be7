//! Returns freed memory to the system once connections have ended.
//!
//! mimalloc does that only while it allocates, so a quiet server would keep its peak for ever.

use std::{sync::Arc, time::Duration};

use tokio::{sync::Notify, time::timeout};

/// While connections keep ending, their memory is about to be used again.
const QUIET_SPELL: Duration = Duration::from_secs(1);

/// With transparent huge pages, one small block that lives long keeps 2 MiB from being returned.
pub(crate) fn use_small_pages() {
    mimalloc::option_set_enabled(mimalloc::sys::mi_option_allow_thp, false);
    // The heap is mapped already. If this fails, the kernel joins some of its pages again.
    let _ = rustix::thread::disable_transparent_huge_pages(true);
}

/// One worker's, because each thread has a heap of its own.
#[derive(Clone)]
pub(crate) struct Reclaimer(Arc<Notify>);

/// Held for as long as a connection lasts.
pub(crate) struct Lease(Arc<Notify>);

impl Reclaimer {
    pub(crate) fn start() -> Self {
        let endings = Arc::new(Notify::new());
        tokio::spawn(reclaim_after(endings.clone()));
        Self(endings)
    }

    pub(crate) fn lease(self) -> Lease {
        Lease(self.0)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.notify_one();
    }
}

async fn reclaim_after(endings: Arc<Notify>) {
    loop {
        endings.notified().await;
        while timeout(QUIET_SPELL, endings.notified()).await.is_ok() {}
        mimalloc::collect(true);
    }
}
