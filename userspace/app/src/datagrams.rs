//! What a perf server does with DATAGRAM frames (RFC 9221): echoes them, fans them out, or on any
//! other protocol discards them.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::{
    sync::broadcast::{self, error::RecvError},
    task::{AbortHandle, coop::consume_budget, spawn_local},
};

use crate::{
    budget::{Account, Need, Resource},
    engine::Connection,
    tally::Tally,
    tally::count,
};

/// A server passes each datagram of a connection with this protocol on to all its other ones.
pub const FAN_OUT_ALPN: &[u8] = b"quicpath-fanout";

/// Every connection's datagrams are read as they come, so this need only hold one burst.
pub(crate) const RECEIVE_BUFFER_LEN: usize = 256 << 10;
pub(crate) const SEND_BUFFER_LEN: usize = 64 << 10;
/// Neither queue shrinks. That for sending can be half empty, and each datagram is an allocation.
const BUFFERS_MEMORY: u64 = (RECEIVE_BUFFER_LEN + 3 * SEND_BUFFER_LEN) as u64;
/// How far one room may fall behind the others.
const BACKLOG_BETWEEN_ROOMS: usize = 1024;

pub(crate) async fn discard(quic: impl Connection, account: Account, tally: Arc<Tally>) {
    let mut reader = Reader::new(&quic, account);
    while reader.next().await.is_some() {
        count(&tally.datagrams_dropped);
    }
}

pub(crate) async fn echo(quic: impl Connection, account: Account, tally: Arc<Tally>) {
    let mut reader = Reader::new(&quic, account);
    while let Some(datagram) = reader.next().await {
        send(&quic, datagram, &tally);
    }
}

/// Charges a connection for its buffers when it first uses them.
struct Reader<'a, C> {
    quic: &'a C,
    unpaid: Option<Account>,
}

impl<'a, C: Connection> Reader<'a, C> {
    fn new(quic: &'a C, account: Account) -> Self {
        Self {
            quic,
            unpaid: Some(account),
        }
    }

    /// Closes the connection if there is no memory for it.
    fn pay(&mut self) -> Option<()> {
        if let Some(account) = self.unpaid.take()
            && !account.take_until_close(Resource::Memory, BUFFERS_MEMORY, Need::Essential)
        {
            self.quic.close(0u32.into(), b"the server is full");
            return None;
        }
        Some(())
    }

    /// A copy, because the engine's own keeps the whole buffer that it arrived in.
    async fn next(&mut self) -> Option<Bytes> {
        // A few packets can hold thousands of empty datagrams.
        consume_budget().await;
        let datagram = Bytes::copy_from_slice(&self.quic.read_datagram().await.ok()?);
        self.pay().map(|()| datagram)
    }
}

/// Never waits, so that a slow receiver holds up nobody.
fn send(quic: &impl Connection, datagram: Bytes, tally: &Tally) {
    if !matches!(
        quic.send_datagram_wait(datagram).now_or_never(),
        Some(Ok(()))
    ) {
        count(&tally.datagrams_dropped);
    }
}

/// Links the rooms of all workers.
pub(crate) struct Hall {
    /// Each datagram comes with the number of its room.
    between_rooms: broadcast::Sender<(usize, Bytes)>,
    rooms_made: AtomicUsize,
    rooms_in_use: AtomicUsize,
}

impl Default for Hall {
    fn default() -> Self {
        Self {
            between_rooms: broadcast::Sender::new(BACKLOG_BETWEEN_ROOMS),
            rooms_made: AtomicUsize::new(0),
            rooms_in_use: AtomicUsize::new(0),
        }
    }
}

/// One endpoint's connections that fan out.
pub(crate) struct Room<C> {
    hall: Arc<Hall>,
    number: usize,
    tally: Arc<Tally>,
    members: RefCell<BTreeMap<u64, C>>,
    /// While there are members, a task brings them the other rooms' datagrams.
    listener: RefCell<Option<AbortHandle>>,
}

impl<C: Connection> Room<C> {
    pub(crate) fn new(hall: Arc<Hall>, tally: Arc<Tally>) -> Self {
        Self {
            number: hall.rooms_made.fetch_add(1, Relaxed),
            hall,
            tally,
            members: RefCell::default(),
            listener: RefCell::default(),
        }
    }

    /// Keeps the connection in the room until it ends.
    pub(crate) async fn serve(self: Rc<Self>, quic: C, account: Account) {
        let mut reader = Reader::new(&quic, account);
        if reader.pay().is_none() {
            return;
        }
        let seat = self.join(quic.clone());
        while let Some(datagram) = reader.next().await {
            self.deliver(&datagram, Some(seat.number));
            if self.hall.rooms_in_use.load(Relaxed) > 1 {
                let _ = self.hall.between_rooms.send((self.number, datagram));
            }
        }
    }

    fn join(self: &Rc<Self>, quic: C) -> Seat<'_, C> {
        let mut members = self.members.borrow_mut();
        if members.is_empty() {
            let listener = self.clone().listen(self.hall.between_rooms.subscribe());
            self.listener
                .replace(Some(spawn_local(listener).abort_handle()));
            self.hall.rooms_in_use.fetch_add(1, Relaxed);
        }
        let number = members.last_key_value().map_or(0, |(last, _)| last + 1);
        members.insert(number, quic);
        Seat { room: self, number }
    }

    async fn listen(self: Rc<Self>, mut others: broadcast::Receiver<(usize, Bytes)>) {
        loop {
            match others.recv().await {
                Ok((room, _)) if room == self.number => {}
                Ok((_, datagram)) => self.deliver(&datagram, None),
                Err(RecvError::Lagged(missed)) => {
                    self.tally.datagrams_dropped.fetch_add(missed, Relaxed);
                }
                Err(RecvError::Closed) => return,
            }
        }
    }

    fn deliver(&self, datagram: &Bytes, sender: Option<u64>) {
        for (&number, quic) in &*self.members.borrow() {
            if Some(number) != sender {
                send(quic, datagram.clone(), &self.tally);
            }
        }
    }
}

struct Seat<'a, C> {
    room: &'a Room<C>,
    number: u64,
}

impl<C> Drop for Seat<'_, C> {
    fn drop(&mut self) {
        let mut members = self.room.members.borrow_mut();
        members.remove(&self.number);
        if members.is_empty()
            && let Some(listener) = self.room.listener.take()
        {
            listener.abort();
            self.room.hall.rooms_in_use.fetch_sub(1, Relaxed);
        }
    }
}
