//! A connection, as the application sees it.

use std::{
    any::Any,
    fmt,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use bytes::Bytes;
use quinn::{
    ConnectionError, ConnectionStats, Dir, SendDatagramError, Side, StreamId, VarInt,
    congestion::Controller, crypto::ExportKeyingMaterialError,
};

use super::{
    connection_state::{ConnectionRef, Topic},
    recv_stream::RecvStream,
    send_stream::SendStream,
};

/// A QUIC connection, as [`quinn::Connection`] is.
///
/// Clones are handles of the same connection. It is closed with code 0 when they and its streams
/// are all dropped. Any of its futures can be dropped unfinished without losing anything.
#[derive(Clone)]
pub struct Connection(ConnectionRef);

/// A stream's ID, and whether the stream began before the handshake had ended.
type NewStream = (StreamId, bool);

impl Connection {
    pub(super) fn new(handle: ConnectionRef) -> Self {
        Self(handle)
    }

    /// Opens a stream to the peer, once its limit allows. The peer learns of it with the first byte.
    pub async fn open_uni(&self) -> Result<SendStream, ConnectionError> {
        let (id, is_0rtt) = self.open(Dir::Uni).await?;
        Ok(SendStream::new(self.0.clone(), id, is_0rtt))
    }

    /// As [`Self::open_uni`], for a stream in both directions.
    pub async fn open_bi(&self) -> Result<(SendStream, RecvStream), ConnectionError> {
        Ok(self.halves(self.open(Dir::Bi).await?))
    }

    /// The next stream from the peer.
    pub async fn accept_uni(&self) -> Result<RecvStream, ConnectionError> {
        let (id, is_0rtt) = self.accept(Dir::Uni).await?;
        Ok(RecvStream::new(self.0.clone(), id, is_0rtt))
    }

    /// The next stream in both directions that the peer has opened.
    pub async fn accept_bi(&self) -> Result<(SendStream, RecvStream), ConnectionError> {
        Ok(self.halves(self.accept(Dir::Bi).await?))
    }

    fn open(&self, dir: Dir) -> impl Future<Output = Result<NewStream, ConnectionError>> {
        self.0.waiters.until(Topic::StreamCredit(dir), move || {
            let state = &mut *self.0.state();
            if let Some(error) = &state.error {
                return Some(Err(error.clone()));
            }
            Some(Ok((state.proto.streams().open(dir)?, state.is_early())))
        })
    }

    /// Streams that came before the connection ended are still given out.
    fn accept(&self, dir: Dir) -> impl Future<Output = Result<NewStream, ConnectionError>> {
        self.0.waiters.until(Topic::NewStream(dir), move || {
            let state = &mut *self.0.state();
            let Some(id) = state.proto.streams().accept(dir) else {
                return state.error.clone().map(Err);
            };
            self.0.note_change(state);
            Some(Ok((id, state.proto.is_handshaking())))
        })
    }

    fn halves(&self, (id, is_0rtt): NewStream) -> (SendStream, RecvStream) {
        (
            SendStream::new(self.0.clone(), id, is_0rtt),
            RecvStream::new(self.0.clone(), id, is_0rtt),
        )
    }

    /// The next DATAGRAM frame from the peer.
    pub async fn read_datagram(&self) -> Result<Bytes, ConnectionError> {
        let next = || {
            let mut state = self.0.state();
            let datagram = state.proto.datagrams().recv();
            datagram.map(Ok).or_else(|| state.error.clone().map(Err))
        };
        self.0.waiters.until(Topic::Datagram, next).await
    }

    /// Queues a DATAGRAM frame. If the send buffer is full, the oldest in it are dropped.
    pub fn send_datagram(&self, data: Bytes) -> Result<(), SendDatagramError> {
        self.queue_datagram(data, WhenFull::DropOldest).map(drop)
    }

    /// Queues a DATAGRAM frame, once the send buffer has room for it.
    pub async fn send_datagram_wait(&self, mut data: Bytes) -> Result<(), SendDatagramError> {
        let attempt = || match self.queue_datagram(std::mem::take(&mut data), WhenFull::HandBack) {
            Ok(Some(handed_back)) => {
                data = handed_back;
                None
            }
            outcome => Some(outcome.map(drop)),
        };
        self.0.waiters.until(Topic::DatagramRoom, attempt).await
    }

    /// Returns the datagram if it was not queued.
    fn queue_datagram(
        &self,
        data: Bytes,
        when_full: WhenFull,
    ) -> Result<Option<Bytes>, SendDatagramError> {
        use quinn_proto::SendDatagramError as Refusal;
        let state = &mut *self.0.state();
        if let Some(error) = &state.error {
            return Err(error.clone().into());
        }
        match state
            .proto
            .datagrams()
            .send(data, when_full == WhenFull::DropOldest)
        {
            Ok(()) => {
                self.0.note_change(state);
                Ok(None)
            }
            Err(Refusal::Blocked(data)) => Ok(Some(data)),
            Err(Refusal::TooLarge) => Err(SendDatagramError::TooLarge),
            Err(Refusal::Disabled) => Err(SendDatagramError::Disabled),
            Err(Refusal::UnsupportedByPeer) => Err(SendDatagramError::UnsupportedByPeer),
        }
    }

    /// The longest DATAGRAM frame that fits the path now, or `None` if the peer takes none.
    pub fn max_datagram_size(&self) -> Option<usize> {
        self.0.state().proto.datagrams().max_size()
    }

    /// How many bytes of DATAGRAM frames can be queued before older ones are dropped.
    pub fn datagram_send_buffer_space(&self) -> usize {
        self.0.state().proto.datagrams().send_buffer_space()
    }

    /// Closes the connection now. What the peer has not received by then is lost.
    pub fn close(&self, code: VarInt, reason: &[u8]) {
        self.0.close(code, Bytes::copy_from_slice(reason));
    }

    /// Resolves when the connection has ended, with the reason.
    pub async fn closed(&self) -> ConnectionError {
        self.0
            .waiters
            .until(Topic::End, || self.close_reason())
            .await
    }

    /// Why the connection has ended, if it has.
    pub fn close_reason(&self) -> Option<ConnectionError> {
        self.0.state().error.clone()
    }

    /// Whether this is the client's end or the server's.
    pub fn side(&self) -> Side {
        self.0.state().proto.side()
    }

    /// The peer's address, which changes when a client migrates.
    pub fn remote_address(&self) -> SocketAddr {
        self.0.state().proto.remote_address()
    }

    /// The address that the peer sent to, on a server.
    pub fn local_ip(&self) -> Option<IpAddr> {
        self.0.state().proto.local_ip()
    }

    /// The smoothed round-trip time.
    pub fn rtt(&self) -> Duration {
        self.0.state().proto.rtt()
    }

    /// The shortest round trip so far.
    pub fn min_rtt(&self) -> Duration {
        self.0.state().proto.min_rtt()
    }

    /// Counts of its packets and frames, and the state of its path.
    pub fn stats(&self) -> ConnectionStats {
        self.0.state().proto.stats()
    }

    /// A copy of its congestion controller.
    pub fn congestion_state(&self) -> Box<dyn Controller> {
        self.0.state().proto.congestion_state().clone_box()
    }

    /// What the handshake settled. With rustls it is a `quinn::crypto::rustls::HandshakeData`.
    pub fn handshake_data(&self) -> Option<Box<dyn Any>> {
        self.0.state().proto.crypto_session().handshake_data()
    }

    /// Who the peer is. With rustls it is a `Vec` of certificates.
    pub fn peer_identity(&self) -> Option<Box<dyn Any>> {
        self.0.state().proto.crypto_session().peer_identity()
    }

    /// Fills `output` with a secret that both ends derive alike (RFC 8446 §7.5).
    pub fn export_keying_material(
        &self,
        output: &mut [u8],
        label: &[u8],
        context: &[u8],
    ) -> Result<(), ExportKeyingMaterialError> {
        (self.0.state().proto.crypto_session()).export_keying_material(output, label, context)
    }

    /// A number that no other connection has while this one exists.
    pub fn stable_id(&self) -> usize {
        std::ptr::from_ref(&*self.0).addr()
    }

    /// Changes the packet keys now, as happens by itself from time to time.
    pub fn force_key_update(&self) {
        self.change(quinn_proto::Connection::force_key_update);
    }

    /// How many streams in both directions the peer may have open.
    pub fn set_max_concurrent_bi_streams(&self, count: VarInt) {
        self.change(|proto| proto.set_max_concurrent_streams(Dir::Bi, count));
    }

    /// How many one-way streams the peer may have open.
    pub fn set_max_concurrent_uni_streams(&self, count: VarInt) {
        self.change(|proto| proto.set_max_concurrent_streams(Dir::Uni, count));
    }

    /// How many bytes all streams together may have written and not yet had acknowledged.
    pub fn set_send_window(&self, bytes: u64) {
        self.change(|proto| proto.set_send_window(bytes));
    }

    /// How many bytes the peer may send on all streams together before they are read.
    pub fn set_receive_window(&self, bytes: VarInt) {
        self.change(|proto| proto.set_receive_window(bytes));
    }

    fn change(&self, change: impl FnOnce(&mut quinn_proto::Connection)) {
        let state = &mut *self.0.state();
        change(&mut state.proto);
        self.0.note_change(state);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum WhenFull {
    DropOldest,
    HandBack,
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("remote_address", &self.remote_address())
            .finish_non_exhaustive()
    }
}
