//! The loop's way out: the connections on the agenda build their trains in turn.

use std::time::Instant;

use quinn_proto::ConnectionHandle;

use super::{
    agenda::Agenda,
    connection_state::{ConnectionState, HeldTrain, Place, Release},
    endpoint_state::EndpointState,
    parked::Parked,
};
use crate::{
    lane::{seam::Lane, sender::Refusal},
    packet::datagram::{Ecn, MAX_TRAIN_BYTES, Transmit},
};

/// A turn stops sending after about this many datagrams, so that the loop receives again soon.
const DATAGRAMS_PER_TURN: usize = 256;
/// The connections share those equally, but shorter trains would cost more than they gain. quinn
/// gives a connection as many at a time.
const SMALLEST_SHARE: usize = 20;

pub(super) struct Outlet {
    /// Every train is built here, so a connection keeps no buffer.
    train: Vec<u8>,
    longest_train: usize,
    parked: Parked,
}

impl Outlet {
    pub(super) fn new(longest_train: usize) -> Self {
        Self {
            train: Vec::new(),
            longest_train,
            parked: Parked::default(),
        }
    }

    /// Gives each connection on the agenda one turn at most. Those with more go to its end.
    pub(super) fn send(&mut self, lane: &mut Lane, endpoint: &mut EndpointState, agenda: &Agenda) {
        let mut now = Instant::now();
        for (transmit, contents) in endpoint.replies.drain(..) {
            // The lane counts a refusal, and the peer asks again.
            let _ = commit(lane, now, &transmit, &contents);
        }
        let waiting = agenda.len();
        let share = (DATAGRAMS_PER_TURN / waiting.max(1)).max(SMALLEST_SHARE);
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
            if total >= DATAGRAMS_PER_TURN {
                break;
            }
        }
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
            match commit(lane, *now, &held.transmit, &held.contents) {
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
            match commit(lane, *now, &transmit, contents) {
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
    pub(super) fn release(&mut self, now: Instant, endpoint: &mut EndpointState) {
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
fn commit(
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
    let request = transmit.request();
    let room = lane.reserve(now, request)?;
    room.commit(transmit.contents, transmit.segment_size, transmit.ecn);
    Ok(request.datagrams)
}
