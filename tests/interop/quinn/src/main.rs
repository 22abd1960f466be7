//! Fetches files into the working directory. It takes the same arguments as the other drivers.

mod http3;
mod perf;

use std::{
    env,
    net::{SocketAddr, UdpSocket},
    process::ExitCode,
    sync::Arc,
};

use anyhow::{Result, anyhow, bail};
use quinn::{
    ClientConfig, Endpoint,
    crypto::rustls::QuicClientConfig,
    rustls::{
        self, CipherSuite, RootCertStore,
        pki_types::{CertificateDer, pem::PemObject},
    },
};

use http3::Http3;

const ANY_PORT: &str = "[::]:0";

fn main() -> ExitCode {
    if let Err(error) = run() {
        eprintln!("{error:#}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn run() -> Result<()> {
    let args = Vec::from_iter(env::args().skip(1));
    let [ip, port, name, authority, behaviour, files @ ..] = &args[..] else {
        bail!("give an address, a port, a name, an authority's file, a behaviour, and files");
    };
    let server = SocketAddr::new(ip.parse()?, port.parse()?);
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(async {
        let mut endpoint = Endpoint::client(ANY_PORT.parse()?)?;
        endpoint.set_default_client_config(config(authority, behaviour)?);
        converse(&endpoint, server, name, behaviour, files).await?;
        endpoint.wait_idle().await;
        Ok(())
    })
}

fn config(authority: &str, behaviour: &str) -> Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(authority)?)?;
    #[expect(deprecated, reason = "it is what quinn takes by default")]
    let mut provider = rustls::crypto::ring::default_provider();
    if behaviour == "chacha20" {
        let chacha20 = CipherSuite::TLS13_CHACHA20_POLY1305_SHA256;
        (provider.cipher_suites).sort_by_key(|suite| suite.suite() != chacha20);
    }
    let mut tls = rustls::ClientConfig::builder_with_provider(provider.into())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_root_certificates(roots)
        .with_no_client_auth();
    let protocol = if behaviour == "perf" { "perf" } else { "h3" };
    tls.alpn_protocols = vec![protocol.into()];
    tls.enable_early_data = behaviour == "early-data";
    Ok(ClientConfig::new(Arc::new(QuicClientConfig::try_from(
        tls,
    )?)))
}

async fn converse(
    endpoint: &Endpoint,
    server: SocketAddr,
    name: &str,
    behaviour: &str,
    mut files: &[String],
) -> Result<()> {
    if let ("resume" | "early-data", [first, rest @ ..]) = (behaviour, files) {
        // The tickets come ahead of the response.
        let http3 = Http3::over(endpoint.connect(server, name)?.await?, name).await?;
        http3.save(first).await?;
        http3.close();
        files = rest;
    }
    let connecting = endpoint.connect(server, name)?;
    let quic = if behaviour == "early-data" {
        let early = connecting.into_0rtt();
        early.map_err(|_| anyhow!("no ticket allows 0-RTT"))?.0
    } else {
        connecting.await?
    };
    if behaviour == "perf" {
        return perf::exchange(&quic).await;
    }

    let http3 = Http3::over(quic.clone(), name).await?;
    match behaviour {
        // Neither of these is allowed before the handshake is confirmed.
        "update-keys" => {
            http3.save("page.html").await?;
            quic.force_key_update();
        }
        "migrate" => {
            http3.save("page.html").await?;
            endpoint.rebind(UdpSocket::bind(ANY_PORT)?)?;
        }
        _ => {}
    }
    let mut requests = tokio::task::JoinSet::new();
    for file in files {
        let (http3, file, behaviour) = (http3.clone(), file.clone(), behaviour.to_owned());
        requests.spawn(async move { http3.ask(&behaviour, &file).await });
    }
    while let Some(ended) = requests.join_next().await {
        ended??;
    }
    http3.close();
    Ok(())
}
