//! TLS over TCP, with the same choice of group as over QUIC.

use anyhow::{Result, ensure};
use rustls::{ServerConfig, server::Acceptor};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio_rustls::server::{StartHandshake, TlsStream};

use super::hello::{ByGroup, LONGEST_HELLO, Reader};

/// rustls has room for this much beside the longest record.
const READ_LEN: usize = 2048;

pub(crate) struct TcpTls(pub(super) ByGroup<ServerConfig>);

impl TcpTls {
    pub(crate) async fn accept<S>(&self, mut tcp: S) -> Result<TlsStream<S>>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        // The records are kept, because rustls does not show the key shares.
        let (mut acceptor, mut records) = (Acceptor::default(), Vec::new());
        let accepted = loop {
            ensure!(records.len() < LONGEST_HELLO, "its ClientHello is too long");
            let start = records.len();
            records.resize(start + READ_LEN, 0);
            let len = tcp.read(&mut records[start..]).await?;
            records.truncate(start + len);
            ensure!(len > 0, "it closed before its ClientHello");
            let taken = acceptor.read_tls(&mut &records[start..])?;
            ensure!(taken == len, "its ClientHello is too long");
            match acceptor.accept() {
                Ok(None) => {}
                Ok(Some(accepted)) => break accepted,
                Err((error, mut alert)) => {
                    let mut answer = Vec::new();
                    alert.write_all(&mut answer)?;
                    tcp.write_all(&answer).await?;
                    return Err(error.into());
                }
            }
        };
        let config = self.0.choose(&contents(&records)).clone();
        drop(records);
        Ok(StartHandshake::from_parts(accepted, tcp)
            .into_stream(config)
            .await?)
    }
}

/// The records without their headers (RFC 8446, section 5.1).
fn contents(records: &[u8]) -> Vec<u8> {
    let (mut records, mut contents) = (Reader(records), Vec::new());
    while let (Some(_type_and_version), Some(fragment)) = (records.bytes(3), records.vector(2)) {
        contents.extend(fragment.0);
    }
    contents
}
