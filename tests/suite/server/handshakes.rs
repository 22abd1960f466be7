//! Key exchange, the choice of protocol, resumption, and the file of secrets.

use std::{
    fs,
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    sync::{Arc, Mutex},
};

use futures_util::{StreamExt, stream};
use quicpath_app::{digest, perf};
use quicpath_lab::{Site, output};
use quinn::{Connecting, Connection, crypto::rustls::QuicClientConfig};
use rustls::{
    ClientConfig, NamedGroup, RootCertStore,
    client::{
        ClientSessionMemoryCache, ClientSessionStore, KeyShareSelection, KeyShareSelector,
        Resumption,
    },
    crypto::{
        ActiveKeyExchange, CryptoProvider, SharedSecret, SupportedKxGroup,
        aws_lc_rs::{
            default_provider,
            kx_group::{SECP256R1, SECP256R1MLKEM768, SECP384R1, X25519, X25519MLKEM768},
        },
    },
    pki_types::{CertificateDer, pem::PemObject},
};

use crate::support::*;

const NAME: &str = "localhost";

/// The groups that a client names, and for how many of the first ones it sends a key share.
#[derive(Debug, Clone, Copy)]
struct Offer(&'static [&'static dyn SupportedKxGroup], usize);

impl KeyShareSelector for Offer {
    fn select_key_shares(
        &self,
        _: Option<usize>,
        _: &[&'static dyn SupportedKxGroup],
    ) -> KeyShareSelection {
        (0..self.1).fold(KeyShareSelection::new(), KeyShareSelection::with)
    }
}

/// With the group that each is to end up with.
static OFFERS: [(Offer, &dyn SupportedKxGroup); 8] = [
    // quinn's default, with the crate `ring`.
    (Offer(&[SECP384R1, X25519, SECP256R1], 1), SECP384R1),
    (Offer(&[SECP384R1], 1), SECP384R1),
    (Offer(&[X25519, X25519MLKEM768, SECP384R1], 1), X25519),
    (Offer(&[SECP256R1, X25519, SECP384R1], 1), SECP256R1),
    (Offer(&[X25519, X25519MLKEM768], 2), X25519MLKEM768),
    (Offer(&[SECP256R1MLKEM768, X25519], 1), SECP256R1MLKEM768),
    (Offer(&[X25519, X25519MLKEM768], 0), X25519MLKEM768),
    (RETRIED, X25519),
];
const DIRECT: Offer = Offer(&[X25519], 1);
const RETRIED: Offer = Offer(&[&Unknown, SECP384R1, X25519], 1);

/// A group that no server has, so that a share for it calls for a HelloRetryRequest.
#[derive(Debug)]
struct Unknown;

impl SupportedKxGroup for Unknown {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, rustls::Error> {
        Ok(Box::new(Self))
    }

    fn name(&self) -> NamedGroup {
        NamedGroup::Unknown(0xfe00)
    }
}

impl ActiveKeyExchange for Unknown {
    fn complete(self: Box<Self>, _: &[u8]) -> Result<SharedSecret, rustls::Error> {
        panic!("the server chose a group that does not exist")
    }

    fn pub_key(&self) -> &[u8] {
        &[7; 32]
    }

    fn group(&self) -> NamedGroup {
        self.name()
    }
}

/// A server with a certificate that clients can trust, and a record of its secrets.
struct Server {
    served: Served,
    client: Client,
    roots: Arc<RootCertStore>,
    site: Site,
}

impl Server {
    fn new(flags: &str) -> Self {
        let (site, mut roots) = (Site::new().unwrap(), RootCertStore::empty());
        site.certify(NAME).unwrap();
        roots
            .add(CertificateDer::from_pem_file(site.path("ca.pem")).unwrap())
            .unwrap();
        let flags = format!("{flags} {}", site.identity("cert.pem"));
        let script = format!("export SSLKEYLOGFILE={:?}", site.path("secrets"));
        let served = Served::after_script(lab(), &flags, &script);
        Self {
            client: served.client(),
            roots: roots.into(),
            served,
            site,
        }
    }

