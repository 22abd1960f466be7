//! One endpoint and its table of connections, as the loop and the application's handles share them.

use std::{
    cell::{RefCell, RefMut},
    collections::VecDeque,
    ops::Deref,
    panic::{AssertUnwindSafe, catch_unwind},
    rc::Rc,
    sync::Arc,
    time::Instant,
};

use bytes::{Bytes, BytesMut};
use quinn::EndpointStats;
use quinn_proto::{
    ConnectionError, ConnectionHandle, DatagramEvent, EcnCodepoint, EndpointEvent, Incoming,
    Transmit, TransportError, TransportErrorCode, VarInt,
};

use super::{agenda::Agenda, alarms::Alarms, connection_state as connection, waiters::Waiters};
use crate::packet::{
    counters::LaneCounters,
    datagram::{Ecn, RecvMeta},
};

/// Replies wait only until the end of the turn, and few turns receive as many datagrams.
const MAX_REPLIES: usize = 1024;
const NO_LOOP: &str = "the endpoint's socket has failed, or its runtime has ended";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Topic {
    Incoming,
    Idle,
}

pub(super) struct Shared {
    state: RefCell<State>,
    pub(super) waiters: Rc<Waiters<Topic>>,
    pub(super) agenda: Rc<Agenda>,
}

pub(super) struct State {
    pub(super) proto: quinn_proto::Endpoint,
    /// quinn-proto bounds these by the server's `max_incoming`.
    pub(super) incoming: VecDeque<Incoming>,
    /// Datagrams of no connection: Retry, refusals, resets and version negotiation.
    pub(super) replies: VecDeque<(Transmit, Vec<u8>)>,
    pub(super) alarms: Alarms,
    pub(super) stats: EndpointStats,
    /// The code and the reason, once the endpoint is closed.
    pub(super) closed: Option<(VarInt, Bytes)>,
    pub(super) has_handles: bool,
    pub(super) has_loop: bool,
    /// By quinn-proto's handle, which is a small number.
    connections: Vec<Option<Rc<connection::Shared>>>,
    waiters: Rc<Waiters<Topic>>,
    agenda: Rc<Agenda>,
    counters: Arc<LaneCounters>,
}

impl Shared {
    pub(super) fn new(proto: quinn_proto::Endpoint, counters: Arc<LaneCounters>) -> Self {
        let (waiters, agenda) = (Rc::<Waiters<_>>::default(), Rc::<Agenda>::default());
        let state = State {
            proto,
            incoming: VecDeque::new(),
            replies: VecDeque::new(),
            alarms: Alarms::default(),
            stats: EndpointStats::default(),
            closed: None,
            has_handles: true,
            has_loop: true,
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
    pub(super) fn state(&self) -> RefMut<'_, State> {
        self.state.borrow_mut()
    }
}

impl State {
    pub(super) fn is_idle(&self) -> bool {
        self.proto.open_connections() == 0
    }

    pub(super) fn add(
        &mut self,
        id: ConnectionHandle,
        proto: quinn_proto::Connection,
    ) -> connection::Handle {
        let shared = Rc::new(connection::Shared::new(id, proto, self.agenda.clone()));
        if self.connections.len() <= id.0 {
            self.connections.resize(id.0 + 1, None);
        }
        self.connections[id.0] = Some(shared.clone());
        shared.note_change(&mut shared.state());
        if let Some((code, reason)) = &self.closed {
            shared.close(*code, reason.clone());
        }
        if !self.has_loop {
            self.abort(id, NO_LOOP);
        }
        connection::Handle::new(shared)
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
        work: impl FnOnce(&connection::Shared, &mut connection::State),
    ) {
        let Some(Some(shared)) = self.connections.get(id.0) else {
            return;
        };
        let is_drained = catch_unwind(AssertUnwindSafe(|| {
            let state = &mut *shared.state();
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
            // One that is on the agenda sets its alarm after its turn.
            if !state.is_on_agenda
                && let Some(deadline) = state.deadline()
            {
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
            let error = ConnectionError::TransportError(TransportError {
                code: TransportErrorCode::INTERNAL_ERROR,
                frame: None,
                reason: reason.into(),
            });
            shared.end(&mut shared.state(), error);
        }
        self.remove(id);
    }

    fn remove(&mut self, id: ConnectionHandle) {
        let Some(shared) = self.connections[id.0].take() else {
            return;
        };
        // For good, so that its handles add nothing to the agenda.
        shared.state().is_on_agenda = true;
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

/// The application's hold on an endpoint. Without any, the loop ends with the last connection.
#[derive(Clone)]
pub(super) struct Handle(Rc<ReleaseOnDrop>);

struct ReleaseOnDrop(Rc<Shared>);

impl Handle {
    pub(super) fn new(shared: Rc<Shared>) -> Self {
        Self(Rc::new(ReleaseOnDrop(shared)))
    }
}

impl Deref for Handle {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0.0
    }
}

impl Drop for ReleaseOnDrop {
    fn drop(&mut self) {
        self.0.state().has_handles = false;
        self.0.agenda.stir();
    }
}
