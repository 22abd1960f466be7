//! What the application asks of a QUIC engine, so that its code exists once for quinn and for
//! quicpath's direct engine. Each method is quinn's of the same name.
//!
//! A server's tasks are local ones on both engines, so it needs a `LocalRuntime`.

#![allow(missing_docs, reason = "quinn documents each of them")]

use std::{any::Any, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Result;
use bytes::Bytes;
use h3::client::{Builder, SendRequest};
use quicpath::{Socket, direct};
use quinn::{
    Chunk, ClientConfig, ClosedStream, ConnectError, ConnectionError, ConnectionId,
    ConnectionStats, ReadError, ReadExactError, SendDatagramError, ServerConfig, StoppedError,
    StreamId, TokioRuntime, VarInt, WriteError, Written,
};

/// Declares a trait, and implements it for each engine's type of the same name. An associated type
/// is the engine's type of that name, and a method calls the type's own.
macro_rules! on_both_engines {
    (trait $name:ident: ($($bounds:tt)*) $items:tt) => {
        on_both_engines!(declare $name ($($bounds)*) $items);
        on_both_engines!(implement quinn $name $items);
        on_both_engines!(implement direct $name $items);
    };
    (declare $name:ident ($($bounds:tt)*) {
        $(type $part:ident: $bound:path;)*
        $(fn $method:ident($this:ty $(, $argument:ident: $kind:ty)*) $(-> $result:ty)?;)*
    }) => {
        pub trait $name: $($bounds)* {
            $(type $part: $bound;)*
            $(fn $method(self: $this $(, $argument: $kind)*) $(-> $result)?;)*
        }
    };
    (implement $engine:ident $name:ident {
        $(type $part:ident: $bound:path;)*
        $(fn $method:ident($this:ty $(, $argument:ident: $kind:ty)*) $(-> $result:ty)?;)*
    }) => {
        impl $name for $engine::$name {
            $(type $part = $engine::$part;)*
            $(#[inline]
            fn $method(self: $this $(, $argument: $kind)*) $(-> $result)? {
                Self::$method(self $(, $argument)*)
            })*
        }
    };
}

on_both_engines!(trait Endpoint: (Client + Clone + 'static) {
    type Connection: Connection;
    type Connecting: Connecting<Connection = Self::Connection>;
    type Incoming: Incoming<Connecting = Self::Connecting>;

    fn accept(&Self) -> impl Future<Output = Option<Self::Incoming>>;
    fn connect_with(&Self, config: ClientConfig, address: SocketAddr, name: &str)
        -> Result<Self::Connecting, ConnectError>;
    fn close(&Self, code: VarInt, reason: &[u8]);
    fn wait_idle(&Self) -> impl Future<Output = ()>;
});

on_both_engines!(trait Incoming: (Sized) {
    type Connecting: Connecting;

    fn accept(Self) -> Result<Self::Connecting, ConnectionError>;
    fn accept_with(Self, config: Arc<ServerConfig>) -> Result<Self::Connecting, ConnectionError>;
    fn refuse(Self);
    fn retry(Self) -> Result<(), impl Sized>;
    fn remote_address(&Self) -> SocketAddr;
    fn remote_address_validated(&Self) -> bool;
    fn orig_dst_cid(&Self) -> ConnectionId;
});

on_both_engines!(trait Connecting: (
    Future<Output = Result<Self::Connection, ConnectionError>> + Sized + 'static
) {
    type Connection: Connection;

    fn into_0rtt(Self) -> Result<(Self::Connection, impl Future<Output = bool>), Self>;
    fn handshake_data(&mut Self) -> impl Future<Output = Result<Box<dyn Any>, ConnectionError>>;
    fn remote_address(&Self) -> SocketAddr;
});

/// Both halves of a stream.
pub type Halves<C> = (<C as Connection>::SendStream, <C as Connection>::RecvStream);

on_both_engines!(trait Connection: (Http3Client + Clone + 'static) {
    type SendStream: SendStream;
    type RecvStream: RecvStream;

    fn open_bi(&Self) -> impl Future<Output = Result<Halves<Self>, ConnectionError>>;
    fn open_uni(&Self) -> impl Future<Output = Result<Self::SendStream, ConnectionError>>;
    fn accept_bi(&Self) -> impl Future<Output = Result<Halves<Self>, ConnectionError>>;
    fn accept_uni(&Self) -> impl Future<Output = Result<Self::RecvStream, ConnectionError>>;
    fn read_datagram(&Self) -> impl Future<Output = Result<Bytes, ConnectionError>>;
    fn send_datagram(&Self, data: Bytes) -> Result<(), SendDatagramError>;
    fn send_datagram_wait(&Self, data: Bytes)
        -> impl Future<Output = Result<(), SendDatagramError>>;
    fn close(&Self, code: VarInt, reason: &[u8]);
    fn closed(&Self) -> impl Future<Output = ConnectionError>;
    fn remote_address(&Self) -> SocketAddr;
    fn rtt(&Self) -> Duration;
    fn stats(&Self) -> ConnectionStats;
    fn handshake_data(&Self) -> Option<Box<dyn Any>>;
    fn peer_identity(&Self) -> Option<Box<dyn Any>>;
    fn set_send_window(&Self, bytes: u64);
    fn set_receive_window(&Self, bytes: VarInt);
});

on_both_engines!(trait SendStream: (Stoppable + 'static) {
    fn write_all(&mut Self, bytes: &[u8]) -> impl Future<Output = Result<(), WriteError>>;
    fn write_chunk(&mut Self, chunk: Bytes) -> impl Future<Output = Result<(), WriteError>>;
    fn write_chunks(&mut Self, chunks: &mut [Bytes])
        -> impl Future<Output = Result<Written, WriteError>>;
    fn finish(&mut Self) -> Result<(), ClosedStream>;
    fn reset(&mut Self, code: VarInt) -> Result<(), ClosedStream>;
    fn set_priority(&Self, priority: i32) -> Result<(), ClosedStream>;
    fn id(&Self) -> StreamId;
});

on_both_engines!(trait RecvStream: ('static) {
    fn read_exact(&mut Self, buffer: &mut [u8]) -> impl Future<Output = Result<(), ReadExactError>>;
    fn read_chunk(&mut Self, max_length: usize, ordered: bool)
        -> impl Future<Output = Result<Option<Chunk>, ReadError>>;
    fn read_chunks(&mut Self, chunks: &mut [Bytes])
        -> impl Future<Output = Result<Option<usize>, ReadError>>;
    fn stop(&mut Self, code: VarInt) -> Result<(), ClosedStream>;
    fn id(&Self) -> StreamId;
});

/// Apart from [`SendStream`], since a trait and an implementation spell a future that outlives
/// `self` differently.
pub trait Stoppable {
    fn stopped(&self) -> impl Future<Output = Result<Option<VarInt>, StoppedError>> + use<Self>;
}

impl Stoppable for quinn::SendStream {
    fn stopped(&self) -> impl Future<Output = Result<Option<VarInt>, StoppedError>> + use<> {
        self.stopped()
    }
}

impl Stoppable for direct::SendStream {
    fn stopped(&self) -> impl Future<Output = Result<Option<VarInt>, StoppedError>> + use<> {
        self.stopped()
    }
}

pub trait Client: Sized {
    /// An endpoint that only dials out, on the calling thread.
    fn client_on(socket: Socket) -> Result<Self>;
}

impl Client for quinn::Endpoint {
    fn client_on(socket: Socket) -> Result<Self> {
        let ((socket, config), runtime) = (socket.open()?, Arc::new(TokioRuntime));
        Ok(Self::new_with_abstract_socket(
            config, None, socket, runtime,
        )?)
    }
}

impl Client for direct::Endpoint {
    fn client_on(socket: Socket) -> Result<Self> {
        Ok(Self::new(socket, None)?)
    }
}

pub trait Http3Client {
    type Opener: h3::quic::OpenStreams<Bytes> + Clone;

    /// Starts h3's client, with a task that drives it.
    fn start_http3(
        self,
        builder: Builder,
    ) -> impl Future<Output = Result<SendRequest<Self::Opener, Bytes>>>;
}

/// On h3's own transport, so that a load generator can move it between threads.
impl Http3Client for quinn::Connection {
    type Opener = h3_quinn::OpenStreams;

    async fn start_http3(self, mut builder: Builder) -> Result<SendRequest<Self::Opener, Bytes>> {
        let (mut driver, requests) = builder.build(h3_quinn::Connection::new(self)).await?;
        tokio::spawn(async move { driver.wait_idle().await });
        Ok(requests)
    }
}

impl Http3Client for direct::Connection {
    type Opener = direct::h3::OpenStreams;

    async fn start_http3(self, mut builder: Builder) -> Result<SendRequest<Self::Opener, Bytes>> {
        let (mut driver, requests) = builder.build(direct::h3::Connection::new(self)).await?;
        tokio::task::spawn_local(async move { driver.wait_idle().await });
        Ok(requests)
    }
}
