//! From a server's name to a connection, for the commands that are clients.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs},
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, anyhow};
use futures_util::future::select_ok;
use http::uri::Authority;
use quicpath_app::{Trust, engine::Endpoint, fetch};
use quinn::{
    ClientConfig, ConnectionError, TransportConfig, TransportErrorCode,
    crypto::rustls::QuicClientConfig,
};
use tokio::time::{sleep, timeout};

/// The head start of each address over the next (RFC 8305 §5).
const STAGGER: Duration = Duration::from_millis(250);
/// A reader that pauses must not cost the connection.
const KEEP_ALIVE: Duration = Duration::from_secs(5);
const CLOSING_TIME: Duration = Duration::from_millis(20);
/// TLS's `no_application_protocol`.
const NO_PROTOCOL_ALERT: u8 = 120;

#[derive(clap::Args)]
pub(crate) struct DialFlags {
    /// How long a handshake may take, such as 500ms or 1m
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = parse_time)]
    connect_timeout: Duration,
}

#[derive(Clone)]
pub(crate) struct Dialer {
    /// As the certificate should have it.
    name: String,
    addresses: Vec<SocketAddr>,
    config: ClientConfig,
    protocol: &'static [u8],
    time_limit: Duration,
}

/// A bare number is seconds.
pub(crate) fn parse_time(text: &str) -> Result<Duration, &'static str> {
    let time = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    time.filter(|time| (1..1 << 40).contains(&time.as_millis()))
        .ok_or("give a time from 1ms up, such as 500ms, 10s or 2m")
}

pub(crate) fn parse_server(text: &str, default_port: u16) -> Result<(String, u16), &'static str> {
    if text.parse::<IpAddr>().is_ok() {
        return Ok((text.into(), default_port));
    }
    let split = |authority: Authority| {
        let port = match authority.as_str().strip_prefix(authority.host())? {
            "" => default_port,
            _ => authority.port_u16()?,
        };
        Some((authority.host().into(), port))
    };
    (text.parse().ok().and_then(split)).ok_or("give HOST or HOST:PORT, such as [::1]:4433")
}

pub(crate) fn resolve(host: &str, port: u16) -> Result<Vec<SocketAddr>> {
    let found = (unbracketed(host), port).to_socket_addrs();
    let found = found.map_err(|error| anyhow!("cannot find {host:?}: {error}; check its spelling"));
    Ok(found?.collect())
}

fn unbracketed(host: &str) -> &str {
    host.trim_start_matches('[').trim_end_matches(']')
}

impl DialFlags {
    pub(crate) fn dialer(
        &self,
        name: &str,
        addresses: Vec<SocketAddr>,
        trust: Trust<'_>,
        protocol: &'static [u8],
    ) -> Result<Dialer> {
        let tls = QuicClientConfig::try_from(trust.client_config(protocol)?)?;
        let (mut config, mut transport) =
            (ClientConfig::new(Arc::new(tls)), TransportConfig::default());
        transport.keep_alive_interval(Some(KEEP_ALIVE));
        config.transport_config(transport.into());
        Ok(Dialer {
            name: unbracketed(name).into(),
            addresses,
            config,
            protocol,
            time_limit: self.connect_timeout,
        })
    }
}

impl Dialer {
    /// `::` reaches both families, but a host may have no IPv6.
    pub(crate) fn local_ip(&self) -> IpAddr {
        let has_ipv6 = || std::net::UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)).is_ok();
        if self.addresses.iter().any(SocketAddr::is_ipv6) && has_ipv6() {
            Ipv6Addr::UNSPECIFIED.into()
        } else {
            Ipv4Addr::UNSPECIFIED.into()
        }
    }

    /// Races the addresses. Later connections go straight to the winner.
    pub(crate) async fn connect<E: Endpoint>(&mut self, endpoint: &E) -> Result<E::Connection> {
        // An address that refused says more than one that was silent.
        let (failed, mut failures) = tokio::sync::mpsc::channel(1);
        let attempts = (0..).zip(&self.addresses).map(|(turn, &address)| {
            let (this, failed) = (&*self, &failed);
            Box::pin(async move {
                if turn > 0 {
                    sleep(STAGGER * turn).await;
                }
                let connected = this.connect_to(endpoint, address).await;
                connected
                    .map(|connection| (address, connection))
                    .map_err(|error| _ = failed.try_send(error))
            })
        });
        let winner = timeout(self.time_limit, select_ok(attempts)).await;
        let winner = winner.ok().and_then(Result::ok).map(|(winner, _)| winner);
        let (address, connection) =
            winner.ok_or_else(|| failures.try_recv().unwrap_or_else(|_| self.silence()))?;
        self.addresses = vec![address];
        Ok(connection)
    }

    async fn connect_to<E: Endpoint>(
        &self,
        endpoint: &E,
        address: SocketAddr,
    ) -> Result<E::Connection> {
        let connecting = endpoint.connect_with(self.config.clone(), address, &self.name);
        let connecting = connecting
            .map_err(|error| anyhow!("cannot dial {address}: {error}; check the address"));
        connecting?
            .await
            .map_err(|error| self.explain(address, &error))
    }

    fn silence(&self) -> anyhow::Error {
        anyhow!(
            "no answer from {:?} within {:?}; check that a QUIC server listens there, and that no \
             firewall or NAT rule is in the way",
            self.addresses,
            self.time_limit
        )
    }

    fn explain(&self, address: SocketAddr, error: &ConnectionError) -> anyhow::Error {
        // The reason for a close is the peer's text.
        let cause = error
            .to_string()
            .escape_debug()
            .to_string()
            .replace("\\\"", "\"");
        match error {
            ConnectionError::TimedOut => self.silence(),
            ConnectionError::ConnectionClosed(close)
                if close.error_code == TransportErrorCode::crypto(NO_PROTOCOL_ALERT) =>
            {
                let remedy = match self.protocol {
                    fetch::ALPN => "check the address and the port",
                    _ => "turn that on there (quicpath has `serve --perf`)",
                };
                anyhow!(
                    "{address} does not speak {}; {remedy}",
                    self.protocol.escape_ascii()
                )
            }
            ConnectionError::TransportError(error) if error.reason.contains("certificate") => {
                // quinn passes on only the text of rustls's error.
                let says = |words| error.reason.contains(words);
                let remedy = if says("expired") || says("not valid yet") {
                    "check this host's clock, have the certificate renewed"
                } else if says("not valid for name") {
                    "use a name that it has"
                } else {
                    "name its issuer with --cacert"
                };
                anyhow!(
                    "the certificate of {address} is not trusted: {cause}; {remedy}, or skip the \
                     check with --insecure"
                )
            }
            _ => anyhow!("the handshake with {address} failed: {cause}; look at the server's log"),
        }
    }
}

/// Gives the closes time to leave. Waiting until they can no longer be repeated is not worth it.
pub(crate) async fn hang_up(endpoint: &impl Endpoint, code: u32) {
    endpoint.close(code.into(), b"");
    let _ = timeout(CLOSING_TIME, endpoint.wait_idle()).await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_has_a_unit_or_is_seconds() {
        for (text, millis) in [("2", 2000), ("0.5", 500), ("250ms", 250), ("1m", 60_000)] {
            assert_eq!(parse_time(text), Ok(Duration::from_millis(millis)));
        }
        for text in ["", "0", "-1", "NaN", "inf", "1e19", "soon"] {
            assert!(parse_time(text).is_err(), "{text}");
        }
    }
}
