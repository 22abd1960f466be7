//! One endpoint and its table of connections, as the loop and the application's handles share them.

use std::{
    cell::{RefCell, RefMut},
    collections::VecDeque,
    ops::Deref,
    panic::{AssertUnwindSafe, catch_unwind},
    rc::Rc,
    sync::Arc,
    task::Poll,
    time::Instant,
};

use bytes::{Bytes, BytesMut};
use quinn::EndpointStats;
use quinn_proto::{
    ConnectionError, ConnectionHandle, DatagramEvent, EcnCodepoint, EndpointEvent, Incoming,
    Transmit, TransportError, TransportErrorCode, VarInt,
};

use super::{
    agenda::{Agenda, Alarms},
    connection_state::{ConnectionRef, ConnectionState, Place, SharedConnection},
    waiters::Waiters,
};
use crate::packet::{
    counters::LaneCounters,
    datagram::{Ecn, RecvMeta},
};

/// How many replies may wait for the end of a turn. Past that, a peer has to ask again.
const MAX_REPLIES: usize = 1024;
/// Each takes as long as a hundred datagrams, so a burst of them would hold up every connection.
/// With this limit, 144 clients at once take 0.59× the median time, at 1.21× the rate.
const HANDSHAKES_PER_TURN: usize = 4;
const NO_LOOP: &str = "the endpoint's socket has failed, or its runtime has ended";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Topic {
    Incoming,
    Idle,
}

pub(super) struct SharedEndpoint {
    state: RefCell<EndpointState>,
    pub(super) waiters: Rc<Waiters<Topic>>,
    pub(super) agenda: Rc<Agenda>,
}

pub(super) struct EndpointState {
    pub(super) proto: quinn_proto::Endpoint,
    /// quinn-proto bounds these by the server's `max_incoming`.
    incoming: VecDeque<Incoming>,
    pub(super) handshakes_in_turn: usize,
    /// Datagrams of no connection: Retry, refusals, resets and version negotiation.
    pub(super) replies: VecDeque<(Transmit, Vec<u8>)>,
    pub(super) alarms: Alarms,
    pub(super) stats: EndpointStats,
    /// The code and the reason, once the endpoint is closed.
    pub(super) closed: Option<(VarInt, Bytes)>,
    pub(super) has_handles: bool,
    pub(super) has_loop: bool,
    /// quinn-proto's own count keeps a connection whose first packet caused a panic.
    pub(super) open_connections: usize,
    /// By quinn-proto's handle, which is a small number.
    connections: Vec<Option<Rc<SharedConnection>>>,
    waiters: Rc<Waiters<Topic>>,
    agenda: Rc<Agenda>,
    counters: Arc<LaneCounters>,
}

impl SharedEndpoint {
    pub(super) fn new(proto: quinn_proto::Endpoint, counters: Arc<LaneCounters>) -> Self {
        let (waiters, agenda) = (Rc::<Waiters<_>>::default(), Rc::<Agenda>::default());
        let state = EndpointState {
            proto,
            incoming: VecDeque::new(),
            handshakes_in_turn: 0,
            replies: VecDeque::new(),
            alarms: Alarms::default(),
            stats: EndpointStats::default(),
            closed: None,
            has_handles: true,
            has_loop: true,
            open_connections: 0,
            connections: Vec::new(),
            waiters: waiters.clone(),
            agenda: agenda.clone(),
            counters,
        };
        Self {
            state: RefCell::new(state),
            waiters,
            agenda,
        }
    }

    /// Never kept across an `await`.
    pub(super) fn state(&self) -> RefMut<'_, EndpointState> {
        self.state.borrow_mut()
    }
}

impl EndpointState {
    pub(super) fn is_idle(&self) -> bool {
        self.open_connections == 0
    }

    /// `Ready(None)` once no client can come any more.
    pub(super) fn next_incoming(&mut self) -> Poll<Option<Incoming>> {
        if self.incoming.is_empty() && (self.closed.is_some() || !self.has_loop) {
            Poll::Ready(None)
        } else if self.incoming.is_empty() || self.handshakes_in_turn >= HANDSHAKES_PER_TURN {
            Poll::Pending
        } else {
            Poll::Ready(self.incoming.pop_front())
        }
    }

    pub(super) fn end_turn(&mut self) {
        if std::mem::take(&mut self.handshakes_in_turn) >= HANDSHAKES_PER_TURN {
            self.wake(Topic::Incoming);
        }
    }

    pub(super) fn add(
        &mut self,
        id: ConnectionHandle,
        proto: quinn_proto::Connection,
    ) -> ConnectionRef {
        let shared = Rc::new(SharedConnection::new(id, proto, self.agenda.clone()));
        if self.connections.len() <= id.0 {
            self.connections.resize(id.0 + 1, None);
        }
        self.connections[id.0] = Some(shared.clone());
        self.open_connections += 1;
        shared.note_change(&mut shared.state());
        if let Some((code, reason)) = &self.closed {
            shared.close(*code, reason.clone());
        }
        if !self.has_loop {
            self.abort(id, NO_LOOP);
        }
        ConnectionRef::new(shared)
    }

