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
    io,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use quinn::EndpointConfig;
use tokio::{
    task::yield_now,
    time::{Sleep, sleep},
};

use super::{endpoint_state::SharedEndpoint, intake::Intake, outlet::Outlet};
use crate::{
    lane::seam::Lane,
    stack::{
        socket::{OnReceive, OpenLane},
        spin::spin,
    },
};

/// How often a turn lets the runnable tasks run. Accepting a stream and answering it takes two.
const MAX_TASK_ROUNDS: usize = 4;
/// A turn fires this many timers at most, since a crowd can time out all at once.
const TIMERS_PER_TURN: usize = 256;
/// How long a busy loop may keep the runtime from looking at its sockets and timers.
const LONGEST_RUN: Duration = Duration::from_micros(200);

pub(super) struct Driver {
    endpoint: Rc<SharedEndpoint>,
    lane: Lane,
    intake: Intake,
    outlet: Outlet,
    on_receive: OnReceive,
    busy_poll: Option<Duration>,
    last_heard: Option<Instant>,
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
        open: OpenLane,
        config: &EndpointConfig,
        on_receive: OnReceive,
    ) -> Self {
        let longest_datagram = config.get_max_udp_payload_size() as usize;
        Self {
            endpoint,
            lane: open.lane,
            intake: Intake::new(longest_datagram, open.whole_batches),
            outlet: Outlet::new(open.max_transmit_segments),
            on_receive,
            busy_poll: open.busy_poll,
            last_heard: None,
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
        let heard = self.intake.receive(cx, now, &mut self.lane, endpoint)?;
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

    /// Step 4. Returns the time, and when the next turn is due if nothing happens before.
    fn send(&mut self, cx: &mut Context<'_>) -> io::Result<(Instant, Option<Instant>)> {
        let (endpoint, agenda) = (&mut *self.endpoint.state(), &*self.endpoint.agenda);
        self.outlet.send(&mut self.lane, endpoint, agenda);
        let now = Instant::now();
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
            if spin(&mut self.lane) {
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