    fn tls(&self, offer: Offer, protocol: &[u8]) -> ClientConfig {
        let provider = CryptoProvider {
            kx_groups: offer.0.into(),
            ..default_provider()
        };
        let mut tls = ClientConfig::builder_with_provider(provider.into())
            .with_protocol_versions(&[&rustls::version::TLS13])
            .unwrap()
            .with_root_certificates(self.roots.clone())
            .with_no_client_auth();
        (tls.alpn_protocols, tls.enable_early_data) = (vec![protocol.into()], true);
        tls.kx_selector = Box::leak(Box::new(offer));
        tls
    }

    fn dial(&self, tls: &ClientConfig, address: SocketAddr) -> Connecting {
        let crypto = QuicClientConfig::try_from(tls.clone()).unwrap();
        let config = quinn::ClientConfig::new(Arc::new(crypto));
        self.client.0.connect_with(config, address, NAME).unwrap()
    }

    /// Also returns the group that was agreed on.
    async fn connect(&self, offer: Offer, protocol: &[u8]) -> (Connection, Option<NamedGroup>) {
        let memory = Arc::new(ClientSessionMemoryCache::new(256));
        let mut tls = self.tls(offer, protocol);
        tls.resumption = Resumption::store(memory.clone());
        let connection = soon(self.dial(&tls, V4)).await.unwrap();
        (connection, memory.kx_hint(&NAME.try_into().unwrap()))
    }

    /// Settings with which a client of the perf protocol has tickets.
    async fn tls_with_tickets(&self) -> ClientConfig {
        let tls = self.tls(DIRECT, perf::ALPN);
        let connection = soon(self.dial(&tls, V4)).await.unwrap();
        // The tickets come ahead of the response.
        transfer(&connection, 0, 1).await;
        tls
    }

    /// Makes a request in 0-RTT, which the server must accept.
    async fn expect_early_data(&self, tls: &ClientConfig, address: SocketAddr) {
        let (connection, is_accepted) = self.dial(tls, address).into_0rtt().unwrap();
        let answered = soon(perf::request(&connection, 0, 1)).await;
        assert!(soon(is_accepted).await, "the ticket was refused");
        answered.unwrap();
    }

