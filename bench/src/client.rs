//! The client that every contender faces: stock quinn, with one cipher, key exchange, MTU and set
//! of windows.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use httparse::{EMPTY_HEADER, Response, Status};
use quicpath::{Backend, Builder};
use quicpath_app::{
    Trust,
    fetch::{self, Fetcher},
    measure::{
        load::{self, FAN_OUT_ALPN, Outcome, Pace},
        stock,
    },
    perf,
};
use quinn::{
    Connection, ConnectionError, Endpoint, EndpointConfig, TokioRuntime, TransportConfig,
    TransportErrorCode, crypto::rustls::QuicClientConfig,
};
use rustls::{client::Resumption, crypto::aws_lc_rs::kx_group::X25519, version::TLS13};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt},
    net::{TcpSocket, TcpStream, UdpSocket},
    sync::Mutex,
    time::timeout,
};
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::{
    catalog::{Contender, Handshake, Load, Protocol, Setup, Twist},
    path::Place,
    server::SERVER_DOMAIN,
};

/// What fits a 1,500-byte MTU over IPv6, and so what quinn probes up to.
const MAX_DATAGRAM: u16 = 1452;
/// Connections idle while other servers are measured, and time out after 30 s.
const KEEP_ALIVE: Duration = Duration::from_secs(15);
const TICKETS: usize = 4096;
/// An XDP program takes it for a short header.
static ECHO_PAYLOAD: [u8; 1200] = [0x40; _];
const ECHO_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Client {
    dialer: Arc<Dialer>,
    sessions: Vec<Arc<Session>>,
    /// So that a load with few requests outstanding still gets round to every connection.
    requests_made: usize,
}

struct Dialer {
    place: Place,
    protocol: Protocol,
    endpoints: Vec<Endpoint>,
    /// Only for a server on TCP.
    tcp: Option<TlsConnector>,
    full: quinn::ClientConfig,
    resuming: quinn::ClientConfig,
    resumptions_tried: AtomicUsize,
    /// The certificates that those got. A resumed handshake has none.
    resumptions_refused: Arc<AtomicUsize>,
}

/// One connection, in any of the protocols.
enum Session {
    Perf(Connection),
    Http3(Fetcher),
    /// Requests take turns.
    Http1(Box<Mutex<TlsStream<TcpStream>>>),
    UdpEcho(UdpSocket),
}

impl Client {
    pub(crate) fn new(
        place: Place,
        setup: &Setup,
        contender: &Contender,
        iface: Option<&str>,
    ) -> Result<Self> {
        let over_tcp = contender.has(Twist::Tcp);
        let (alpn, sockets) = match setup.protocol {
            Protocol::Http if over_tcp => (&b"http/1.1"[..], 0),
            Protocol::Http => (fetch::ALPN, setup.sockets),
            Protocol::Perf | Protocol::Echo => (perf::ALPN, setup.sockets),
            Protocol::FanOut => (FAN_OUT_ALPN, setup.sockets),
            Protocol::UdpEcho => (perf::ALPN, 0),
        };
        let xdp_iface = iface.filter(|_| contender.has(Twist::XdpClient));
        let endpoints = (0..xdp_iface.map_or(sockets, |_| 1)).map(|_| endpoint(&place, xdp_iface));
        let refused = Arc::default();
        let full = tls(alpn, Resumption::disabled(), Arc::default())?;
        let resuming = tls(
            alpn,
            Resumption::in_memory_sessions(TICKETS),
            Arc::clone(&refused),
        )?;
        let dialer = Dialer {
            endpoints: endpoints.collect::<Result<_>>()?,
            place,
            protocol: setup.protocol,
            tcp: over_tcp.then(|| full.clone().into()),
            full: for_quic(full)?,
            resuming: for_quic(resuming)?,
            resumptions_tried: 0.into(),
            resumptions_refused: refused,
        };
        Ok(Self {
            dialer: dialer.into(),
            sessions: Vec::new(),
            requests_made: 0,
        })
    }

