//! The client that every contender faces: stock quinn, with one cipher, MTU and set of windows.

mod bottleneck;
mod flood;
mod lossy;
mod session;
mod tcp;
mod tls;

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream};
use quicpath::{Backend, Builder};
use quicpath_app::{
    datagram_load::{self, Deliveries, FAN_OUT_ALPN},
    fetch::{self, Fetcher},
    load::{self, Outcome, Pace},
    perf,
};
use quicpath_bench::Port;
use quicpath_lab::{CLIENT_V4, Entered, Host, Lab, SERVER_V4};
use quinn::{
    Connection, ConnectionError, Endpoint, EndpointConfig, TokioRuntime, TransportErrorCode,
};

pub(crate) use bottleneck::Bottleneck;
pub(crate) use flood::Flood;
pub(crate) use lossy::LossyLink;

use crate::{
    case::{Handshake, Load},
    contender::Contender,
    setup::{Protocol, Setup},
};
use session::Session;
use tls::Tls;

/// What fits a 1,500-byte MTU over IPv6, and so what quinn probes up to.
const MAX_DATAGRAM: u16 = 1452;
const HANDSHAKES_AT_ONCE: usize = 32;

/// Where the client's sockets are, and whom they talk to.
pub(crate) struct Place {
    /// `None` outside the lab.
    pub(crate) host: Option<Host>,
    pub(crate) iface: Option<String>,
    pub(crate) server: SocketAddr,
    pub(crate) is_scattered: bool,
}

pub(crate) struct Client {
    dialer: Arc<Dialer>,
    sessions: Vec<Arc<Session>>,
    /// So that a load with few requests outstanding still gets round to every connection.
    requests_made: usize,
}

struct Dialer {
    place: Place,
    protocol: Protocol,
    over_tcp: bool,
    tls: Tls,
    endpoints: Vec<Endpoint>,
    resumptions_tried: AtomicUsize,
}

impl Place {
    /// Each client then dials an address of its own in 10.78.0.0/16, and the client's host turns
    /// that into its source. As many sockets would take gigabytes of quinn's buffers.
    pub(crate) fn scatter(&mut self, lab: &Lab) -> Result<()> {
        lab.server
            .run(&format!("ip route add 10.78.0.0/16 via {CLIENT_V4}"))?;
        lab.client.run(&format!(
            "ip route add 10.78.0.0/16 via {SERVER_V4}
             nft 'table ip scatter {{
                 chain leaving {{
                     type filter hook postrouting priority 0
                     ip daddr 10.78.0.0/16 ip saddr set ip daddr ip daddr set {SERVER_V4}
                 }}
                 chain arriving {{
                     type filter hook prerouting priority 0
                     ip daddr 10.78.0.0/16 ip saddr set ip daddr ip daddr set {CLIENT_V4}
                 }}
             }}'"
        ))?;
        self.is_scattered = true;
        Ok(())
    }

    fn server_for(&self, client: usize) -> SocketAddr {
        if !self.is_scattered {
            return self.server;
        }
        let [.., high, low] = client.to_be_bytes();
        ([10, 78, high, low], self.server.port()).into()
    }

    fn enter(&self) -> Result<Option<Entered>> {
        self.host.as_ref().map(Host::enter).transpose()
    }

    fn any_ip(&self) -> IpAddr {
        match self.server {
            SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        }
    }

    fn socket(&self) -> Result<UdpSocket> {
        let _there = self.enter()?;
        Ok(quicpath_bench::socket(
            (self.any_ip(), 0).into(),
            Port::Exclusive,
        )?)
    }

    fn endpoint(&self, on_xdp: bool) -> Result<Endpoint> {
        let mut config = EndpointConfig::default();
        config.max_udp_payload_size(MAX_DATAGRAM)?;
        if !on_xdp {
            return Ok(Endpoint::new(
                config,
                None,
                self.socket()?,
                Arc::new(TokioRuntime),
            )?);
        }
        let _there = self.enter()?;
        let mut builder = Builder::new()
            .whole_batches(true)
            .backend(Backend::Xdp)
            .endpoint_config(config)
            .dial_from(self.any_ip());
        if let Some(name) = &self.iface {
            builder = builder.interface(name);
        }
        Ok(builder.bind()?.into_client()?)
    }
}

impl Client {
    pub(crate) fn new(
        place: Place,
        setup: &Setup,
        contender: Contender,
        certificate: Vec<u8>,
    ) -> Result<Self> {
        let (over_tcp, on_xdp) = (contender == Contender::NginxTcp, contender.has_xdp_client());
        let (alpn, endpoints) = match setup.protocol {
            Protocol::Http if over_tcp => (tcp::ALPN, 0),
            Protocol::Http => (fetch::ALPN, setup.sockets),
            Protocol::Perf | Protocol::Echo => (perf::ALPN, setup.sockets),
            Protocol::FanOut => (FAN_OUT_ALPN, setup.sockets),
            Protocol::UdpEcho => (perf::ALPN, 0),
        };
        let endpoints = (0..endpoints).take(if on_xdp { 1 } else { usize::MAX });
        let dialer = Dialer {
            endpoints: endpoints
                .map(|_| place.endpoint(on_xdp))
                .collect::<Result<_>>()?,
            tls: Tls::new(certificate, alpn)?,
            protocol: setup.protocol,
            resumptions_tried: 0.into(),
            place,
            over_tcp,
        };
        Ok(Self {
            dialer: dialer.into(),
            sessions: Vec::new(),
            requests_made: 0,
        })
    }

