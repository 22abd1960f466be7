//! Decides how far each response is read ahead of the client, and charges for that.
//!
//! The responses of a connection share a window equally, so that each has something to send
//! when its turn comes. The most urgent ones share a whole window among themselves. A chunk is
//! charged from before it is read until it is acknowledged.

use std::{
    cell::RefCell,
    collections::{BTreeMap, btree_map::Entry},
    io,
    pin::pin,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use h3::quic::StreamId;
use tokio::{
    sync::Notify,
    time::{error::Elapsed, timeout},
};

use super::{priority::Rank, write_queue::WriteQueue};
use crate::{
    budget::{Charge, Need, Resource},
    engine::Connection,
    input::Input,
    site::Body,
    tally::{Gauge, GaugeGuard},
};

/// How long a client may take nothing at all, and keep its files open meanwhile.
pub(crate) const STALL_TIMEOUT: Duration = Duration::from_secs(120);

/// The window is this many congestion windows, within these bounds.
const CONGESTION_WINDOWS: u64 = 4;
const SMALLEST_WINDOW: u64 = 1 << 20;
const LARGEST_WINDOW: u64 = 10_000_000;

const SMALLEST_CHUNK: u64 = 8 << 10;
/// Each request pays for this much output at its start. So it can always go on, if slowly.
const PREPAID_OUTPUT: u64 = 2 * SMALLEST_CHUNK;
/// A task, the headers both ways, and the stream's state in h3 and quinn.
const REQUEST_MEMORY: u64 = 8 << 10;

/// Of one connection.
pub(super) struct Output<C: Connection> {
    pub(super) input: Rc<Input<C>>,
    write_queue: Arc<WriteQueue>,
    responses: Gauge,
    /// How many responses have each rank.
    ranks: RefCell<BTreeMap<Rank, u64>>,
    chunks_taken: Arc<AtomicU64>,
}

pub(super) struct Response<C: Connection> {
    output: Rc<Output<C>>,
    backlog: Arc<Backlog>,
    rank: Option<Rank>,
    _counted: GaugeGuard,
}

/// What a response has read, and the client has not acknowledged. quinn owns it in the end, so it
/// must hold no handle of the connection.
struct Backlog {
    bytes: AtomicU64,
    shrank: Notify,
    chunks_taken: Arc<AtomicU64>,
    _charge: Charge,
}

struct Chunk {
    bytes: Bytes,
    backlog: Arc<Backlog>,
    _charge: Option<Charge>,
}

impl AsRef<[u8]> for Chunk {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        (self.backlog.bytes).fetch_sub(self.bytes.len() as u64, Relaxed);
        self.backlog.chunks_taken.fetch_add(1, Relaxed);
        self.backlog.shrank.notify_one();
    }
}

impl<C: Connection> Output<C> {
    pub(super) fn new(input: Rc<Input<C>>, write_queue: Arc<WriteQueue>) -> Rc<Self> {
        // quinn's own limit would make the streams compete again.
        input.quic.set_send_window(u64::MAX);
        Rc::new(Self {
            input,
            write_queue,
            responses: Gauge::default(),
            ranks: RefCell::default(),
            chunks_taken: Arc::default(),
        })
    }

    /// `None` if there is no memory for another request.
    pub(super) fn begin(self: &Rc<Self>) -> Option<Response<C>> {
        let cost = REQUEST_MEMORY + PREPAID_OUTPUT;
        let backlog = Backlog {
            bytes: AtomicU64::new(0),
            shrank: Notify::new(),
            chunks_taken: self.chunks_taken.clone(),
            _charge: (self.input.account).take(Resource::Memory, cost, Need::Essential)?,
        };
        Some(Response {
            output: self.clone(),
            backlog: Arc::new(backlog),
            rank: None,
            _counted: self.responses.raise(),
        })
    }

    /// Gives up only if the client takes nothing of any response, since they share its link.
    pub(super) async fn unless_stalled<F: Future>(&self, work: F) -> Result<F::Output, Elapsed> {
        let mut work = pin!(work);
        loop {
            let before = self.chunks_taken.load(Relaxed);
            let outcome = timeout(STALL_TIMEOUT, &mut work).await;
            if outcome.is_ok() || self.chunks_taken.load(Relaxed) == before {
                return outcome;
            }
        }
    }
}

impl<C: Connection> Response<C> {
    /// Call it once, right before the response's head is written.
    pub(super) fn set_rank(&mut self, stream: StreamId, rank: Rank) {
        self.rank = Some(rank);
        *self.output.ranks.borrow_mut().entry(rank).or_default() += 1;
        self.output.write_queue.announce(stream, rank);
    }

    /// How many responses it shares a window with, itself included.
    fn rivals(&self) -> u64 {
        match self.output.ranks.borrow().first_key_value() {
            Some((&first, &equals)) if Some(first) == self.rank => equals,
            _ => self.output.responses.get(),
        }
    }

    /// Waits until there is room for more of `body`, and reads that.
    pub(super) async fn next_chunk(&self, body: &mut Body) -> io::Result<Option<Bytes>> {
        let (len, charge) = loop {
            match self.room(body.next_len()) {
                Some(room) => break room,
                None => self.backlog.shrank.notified().await,
            }
        };
        let Some(bytes) = body.next_chunk(len).await? else {
            return Ok(None);
        };
        self.backlog.bytes.fetch_add(bytes.len() as u64, Relaxed);
        Ok(Some(Bytes::from_owner(Chunk {
            bytes,
            backlog: self.backlog.clone(),
            _charge: charge,
        })))
    }

    fn room(&self, wanted: u64) -> Option<(u64, Option<Charge>)> {
        let (Output { input, .. }, backlog) = (&*self.output, self.backlog.bytes.load(Relaxed));
        if wanted == 0 || backlog + wanted <= PREPAID_OUTPUT {
            return Some((wanted, None));
        }
        let window = (input
            .quic
            .stats()
            .path
            .cwnd
            .saturating_mul(CONGESTION_WINDOWS))
        .clamp(SMALLEST_WINDOW, LARGEST_WINDOW);
        let responses = self.rivals();
        // A stream that the client has paused leaves its share to the others.
        let paused = self.output.write_queue.waiting() as u64;
        let flowing = responses.min(self.output.responses.get().saturating_sub(paused));
        let len = wanted.min(SMALLEST_CHUNK.max(window / responses.max(1) / 4));
        if backlog + len <= window / flowing.max(1)
            && let Some(charge) = input.account.take(Resource::Memory, len, Need::Speed)
        {
            return Some((len, Some(charge)));
        }
        let len = wanted.min(SMALLEST_CHUNK);
        (backlog + len <= PREPAID_OUTPUT).then_some((len, None))
    }
}

impl<C: Connection> Drop for Response<C> {
    fn drop(&mut self) {
        if let Some(rank) = self.rank
            && let Entry::Occupied(mut equals) = self.output.ranks.borrow_mut().entry(rank)
        {
            *equals.get_mut() -= 1;
            if *equals.get() == 0 {
                equals.remove();
            }
        }
    }
}