    /// Opens connections until there are this many, and has each new one make this request.
    pub(crate) async fn connect(&mut self, total: usize, download: Option<u64>) -> Result<()> {
        let open = async |number| {
            let session = self.dialer.session(number).await?;
            if let Some(download) = download {
                session.request(0, download).await?;
            }
            Ok(Arc::new(session))
        };
        let new = load::connect(self.sessions.len()..total, open).await?;
        self.sessions.extend(new);
        Ok(())
    }

    /// The loads of DATAGRAM frames set their own pace.
    pub(crate) async fn run(&mut self, load: Load) -> Result<Outcome> {
        let size = load.download as usize;
        let connections = || {
            Vec::from_iter(self.sessions.iter().filter_map(|session| match &**session {
                Session::Perf(connection) => Some(connection.clone()),
                _ => None,
            }))
        };
        match self.dialer.protocol {
            Protocol::Echo => load::echo(&connections(), size, load.until()).await,
            Protocol::FanOut => load::fan_out(&connections(), size, load.until()).await,
            Protocol::Perf | Protocol::Http | Protocol::UdpEcho => self.make_requests(load).await,
        }
    }

    async fn make_requests(&mut self, load: Load) -> Result<Outcome> {
        let (dialer, sessions) = (self.dialer.clone(), self.sessions.clone());
        let first = self.requests_made;
        let outcome = load::run(load.pace(), load.until(), move |number| {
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
        let tried = self.dialer.resumptions_tried.swap(0, Relaxed);
        let refused = self.dialer.resumptions_refused.swap(0, Relaxed);
        (tried > 0).then(|| 1.0 - refused as f64 / tried as f64)
    }

    pub(crate) fn change_ports(&self) -> Result<()> {
        for endpoint in &self.dialer.endpoints {
            endpoint.rebind(self.dialer.place.socket()?)?;
        }
        Ok(())
    }
}

fn endpoint(place: &Place, xdp_iface: Option<&str>) -> Result<Endpoint> {
    let mut config = EndpointConfig::default();
    config.max_udp_payload_size(MAX_DATAGRAM)?;
    let Some(iface) = xdp_iface else {
        let runtime = Arc::new(TokioRuntime);
        return Ok(Endpoint::new(config, None, place.socket()?, runtime)?);
    };
    let _there = place.enter()?;
    let builder = Builder::new()
        .whole_batches(true)
        .backend(Backend::Xdp)
        .interface(iface)
        .endpoint_config(config)
        .dial_from(stock::any_ip_like(place.server));
    Ok(builder.bind()?.into_client()?)
}

fn tls(
    protocol: &[u8],
    resumption: Resumption,
    certificates: Arc<AtomicUsize>,
) -> Result<Arc<rustls::ClientConfig>> {
    let mut provider = stock::one_cipher();
    provider.kx_groups = vec![X25519];
    let mut tls = rustls::ClientConfig::builder_with_provider(provider.into())
        .with_protocol_versions(&[&TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Trust::Anyone.verifier(certificates)?)
        .with_no_client_auth();
    (tls.alpn_protocols, tls.resumption) = (vec![protocol.into()], resumption);
    Ok(tls.into())
}

fn for_quic(tls: Arc<rustls::ClientConfig>) -> Result<quinn::ClientConfig> {
    let mut config = quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls)?));
    let mut transport = TransportConfig::default();
    transport.keep_alive_interval(Some(KEEP_ALIVE));
    config.transport_config(transport.into());
    Ok(config)
}

/// Each client has its own name for the server, and so its own tickets.
fn server_name(client: usize) -> String {
    format!("for-{client}.{SERVER_DOMAIN}")
}