    fn count_secrets(&self, label: &str) -> usize {
        let secrets = fs::read_to_string(self.site.path("secrets")).unwrap();
        secrets.matches(label).count()
    }
}

#[tokio::test]
async fn a_key_share_that_the_server_can_use_costs_no_round_trip() {
    let server = Server::new("");
    for (offer, expected) in OFFERS {
        let (connection, group) = server.connect(offer, perf::ALPN).await;
        assert_eq!(group, Some(expected.name()), "of {offer:?}");
        transfer(&connection, 0, 1000).await;
    }
}

#[test]
fn ngtcp2_is_served_with_any_one_group() {
    let served = Served::new(lab(), "");
    let contents = served.put_file(1000);
    for group in ["X25519", "SECP256R1", "SECP384R1"] {
        let folder = tempfile::tempdir().unwrap();
        let mut command = served.lab.client.command("gtlsclient");
        command
            .args(["--quiet", "--exit-on-all-streams-close", "--download=."])
            .arg(format!("--groups=-GROUP-ALL:+GROUP-{group}"))
            .args(["10.77.0.1", "4433", "https://localhost/file"]);
        output(command.current_dir(&folder)).unwrap();
        let download = fs::read(folder.path().join("file")).ok();
        assert!(download.as_ref() == Some(&contents), "with {group}");
    }
}

#[tokio::test]
async fn every_protocol_is_served_with_and_without_a_hello_retry_request() {
    let server = Server::new("");
    let contents = server.served.put_file(1000);
    for offer in [DIRECT, RETRIED] {
        let (connection, _) = server.connect(offer, perf::ALPN).await;
        transfer(&connection, 0, 1000).await;

        let (connection, _) = server.connect(offer, digest::ALPN).await;
        let (mut send, mut receive) = connection.open_bi().await.unwrap();
        send.write_all(b"abc").await.unwrap();
        send.finish().unwrap();
        let sha256 = soon(receive.read_to_end(32)).await.unwrap();
        // The example of FIPS 180.
        assert_eq!(sha256[..8], 0xba78_16bf_8f01_cfea_u64.to_be_bytes());

        let (connection, _) = server.connect(offer, b"h3").await;
        let reply = Http3::over(connection).await.get("/file").await;
        assert!(reply.status == 200 && reply.body == contents);
    }
}

#[tokio::test]
#[ignore = "runs in `cargo xtask slow`"]
async fn a_ticket_outlasts_thousands_of_other_handshakes() {
    let server = Server::new("--workers 2");
    let (tls, mut others) = (
        server.tls_with_tickets().await,
        server.tls(DIRECT, perf::ALPN),
    );
    others.resumption = Resumption::disabled();
    let visit = async |_| {
        let connection = soon(server.dial(&others, V4)).await.unwrap();
        transfer(&connection, 0, 1).await;
    };
    stream::iter(0..7100).for_each_concurrent(32, visit).await;
    server.expect_early_data(&tls, V4).await;
}

#[tokio::test]
async fn a_first_flight_that_is_sent_again_resumes_nothing() {
    let server = Server::new("--workers 2");
    let (tls, record) = (
        server.tls_with_tickets().await,
        Arc::new(Mutex::new(Vec::new())),
    );
    let (host, recording) = (&server.served.lab.client, record.clone());
    let relay = Relay::new(host, V4, move |datagram| {
        recording.lock().unwrap().push(datagram.clone());
        vec![vec![datagram]]
    });
    server.expect_early_data(&tls, relay.address).await;
    let hellos = || server.count_secrets("SERVER_TRAFFIC_SECRET_0");
    let early_keys = || server.count_secrets("CLIENT_EARLY_TRAFFIC_SECRET");
    assert_eq!((hellos(), early_keys()), (2, 1));

    // It passes for a new client's once the server has forgotten the connection.
    let (copier, flight) = (
        Raw::plain(host, "0.0.0.0:0"),
        record.lock().unwrap().clone(),
    );
    soon(async {
        while hellos() == 2 {
            for datagram in &flight {
                copier.send(&Datagram::to(V4, datagram.clone())).await;
            }
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
        }
    })
    .await;
    assert_eq!(early_keys(), 1);
}

/// Makes one request over TCP, and returns the state of TLS after it.
fn over_tcp(server: &Server, tls: &ClientConfig) -> rustls::ClientConnection {
    let _there = server.served.lab.client.enter().unwrap();
    let mut tcp = TcpStream::connect(V4).unwrap();
    tcp.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut client =
        rustls::ClientConnection::new(tls.clone().into(), NAME.try_into().unwrap()).unwrap();
    let (mut stream, mut status) = (rustls::Stream::new(&mut client, &mut tcp), [0; 12]);
    (stream.write_all(b"GET /missing HTTP/1.1\r\nHost: localhost\r\n\r\n")).unwrap();
    stream.read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 404");
    client
}

#[tokio::test]
async fn tcp_takes_the_same_key_shares_even_from_a_hello_in_many_records() {
    let server = Server::new("--https");
    for (offer, expected) in OFFERS {
        let mut shares = offer.0[..offer.1].iter();
        let is_shared = shares.any(|group| group.name() == expected.name());
        for record_len in [None, Some(32)] {
            let mut tls = server.tls(offer, b"http/1.1");
            tls.max_fragment_size = record_len;
            let client = over_tcp(&server, &tls);
            let group = client.negotiated_key_exchange_group().unwrap();
            assert_eq!(group.name(), expected.name(), "of {offer:?}");
            let is_direct = client.handshake_kind() == Some(rustls::HandshakeKind::Full);
            assert_eq!(is_direct, is_shared, "with {offer:?}");
        }
    }
}

#[tokio::test]
async fn a_ticket_for_tcp_outlasts_hundreds_of_other_handshakes() {
    let server = Server::new("--https");
    let new_client = || server.tls(DIRECT, b"http/1.1");
    let tls = new_client();
    over_tcp(&server, &tls);
    for _ in 0..300 {
        over_tcp(&server, &new_client());
    }
    let kind = over_tcp(&server, &tls).handshake_kind();
    assert_eq!(kind, Some(rustls::HandshakeKind::Resumed));
}
