//! A lane for the stacks that have a task for each connection: quinn and noq.
//!
//! They share their socket between an endpoint's task and every connection's, on any thread, and
//! never say when to flush. So the lane is behind a mutex here, and a task of ours does the flushing.

use std::{
    fmt,
    future::poll_fn,
    io::{self, IoSliceMut},
    mem,
    net::SocketAddr,
    pin::{Pin, pin},
    sync::{
        Arc, Mutex, OnceLock, TryLockError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker, ready},
    thread::{self, ThreadId},
    time::{Duration, Instant},
};

use tokio::{
    runtime::{Handle, RuntimeFlavor},
    sync::watch,
    task::{JoinHandle, yield_now},
    time::{Sleep, sleep},
};

use super::{
    buffers::ReceiveBuffers,
    gather::{Gather, Turn},
    likeness::Likeness,
    parked::{Parked, Registration},
    side_queue::{OwnedTransmit, SideQueue},
    socket::{FrontEndSettings, OnReceive, Owner, current_runtime, open_lane},
};
use crate::{
    error::Error,
    io::udp::shortcut::Shortcut,
    lane::{
        Lane, Refusal,
        parts::{LaneParts, Progress, Stage},
    },
    packet::{
        counters::LaneCounters,
        datagram::{MAX_SEGMENTS, RecvMeta, Transmit},
    },
    sync::lock,
};

/// quinn and noq hand over this many datagrams at most. A shorter train has none behind it to merge
/// with, so a kernel socket gains nothing if it waits. On several threads, the lock and the flush task
/// would leave small packets 0.92 of a socket's rate.
const FULL_TRAIN: usize = 10;

/// The lane closes when this is dropped, or else when its runtime ends.
pub(super) struct SharedLane {
    pub(super) local_addr: SocketAddr,
    pub(super) max_transmit_segments: usize,
    pub(super) max_receive_segments: usize,
    pub(super) may_fragment: bool,
    pub(super) home: Arc<Home>,
    core: Arc<Core>,
    /// Only a worker's own thread may close its lane, because its io_uring belongs to that thread.
    worker_thread: Option<ThreadId>,
}

/// What the stack's handle and our own tasks share.
struct Core {
    /// `None` once the lane is closed.
    state: Mutex<Option<State>>,
    side_queue: SideQueue,
    /// Only on a multi-thread runtime.
    shortcut: Option<Shortcut>,
    flush_task: OnceLock<Waker>,
    is_abandoned: AtomicBool,
    /// The first error of receiving or flushing. Both report it, so that whoever watches one learns of it.
    failure: OnceLock<Arc<io::Error>>,
    counters: Arc<LaneCounters>,
}

struct State {
    lane: Lane,
    buffers: ReceiveBuffers,
    on_receive: OnReceive,
    /// Tells the task that polls busily, if there is one.
    traffic: Option<watch::Sender<()>>,
    gather: Gather,
    /// Only on a multi-thread runtime.
    likeness: Option<Likeness>,
    parked: Parked,
    /// Trains from the side queue that the lane had no room for. Their senders think them sent.
    refused: Vec<OwnedTransmit>,
}

