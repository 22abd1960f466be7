//! Takes up the rings that the lane is sent, in place of those that it has.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Lane, peers::LONG_TRAIN, ring_sender::RingSender};
use crate::{
    Tx,
    fast_path::{Mailbox, Rings},
    route::Resolver,
    xsk::RxRing,
};

const DOUBT_INTERVAL: Duration = Duration::from_secs(1);

/// A lane's ties to the fast path, which last while rings come and go.
pub(crate) struct Wiring {
    pub(crate) mailbox: Arc<Mailbox>,
    pub(crate) resolver: Arc<Resolver>,
    pub(crate) tx: Tx,
    pub(crate) has_rate_ceiling: bool,
    pub(crate) last_doubt: Option<Instant>,
}

impl Wiring {
    /// Packets that come by the kernel socket may be on a queue that is new.
    pub(super) fn doubt_link(&mut self) {
        let now = Instant::now();
        if self
            .last_doubt
            .is_none_or(|last| now >= last + DOUBT_INTERVAL)
        {
            self.last_doubt = Some(now);
            self.resolver.doubt_link();
        }
    }

    /// From how many datagrams on a send is left to the kernel socket. Only that has departure
    /// times, and copy mode has no segmentation offload.
    fn shortest_train(&self, zero_copy: bool) -> Option<usize> {
        match self.tx {
            Tx::Auto if self.has_rate_ceiling => Some(1),
            Tx::Auto if !zero_copy => Some(LONG_TRAIN),
            _ => None,
        }
    }
}

impl Lane {
    pub(super) fn has_mail(&self) -> bool {
        (self.wiring.as_ref()).is_some_and(|wiring| wiring.mailbox.has_mail())
    }

    pub(super) fn rewire(&mut self) -> io::Result<()> {
        let Some(wiring) = &self.wiring else {
            return Ok(());
        };
        let Some((Rings { rx, tx }, lost)) = wiring.mailbox.take(&self.flush_task) else {
            return Ok(());
        };
        let sockets = rx.iter().map(|ring| Arc::downgrade(&ring.fd));
        self.counters.watch_xsks(sockets.collect());
        let unread: u64 = self.xsks.drain(..).map(|ring| ring.close()).sum();
        let unsent = self
            .ring
            .take()
            .map_or(0, |ring| ring.close(&self.counters));
        self.counters
            .drop_rings_replaced
            .add(lost + unread + unsent);

        self.xsks = rx
            .into_iter()
            .map(RxRing::watch)
            .collect::<io::Result<_>>()?;
        self.ring = tx.map(|ring| {
            let (resolver, shortest_train) = (
                wiring.resolver.clone(),
                wiring.shortest_train(ring.zero_copy),
            );
            RingSender::new(
                ring,
                resolver,
                self.local_addr,
                shortest_train,
                self.capture.clone(),
            )
        });
        self.receiver.wake_by_ref();
        Ok(())
    }
}
