//! The QUIC perf protocol (draft-banks-quic-performance).

use anyhow::{Result, ensure};
use quinn::Connection;

/// Makes a small request, an upload and a download, and closes.
pub(crate) async fn exchange(quic: &Connection) -> Result<()> {
    for (upload, download) in [(0, 1000), (300_000, 0), (0, 300_000)] {
        let (mut send, mut receive) = quic.open_bi().await?;
        send.write_all(&(download as u64).to_be_bytes()).await?;
        send.write_all(&vec![0; upload]).await?;
        send.finish()?;
        let got = receive.read_to_end(download).await?.len();
        ensure!(got == download, "asked for {download} bytes and got {got}");
    }
    quic.close(0u32.into(), b"");
    Ok(())
}