impl Dialer {
    async fn session(&self, number: usize) -> Result<Session> {
        Ok(match (self.protocol, &self.tcp) {
            (_, Some(tls)) => Session::Http1(Box::new(self.dial_tcp(tls).await?.into())),
            (Protocol::Http, _) => {
                Session::Http3(Fetcher::new(self.dial_for_http3(number).await?).await?)
            }
            (Protocol::UdpEcho, _) => {
                let socket = UdpSocket::from_std(self.place.socket()?)?;
                socket.connect(self.place.server).await?;
                Session::UdpEcho(socket)
            }
            _ => Session::Perf(self.dial(number, Handshake::Full).await?),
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
        let client = match load.pace() {
            Pace::Closed(clients) if !self.place.is_scattered => number % clients,
            _ => number,
        };
        let connection = self.dial(client, load.handshake).await?;
        if load.upload + load.download > 0 {
            for _ in 0..load.repeats {
                perf::request(&connection, load.upload, load.download).await?;
            }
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

    async fn dial(&self, client: usize, handshake: Handshake) -> Result<Connection> {
        let resumes = handshake == Handshake::Resumed;
        self.resumptions_tried.fetch_add(resumes.into(), Relaxed);
        let config = if resumes { &self.resuming } else { &self.full };
        let (address, name) = (self.place.server_for(client), server_name(client));
        let endpoint = &self.endpoints[client % self.endpoints.len()];
        Ok(endpoint
            .connect_with(config.clone(), address, &name)?
            .await?)
    }

    async fn dial_tcp(&self, tls: &TlsConnector) -> Result<TlsStream<TcpStream>> {
        let there = self.place.enter()?;
        let socket = match self.place.server {
            SocketAddr::V4(_) => TcpSocket::new_v4()?,
            SocketAddr::V6(_) => TcpSocket::new_v6()?,
        };
        drop(there);
        socket.set_nodelay(true)?;
        let stream = socket.connect(self.place.server).await?;
        Ok(tls.connect(server_name(0).try_into()?, stream).await?)
    }
}

impl Session {
    /// Fails unless exactly `download` bytes come back.
    async fn request(&self, upload: u64, download: u64) -> Result<()> {
        let received = match self {
            Self::Perf(connection) => return Ok(perf::request(connection, upload, download).await?),
            Self::Http3(fetcher) => Box::pin(get_by_http3(fetcher.clone(), download)).await?,
            Self::Http1(stream) => get_by_http1(&mut *stream.lock().await, download).await?,
            Self::UdpEcho(socket) => {
                Box::pin(echo(socket, &ECHO_PAYLOAD[..download as usize])).await?
            }
        };
        ensure!(
            received == download,
            "asked for {download} bytes and got {received}"
        );
        Ok(())
    }
}

async fn get_by_http3(mut fetcher: Fetcher, size: u64) -> Result<u64> {
    let url = format!("https://{}/{size}", server_name(0));
    let mut response = fetcher.get(url.parse()?).await?;
    let status = response.head.status;
    ensure!(status.is_success(), "the server answered {status}");
    let mut received = 0;
    while let Some(chunk) = response.next_chunk().await? {
        received += chunk.len() as u64;
    }
    Ok(received)
}

/// For responses that announce their length.
async fn get_by_http1(stream: &mut TlsStream<TcpStream>, size: u64) -> Result<u64> {
    let request = format!("GET /{size} HTTP/1.1\r\nHost: {}\r\n\r\n", server_name(0));
    stream.write_all(request.as_bytes()).await?;
    stream.flush().await?;

    let mut headers = [EMPTY_HEADER; 32];
    let mut head = Response::new(&mut headers);
    let Status::Complete(head_len) = head.parse(stream.fill_buf().await?)? else {
        bail!("the first TLS record does not hold a whole response head");
    };
    let status = head.code.unwrap_or_default();
    ensure!(status == 200, "the server answered {status}");
    let length = (head.headers.iter()).find(|it| it.name.eq_ignore_ascii_case("content-length"));
    let announced: u64 = str::from_utf8(length.context("no Content-Length")?.value)?.parse()?;
    stream.consume(head_len);

    let mut received = 0;
    while received < announced {
        let len = stream.fill_buf().await?.len();
        ensure!(len > 0, "the server closed the connection");
        stream.consume(len);
        received += len as u64;
    }
    Ok(received)
}

/// A lost datagram is sent again.
async fn echo(socket: &UdpSocket, payload: &[u8]) -> Result<u64> {
    loop {
        socket.send(payload).await?;
        if let Ok(received) = timeout(ECHO_TIMEOUT, socket.recv(&mut [0; ECHO_PAYLOAD.len()])).await
        {
            return Ok(received? as u64);
        }
    }
}