    /// Opens connections until there are this many, and has each new one make this request.
    pub(crate) async fn connect(&mut self, total: usize, download: Option<u64>) -> Result<()> {
        let dialer = &self.dialer;
        let open = |number| async move {
            let session = dialer.session(number).await?;
            if let Some(download) = download {
                session.request(0, download).await?;
            }
            anyhow::Ok(Arc::new(session))
        };
        let new = stream::iter(self.sessions.len()..total)
            .map(open)
            .buffer_unordered(HANDSHAKES_AT_ONCE);
        self.sessions.extend(new.try_collect::<Vec<_>>().await?);
        Ok(())
    }

    /// The loads of DATAGRAM frames set their own pace, and only they can lose anything.
    pub(crate) async fn run(&mut self, load: Load) -> Result<Deliveries> {
        let size = load.download as usize;
        match self.dialer.protocol {
            Protocol::Echo => datagram_load::echo(&self.connections(), size, load.until).await,
            Protocol::FanOut => datagram_load::fan_out(&self.connections(), size, load.until).await,
            Protocol::Perf | Protocol::Http | Protocol::UdpEcho => Ok(Deliveries {
                outcome: self.make_requests(load).await?,
                lost: 0,
            }),
        }
    }

    fn connections(&self) -> Vec<Connection> {
        self.sessions.iter().filter_map(|it| it.quic()).collect()
    }

    async fn make_requests(&mut self, load: Load) -> Result<Outcome> {
        let (dialer, sessions, first) = (
            self.dialer.clone(),
            self.sessions.clone(),
            self.requests_made,
        );
        let outcome = load::run(load.pace, load.until, move |number| {
            let (dialer, session) = (dialer.clone(), (first + number).checked_rem(sessions.len()));
            let session = session
                .filter(|_| matches!(load.handshake, Handshake::None | Handshake::Beside))
                .map(|index| sessions[index].clone());
            async move {
                match session {
                    Some(session) => session.request(load.upload, load.download).await,
                    // Boxed, so that the other kind of request stays small.
                    None => Box::pin(dialer.request_anew(first + number, load)).await,
                }
            }
        });
        let outcome = tokio::select! {
            outcome = outcome => outcome?,
            Err(error) = self.dialer.keep_connecting(), if load.handshake == Handshake::Beside => return Err(error),
        };
        self.requests_made += outcome.requests() as usize;
        Ok(outcome)
    }

    /// The share of attempts to resume since the last call that the server accepted.
    pub(crate) fn resumed_share(&self) -> Option<f64> {
        let (tried, refused) = (
            self.dialer.resumptions_tried.swap(0, Relaxed),
            self.dialer.tls.take_refusals(),
        );
        (tried > 0).then(|| 1.0 - refused as f64 / tried as f64)
    }

    pub(crate) fn change_ports(&self) -> Result<()> {
        let Dialer {
            endpoints, place, ..
        } = &*self.dialer;
        for endpoint in endpoints {
            endpoint.rebind(place.socket()?)?;
        }
        Ok(())
    }
}

impl Dialer {
    async fn session(&self, number: usize) -> Result<Session> {
        Ok(match self.protocol {
            Protocol::Perf | Protocol::Echo | Protocol::FanOut => {
                Session::Perf(self.dial(number, Handshake::Full).await?)
            }
            Protocol::Http if self.over_tcp => Session::Tcp(Box::new(
                tcp::Http1::connect(&self.place, self.tls.for_tcp())
                    .await?
                    .into(),
            )),
            Protocol::Http => {
                Session::Http3(Fetcher::new(self.dial_for_http3(number).await?).await?)
            }
            Protocol::UdpEcho => {
                let socket = tokio::net::UdpSocket::from_std(self.place.socket()?)?;
                socket.connect(self.place.server).await?;
                Session::UdpEcho(socket)
            }
        })
    }

    /// nginx cuts the ID of quinn's random reserved transport parameter to 16 bits. Now and then
    /// it mistakes that for a real one, and refuses the handshake.
    async fn dial_for_http3(&self, client: usize) -> Result<Connection> {
        loop {
            let dialled = self.dial(client, Handshake::Full).await;
            let cause = dialled.as_ref().err().and_then(anyhow::Error::downcast_ref);
            let is_mistaken = matches!(cause, Some(ConnectionError::ConnectionClosed(close))
                if close.error_code == TransportErrorCode::TRANSPORT_PARAMETER_ERROR);
            if !is_mistaken {
                return dialled;
            }
        }
    }

    async fn request_anew(&self, number: usize, load: Load) -> Result<()> {
        let client = match load.pace {
            Pace::Closed(clients) if !self.place.is_scattered => number % clients,
            _ => number,
        };
        let connection = self.dial(client, load.handshake).await?;
        if load.upload + load.download > 0 {
            perf::request(&connection, load.upload, load.download).await?;
        }
        Ok(())
    }

    /// Ends only with an error.
    async fn keep_connecting(&self) -> Result<()> {
        const AT_ONCE: usize = 16;
        let dial = |client| self.dial(client, Handshake::Full);
        let connections = stream::iter(0..).map(dial).buffer_unordered(AT_ONCE);
        connections.try_for_each(async |_| Ok(())).await
    }

    /// Each client has its own name for the server, and so its own tickets.
    async fn dial(&self, client: usize, handshake: Handshake) -> Result<Connection> {
        let resumes = handshake == Handshake::Resumed;
        self.resumptions_tried.fetch_add(resumes.into(), Relaxed);
        let endpoint = &self.endpoints[client % self.endpoints.len()];
        Ok(endpoint
            .connect_with(
                self.tls.for_quic(resumes),
                self.place.server_for(client),
                &tls::server_name(client),
            )?
            .await?)
    }
}
