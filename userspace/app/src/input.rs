//! What a QUIC client may send before we have read it, and what that costs.
//!
//! quinn does not say what it buffers, and credit cannot be taken back. So a connection starts with
//! a small receive window, which grows only for a client that is held up by it, and is charged when
//! it is granted.

use std::{
    cell::RefCell,
    time::{Duration, Instant},
};

use crate::{
    budget::{Account, Need, Resource},
    engine::Connection,
};

pub(crate) const FIRST_WINDOW: u32 = 32 << 10;
const LARGEST_WINDOW_FOR_HEADERS: u32 = 512 << 10;
const LARGEST_WINDOW_FOR_UPLOADS: u32 = 8 << 20;
/// Faster than the sender's slow start, so that the window stays ahead of it.
const GROWTH: u32 = 4;
/// quinn compacts a stream only once its packets take 2.5 times as much as the data in them.
const MEMORY_PER_BYTE: u64 = 3;
/// However little a frame carries, it keeps its whole datagram until it is read.
const DATAGRAM_MEMORY: u64 = 2 << 10;
pub(crate) const FIRST_CHARGE: u64 = FIRST_WINDOW as u64 * MEMORY_PER_BYTE;

/// On a short path, the time slices of two busy processes take longer than the round trip.
const SHORTEST_PERIOD: Duration = Duration::from_millis(25);
/// A handshake's CRYPTO frames, with some repeats.
const HANDSHAKE_FRAMES: u64 = 16;

pub(crate) struct Input<C: Connection> {
    pub(crate) quic: C,
    pub(crate) account: Account,
    state: RefCell<State>,
}

struct State {
    window: u32,
    largest_window: u32,
    period_start: Instant,
    bytes_in_period: u64,
    pieces_read: u64,
}

impl<C: Connection> Input<C> {
    pub(crate) fn new(quic: C, account: Account) -> Self {
        let state = RefCell::new(State {
            window: FIRST_WINDOW,
            largest_window: LARGEST_WINDOW_FOR_HEADERS,
            period_start: Instant::now(),
            bytes_in_period: 0,
            pieces_read: 0,
        });
        Self {
            quic,
            account,
            state,
        }
    }

    pub(crate) fn expect_uploads(&self) {
        self.state.borrow_mut().largest_window = LARGEST_WINDOW_FOR_UPLOADS;
    }

    /// Call it for all that is read from any stream. A piece is what one STREAM frame brought.
    pub(crate) fn note_read(&self, pieces: usize, bytes: usize) {
        let mut state = self.state.borrow_mut();
        state.pieces_read += pieces as u64;
        state.bytes_in_period += bytes as u64;
        if state.bytes_in_period < u64::from(state.window / 2)
            || state.window >= state.largest_window
        {
            return;
        }
        let period = std::mem::replace(&mut state.period_start, Instant::now()).elapsed();
        state.bytes_in_period = 0;
        let added = u64::from(state.window * (GROWTH - 1)) * MEMORY_PER_BYTE;
        if period <= SHORTEST_PERIOD.max(4 * self.quic.rtt())
            && (self.account).take_until_close(Resource::Memory, added, Need::Speed)
        {
            state.window *= GROWTH;
            self.quic.set_receive_window(state.window.into());
        }
    }

    /// Whether quinn may hold more than the window was charged.
    pub(crate) fn may_be_overdrawn(&self) -> bool {
        self.most_held() > self.charged()
    }

    fn charged(&self) -> u64 {
        u64::from(self.state.borrow().window) * MEMORY_PER_BYTE
    }

    /// It errs on the high side: a repeated frame, or one with only a FIN, is never read.
    fn most_held(&self) -> u64 {
        let frames = self.quic.stats().frame_rx;
        let unread = frames
            .stream
            .saturating_sub(self.state.borrow().pieces_read)
            + frames.crypto.saturating_sub(HANDSHAKE_FRAMES);
        unread * DATAGRAM_MEMORY
    }
}

/// The connection closes with this, and a closed one takes no more input.
impl<C: Connection> Drop for Input<C> {
    fn drop(&mut self) {
        let unused = self.charged().saturating_sub(self.most_held());
        self.account.give_back(Resource::Memory, unused);
    }
}
