//! Tells a thread's tasks that a datagram has come. While none waits, that costs one branch.

use std::cell::RefCell;

use tokio::sync::watch;

thread_local!(static WAITING: RefCell<Option<watch::Sender<()>>> = const { RefCell::new(None) });

pub(crate) fn announce() {
    drop(WAITING.take());
}

pub(crate) async fn next() {
    let mut arrival = WAITING.with_borrow_mut(|it| it.get_or_insert_default().subscribe());
    // It ends when the sender is dropped.
    let _ = arrival.changed().await;
}
