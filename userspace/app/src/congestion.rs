//! quinn's Cubic, without a deadlock in the handshake.
//!
//! A client that lacks a part of the server's hello has no keys to acknowledge what follows it. Those
//! packets can fill the congestion window for good, and quinn then never sends the lost part again:
//! it probes only where something is in flight. So an early loss always earns one datagram, as RFC 9002
//! §7.3.2 allows.

use std::{any::Any, sync::Arc, time::Instant};

use quinn::congestion::{Controller, ControllerFactory, ControllerMetrics, Cubic, CubicConfig};
use quinn_proto::RttEstimator;

/// Far more than all the copies of a hello that a client acknowledges.
const EARLY_BYTES: u64 = 16 << 10;

#[derive(Default)]
pub(crate) struct Factory(Arc<CubicConfig>);

impl ControllerFactory for Factory {
    fn build(self: Arc<Self>, now: Instant, mtu: u16) -> Box<dyn Controller> {
        Box::new(Unblocking {
            cubic: Cubic::new(self.0.clone(), now, mtu),
            mtu,
            acknowledged: 0,
            in_flight: 0,
            least_window: 0,
        })
    }
}

#[derive(Clone)]
struct Unblocking {
    cubic: Cubic,
    mtu: u16,
    acknowledged: u64,
    /// It errs on the high side between two acknowledgements.
    in_flight: u64,
    /// Until the next send.
    least_window: u64,
}

impl Controller for Unblocking {
    fn on_sent(&mut self, now: Instant, bytes: u64, last_packet: u64) {
        self.in_flight += bytes;
        self.least_window = 0;
        self.cubic.on_sent(now, bytes, last_packet);
    }

    fn on_ack(
        &mut self,
        now: Instant,
        sent: Instant,
        bytes: u64,
        is_idle: bool,
        rtt: &RttEstimator,
    ) {
        self.acknowledged += bytes;
        self.cubic.on_ack(now, sent, bytes, is_idle, rtt);
    }

    fn on_end_acks(&mut self, now: Instant, in_flight: u64, is_idle: bool, largest: Option<u64>) {
        self.in_flight = in_flight;
        self.cubic.on_end_acks(now, in_flight, is_idle, largest);
    }

    fn on_congestion_event(&mut self, now: Instant, sent: Instant, is_persistent: bool, lost: u64) {
        self.in_flight = self.in_flight.saturating_sub(lost);
        if lost > 0 && self.acknowledged < EARLY_BYTES {
            self.least_window = self.in_flight + u64::from(self.mtu) + 1;
        }
        (self.cubic).on_congestion_event(now, sent, is_persistent, lost);
    }

    fn on_mtu_update(&mut self, mtu: u16) {
        self.mtu = mtu;
        self.cubic.on_mtu_update(mtu);
    }

    fn window(&self) -> u64 {
        self.cubic.window().max(self.least_window)
    }

    fn metrics(&self) -> ControllerMetrics {
        self.cubic.metrics()
    }

    fn clone_box(&self) -> Box<dyn Controller> {
        Box::new(self.clone())
    }

    fn initial_window(&self) -> u64 {
        self.cubic.initial_window()
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}
