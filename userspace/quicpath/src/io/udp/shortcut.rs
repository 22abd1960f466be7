//! Sends on a lane's kernel socket from any thread, without the lane.

use std::{
    net::UdpSocket,
    os::fd::AsFd,
    sync::{Arc, RwLock},
};

use super::{bind::dscp_of, control::Dscp, messages::sendmsg};
use crate::{
    packet::{counters::LaneCounters, datagram::Transmit},
    sync::{read_lock, write_lock},
};

pub(crate) struct Shortcut {
    /// `None` once closed.
    udp: RwLock<Option<Arc<UdpSocket>>>,
    dscp: Dscp,
    counters: Arc<LaneCounters>,
}

impl Shortcut {
    pub(super) fn new(udp: &Arc<UdpSocket>, counters: Arc<LaneCounters>) -> Self {
        Self {
            udp: Some(udp.clone()).into(),
            dscp: dscp_of(udp),
            counters,
        }
    }

    /// Returns whether the train has left. If not, give it to the lane, which deals with every error.
    pub(crate) fn send(&self, train: &Transmit<'_>) -> bool {
        let has_left =
            (read_lock(&self.udp).as_ref()).is_some_and(|it| sendmsg(it.as_fd(), train, self.dscp));
        if has_left {
            let counters = &*self.counters;
            counters.tx_bytes.add_shared(train.contents.len() as u64);
            counters.tx_socket.add_shared(train.datagram_count() as u64);
            counters.tx_socket_trains.add_shared(1);
            counters.tx_socket_batches.add_shared(1);
        }
        has_left
    }

    /// Waits for the sends in progress, which would keep the port.
    pub(crate) fn close(&self) {
        *write_lock(&self.udp) = None;
    }
}