impl SharedLane {
    /// Also returns the flush task, which ends before the lane only if something is badly wrong.
    pub(super) fn open(
        parts: LaneParts,
        settings: &FrontEndSettings,
        owner: Owner,
    ) -> Result<(Arc<Self>, JoinHandle<io::Result<()>>), Error> {
        let (runtime, busy_poll) = (current_runtime()?, settings.busy_poll);
        let buffers = ReceiveBuffers::new(settings.whole_batches);
        let lane = open_lane(parts, owner.is_worker())?;
        let (traffic, heard) = busy_poll.map(|_| watch::channel(())).unzip();
        let has_threads = runtime.runtime_flavor() != RuntimeFlavor::CurrentThread;
        let shortcut = lane.shortcut().filter(|_| has_threads);
        let likeness = has_threads.then(|| Likeness::new(shortcut.is_some()));
        let shared = Self {
            local_addr: lane.local_addr,
            max_transmit_segments: lane.pacer.pacing.max_transmit_segments(),
            max_receive_segments: buffers.max_segments(),
            may_fragment: lane.may_fragment,
            home: Arc::new(Home {
                runtime: runtime.clone(),
                progress: lane.progress.clone(),
            }),
            worker_thread: owner.is_worker().then(|| thread::current().id()),
            core: Arc::new(Core {
                // A peer that is over its rate must be refused at once, so that its sender waits.
                side_queue: SideQueue::new(lane.pacer.pacing.max_rate.is_none()),
                shortcut,
                flush_task: OnceLock::new(),
                is_abandoned: false.into(),
                failure: OnceLock::new(),
                counters: lane.counters.clone(),
                state: Mutex::new(Some(State {
                    lane,
                    buffers,
                    on_receive: owner.on_receive(),
                    traffic,
                    gather: Gather::new(has_threads),
                    likeness,
                    parked: Parked::default(),
                    refused: Vec::new(),
                })),
            }),
        };
        if let (Owner::Caller, Some(state)) = (owner, &*lock(&shared.core.state)) {
            let core = Arc::downgrade(&shared.core);
            (state.lane).on_recall(move || core.upgrade().iter().for_each(|it| it.let_rings_go()));
        }
        if let Some((heard, window)) = heard.zip(busy_poll) {
            runtime.spawn(keep_polling(shared.core.clone(), heard, window));
        }
        let task = runtime.spawn(keep_flushing(CloseOnDrop(shared.core.clone())));
        Ok((Arc::new(shared), task))
    }

    /// Fills some of the buffers, and has `describe` write each one's entry in `metas`.
    pub(super) fn poll_receive<M>(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [M],
        describe: impl Fn(&RecvMeta) -> M,
    ) -> Poll<io::Result<usize>> {
        let mut state = lock(&self.core.state);
        let state = state.as_mut().ok_or_else(|| self.core.ending())?;
        let slots = buffers.len().min(metas.len());
        let mut sink = state.buffers.sink(&mut buffers[..slots]);
        let now = Instant::now();
        (state.lane.receive(cx, now, &mut sink)).map_err(|it| self.core.fail(it))?;
        if let Some(likeness) = &mut state.likeness {
            sink.contents()
                .for_each(|(meta, batch)| likeness.hear(meta, batch));
            state.gather.is_off = likeness.is_wanted();
            state.lane.watch_sends(likeness.is_wanted());
        }
        let received = sink.filled();
        let has_more = received.len() == slots || state.lane.has_more();
        if state.gather.hear(now, received, has_more) {
            self.core.wake_flush_task();
        }
        if received.is_empty() {
            return Poll::Pending;
        }
        for (theirs, ours) in metas.iter_mut().zip(received) {
            *theirs = describe(ours);
        }
        (state.on_receive)(received);
        if let Some(traffic) = &state.traffic {
            traffic.send_replace(());
        }
        Poll::Ready(Ok(received.len()))
    }

    /// Queues all of the datagrams, or none. After a refusal, use a [`Wait`].
    ///
    /// An error would end the connection's task without waking those who wait for it. So what the
    /// kernel refuses is only counted, and so is what comes too late: receiving reports the end.
    pub(super) fn send(&self, train: &Transmit<'_>) -> io::Result<Result<(), Refusal>> {
        if train.datagram_count() > MAX_SEGMENTS {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let core = &*self.core;
        if let Some(shortcut) = &core.shortcut
            && train.datagram_count() < FULL_TRAIN
            && core.side_queue.is_all_sent()
            && shortcut.send(train)
        {
            return Ok(Ok(()));
        }
        let mut state = match core.state.try_lock() {
            Ok(state) => state,
            Err(TryLockError::WouldBlock) if core.side_queue.push(train) => {
                core.wake_flush_task();
                return Ok(Ok(()));
            }
            Err(TryLockError::WouldBlock) => lock(&core.state),
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
        };
        let Some(state) = state.as_mut() else {
            (core.counters.drop_tx_refused).add(train.datagram_count() as u64);
            return Ok(Ok(()));
        };
        // It may have earlier trains of this sender.
        core.empty_side_queue(state);
        let (sent, wakes) = core.send_in_order(state, train);
        if wakes && !core.flush_in_passing(state) {
            core.wake_flush_task();
        }
        Ok(sent)
    }
}

impl Drop for SharedLane {
    fn drop(&mut self) {
        if (self.worker_thread).is_none_or(|worker| worker == thread::current().id()) {
            self.core.close();
        }
        self.core.is_abandoned.store(true, Relaxed);
        // The lock orders this after a first turn of the task that has missed the flag.
        drop(lock(&self.core.state));
        self.core.wake_flush_task();
    }
}

impl fmt::Debug for SharedLane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "quicpath socket on {}", self.local_addr)
    }
}

