//! TLS over TCP, with the same choice of group as over QUIC.

use std::{
    future::poll_fn,
    io,
    pin::Pin,
    task::{Context, Poll},
};

use anyhow::{Result, ensure};
use rustls::{ServerConfig, server::Acceptor};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio_rustls::server::{StartHandshake, TlsStream};

use super::hello::{ByGroup, LONGEST_HELLO, Reader};

pub(crate) struct TcpTls(pub(super) ByGroup<ServerConfig>);

impl TcpTls {
    pub(crate) async fn accept<S>(&self, mut tcp: S) -> Result<TlsStream<S>>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        let (mut acceptor, mut records) = (Acceptor::default(), Vec::new());
        let accepted = loop {
            ensure!(records.len() < LONGEST_HELLO, "its ClientHello is too long");
            let read = poll_fn(|cx| {
                let (tcp, copy) = (&mut tcp, &mut records);
                match acceptor.read_tls(&mut Copying { tcp, cx, copy }) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => Poll::Pending,
                    read => Poll::Ready(read),
                }
            });
            ensure!(read.await? > 0, "it closed before its ClientHello");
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

/// Keeps a copy of what is read, because rustls does not show the key shares.
struct Copying<'a, 'b, S> {
    tcp: &'a mut S,
    cx: &'a mut Context<'b>,
    copy: &'a mut Vec<u8>,
}

impl<S: AsyncRead + Unpin> io::Read for Copying<'_, '_, S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut buffer = ReadBuf::new(buffer);
        let polled = Pin::new(&mut *self.tcp).poll_read(self.cx, &mut buffer)?;
        if polled.is_pending() {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        self.copy.extend_from_slice(buffer.filled());
        Ok(buffer.filled().len())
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
