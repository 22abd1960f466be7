//! The handle that a stack's tasks share, on any thread, and the task that flushes.

use std::{
    fmt,
    future::poll_fn,
    io::{self, IoSliceMut},
    net::SocketAddr,
    pin::pin,
    sync::{
        Arc, Mutex, OnceLock, TryLockError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker},
    thread::{self, ThreadId},
    time::Duration,
};

use tokio::{
    runtime::{Handle, RuntimeFlavor},
    sync::watch,
    task::JoinHandle,
    time::sleep,
};

use super::{
    buffers::ReceiveBuffers, busy_poll::keep_polling, gather::Gather, side_queue::SideQueue,
    state::State,
};
use crate::{
    error::Error,
    lane::{gate::Progress, sender::Refusal},
    packet::{
        counters::LaneCounters,
        datagram::{MAX_SEGMENTS, RecvMeta, Transmit},
    },
    stack::{
        home::Home,
        socket::{Owner, Socket},
        spin::spin,
    },
    sync::lock,
};

/// The lane closes when this is dropped, or else when its runtime ends.
pub(crate) struct SharedLane {
    pub(crate) local_addr: SocketAddr,
    pub(crate) max_transmit_segments: usize,
    pub(crate) max_receive_segments: usize,
    pub(crate) may_fragment: bool,
    pub(super) runtime: Handle,
    pub(super) core: Arc<Core>,
    counters: Arc<LaneCounters>,
    progress: Progress,
    /// Only a worker's own thread may close its lane, because its io_uring belongs to that thread.
    worker_thread: Option<ThreadId>,
}

pub(super) struct Core {
    /// `None` once the lane is closed.
    pub(super) state: Mutex<Option<State>>,
    side_queue: Arc<SideQueue>,
    flush_task: Arc<OnceLock<Waker>>,
    is_abandoned: AtomicBool,
    /// The first error of receiving or flushing. Both report it, so that whoever watches one learns of it.
    failure: OnceLock<Arc<io::Error>>,
}

impl SharedLane {
    /// Also returns the flush task, which ends before the lane only if something is badly wrong.
    pub(crate) fn open(
        socket: Socket,
        owner: Owner,
    ) -> Result<(Arc<Self>, JoinHandle<io::Result<()>>), Error> {
        let open = socket.open_lane(owner.is_worker())?;
        let buffers = if open.whole_batches {
            ReceiveBuffers::for_whole_batches()
        } else {
            ReceiveBuffers::for_single_datagrams()
        };
        let (runtime, max_receive_segments) = (open.runtime, buffers.max_segments());
        let (traffic, heard) = open.busy_poll.map(|_| watch::channel(())).unzip();
        // A peer that is over its rate must be refused at once, so that its sender waits.
        let side_queue = Arc::new(SideQueue::new(!open.has_rate_ceiling));
        let flush_task = Arc::new(OnceLock::new());
        let state = State {
            lane: open.lane,
            buffers,
            on_receive: owner.on_receive(),
            traffic,
            gather: Gather::new(runtime.runtime_flavor() != RuntimeFlavor::CurrentThread),
            parked: Default::default(),
            side_queue: side_queue.clone(),
            refused: Vec::new(),
            flush_task: flush_task.clone(),
            counters: open.counters.clone(),
        };
        let core = Arc::new(Core {
            state: Mutex::new(Some(state)),
            side_queue,
            flush_task,
            is_abandoned: false.into(),
            failure: OnceLock::new(),
        });
        if let Some((heard, window)) = heard.zip(open.busy_poll) {
            let core = core.clone();
            runtime.spawn(keep_polling(heard, window, move || core.spin()));
        }
        let task = runtime.spawn(keep_flushing(CloseOnDrop(core.clone())));
        let lane = Self {
            local_addr: open.local_addr,
            max_transmit_segments: open.max_transmit_segments,
            max_receive_segments,
            may_fragment: open.may_fragment,
            runtime,
            core,
            counters: open.counters,
            progress: open.progress,
            worker_thread: owner.is_worker().then(|| thread::current().id()),
        };
        Ok((Arc::new(lane), task))
    }

    /// For a worker's endpoint to spawn its tasks with.
    pub(in crate::stack) fn home(&self) -> Home {
        Home {
            worker: self.runtime.clone(),
            progress: self.progress.clone(),
        }
    }

    /// Fills some of the buffers, and has `describe` write each one's entry in `metas`.
    pub(crate) fn poll_receive<M>(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [M],
        describe: impl Fn(&RecvMeta) -> M,
    ) -> Poll<io::Result<usize>> {
        let mut state = lock(&self.core.state);
        let state = state.as_mut().ok_or_else(|| self.core.ending())?;
        match state.receive(cx, buffers, metas, describe) {
            Ok(0) => Poll::Pending,
            result => Poll::Ready(result.map_err(|error| self.core.fail(error))),
        }
    }

    /// Queues all of the datagrams, or none. After a refusal, use a [`Wait`](super::Wait).
    ///
    /// An error would end the connection's task without waking those who wait for it. So what the
    /// kernel refuses is only counted, and so is what comes too late: receiving reports the end.
    pub(crate) fn queue(&self, transmit: &Transmit<'_>) -> io::Result<Result<(), Refusal>> {
        if transmit.datagram_count() > MAX_SEGMENTS {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let mut state = match self.core.state.try_lock() {
            Ok(state) => state,
            Err(TryLockError::WouldBlock) if self.core.side_queue.push(transmit) => {
                self.core.wake_flush_task();
                return Ok(Ok(()));
            }
            Err(TryLockError::WouldBlock) => lock(&self.core.state),
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
        };
        let Some(state) = state.as_mut() else {
            (self.counters.drop_tx_refused).add(transmit.datagram_count() as u64);
            return Ok(Ok(()));
        };
        Ok(state.send(transmit))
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
    fn spin(&self) {
        if let Some(state) = lock(&self.state).as_mut()
            && spin(&mut state.lane)
        {
            state.lane.wake_receiver();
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
        *lock(&self.state) = None;
    }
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
            Some(state) if !core.is_abandoned.load(Relaxed) => {
                state.flush(cx).map_err(|error| core.fail(error))?
            }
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