    pub(super) fn reply(&mut self, transmit: Transmit, contents: Vec<u8>) {
        if self.replies.len() < MAX_REPLIES {
            self.replies.push_back((transmit, contents));
            self.agenda.stir();
        } else {
            self.counters.tx_blocked.add(1);
        }
    }

    pub(super) fn refuse(&mut self, incoming: Incoming) {
        let mut contents = Vec::new();
        let transmit = self.proto.refuse(incoming, &mut contents);
        self.reply(transmit, contents);
    }

    pub(super) fn receive(&mut self, now: Instant, meta: &RecvMeta, datagram: BytesMut) {
        let (ecn, mut reply) = (EcnCodepoint::from_bits(Ecn::bits(meta.ecn)), Vec::new());
        match (self.proto).handle(
            now,
            meta.source,
            meta.destination,
            ecn,
            datagram,
            &mut reply,
        ) {
            Some(DatagramEvent::ConnectionEvent(id, event)) => self.visit(id, |shared, state| {
                state.proto.handle_event(event);
                shared.schedule(state);
            }),
            Some(DatagramEvent::NewConnection(incoming)) if self.closed.is_some() => {
                self.refuse(incoming);
            }
            Some(DatagramEvent::NewConnection(incoming)) => {
                self.incoming.push_back(incoming);
                self.wake(Topic::Incoming);
            }
            Some(DatagramEvent::Response(transmit)) => self.reply(transmit, reply),
            None => {}
        }
    }

    /// Lets `work` drive a connection, and passes on what that has caused.
    ///
    /// A panic, as in a TLS callback or a congestion controller, ends only that connection.
    pub(super) fn visit(
        &mut self,
        id: ConnectionHandle,
        work: impl FnOnce(&SharedConnection, &mut ConnectionState),
    ) {
        let Some(Some(shared)) = self.connections.get(id.0) else {
            return;
        };
        let is_drained = catch_unwind(AssertUnwindSafe(|| {
            let state = &mut *shared.state();
            let was_on_agenda = state.place == Place::OnAgenda;
            work(shared, state);
            while let Some(event) = state.proto.poll_endpoint_events() {
                // Once quinn-proto knows of that, the handle may go to another connection.
                if !event.is_drained()
                    && let Some(answer) = self.proto.handle_event(id, event)
                {
                    state.proto.handle_event(answer);
                    shared.schedule(state);
                }
            }
            shared.announce(state);
            // One that has only just come on the agenda sets its alarm after its turn.
            let is_new_on_agenda = !was_on_agenda && state.place == Place::OnAgenda;
            if !is_new_on_agenda && let Some(deadline) = state.deadline() {
                self.alarms.ring_by(id, deadline);
            }
            state.proto.is_drained()
        }));
        match is_drained {
            Ok(false) => {}
            Ok(true) => self.remove(id),
            Err(_) => self.abort(id, "driving the connection panicked"),
        }
    }

    /// Ends a connection without a word to its peer.
    fn abort(&mut self, id: ConnectionHandle, reason: &str) {
        if let Some(shared) = &self.connections[id.0] {
            shared.end(&mut shared.state(), internal_error(reason));
        }
        self.remove(id);
    }

    fn remove(&mut self, id: ConnectionHandle) {
        let Some(shared) = self.connections[id.0].take() else {
            return;
        };
        shared.state().place = Place::Removed;
        self.open_connections -= 1;
        self.alarms.cancel(id);
        self.proto.handle_event(id, EndpointEvent::drained());
        if self.is_idle() {
            self.wake(Topic::Idle);
        }
    }

    pub(super) fn close(&mut self, code: VarInt, reason: Bytes) {
        for shared in self.connections.iter().flatten() {
            shared.close(code, reason.clone());
        }
        self.closed = Some((code, reason));
        self.wake(Topic::Incoming);
    }

    /// The loop has ended, so nothing is sent or received any more.
    pub(super) fn lose_loop(&mut self) {
        self.has_loop = false;
        for id in 0..self.connections.len() {
            self.abort(ConnectionHandle(id), NO_LOOP);
        }
        for incoming in self.incoming.drain(..) {
            self.proto.ignore(incoming);
        }
        self.waiters.wake_all();
    }

    fn wake(&self, topic: Topic) {
        if self.waiters.wake(topic) {
            self.agenda.stir();
        }
    }
}

pub(super) fn internal_error(reason: &str) -> ConnectionError {
    ConnectionError::TransportError(TransportError {
        code: TransportErrorCode::INTERNAL_ERROR,
        frame: None,
        reason: reason.into(),
    })
}

/// The application's hold on an endpoint. Without any, the loop ends with the last connection.
#[derive(Clone)]
pub(super) struct EndpointRef(Rc<ReleaseOnDrop>);

struct ReleaseOnDrop(Rc<SharedEndpoint>);

impl EndpointRef {
    pub(super) fn new(shared: Rc<SharedEndpoint>) -> Self {
        Self(Rc::new(ReleaseOnDrop(shared)))
    }
}

impl Deref for EndpointRef {
    type Target = SharedEndpoint;

    fn deref(&self) -> &SharedEndpoint {
        &self.0.0
    }
}

impl Drop for ReleaseOnDrop {
    fn drop(&mut self) {
        self.0.state().has_handles = false;
        self.0.agenda.stir();
    }
}
