//! Passes on datagrams that the kernel gave to the wrong worker.
//!
//! The `SO_REUSEPORT` program runs once for a whole GRO batch, so other workers' datagrams ride
//! along. Without privileges there is no program, and this is all the steering there is. After a
//! takeover, the datagrams of older processes come this way too. So do copies of a peer's stateless
//! reset, which names no worker.

use std::{
    io::IoSliceMut,
    sync::{
        Arc, Once,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::{Duration, Instant},
};

use tokio::sync::mpsc;

use crate::packet::{
    cid::{CidCodec, Claim, has_short_header, looks_like_reset},
    counters::LaneCounters,
    datagram::{RecvMeta, copy_truncating},
    topology::{Groups, move_to_group},
};

const INBOX_LEN: usize = 1024;
/// Junk looks like a reset too. So a worker gets at most this many copies in a second, from all others.
const RESETS_PER_SECOND: u32 = 4096;

/// The other processes that share this one's ports, around a takeover.
pub(crate) trait OtherProcesses: Send + Sync {
    /// A bit for each of their generations that may have connections.
    fn running(&self) -> u64;

    /// Whether a newer process reads the listeners' sockets.
    fn is_retired(&self) -> bool;

    /// Returns whether that generation's process took the datagrams. It never waits.
    fn forward(&self, generation: u32, lane: u32, meta: &RecvMeta, bytes: &[u8]) -> bool;
}

/// Who spreads the first packets of new connections over the workers.
#[derive(Debug, Clone)]
pub(crate) enum SpreadBy {
    /// Our program, by their ID, among the workers that read their queue. So they too have a right
    /// worker.
    Program(Arc<Groups>),
    /// The kernel, by their addresses. They stay where they land.
    Kernel,
}

/// Consecutive datagrams of one batch that belong to the same worker.
struct Misrouted {
    meta: RecvMeta,
    bytes: Box<[u8]>,
}

/// A lane's inbox, for what a newer process forwards. One thread alone may use it.
pub(crate) struct Inbox {
    sender: mpsc::Sender<Misrouted>,
    counters: Arc<LaneCounters>,
}

impl Inbox {
    pub(crate) fn deliver(&self, meta: RecvMeta, bytes: &[u8]) {
        if !deliver(&self.sender, &meta, bytes) {
            (self.counters.drop_from_newer_process).add(meta.datagram_count());
        }
    }

    /// Has the lane look at its socket again. A full inbox has woken it already.
    pub(crate) fn wake(&self) {
        deliver(&self.sender, &RecvMeta::default(), &[]);
    }
}

/// A generation, and a worker of it.
type Owner = (u32, u32);

/// One lane's end of the channels between the workers of a listener.
pub(crate) struct Exchange {
    codec: CidCodec,
    processes: Arc<dyn OtherProcesses>,
    listener: u32,
    worker: u32,
    spread_by: SpreadBy,
    inbox: mpsc::Receiver<Misrouted>,
    workers: Arc<[mpsc::Sender<Misrouted>]>,
    stand_in_warning: Once,
    /// Whether any worker has seen a handshake. Until then the port may not carry QUIC at all.
    carries_quic: Arc<AtomicBool>,
    /// The end of the present second, and how many resets this worker may still share in it.
    reset_quota: Option<(Instant, u32)>,
}

impl Exchange {
    /// One for each worker of a listener.
    pub(crate) fn for_listener(
        codec: CidCodec,
        processes: Arc<dyn OtherProcesses>,
        listener: u32,
        spread_by: SpreadBy,
    ) -> impl Iterator<Item = Self> {
        let channels = (0..codec.workers).map(|_| mpsc::channel(INBOX_LEN));
        let (workers, inboxes): (Vec<_>, Vec<_>) = channels.unzip();
        let workers: Arc<[_]> = workers.into();
        let carries_quic = Arc::<AtomicBool>::default();
        (0..).zip(inboxes).map(move |(worker, inbox)| Self {
            codec,
            processes: processes.clone(),
            listener,
            worker,
            spread_by: spread_by.clone(),
            inbox,
            workers: workers.clone(),
            stand_in_warning: Once::new(),
            carries_quic: carries_quic.clone(),
            reset_quota: None,
        })
    }

    pub(crate) fn inbox(&self, counters: Arc<LaneCounters>) -> Inbox {
        let sender = self.workers[self.worker as usize].clone();
        Inbox { sender, counters }
    }

    /// Knows the other processes that run now.
    pub(super) fn codec(&self) -> CidCodec {
        CidCodec {
            other_generations: self.processes.running(),
            ..self.codec
        }
    }

    pub(super) fn is_retired(&self) -> bool {
        self.processes.is_retired()
    }

    /// Fills some of the buffers, or has `cx` woken when it can.
    pub(super) fn poll_receive(
        &mut self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
        counters: &LaneCounters,
    ) -> usize {
        let mut filled = 0;
        while let (Some(buffer), Some(meta)) = (buffers.get_mut(filled), metas.get_mut(filled)) {
            let Poll::Ready(Some(misrouted)) = self.inbox.poll_recv(cx) else {
                break;
            };
            if misrouted.bytes.is_empty() {
                cx.waker().wake_by_ref();
                continue;
            }
            *meta = misrouted.meta;
            meta.len = copy_truncating(buffer, &misrouted.bytes);
            counters.strays_received.add(meta.datagram_count());
            filled += 1;
        }
        filled
    }

    /// Sends other workers' datagrams away, and returns how many bytes stay at the front.
    pub(super) fn forward_misrouted(
        &mut self,
        now: Instant,
        batch: &mut [u8],
        meta: &RecvMeta,
        counters: &LaneCounters,
    ) -> usize {
        let codec = self.codec();
        if codec.workers == 1 && codec.other_generations == 0 {
            return batch.len();
        }
        let (stride, own) = (meta.stride.max(1), (codec.generation, self.worker));
        let (mut kept, mut start) = (0, 0);
        while start < batch.len() {
            let mut owners = batch[start..]
                .chunks(stride)
                .map(|datagram| self.owner(&codec, datagram, meta.device));
            let owner = owners.next().flatten();
            let run = 1 + owners.take_while(|&next| next == owner).count();
            let end = batch.len().min(start + run * stride);
            if owner.is_none() {
                for datagram in batch[start..end].chunks(stride) {
                    self.share_reset(now, datagram, meta, counters);
                }
            }
            if let Some(owner) = owner.filter(|&owner| owner != own) {
                self.forward(owner, &batch[start..end], meta, counters);
            } else {
                if kept != start {
                    batch.copy_within(start..end, kept);
                }
                kept += end - start;
            }
            start = end;
        }
        kept
    }

    /// `None` for what may be a stateless reset, which any worker's connection could have drawn.
    fn owner(&self, codec: &CidCodec, datagram: &[u8], device: u32) -> Option<Owner> {
        let worker = match codec.claim(datagram) {
            Claim::OtherProcess { generation, worker } => return Some((generation, worker)),
            Claim::Worker(worker) => {
                if !has_short_header(datagram) && !self.carries_quic.load(Relaxed) {
                    self.carries_quic.store(true, Relaxed);
                }
                worker
            }
            Claim::UnknownId(_)
                if looks_like_reset(datagram) && self.carries_quic.load(Relaxed) =>
            {
                return None;
            }
            Claim::FirstPacket(hash) if let SpreadBy::Program(groups) = &self.spread_by => {
                // The whole batch came from one queue, and the program has chosen a reader of that.
                let (workers, groups) = (codec.workers, groups.on(device));
                self.or_stand_in(move_to_group(hash % workers, self.worker, workers, groups))
            }
            _ => self.worker,
        };
        Some((codec.generation, worker))
    }

    fn share_reset(
        &mut self,
        now: Instant,
        datagram: &[u8],
        meta: &RecvMeta,
        counters: &LaneCounters,
    ) {
        let full = (
            now + Duration::from_secs(1),
            RESETS_PER_SECOND.div_ceil(self.codec.workers),
        );
        let (end, left) = self
            .reset_quota
            .filter(|&(end, _)| now < end)
            .unwrap_or(full);
        self.reset_quota = Some((end, left.saturating_sub(1)));
        if left == 0 {
            return counters.resets_not_shared.add(1);
        }
        counters.resets_shared.add(1);
        for (worker, inbox) in (0..).zip(&*self.workers) {
            // Junk must leave room for the datagrams of live connections.
            if worker != self.worker {
                let has_room = inbox.capacity() > INBOX_LEN / 2;
                if !(has_room && deliver(inbox, meta, datagram)) {
                    counters.resets_not_shared.add(1);
                }
            }
        }
    }

    /// A worker whose socket was dropped reads nothing, so this one takes its new clients.
    fn or_stand_in(&self, worker: u32) -> u32 {
        if !self.workers[worker as usize].is_closed() {
            return worker;
        }
        self.stand_in_warning.call_once(|| {
            tracing::warn!(
                "worker {} takes new clients for worker {worker}, whose socket is gone; unless the server is stopping, serve every socket of `into_sockets`",
                self.worker
            );
        });
        self.worker
    }

    fn forward(
        &self,
        (generation, worker): Owner,
        bytes: &[u8],
        meta: &RecvMeta,
        counters: &LaneCounters,
    ) {
        let meta = RecvMeta {
            len: bytes.len(),
            ..*meta
        };
        if generation != self.codec.generation {
            let lane = self.listener * self.codec.workers + worker;
            let counter = if self.processes.forward(generation, lane, &meta, bytes) {
                &counters.to_older_process
            } else {
                &counters.drop_to_other_process
            };
            counter.add(meta.datagram_count());
        } else if deliver(&self.workers[worker as usize], &meta, bytes) {
            counters.strays_forwarded.add(meta.datagram_count());
        } else {
            counters.drop_stray.add(meta.datagram_count());
        }
    }
}

/// Returns whether the inbox had room. Its reader takes the length from the bytes.
fn deliver(inbox: &mpsc::Sender<Misrouted>, &meta: &RecvMeta, bytes: &[u8]) -> bool {
    let Ok(slot) = inbox.try_reserve() else {
        return false;
    };
    let bytes = bytes.into();
    slot.send(Misrouted { meta, bytes });
    true
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;
    use crate::packet::{
        cid::tests::{long_packet, short_packet},
        datagram::retain_batches,
    };

    struct Alone;

    impl OtherProcesses for Alone {
        fn running(&self) -> u64 {
            0
        }

        fn is_retired(&self) -> bool {
            false
        }

        fn forward(&self, _: u32, _: u32, _: &RecvMeta, _: &[u8]) -> bool {
            false
        }
    }

    /// Gives the batches to worker 0, and returns the datagrams that each worker ends up with.
    fn steer(
        exchange: &mut [Exchange],
        batches: &[Vec<Vec<u8>>],
        counters: &LaneCounters,
    ) -> Vec<Vec<Vec<u8>>> {
        let now = Instant::now();
        let mut storage = vec![[0; 4096]; 2 * INBOX_LEN];
        let mut buffers: Vec<_> = storage.iter_mut().map(|b| IoSliceMut::new(b)).collect();
        let mut metas = vec![RecvMeta::default(); buffers.len()];
        for ((batch, buffer), meta) in batches.iter().zip(&mut buffers).zip(&mut metas) {
            (meta.len, meta.stride) = (copy_truncating(buffer, &batch.concat()), batch[0].len());
        }
        let mut filled =
            retain_batches(&mut buffers, &mut metas[..batches.len()], |batch, meta| {
                Some(exchange[0].forward_misrouted(now, batch, meta, counters))
                    .filter(|&len| len > 0)
            });
        let mut cx = Context::from_waker(Waker::noop());
        let mut received = Vec::new();
        for lane in exchange {
            if lane.worker > 0 {
                filled = lane.poll_receive(&mut cx, &mut buffers, &mut metas, counters);
            }
            let datagrams = (buffers.iter().zip(&metas).take(filled))
                .flat_map(|(buffer, meta)| buffer[..meta.len].chunks(meta.stride));
            received.push(datagrams.map(<[u8]>::to_vec).collect());
        }
        received
    }

    #[test]
    fn every_datagram_reaches_its_worker_in_order() {
        let mut rng = fastrand::Rng::with_seed(4);
        let codec = CidCodec::random(1, 3);
        let mut exchange: Vec<_> =
            Exchange::for_listener(codec, Arc::new(Alone), 0, SpreadBy::Program(Arc::default()))
                .collect();
        for _ in 0..50 {
            let mut expected = vec![Vec::new(); 3];
            let mut batches = vec![Vec::new(); rng.usize(1..8)];
            for batch in &mut batches {
                for left in (0..rng.usize(1..6)).rev() {
                    let worker = rng.u32(..3);
                    let mut datagram = short_packet(&codec.issue(worker));
                    datagram.truncate(if left == 0 { rng.usize(20..=33) } else { 33 });
                    expected[worker as usize].push(datagram.clone());
                    batch.push(datagram);
                }
            }
            assert_eq!(
                steer(&mut exchange, &batches, &LaneCounters::default()),
                expected
            );
        }
    }

    #[test]
    fn a_first_packet_stays_unless_the_program_spreads_them() {
        let codec = CidCodec::random(1, 2);
        let packet = (0..=255).map(|byte| long_packet(&[byte; 8]));
        let mut packet =
            packet.filter(|p| matches!(codec.claim(p), Claim::FirstPacket(h) if h % 2 == 1));
        let batches = [vec![packet.next().unwrap()]];
        for (spread_by, worker) in [
            (SpreadBy::Kernel, 0),
            (SpreadBy::Program(Arc::default()), 1),
        ] {
            let mut exchange: Vec<_> =
                Exchange::for_listener(codec, Arc::new(Alone), 0, spread_by).collect();
            assert_eq!(
                steer(&mut exchange, &batches, &LaneCounters::default())[worker],
                batches[0]
            );
        }
    }

    #[test]
    fn a_port_with_quic_shares_a_bounded_number_of_resets() {
        const WORKERS: u32 = 8;
        let (codec, counters) = (CidCodec::random(1, WORKERS), LaneCounters::default());
        let mut exchange: Vec<_> =
            Exchange::for_listener(codec, Arc::new(Alone), 0, SpreadBy::Kernel).collect();
        let mut resets = (0..).map(|byte| short_packet(&[byte; 12]));
        let reset = resets.find(|it| matches!(codec.claim(it), Claim::UnknownId(_)));
        let reset = vec![reset.unwrap()];
        let mut counts = |batches: &[Vec<Vec<u8>>]| {
            Vec::from_iter(
                steer(&mut exchange, batches, &counters)
                    .iter()
                    .map(Vec::len),
            )
        };
        assert_eq!(counts(std::slice::from_ref(&reset))[..2], [1, 0]);

        let mut batches = vec![reset; 600];
        batches.insert(0, vec![long_packet(&codec.issue(0))]);
        assert_eq!(counts(&batches), [601, 512, 512, 512, 512, 512, 512, 512]);
        assert_eq!(counters.resets_not_shared.get(), 600 - 512);

        // A new second, in which the others are slow to read.
        for _ in 0..2 {
            exchange[0].reset_quota = None;
            for _ in 0..512 {
                let meta = RecvMeta::default();
                exchange[0].share_reset(Instant::now(), &[0x40], &meta, &counters);
            }
        }
        assert_eq!(exchange[1].inbox.len(), INBOX_LEN / 2);
        assert_eq!(counters.resets_not_shared.get(), 600 - 512 + 7 * 512);
    }

    #[test]
    fn a_full_inbox_drops_and_counts() {
        let (codec, counters) = (CidCodec::random(1, 2), LaneCounters::default());
        let mut exchange: Vec<_> =
            Exchange::for_listener(codec, Arc::new(Alone), 0, SpreadBy::Program(Arc::default()))
                .collect();
        let batches = vec![vec![short_packet(&codec.issue(1))]; INBOX_LEN + 5];
        assert_eq!(
            steer(&mut exchange, &batches, &counters)[1].len(),
            INBOX_LEN
        );
        assert_eq!(counters.drop_stray.get(), 5);
    }
}
