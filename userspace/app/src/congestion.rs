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

#[cfg(test)]
mod tests {
    use std::{net::SocketAddr, time::Duration};

    use quinn_proto::{
        ClientConfig, DatagramEvent, Endpoint, ServerConfig, crypto::rustls::QuicClientConfig,
    };

    use super::*;
    use crate::{Service, Trust, connection::HANDSHAKE_TIMEOUT, fetch};

    const SERVER: usize = 1;

    /// How long a stock client takes to get in, if it does in time. `delay` gets a datagram's sender,
    /// time and length, and loses it by returning `None`.
    fn shake_hands(
        server: &Arc<ServerConfig>,
        mut delay: impl FnMut(usize, Duration, usize) -> Option<u64>,
    ) -> Option<Duration> {
        let tls = Trust::Anyone.client_config(fetch::ALPN).unwrap();
        let client = ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls).unwrap()));
        let start = Instant::now();
        let addresses = [1, 2].map(|last| SocketAddr::from(([10, 0, 0, last], 443)));
        let mut endpoints = [None, Some(server.clone())]
            .map(|config| Endpoint::new(Default::default(), config, true, None));
        let dialled = endpoints[0].connect(start, client, addresses[1], "localhost");
        let mut connections = [Some(dialled.unwrap().1), None];
        let (mut now, mut link) = (start, Vec::new());
        while now < start + HANDSHAKE_TIMEOUT {
            for (side, connection) in connections.iter_mut().enumerate() {
                let Some(connection) = connection else {
                    continue;
                };
                connection.handle_timeout(now);
                let mut datagram = Vec::new();
                while connection.poll_transmit(now, 1, &mut datagram).is_some() {
                    let datagram = std::mem::take(&mut datagram);
                    if let Some(millis) = delay(side, now - start, datagram.len()) {
                        link.push((now + Duration::from_millis(millis), 1 - side, datagram));
                    }
                }
                if side != SERVER && !connection.is_handshaking() {
                    return (!connection.is_closed()).then(|| now - start);
                }
            }
            let timers = connections
                .iter_mut()
                .flatten()
                .filter_map(|it| it.poll_timeout());
            now = now.max(timers.chain(link.iter().map(|it| it.0)).min().unwrap());
            for (_, side, datagram) in link.extract_if(.., |it| it.0 <= now) {
                let (endpoint, from, reply) =
                    (&mut endpoints[side], addresses[1 - side], &mut Vec::new());
                match endpoint.handle(now, from, None, None, datagram[..].into(), reply) {
                    Some(DatagramEvent::ConnectionEvent(_, event)) => {
                        connections[side].as_mut().unwrap().handle_event(event);
                    }
                    Some(DatagramEvent::NewConnection(incoming)) => {
                        connections[side] =
                            Some(endpoint.accept(incoming, now, reply, None).unwrap().1);
                    }
                    _ => {}
                }
            }
        }
        None
    }

    fn is_stuck_on_bad_link(server: &Arc<ServerConfig>, seed: u64) -> bool {
        let mut rng = fastrand::Rng::with_seed(seed);
        let delay = |side: usize, time: Duration, _| {
            if time.as_secs() >= 2 {
                return Some(1);
            }
            // As when a host waits for its neighbour's address.
            let millis = if rng.u8(..10) == 0 { 1000 } else { 1 };
            (rng.u8(..10) >= [1, 7][side]).then_some(millis)
        };
        shake_hands(server, delay).is_none()
    }

    #[test]
    fn a_handshake_has_time_for_the_servers_fourth_hello() {
        // Bare acknowledgements are lost too. They would have the client probe sooner.
        let server = Service::new(Default::default()).unwrap().config().into();
        let delay = |side, time: Duration, len| {
            (side != SERVER || (time.as_secs() >= 6 && len > 100)).then_some(1)
        };
        let time = shake_hands(&server, delay).unwrap();
        assert!(time.as_secs() >= 20, "{time:?}");
    }

    #[test]
    fn a_handshake_survives_losses_that_leave_stock_quinn_stuck() {
        let ours = Service::new(Default::default()).unwrap().config();
        let mut stock = ours.clone();
        stock.transport_config(Arc::default());
        let [stock, ours] = [stock, ours].map(Arc::new).map(|server| {
            Vec::from_iter((0..400).filter(|&seed| is_stuck_on_bad_link(&server, seed)))
        });
        println!("stuck: {stock:?} with quinn's Cubic");
        assert!(!stock.is_empty(), "quinn is mended, so this module can go");
        assert_eq!(ours, [0; 0]);
    }
}