impl Core {
    /// Also returns whether to wake the flush task.
    fn send_in_order(
        &self,
        state: &mut State,
        train: &Transmit<'_>,
    ) -> (Result<(), Refusal>, bool) {
        let is_earlier = |it: &OwnedTransmit| it.transmit().destination == train.destination;
        if state.refused.iter().any(is_earlier) {
            return (Err(Refusal::Full), false);
        }
        let now = Instant::now();
        self.side_queue.set_lane_empty(false);
        let sent = state.lane.send(now, train);
        if let (Some(likeness), datagrams @ FULL_TRAIN..) =
            (&mut state.likeness, train.datagram_count())
        {
            likeness.lower(datagrams);
        }
        if sent.is_ok() && state.gather.is_urgent(train) {
            state.lane.send_now(now);
        }
        // A full lane needs a flush too, because only that releases the connection.
        let wakes = matches!(sent, Ok(()) | Err(Refusal::Full)) && state.gather.add(train);
        (sent, wakes)
    }

    /// Takes the flush task's turn if that is cheaper. Returns whether nothing is left for the task.
    fn flush_in_passing(&self, state: &mut State) -> bool {
        let task = (self.flush_task.get()).filter(|_| state.gather.is_senders_turn());
        task.is_some_and(|task| {
            matches!(self.flush(&mut Context::from_waker(task), state), Ok(None))
        })
    }

    fn empty_side_queue(&self, state: &mut State) {
        if let Some(trains) = self.side_queue.take() {
            self.counters.tx_contended.add(datagrams(&trains));
            self.send_or_keep(state, trains);
        }
    }

    fn send_or_keep(&self, state: &mut State, trains: Vec<OwnedTransmit>) {
        for train in trains {
            let (sent, wakes) = self.send_in_order(state, &train.transmit());
            if wakes {
                self.wake_flush_task();
            }
            if sent.is_err() {
                state.refused.push(train);
            }
        }
        self.side_queue.set_backed_up(!state.refused.is_empty());
    }

    /// One turn of the flush task. Returns when the next is due, if nothing else will wake it.
    fn flush(&self, cx: &mut Context<'_>, state: &mut State) -> io::Result<Option<Instant>> {
        self.empty_side_queue(state);
        let now = Instant::now();
        match state.gather.next_turn(now) {
            Turn::Flush => {}
            Turn::SleepUntil(time) => return Ok(Some(time)),
            Turn::StepAside => {
                // To the back of the run queue. tokio's `yield_now` would also cost an epoll call.
                cx.waker().wake_by_ref();
                return Ok(None);
            }
        }
        let flushed = state.lane.flush(cx, now).map_err(|it| self.fail(it))?;
        if flushed.has_unblocked {
            let refused = mem::take(&mut state.refused);
            self.send_or_keep(state, refused);
            state.parked.release();
        }
        if self.shortcut.is_some() {
            (self.side_queue).set_lane_empty(state.lane.is_empty() && state.refused.is_empty());
        }
        Ok(flushed.retry_at)
    }

    /// For a lane whose runtime is stalled, as it is while it makes its next endpoint. This does not
    /// wait long for the lock, whose holder may be closing the lane and waiting for this thread.
    fn let_rings_go(&self) {
        for _ in 0..20 {
            if let Ok(mut state) = self.state.try_lock() {
                if let Some(Err(error)) = state.as_mut().map(|it| it.lane.adopt_new_rings()) {
                    self.fail(error);
                }
                return;
            }
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// Before its first turn there is no need.
    fn wake_flush_task(&self) {
        if let Some(task) = self.flush_task.get() {
            task.wake_by_ref();
        }
    }

    /// The flush task then closes the lane.
    fn fail(&self, error: io::Error) -> io::Error {
        self.failure.get_or_init(|| error.into());
        self.wake_flush_task();
        self.ending()
    }

    fn ending(&self) -> io::Error {
        match self.failure.get() {
            Some(failure) => io::Error::other(failure.clone()),
            None => {
                io::Error::other("the runtime that opened this socket has ended; bind a new one")
            }
        }
    }

    /// Under the lock, so that whoever finds the lane closed finds its port free too.
    fn close(&self) {
        let mut guard = lock(&self.state);
        if let Some(mut state) = guard.take() {
            self.side_queue.close();
            if let Some(shortcut) = &self.shortcut {
                shortcut.close();
            }
            self.empty_side_queue(&mut state);
            self.counters.drop_tx_refused.add(datagrams(&state.refused));
            state.parked.release();
            state.lane.wake_receiver();
        }
    }
}

fn datagrams(trains: &[OwnedTransmit]) -> u64 {
    trains
        .iter()
        .map(|train| train.transmit().datagram_count() as u64)
        .sum()
}

/// Frees the port when the runtime ends, even if the program still holds a connection.
struct CloseOnDrop(Arc<Core>);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.close();
    }
}

