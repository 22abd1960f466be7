//! One connection, as the loop and the application's handles share it.

use std::{
    cell::{Cell, RefCell, RefMut},
    ops::Deref,
    rc::Rc,
    task::{Context, Poll},
    time::Instant,
};

use bytes::Bytes;
use quinn_proto::{
    ConnectionError, ConnectionHandle, Dir, Event, StreamEvent, StreamId, Transmit, VarInt,
};

use super::{agenda::Agenda, waiters::Waiters};

/// What a task can wait for. The connection's end wakes them all.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Topic {
    Handshake,
    End,
    NewStream(Dir),
    StreamCredit(Dir),
    Datagram,
    DatagramRoom,
    Readable(StreamId),
    Writable(StreamId),
    Stopped(StreamId),
}

pub(super) struct SharedConnection {
    state: RefCell<ConnectionState>,
    pub(super) waiters: Waiters<Topic>,
    id: ConnectionHandle,
    agenda: Rc<Agenda>,
}

pub(super) struct ConnectionState {
    pub(super) proto: quinn_proto::Connection,
    /// Why it ended.
    pub(super) error: Option<ConnectionError>,
    pub(super) is_established: bool,
    pub(super) place: Place,
    /// Nothing more is built until this has left.
    pub(super) held: Option<Box<HeldTrain>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    Resting,
    OnAgenda,
    /// The endpoint has forgotten it, and its number may be another connection's.
    Removed,
}

/// A train that the lane refused.
pub(super) struct HeldTrain {
    pub(super) transmit: Transmit,
    pub(super) contents: Vec<u8>,
    pub(super) until: Release,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Release {
    /// When the lane has room again.
    Room,
    At(Instant),
}

impl ConnectionState {
    /// Whether a stream that is opened now goes in 0-RTT packets, which the server may reject.
    pub(super) fn is_early(&self) -> bool {
        self.proto.side().is_client() && self.proto.is_handshaking()
    }

    /// The IDs of rejected streams are used again, so their handles must not touch the connection.
    pub(super) fn has_rejected_early_streams(&self) -> bool {
        self.proto.side().is_client() && self.is_established && !self.proto.accepted_0rtt()
    }

    /// The latest time at which the loop must look at it again.
    pub(super) fn deadline(&mut self) -> Option<Instant> {
        let release = self.held.as_ref().and_then(|held| match held.until {
            Release::At(time) => Some(time),
            Release::Room => None,
        });
        self.proto.poll_timeout().into_iter().chain(release).min()
    }
}

impl SharedConnection {
    pub(super) fn new(
        id: ConnectionHandle,
        proto: quinn_proto::Connection,
        agenda: Rc<Agenda>,
    ) -> Self {
        let state = ConnectionState {
            proto,
            error: None,
            is_established: false,
            place: Place::Resting,
            held: None,
        };
        Self {
            state: RefCell::new(state),
            waiters: Waiters::default(),
            id,
            agenda,
        }
    }

    /// Never kept across an `await`.
    pub(super) fn state(&self) -> RefMut<'_, ConnectionState> {
        self.state.borrow_mut()
    }

    /// Gives the connection a turn at sending.
    pub(super) fn schedule(&self, state: &mut ConnectionState) {
        if state.place == Place::Resting {
            state.place = Place::OnAgenda;
            self.agenda.push_back(self.id);
        }
    }

    /// As [`Self::schedule`], ahead of the others.
    pub(super) fn schedule_first(&self, state: &mut ConnectionState) {
        if state.place == Place::Resting {
            state.place = Place::OnAgenda;
            self.agenda.push_front(self.id);
        }
    }

    /// A handle calls this after anything that may need a packet.
    pub(super) fn note_change(&self, state: &mut ConnectionState) {
        self.schedule(state);
        self.agenda.stir();
    }

    pub(super) fn close(&self, code: VarInt, reason: Bytes) {
        let state = &mut *self.state();
        if state.error.is_none() {
            state.proto.close(Instant::now(), code, reason);
            // The peer has no use for it any more, and the close must not wait behind it.
            state.held = None;
            self.end(state, ConnectionError::LocallyClosed);
            self.note_change(state);
        }
    }

