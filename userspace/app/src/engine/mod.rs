//! What the application asks of a QUIC engine, so that its code exists once for quinn and for
//! quicpath's direct engine. Each method is quinn's of the same name.
//!
//! A server's tasks are local ones on both engines, so it needs a `LocalRuntime`.

#![allow(missing_docs, reason = "quinn documents each of them")]

mod forward;

use std::{any::Any, net::SocketAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use h3::client::SendRequest;
use quinn::{
    Chunk, ClientConfig, ClosedStream, ConnectError, ConnectionError, ConnectionId,
    ConnectionStats, ReadError, ReadExactError, SendDatagramError, ServerConfig, StoppedError,
    StreamId, VarInt, WriteError, Written,
};

pub trait Endpoint: Clone + 'static {
    type Connection: Connection;
    type Connecting: Connecting<Self::Connection>;
    type Incoming: Incoming<Self::Connecting>;

    /// An endpoint that only dials out, on the calling thread.
    fn client_on(socket: quicpath::Socket) -> anyhow::Result<Self>;
    fn accept(&self) -> impl Future<Output = Option<Self::Incoming>>;
    fn connect_with(
        &self,
        config: ClientConfig,
        address: SocketAddr,
        name: &str,
    ) -> Result<Self::Connecting, ConnectError>;
    fn close(&self, code: VarInt, reason: &[u8]);
    fn wait_idle(&self) -> impl Future<Output = ()>;
}

pub trait Incoming<Connecting> {
    fn accept(self) -> Result<Connecting, ConnectionError>;
    fn accept_with(self, config: Arc<ServerConfig>) -> Result<Connecting, ConnectionError>;
    fn refuse(self);
    /// A client that has had its Retry is refused.
    fn retry(self);
    fn remote_address(&self) -> SocketAddr;
    fn remote_address_validated(&self) -> bool;
    fn orig_dst_cid(&self) -> ConnectionId;
}

pub trait Connecting<C>: Future<Output = Result<C, ConnectionError>> + 'static {
    fn into_0rtt(self) -> Option<(C, impl Future<Output = bool>)>;
    fn handshake_data(&mut self) -> impl Future<Output = Result<Box<dyn Any>, ConnectionError>>;
    fn remote_address(&self) -> SocketAddr;
}

/// Both halves of a stream.
pub type Halves<C> = (<C as Connection>::SendStream, <C as Connection>::RecvStream);

pub trait Connection: Clone + 'static {
    type SendStream: SendStream;
    type RecvStream: RecvStream;
    type Http3Streams: h3::quic::OpenStreams<Bytes> + Clone;

    /// Starts h3's client, with a task that drives it.
    fn start_http3(
        self,
        builder: h3::client::Builder,
    ) -> impl Future<Output = anyhow::Result<SendRequest<Self::Http3Streams, Bytes>>>;

    fn open_bi(&self) -> impl Future<Output = Result<Halves<Self>, ConnectionError>>;
    fn open_uni(&self) -> impl Future<Output = Result<Self::SendStream, ConnectionError>>;
    fn accept_bi(&self) -> impl Future<Output = Result<Halves<Self>, ConnectionError>>;
    fn accept_uni(&self) -> impl Future<Output = Result<Self::RecvStream, ConnectionError>>;
    fn read_datagram(&self) -> impl Future<Output = Result<Bytes, ConnectionError>>;
    fn send_datagram(&self, data: Bytes) -> Result<(), SendDatagramError>;
    fn send_datagram_wait(
        &self,
        data: Bytes,
    ) -> impl Future<Output = Result<(), SendDatagramError>>;
    fn close(&self, code: VarInt, reason: &[u8]);
    fn closed(&self) -> impl Future<Output = ConnectionError>;
    fn remote_address(&self) -> SocketAddr;
    fn rtt(&self) -> Duration;
    fn stats(&self) -> ConnectionStats;
    fn handshake_data(&self) -> Option<Box<dyn Any>>;
    fn peer_identity(&self) -> Option<Box<dyn Any>>;
    fn set_send_window(&self, bytes: u64);
    fn set_receive_window(&self, bytes: VarInt);
}

pub trait SendStream: 'static {
    fn write_all(&mut self, bytes: &[u8]) -> impl Future<Output = Result<(), WriteError>>;
    fn write_chunk(&mut self, chunk: Bytes) -> impl Future<Output = Result<(), WriteError>>;
    fn write_chunks(
        &mut self,
        chunks: &mut [Bytes],
    ) -> impl Future<Output = Result<Written, WriteError>>;
    fn finish(&mut self) -> Result<(), ClosedStream>;
    fn reset(&mut self, code: VarInt) -> Result<(), ClosedStream>;
    fn stopped(&self) -> impl Future<Output = Result<Option<VarInt>, StoppedError>> + use<Self>;
    fn set_priority(&self, priority: i32) -> Result<(), ClosedStream>;
    fn id(&self) -> StreamId;
}

pub trait RecvStream: 'static {
    fn read_exact(&mut self, buffer: &mut [u8])
    -> impl Future<Output = Result<(), ReadExactError>>;
    fn read_chunk(
        &mut self,
        max_length: usize,
        ordered: bool,
    ) -> impl Future<Output = Result<Option<Chunk>, ReadError>>;
    fn read_chunks(
        &mut self,
        chunks: &mut [Bytes],
    ) -> impl Future<Output = Result<Option<usize>, ReadError>>;
    fn stop(&mut self, code: VarInt) -> Result<(), ClosedStream>;
    fn id(&self) -> StreamId;
}
