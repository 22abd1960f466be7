//! Both engines have the same API, so one text implements the traits for both.

use std::{any::Any, net::SocketAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use h3::client::SendRequest;
use quicpath::{Socket, direct};
use quinn::{
    Chunk, ClientConfig, ClosedStream, ConnectError, ConnectionError, ConnectionId,
    ConnectionStats, ReadError, ReadExactError, SendDatagramError, ServerConfig, StoppedError,
    StreamId, TokioRuntime, VarInt, WriteError, Written,
};

use super::{Connecting, Connection, Endpoint, Halves, Incoming, RecvStream, SendStream};

/// Methods that call the type's own method of the same name.
macro_rules! forward {
    ($(fn $name:ident($receiver:ty $(, $argument:ident: $kind:ty)*) $(-> $result:ty)?;)*) => {$(
        #[inline]
        fn $name(self: $receiver $(, $argument: $kind)*) $(-> $result)? {
            Self::$name(self $(, $argument)*)
        }
    )*};
}

macro_rules! implement {
    ($quic:ident, http3: $($http3:ident)::+, spawn: $spawn:path, client: $client:path) => {
        impl Endpoint for $quic::Endpoint {
            type Connection = $quic::Connection;
            type Connecting = $quic::Connecting;
            type Incoming = $quic::Incoming;

            fn client_on(socket: Socket) -> anyhow::Result<Self> {
                $client(socket)
            }

            forward! {
                fn accept(&Self) -> impl Future<Output = Option<Self::Incoming>>;
                fn connect_with(&Self, config: ClientConfig, address: SocketAddr, name: &str)
                    -> Result<Self::Connecting, ConnectError>;
                fn close(&Self, code: VarInt, reason: &[u8]);
                fn wait_idle(&Self) -> impl Future<Output = ()>;
            }
        }

        impl Incoming<$quic::Connecting> for $quic::Incoming {
            fn retry(self) {
                drop(Self::retry(self));
            }

            forward! {
                fn accept(Self) -> Result<$quic::Connecting, ConnectionError>;
                fn accept_with(Self, config: Arc<ServerConfig>)
                    -> Result<$quic::Connecting, ConnectionError>;
                fn refuse(Self);
                fn remote_address(&Self) -> SocketAddr;
                fn remote_address_validated(&Self) -> bool;
                fn orig_dst_cid(&Self) -> ConnectionId;
            }
        }

        impl Connecting<$quic::Connection> for $quic::Connecting {
            fn into_0rtt(self) -> Option<($quic::Connection, impl Future<Output = bool>)> {
                Self::into_0rtt(self).ok()
            }

            forward! {
                fn handshake_data(&mut Self)
                    -> impl Future<Output = Result<Box<dyn Any>, ConnectionError>>;
                fn remote_address(&Self) -> SocketAddr;
            }
        }

        impl Connection for $quic::Connection {
            type SendStream = $quic::SendStream;
            type RecvStream = $quic::RecvStream;
            type Http3Streams = $($http3)::+::OpenStreams;

            async fn start_http3(
                self,
                mut builder: h3::client::Builder,
            ) -> anyhow::Result<SendRequest<Self::Http3Streams, Bytes>> {
                let transport = $($http3)::+::Connection::new(self);
                let (mut driver, requests) = builder.build(transport).await?;
                $spawn(async move { driver.wait_idle().await });
                Ok(requests)
            }

            forward! {
                fn open_bi(&Self) -> impl Future<Output = Result<Halves<Self>, ConnectionError>>;
                fn open_uni(&Self)
                    -> impl Future<Output = Result<Self::SendStream, ConnectionError>>;
                fn accept_bi(&Self) -> impl Future<Output = Result<Halves<Self>, ConnectionError>>;
                fn accept_uni(&Self)
                    -> impl Future<Output = Result<Self::RecvStream, ConnectionError>>;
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
            }
        }

        impl SendStream for $quic::SendStream {
            forward! {
                fn write_all(&mut Self, bytes: &[u8])
                    -> impl Future<Output = Result<(), WriteError>>;
                fn write_chunk(&mut Self, chunk: Bytes)
                    -> impl Future<Output = Result<(), WriteError>>;
                fn write_chunks(&mut Self, chunks: &mut [Bytes])
                    -> impl Future<Output = Result<Written, WriteError>>;
                fn finish(&mut Self) -> Result<(), ClosedStream>;
                fn reset(&mut Self, code: VarInt) -> Result<(), ClosedStream>;
                fn stopped(&Self)
                    -> impl Future<Output = Result<Option<VarInt>, StoppedError>> + use<>;
                fn set_priority(&Self, priority: i32) -> Result<(), ClosedStream>;
                fn id(&Self) -> StreamId;
            }
        }

        impl RecvStream for $quic::RecvStream {
            forward! {
                fn read_exact(&mut Self, buffer: &mut [u8])
                    -> impl Future<Output = Result<(), ReadExactError>>;
                fn read_chunk(&mut Self, max_length: usize, ordered: bool)
                    -> impl Future<Output = Result<Option<Chunk>, ReadError>>;
                fn read_chunks(&mut Self, chunks: &mut [Bytes])
                    -> impl Future<Output = Result<Option<usize>, ReadError>>;
                fn stop(&mut Self, code: VarInt) -> Result<(), ClosedStream>;
                fn id(&Self) -> StreamId;
            }
        }
    };
}

implement!(quinn, http3: h3_quinn, spawn: tokio::spawn, client: quinn_client);
implement!(direct, http3: direct::h3, spawn: tokio::task::spawn_local, client: direct_client);

fn quinn_client(socket: Socket) -> anyhow::Result<quinn::Endpoint> {
    let ((socket, config), runtime) = (socket.open()?, Arc::new(TokioRuntime));
    Ok(quinn::Endpoint::new_with_abstract_socket(
        config, None, socket, runtime,
    )?)
}

fn direct_client(socket: Socket) -> anyhow::Result<direct::Endpoint> {
    Ok(direct::Endpoint::new(socket, None)?)
}
