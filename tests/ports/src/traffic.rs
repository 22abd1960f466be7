//! What every client does: one small request after another.

use std::{fmt::Debug, time::Duration};

use anyhow::{Context, Result, ensure};
use futures::FutureExt;
use tokio::{
    signal::unix::{SignalKind, signal},
    time::timeout,
};

pub(crate) const REQUEST_LEN: usize = 32;
/// Only a request that is never answered takes this long.
const PATIENCE: Duration = Duration::from_secs(30);

/// Goes on until SIGTERM, with a different text for each request.
pub(crate) async fn repeat(mut exchange: impl AsyncFnMut(&[u8]) -> Result<()>) -> Result<()> {
    let mut stop = signal(SignalKind::terminate())?;
    let mut count = 0_u64;
    while stop.recv().now_or_never().is_none() {
        let text = format!("{count:0REQUEST_LEN$}");
        (timeout(PATIENCE, exchange(text.as_bytes())).await)
            .with_context(|| format!("request {count} had no reply"))??;
        count += 1;
    }
    Ok(())
}

pub(crate) fn expect<T: Debug + PartialEq + ?Sized>(reply: &T, wanted: &T) -> Result<()> {
    ensure!(reply == wanted, "the reply is {reply:?}, not {wanted:?}");
    Ok(())
}
