//! The server: its settings, what its workers share, and how an endpoint answers new clients.

use std::{path::PathBuf, rc::Rc, sync::Arc};

use anyhow::Result;
use quinn::{ConnectionId, ServerConfig, TransportConfig};

use crate::{
    admission::{Admission, Verdict},
    budget::Budget,
    congestion,
    connection::{Host, log_failure},
    datagrams::{self, Hall, Room},
    digest,
    engine::{Endpoint, Incoming},
    fetch, input, perf,
    site::Site,
    tally::{HandshakeFailure, Tally, count},
    tls::{self, Certificate},
    traces::Qlog,
};

/// What a [`Service`] offers.
#[derive(Debug, Default)]
pub struct Settings {
    /// The folder to serve, or else a built-in page.
    pub root: Option<PathBuf>,
    /// A certificate chain and its key, or else a self-signed certificate.
    pub identity: Option<(PathBuf, PathBuf)>,
    /// Whether the perf, fan-out and digest protocols are served.
    pub perf: bool,
    /// Whether names that start with a dot are served.
    pub dot_files: bool,
    /// Whether every client must prove its address, and not only under pressure.
    pub always_retries: bool,
    /// The folder for qlog files.
    pub qlog: Option<PathBuf>,
}

/// A file server, and optionally a perf server.
#[derive(Clone)]
pub struct Service(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) site: Arc<Site>,
    pub(crate) tcp_tls: tls::TcpTls,
    certificate: Arc<Certificate>,
    config: ServerConfig,
    admission: Admission,
    /// Only a perf server has one.
    hall: Option<Arc<Hall>>,
    qlog: Option<Qlog>,
}

impl Service {
    /// Opens the root and reads the certificate.
    pub fn new(settings: Settings) -> Result<Self> {
        let site = Arc::new(Site::open(settings.root.as_deref(), settings.dot_files)?);
        let certificate = Arc::new(Certificate::load(settings.identity)?);
        let mut protocols = vec![fetch::ALPN];
        if settings.perf {
            protocols.extend([perf::ALPN, datagrams::FAN_OUT_ALPN, digest::ALPN]);
        }
        let (mut config, tcp_tls) = tls::server_configs(certificate.clone(), &protocols)?;
        config.transport_config(transport(settings.perf).into());
        // They wait only until the worker next accepts.
        config
            .max_incoming(4096)
            .incoming_buffer_size(64 << 10)
            .incoming_buffer_size_total(16 << 20);
        Ok(Self(Arc::new(Shared {
            admission: Admission {
                budget: Budget::default(),
                always_retries: settings.always_retries,
            },
            qlog: settings.qlog.map(Qlog::new).transpose()?,
            hall: settings.perf.then(Arc::default),
            tcp_tls,
            site,
            certificate,
            config,
        })))
    }

    /// The configuration for its endpoints.
    pub fn config(&self) -> ServerConfig {
        self.0.config.clone()
    }

    /// What its clients may hold.
    pub fn budget(&self) -> &Budget {
        &self.0.admission.budget
    }

    /// Looks the root's path up again, which may lead elsewhere by now. After an error the old
    /// folder stays in service.
    pub fn reopen_root(&self) -> Result<()> {
        self.0.site.reopen()
    }

    /// Reads the certificate and key again. After an error the old ones stay in service.
    pub fn reload(&self) -> Result<()> {
        self.0.certificate.reload()
    }

    /// When the chain in service expires, in seconds since 1970.
    pub fn certificate_expiry(&self) -> Option<u64> {
        self.0.certificate.expiry()
    }

    /// Serves the endpoint's clients until it is closed, each in a local task of its own. That winds
    /// down when the future from `leaving` resolves.
    pub async fn serve<E: Endpoint, F: Future<Output = ()> + 'static>(
        &self,
        endpoint: E,
        tally: Arc<Tally>,
        leaving: impl Fn() -> F,
    ) {
        let host = Rc::new(Host {
            site: self.0.site.clone(),
            room: (self.0.hall.clone()).map(|hall| Room::new(hall, tally.clone()).into()),
            tally: tally.clone(),
        });
        while let Some(incoming) = endpoint.accept().await {
            let peer = incoming.remote_address();
            let proved = incoming.remote_address_validated().then(|| peer.ip());
            match self.0.admission.judge(proved, &tally) {
                Verdict::Refuse => {
                    count(&tally.connections_refused);
                    incoming.refuse();
                }
                Verdict::Retry => {
                    count(&tally.retries_sent);
                    // A client that has had its Retry is refused.
                    drop(incoming.retry());
                }
                Verdict::Accept(account) => {
                    let accepted = match self.config_with_qlog(incoming.orig_dst_cid()) {
                        None => incoming.accept(),
                        Some(config) => incoming.accept_with(config.into()),
                    };
                    match accepted {
                        Ok(connecting) => host.spawn(connecting, account, leaving()),
                        Err(error) => {
                            tally.count_failure(HandshakeFailure::Hello);
                            log_failure(peer, &error);
                        }
                    }
                }
            }
        }
    }

    /// The configuration for one connection, if it gets a qlog file.
    fn config_with_qlog(&self, id: ConnectionId) -> Option<ServerConfig> {
        let stream = self.0.qlog.as_ref()?.stream(id)?;
        let (mut config, mut transport) = (self.config(), transport(self.0.hall.is_some()));
        transport.qlog_stream(Some(stream));
        config.transport_config(transport.into());
        Some(config)
    }
}

fn transport(perf: bool) -> TransportConfig {
    let mut transport = TransportConfig::default();
    transport
        .congestion_controller_factory(Arc::new(congestion::Factory::default()))
        .receive_window(input::FIRST_WINDOW.into())
        // HTTP/3 needs three. With more than twelve, quinn starts with a table of twice the size.
        .max_concurrent_uni_streams(8u32.into())
        .datagram_receive_buffer_size(perf.then_some(datagrams::RECEIVE_BUFFER_LEN))
        .datagram_send_buffer_size(datagrams::SEND_BUFFER_LEN);
    if !perf {
        // A file server reads only headers, so it need not allow what quinn would for an upload.
        transport.stream_receive_window((128u32 << 10).into());
    }
    transport
}

#[cfg(test)]
mod tests {
    use std::{
        net::SocketAddr,
        time::{Duration, Instant},
    };

    use quinn_proto::{ClientConfig, DatagramEvent, Endpoint, crypto::rustls::QuicClientConfig};

    use super::*;
    use crate::{connection::QUIC_HANDSHAKE_TIMEOUT, tls::Trust};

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
        while now < start + QUIC_HANDSHAKE_TIMEOUT {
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
        assert!(
            !stock.is_empty(),
            "quinn is mended, so congestion.rs can go"
        );
        assert_eq!(ours, [0; 0]);
    }
}
