//! A flag that tasks can await, and locks that ignore poison: a panic is reported by its own worker,
//! and must not spread to others.

use std::sync::{Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use tokio::sync::watch;

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn read_lock<T>(lock: &RwLock<T>) -> RwLockReadGuard<'_, T> {
    lock.read().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn write_lock<T>(lock: &RwLock<T>) -> RwLockWriteGuard<'_, T> {
    lock.write().unwrap_or_else(PoisonError::into_inner)
}

/// Is raised once, and can be awaited. Clones share it.
#[derive(Debug, Clone, Default)]
pub(crate) struct Flag(watch::Sender<bool>);

impl Flag {
    /// Returns whether this call has raised it.
    pub(crate) fn raise(&self) -> bool {
        !self.0.send_replace(true)
    }

    pub(crate) fn is_raised(&self) -> bool {
        *self.0.borrow()
    }

    pub(crate) async fn raised(&self) {
        // It cannot fail while `self` holds a sender.
        let _ = self.0.subscribe().wait_for(|&is_raised| is_raised).await;
    }
}