    pub(super) fn end(&self, state: &mut ConnectionState, reason: ConnectionError) {
        state.error.get_or_insert(reason);
        if self.waiters.wake_all() {
            self.agenda.stir();
        }
    }

    /// Wakes the tasks that wait for what has happened.
    pub(super) fn announce(&self, state: &mut ConnectionState) {
        let mut has_woken = false;
        while let Some(event) = state.proto.poll() {
            let wake = |topic| self.waiters.wake(topic);
            has_woken |= match event {
                Event::Stream(StreamEvent::Opened { dir }) => wake(Topic::NewStream(dir)),
                Event::Stream(StreamEvent::Available { dir }) => wake(Topic::StreamCredit(dir)),
                Event::Stream(StreamEvent::Readable { id }) => wake(Topic::Readable(id)),
                Event::Stream(StreamEvent::Writable { id }) => wake(Topic::Writable(id)),
                Event::Stream(StreamEvent::Finished { id }) => wake(Topic::Stopped(id)),
                Event::Stream(StreamEvent::Stopped { id, .. }) => {
                    wake(Topic::Stopped(id)) | wake(Topic::Writable(id))
                }
                Event::DatagramReceived => wake(Topic::Datagram),
                Event::DatagramsUnblocked => wake(Topic::DatagramRoom),
                Event::HandshakeDataReady => wake(Topic::Handshake),
                Event::Connected => {
                    state.is_established = true;
                    // Early streams may have been rejected, and the peer's limits are new.
                    self.waiters.wake_all()
                }
                Event::ConnectionLost { reason } => {
                    self.end(state, reason);
                    false
                }
            };
        }
        if has_woken {
            self.agenda.stir();
        }
    }
}

/// The application's hold on a connection. Dropping the last one closes the connection.
#[derive(Clone)]
pub(super) struct ConnectionRef(Rc<CloseOnDrop>);

struct CloseOnDrop(Rc<SharedConnection>);

impl ConnectionRef {
    pub(super) fn new(shared: Rc<SharedConnection>) -> Self {
        Self(Rc::new(CloseOnDrop(shared)))
    }

    /// A reference that does not keep the connection open.
    pub(super) fn shared(&self) -> Rc<SharedConnection> {
        self.0.0.clone()
    }
}

impl Deref for ConnectionRef {
    type Target = SharedConnection;

    fn deref(&self) -> &SharedConnection {
        &self.0.0
    }
}

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.close(0u32.into(), Bytes::new());
    }
}

/// What both halves of a stream have.
pub(super) struct StreamRef {
    pub(super) connection: ConnectionRef,
    pub(super) id: StreamId,
    /// Whether the stream began before the handshake had ended.
    pub(super) is_0rtt: bool,
    /// Whether it may have left a waker behind.
    has_waited: Cell<bool>,
}

impl StreamRef {
    pub(super) fn new(connection: ConnectionRef, id: StreamId, is_0rtt: bool) -> Self {
        Self {
            connection,
            id,
            is_0rtt,
            has_waited: Cell::new(false),
        }
    }

    pub(super) fn is_rejected(&self, state: &ConnectionState) -> bool {
        self.is_0rtt && state.has_rejected_early_streams()
    }

    pub(super) fn wait<T>(&self, topic: fn(StreamId) -> Topic, cx: &Context<'_>) -> Poll<T> {
        self.has_waited.set(true);
        (self.connection.waiters).register_sole(topic(self.id), cx.waker());
        Poll::Pending
    }

    /// For a half that is dropped. Returns whether its stream is still to be ended.
    pub(super) fn leave(&self, topic: fn(StreamId) -> Topic, state: &ConnectionState) -> bool {
        let is_live = !self.is_rejected(state) && state.error.is_none();
        if is_live && self.has_waited.get() {
            self.connection.waiters.forget_sole(topic(self.id));
        }
        is_live
    }
}
