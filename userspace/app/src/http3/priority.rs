//! Which response goes first (RFC 9218): in quinn's order of sending, and when flow-control credit
//! is short.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    task::{Context, Poll, Wake, Waker},
};

use h3::quic::StreamId;
use http::HeaderMap;
use sfv::{Dictionary, ListEntry, Parser};

use crate::lock;

const DEFAULT_URGENCY: i32 = 3;
/// Below the urgency, a rank has this many bits for the request's place in the order.
const ORDER_BITS: u32 = 27;
/// No real value is longer, and a parsed one takes many times its length.
const MAX_FIELD_LEN: usize = 256;

/// A response's place in its connection's order. The lowest goes first, and equals take turns.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank(i32);

impl Rank {
    /// `number` counts the connection's requests from zero.
    ///
    /// A request without a valid `priority` field takes turns with the others. The RFC's default is
    /// one after another, but then such a client's small request would wait for its large one.
    pub(super) fn of(headers: &HeaderMap, number: u64) -> Self {
        let (urgency, is_incremental) = parse(headers).unwrap_or((DEFAULT_URGENCY, true));
        let order = if is_incremental {
            0
        } else {
            (number + 1).min((1 << ORDER_BITS) - 1) as i32
        };
        Self(urgency << ORDER_BITS | order)
    }

    /// QUIC streams with a higher value go first. The control stream has zero.
    pub(super) fn stream_priority(self) -> i32 {
        -1 - self.0
    }
}

/// A parameter of the wrong type or range is ignored (RFC 9218 §4).
fn parse(headers: &HeaderMap) -> Option<(i32, bool)> {
    let lines = headers.get_all("priority").iter();
    let field = Vec::from_iter(lines.map(|line| line.as_bytes())).join(&b',');
    if !(1..=MAX_FIELD_LEN).contains(&field.len()) {
        return None;
    }
    let parameters: Dictionary = Parser::new(&field).parse().ok()?;
    let value = |name: &str| match parameters.get(name)? {
        ListEntry::Item(item) => Some(&item.bare_item),
        ListEntry::InnerList(_) => None,
    };
    let urgency = value("u").and_then(|urgency| i32::try_from(urgency.as_integer()?).ok());
    Some((
        urgency
            .filter(|urgency| (0..=7).contains(urgency))
            .unwrap_or(DEFAULT_URGENCY),
        value("i")
            .and_then(|flag| flag.as_boolean())
            .unwrap_or(false),
    ))
}

/// Gives a connection's flow-control credit to the most urgent frame, and among equals to the one
/// that has waited longest.
///
/// quinn wakes the stream that was blocked last first, so a few streams take all new credit and the
/// others starve. Here quinn gets one waker for the whole connection, which wakes them in order.
#[derive(Default)]
pub(super) struct WriteQueue(Mutex<State>);

#[derive(Default)]
struct State {
    next_ticket: u64,
    /// A writer that was woken keeps its place until its frame is written.
    waiting: BTreeMap<(Rank, u64), Option<Waker>>,
    has_sleepers: bool,
    /// h3 gives a request no access to its stream, so the rank waits here for the response's head.
    announced: Option<(StreamId, Rank)>,
}

impl WriteQueue {
    /// Call it right before the response's head is written, with no `await` in between.
    pub(super) fn announce(&self, stream: StreamId, rank: Rank) {
        lock(&self.0).announced = Some((stream, rank));
    }

    /// How many streams wait for the client's credit.
    pub(super) fn waiting(&self) -> usize {
        lock(&self.0).waiting.len()
    }
}

impl Wake for WriteQueue {
    fn wake(self: Arc<Self>) {
        let mut state = lock(&self.0);
        if !std::mem::take(&mut state.has_sleepers) {
            return;
        }
        let wakers = Vec::from_iter(state.waiting.values_mut().filter_map(Option::take));
        drop(state);
        for waker in wakers {
            waker.wake();
        }
    }
}

/// One stream's place in the queue.
pub(super) struct Writer {
    write_queue: Arc<WriteQueue>,
    rank: Rank,
    ticket: Option<u64>,
}

impl Writer {
    pub(super) fn new(write_queue: Arc<WriteQueue>) -> Self {
        Self {
            write_queue,
            rank: Rank::default(),
            ticket: None,
        }
    }

    /// Takes the rank that was announced for this stream, if one was.
    pub(super) fn adopt_rank(&mut self, stream: StreamId) -> Option<Rank> {
        let (_, rank) = lock(&self.write_queue.0)
            .announced
            .take_if(|(id, _)| *id == stream)?;
        self.leave_queue();
        self.rank = rank;
        Some(rank)
    }

    pub(super) fn poll<T>(
        &mut self,
        cx: &Context<'_>,
        mut write: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        if self.ticket.is_none()
            && let Poll::Ready(written) = write(&mut Context::from_waker(Waker::noop()))
        {
            return Poll::Ready(written);
        }
        let mut state = lock(&self.write_queue.0);
        state.next_ticket += 1;
        let ticket = *self.ticket.get_or_insert(state.next_ticket);
        state
            .waiting
            .insert((self.rank, ticket), Some(cx.waker().clone()));
        state.has_sleepers = true;
        drop(state);
        write(&mut Context::from_waker(&self.write_queue.clone().into()))
    }

    pub(super) fn leave_queue(&mut self) {
        if let Some(ticket) = self.ticket.take() {
            lock(&self.write_queue.0)
                .waiting
                .remove(&(self.rank, ticket));
        }
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.leave_queue();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rank(lines: &[&str], number: u64) -> Rank {
        let mut headers = HeaderMap::new();
        for line in lines {
            headers.append("priority", line.parse().unwrap());
        }
        Rank::of(&headers, number)
    }

    #[test]
    fn urgency_comes_first_and_then_the_order_of_requests() {
        let ranks = [
            rank(&["u=0, i"], 0),
            rank(&["u=0"], u64::MAX >> 4),
            rank(&["u=1, i"], 9),
            rank(&["u=1"], 2),
            rank(&["u=1, i=?0"], 3),
            rank(&[], 1),
            rank(&["u=7"], u64::MAX >> 4),
        ];
        assert!(ranks.is_sorted_by(|a, b| a < b), "{ranks:?}");
        assert!(ranks.iter().all(|rank| rank.stream_priority() < 0));
    }

    #[test]
    fn what_cannot_be_understood_is_ignored() {
        assert_eq!(rank(&["u=2", "i"], 5), rank(&["i, x=(1 2), u=2"], 0));
        for odd in [
            "u=8",
            "u=-1",
            "u=1.0",
            "u=a",
            "u=(0)",
            "i=1",
            "u=99999999999",
        ] {
            assert_eq!(rank(&[odd], 5), rank(&["u=3"], 5), "{odd}");
        }
        for broken in ["", "U=0", "u=0,,", &"u=0,".repeat(99)] {
            assert_eq!(rank(&[broken], 5), rank(&[], 5), "{broken}");
        }
    }
}