async fn keep_flushing(guard: CloseOnDrop) -> io::Result<()> {
    let (core, mut timer) = (&guard.0, pin!(sleep(Duration::ZERO)));
    poll_fn(|cx| {
        core.flush_task.get_or_init(|| cx.waker().clone());
        let retry_at = match lock(&core.state).as_mut() {
            _ if core.failure.get().is_some() => return Poll::Ready(Err(core.ending())),
            Some(state) if !core.is_abandoned.load(Relaxed) => core.flush(cx, state)?,
            _ => return Poll::Ready(Ok(())),
        };
        if let Some(retry_at) = retry_at {
            timer.as_mut().reset(retry_at.into());
            if timer.as_mut().poll(cx).is_ready() {
                cx.waker().wake_by_ref();
            }
        }
        Poll::Pending
    })
    .await
}

/// Keeps the thread awake for a while after each packet. Each yield has the runtime look for I/O.
async fn keep_polling(core: Arc<Core>, mut traffic: watch::Receiver<()>, window: Duration) {
    while traffic.changed().await.is_ok() {
        let mut last_heard = Instant::now();
        while last_heard.elapsed() < window {
            yield_now().await;
            if traffic.borrow_and_update().has_changed() {
                last_heard = Instant::now();
            } else if let Some(state) = lock(&core.state).as_mut()
                && state.lane.spin()
            {
                state.lane.wake_receiver();
            }
        }
    }
}

/// Makes one connection wait after its send was refused. Others go on sending.
#[derive(Debug, Default)]
pub(super) struct Wait {
    registration: Registration,
    pause: Option<Pin<Box<Sleep>>>,
}

impl Wait {
    /// Ready if the send is worth trying again at once. Otherwise `cx` is woken when it is.
    pub(super) fn after(
        &mut self,
        refusal: Refusal,
        lane: &SharedLane,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        match refusal {
            Refusal::Full => match lock(&lane.core.state).as_mut() {
                Some(state) if state.lane.is_blocked() => {
                    state.parked.park(&mut self.registration, cx.waker());
                    Poll::Pending
                }
                // A flush has made room since.
                _ => Poll::Ready(()),
            },
            Refusal::OverRate(time) => {
                let _timers = lane.home.runtime.enter();
                self.pause = Some(Box::pin(sleep(time)));
                self.poll_pause(cx)
            }
        }
    }

    /// Ready unless the peer is still over its rate.
    pub(super) fn poll_pause(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(pause) = &mut self.pause {
            ready!(pause.as_mut().poll(cx));
            self.pause = None;
        }
        Poll::Ready(())
    }
}

/// Keeps a connection's task on the worker that has its packets, whichever thread accepts it.
#[derive(Debug)]
pub(super) struct Home {
    runtime: Handle,
    progress: Progress,
}

impl Home {
    /// A worker that closes may never run the task, and the handshake would hang. On the caller's
    /// runtime the task finds its endpoint closed, and the handshake fails.
    pub(super) fn spawn(&self, task: Pin<Box<dyn Future<Output = ()> + Send>>) {
        if self.progress.has_reached(Stage::Closing)
            && let Ok(caller) = Handle::try_current()
        {
            caller.spawn(task);
        } else {
            self.runtime.spawn(task);
        }
    }
}

/// A stack asks its runtime for a socket only in `rebind`.
pub(super) fn refuse_rebind() -> io::Error {
    let message = "`rebind` would cut a worker off from its clients; start a new datapath on the other address";
    tracing::warn!("{message}");
    io::Error::new(io::ErrorKind::Unsupported, message)
}
