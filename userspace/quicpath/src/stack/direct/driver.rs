//! The loop: the one task that drives an endpoint and all its connections.
//!
//! One turn:
//!
//! 1. Receive a batch, and feed each datagram to its connection.
//! 2. Fire the timers that are due.
//! 3. Step aside while the application's tasks answer, so that an answer and its acknowledgement
//!    share a packet.
//! 4. Let each connection that has something to send build its share, and flush.

use std::{
    future::poll_fn,
    io::{self, IoSliceMut},
    pin::Pin,
    rc::Rc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use bytes::BytesMut;
use quinn::EndpointConfig;
use quinn_proto::ConnectionHandle;
use tokio::{
    task::yield_now,
    time::{Sleep, sleep},
};

use super::{
    agenda::{Agenda, Parked},
    connection_state::{ConnectionState, HeldTrain, Place, Release},
    endpoint_state::{EndpointState, SharedEndpoint},
};
use crate::{
    lane::{Lane, Refusal},
    packet::datagram::{Ecn, MAX_TRAIN_BYTES, RecvMeta, Sink, Transmit},
    stack::{
        buffers::Staging,
        socket::{FrontEndSettings, OnReceive},
    },
};

/// How often a turn lets the runnable tasks run. Accepting a stream and answering it takes two.
const MAX_TASK_ROUNDS: usize = 4;
/// A turn reads no further input after this many datagrams, so that the first is answered soon.
const RECEIVED_PER_TURN: usize = 128;
/// A turn stops sending after about this many datagrams, so that the loop receives again soon.
const SENT_PER_TURN: usize = 256;
/// The connections share those equally, but shorter trains would cost more than they gain. quinn
/// gives a connection as many at a time.
const SMALLEST_SHARE: usize = 20;
/// A turn fires this many timers at most, since a crowd can time out all at once.
const TIMERS_PER_TURN: usize = 256;
/// How long a busy loop may keep the runtime from looking at its sockets and timers.
const LONGEST_RUN: Duration = Duration::from_micros(200);
/// A turn that has heard this much is part of an upload.
const UPLOAD_BYTES: usize = 16 << 10;
/// While an upload keeps coming, one acknowledgement in this time is enough. Each costs the kernel
/// as much as dozens of received datagrams.
const UPLOAD_ACK_INTERVAL: Duration = Duration::from_micros(300);

pub(super) struct Driver {
    endpoint: Rc<SharedEndpoint>,
    lane: Lane,
    intake: Intake,
    outlet: Outlet,
    on_receive: OnReceive,
    busy_poll: Option<Duration>,
    last_heard: Option<Instant>,
    /// When the last turn that sent anything did so, if that was one datagram.
    lone_send: Option<Instant>,
    /// How often this turn has stepped aside.
    task_rounds: usize,
    /// When the runtime last looked for I/O, unless the loop sleeps.
    running_since: Option<Instant>,
    timer: Pin<Box<Sleep>>,
}

/// Why the loop leaves its turns.
enum Break {
    /// The runtime should look for I/O.
    Yield,
    /// Nobody can use the endpoint any more.
    End,
}

impl Driver {
    pub(super) fn new(
        endpoint: Rc<SharedEndpoint>,
        lane: Lane,
        settings: &FrontEndSettings,
        config: &EndpointConfig,
        on_receive: OnReceive,
    ) -> Self {
        Self {
            endpoint,
            outlet: Outlet {
                train: Vec::new(),
                longest_train: lane.pacer.pacing.max_transmit_segments(),
                parked: Parked::default(),
            },
            lane,
            intake: Intake {
                staging: Staging::new(),
                heard: Vec::new(),
                longest_datagram: config.get_max_udp_payload_size() as usize,
                whole_batches: settings.whole_batches,
            },
            on_receive,
            busy_poll: settings.busy_poll,
            last_heard: None,
            lone_send: None,
            task_rounds: 0,
            running_since: None,
            timer: Box::pin(sleep(Duration::ZERO)),
        }
    }

    pub(super) async fn run(mut self) -> io::Result<()> {
        while let Break::Yield = poll_fn(|cx| self.poll_turn(cx)).await? {
            self.running_since = None;
            yield_now().await;
        }
        Ok(())
    }

    fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Break>> {
        self.endpoint.agenda.set_sleeper(None);
        // Only a turn that has heard nothing, and has not stepped aside since, is sure to be woken
        // by the next datagram.
        let is_quiet = self.task_rounds == 0 && !self.receive(cx)?;
        if self.endpoint.agenda.take_stirred() && self.task_rounds < MAX_TASK_ROUNDS {
            self.task_rounds += 1;
            // To the back of the run queue.
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        self.task_rounds = 0;
        if self.can_acknowledge_later() {
            return Poll::Ready(Ok(Break::Yield));
        }
        let (now, deadline) = self.send(cx)?;

        let has_work = !is_quiet
            || self.endpoint.agenda.len() > 0
            || deadline.is_some_and(|deadline| deadline <= now);
        if has_work {
            if self
                .running_since
                .is_some_and(|start| now - start > LONGEST_RUN)
            {
                return Poll::Ready(Ok(Break::Yield));
            }
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        self.rest(cx, now, deadline).map(Ok)
    }

    /// Steps 1 and 2. Returns whether a datagram came.
    fn receive(&mut self, cx: &mut Context<'_>) -> io::Result<bool> {
        let (now, endpoint) = (Instant::now(), &mut *self.endpoint.state());
        self.running_since.get_or_insert(now);
        self.intake.heard.clear();
        let mut sink = Feed {
            intake: &mut self.intake,
            endpoint,
            now,
            datagrams: 0,
        };
        self.lane.receive(cx, now, &mut sink)?;
        let heard = &self.intake.heard;
        if !heard.is_empty() {
            (self.on_receive)(heard);
            self.last_heard = Some(now);
        }
        for _ in 0..TIMERS_PER_TURN {
            let Some(id) = endpoint.alarms.pop_due(now) else {
                break;
            };
            endpoint.visit(id, |shared, state| {
                if state.deadline().is_some_and(|deadline| deadline <= now) {
                    state.proto.handle_timeout(now);
                    shared.schedule(state);
                }
            });
        }
        Ok(!heard.is_empty())
    }

    /// Whether to look for more of an upload first. A turn that finds too little sends at once.
    fn can_acknowledge_later(&self) -> bool {
        let heard = || self.intake.heard.iter().map(|it| it.len).sum::<usize>();
        self.endpoint.agenda.len() == 1
            && heard() >= UPLOAD_BYTES
            && (self.lone_send).is_some_and(|at| at.elapsed() < UPLOAD_ACK_INTERVAL)
    }

    /// Step 4. Returns the time, and when the next turn is due if nothing happens before.
    fn send(&mut self, cx: &mut Context<'_>) -> io::Result<(Instant, Option<Instant>)> {
        let (endpoint, agenda) = (&mut *self.endpoint.state(), &*self.endpoint.agenda);
        let sent = self.outlet.send(&mut self.lane, endpoint, agenda);
        let now = Instant::now();
        if sent > 0 {
            self.lone_send = (sent == 1).then_some(now);
        }
        let flushed = self.lane.flush(cx, now)?;
        if flushed.has_unblocked {
            self.outlet.release(now, endpoint);
        }
        endpoint.end_turn();
        let deadlines = endpoint.alarms.next().into_iter().chain(flushed.retry_at);
        Ok((now, deadlines.min()))
    }

    /// There is nothing to do until `deadline`.
    fn rest(
        &mut self,
        cx: &mut Context<'_>,
        now: Instant,
        deadline: Option<Instant>,
    ) -> Poll<Break> {
        let endpoint = self.endpoint.state();
        if !endpoint.has_handles && endpoint.is_idle() {
            return Poll::Ready(Break::End);
        }
        if let (Some(window), Some(last_heard)) = (self.busy_poll, self.last_heard)
            && now - last_heard < window
        {
            if self.lane.spin() {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            return Poll::Ready(Break::Yield);
        }
        if let Some(deadline) = deadline {
            if self.timer.deadline() != deadline.into() {
                self.timer.as_mut().reset(deadline.into());
            }
            if self.timer.as_mut().poll(cx).is_ready() {
                return Poll::Ready(Break::Yield);
            }
        }
        self.running_since = None;
        self.endpoint.agenda.set_sleeper(Some(cx.waker().clone()));
        Poll::Pending
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.endpoint.state().lose_loop();
    }
}

struct Intake {
    staging: Staging,
    /// What this turn has received.
    heard: Vec<RecvMeta>,
    /// A longer datagram is cut off, as quinn's socket does it.
    longest_datagram: usize,
    /// Whether the datagrams of a batch share an allocation. One byte then keeps all of it.
    whole_batches: bool,
}

/// The way in. It copies each datagram into the allocation that quinn-proto will own, and hands it
/// over at once, while it is in the cache.
struct Feed<'a> {
    intake: &'a mut Intake,
    endpoint: &'a mut EndpointState,
    now: Instant,
    datagrams: usize,
}

impl Sink for Feed<'_> {
    fn room(&self) -> usize {
        RECEIVED_PER_TURN.saturating_sub(self.datagrams)
    }

    fn push(&mut self, meta: RecvMeta, payload: &[u8]) {
        let payload = &payload[..payload.len().min(self.intake.longest_datagram)];
        self.endpoint.receive(self.now, &meta, payload.into());
        self.intake.heard.push(meta);
        self.datagrams += 1;
    }

    fn lend(
        &mut self,
        fill: impl FnOnce(&mut [IoSliceMut<'_>], &mut [RecvMeta]) -> io::Result<usize>,
    ) -> io::Result<()> {
        let intake = &mut *self.intake;
        intake.staging.refill(fill)?;
        for (meta, batch) in intake.staging.take_batches() {
            let stride = meta.stride.max(1);
            if intake.whole_batches {
                let mut rest = BytesMut::from(batch);
                while rest.len() > stride {
                    self.endpoint.receive(self.now, meta, rest.split_to(stride));
                }
                self.endpoint.receive(self.now, meta, rest);
            } else {
                for datagram in batch.chunks(stride) {
                    let datagram = &datagram[..datagram.len().min(intake.longest_datagram)];
                    self.endpoint.receive(self.now, meta, datagram.into());
                }
            }
            intake.heard.push(*meta);
            self.datagrams += meta.datagram_count() as usize;
        }
        Ok(())
    }
}

/// The way out. The connections on the agenda build their trains in turn.
struct Outlet {
    /// Every train is built here, so a connection keeps no buffer.
    train: Vec<u8>,
    longest_train: usize,
    parked: Parked,
}

impl Outlet {
    /// Gives each connection on the agenda one turn at most. Those with more go to its end.
    /// Returns how many datagrams they sent.
    fn send(&mut self, lane: &mut Lane, endpoint: &mut EndpointState, agenda: &Agenda) -> usize {
        let mut now = Instant::now();
        for (transmit, contents) in endpoint.replies.drain(..) {
            // The lane counts a refusal, and the peer asks again.
            let _ = send(lane, now, &transmit, &contents);
        }
        let waiting = agenda.len();
        let share = (SENT_PER_TURN / waiting.max(1)).max(SMALLEST_SHARE);
        let mut total = 0;
        for _ in 0..waiting {
            let Some(id) = agenda.pop() else { break };
            endpoint.visit(id, |shared, state| {
                state.place = Place::Resting;
                let sent = self.take_turn(lane, &mut now, id, state, share);
                if sent >= share && state.held.is_none() {
                    shared.schedule(state);
                }
                total += sent;
            });
            if total >= SENT_PER_TURN {
                break;
            }
        }
        total
    }

    /// Returns how many datagrams the lane took.
    fn take_turn(
        &mut self,
        lane: &mut Lane,
        now: &mut Instant,
        id: ConnectionHandle,
        state: &mut ConnectionState,
        share: usize,
    ) -> usize {
        let mut sent = 0;
        if let Some(held) = &mut state.held {
            if !matches!(held.until, Release::At(time) if time <= *now) {
                return 0;
            }
            match send(lane, *now, &held.transmit, &held.contents) {
                Ok(datagrams) => (sent, state.held) = (datagrams, None),
                Err(refusal) => held.until = self.hold(id, *now, refusal, sent),
            }
        }
        while sent < share && state.held.is_none() {
            // While the lane is full a train may well be refused, and would be kept.
            let most = if lane.is_blocked() {
                1
            } else {
                let fitting = MAX_TRAIN_BYTES / usize::from(state.proto.current_mtu());
                share.min(self.longest_train).min(fitting).max(1)
            };
            self.train.clear();
            let Some(transmit) = state.proto.poll_transmit(*now, most, &mut self.train) else {
                break;
            };
            let contents = &self.train[..transmit.size];
            match send(lane, *now, &transmit, contents) {
                Ok(1) => sent += 1,
                Ok(datagrams) => {
                    sent += datagrams;
                    // A train takes long enough to matter to the pacer and to round-trip times.
                    *now = Instant::now();
                }
                Err(refusal) => {
                    state.held = Some(Box::new(HeldTrain {
                        contents: contents.to_vec(),
                        until: self.hold(id, *now, refusal, sent),
                        transmit,
                    }));
                }
            }
        }
        sent
    }

    /// Says until when a refused train is held.
    fn hold(
        &mut self,
        id: ConnectionHandle,
        now: Instant,
        refusal: Refusal,
        sent: usize,
    ) -> Release {
        match refusal {
            Refusal::OverRate(wait) => Release::At(now + wait),
            Refusal::Full => {
                self.parked.push(id, sent);
                Release::Room
            }
        }
    }

    /// The lane has room again. Those who waited for it go first.
    fn release(&mut self, now: Instant, endpoint: &mut EndpointState) {
        for id in self.parked.drain().rev() {
            endpoint.visit(id, |shared, state| {
                if let Some(held) = state.held.as_mut().filter(|it| it.until == Release::Room) {
                    held.until = Release::At(now);
                    shared.schedule_first(state);
                }
            });
        }
    }
}

/// Returns how many datagrams the train has.
fn send(
    lane: &mut Lane,
    now: Instant,
    transmit: &quinn_proto::Transmit,
    contents: &[u8],
) -> Result<usize, Refusal> {
    let transmit = Transmit {
        destination: transmit.destination,
        source: transmit.src_ip,
        ecn: transmit.ecn.and_then(|ecn| Ecn::from_bits(ecn as u8)),
        contents: &contents[..transmit.size],
        segment_size: transmit.segment_size,
    };
    lane.send(now, &transmit)?;
    Ok(transmit.datagram_count())
}
