//! TLS, for the server over QUIC and TCP, and for the clients.

mod certificate;
mod hello;
mod padding;
mod pem;
mod quic;
mod sessions;
mod tcp;
mod trust;

use std::sync::Arc;

use anyhow::Result;
use rustls::crypto::{CryptoProvider, SupportedKxGroup, aws_lc_rs};

use crate::traces::key_log;
pub(crate) use certificate::Certificate;
pub use certificate::self_signed;
use hello::ByGroup;
pub use hello::provider;
pub(crate) use quic::Slot;
use sessions::Sessions;
pub(crate) use tcp::TcpTls;
pub use trust::Trust;

/// For QUIC with these protocols, and for HTTP/1.1 over TCP.
pub(crate) fn server_configs(
    certificate: Arc<Certificate>,
    protocols: &[&[u8]],
) -> Result<(quinn::ServerConfig, TcpTls)> {
    let sessions = Arc::new(Sessions::new()?);
    let configs = ByGroup::new(|group| {
        let mut tls = server_config(&certificate, group)?;
        tls.alpn_protocols = protocols.iter().map(|name| name.to_vec()).collect();
        // A ticket works once, so early data cannot be replayed.
        tls.session_storage = sessions.clone();
        tls.max_early_data_size = u32::MAX;
        Ok(tls)
    })?;
    let quic = quinn::ServerConfig::with_crypto(Arc::new(quic::Config::new(configs, sessions)?));

    // There is no early data over TCP, so these tickets need no record.
    let ticketer = aws_lc_rs::Ticketer::new()?;
    let tcp = ByGroup::new(|group| {
        let mut tls = server_config(&certificate, group)?;
        tls.alpn_protocols = vec![b"http/1.1".into(), b"http/1.0".into()];
        tls.ticketer = ticketer.clone();
        Ok(tls)
    })?;
    Ok((quic, TcpTls(tcp)))
}

fn server_config(
    certificate: &Arc<Certificate>,
    group: &'static dyn SupportedKxGroup,
) -> Result<rustls::ServerConfig> {
    let provider = CryptoProvider {
        kx_groups: vec![group],
        ..provider()
    };
    let mut tls = rustls::ServerConfig::builder_with_provider(provider.into())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_no_client_auth()
        .with_cert_resolver(certificate.clone());
    tls.key_log = key_log();
    Ok(tls)
}

#[cfg(test)]
mod tests {
    use bytes::BytesMut;
    use quinn::{
        ConnectionId, Side,
        crypto::{
            self, ClientConfig, Keys, ServerConfig,
            rustls::{HandshakeData, QuicClientConfig},
        },
    };
    use quinn_proto::transport_parameters::TransportParameters;

    use super::*;

    fn config() -> Arc<dyn ServerConfig> {
        let certificate = Certificate::load(None).unwrap().into();
        server_configs(certificate, &[b"h3"]).unwrap().0.crypto
    }

    /// A client's session and the server's, after their handshake.
    fn established() -> [Box<dyn crypto::Session>; 2] {
        let parameters = TransportParameters::read(Side::Client, &mut &[][..]).unwrap();
        let client = QuicClientConfig::try_from(Trust::Anyone.client_config(b"h3").unwrap());
        let client = Arc::new(client.unwrap()).start_session(1, "localhost", &parameters);
        let mut ends = [client.unwrap(), config().start_session(1, &parameters)];
        for from in [0, 1, 0, 1] {
            for _packet_space in 0..3 {
                let mut flight = Vec::new();
                ends[from].write_handshake(&mut flight);
                if !flight.is_empty() {
                    ends[1 - from].read_handshake(&flight).unwrap();
                }
            }
        }
        assert!(ends.iter().all(|end| !end.is_handshaking()));
        ends
    }

    #[test]
    fn after_the_handshake_the_protocol_is_known_and_keys_keep_changing() {
        let [mut client, mut server] = established();
        let hello = server.handshake_data().unwrap().downcast::<HandshakeData>();
        assert_eq!(hello.unwrap().protocol.unwrap(), b"h3");
        for _ in 0..3 {
            let [theirs, ours] = [&mut client, &mut server].map(|it| it.next_1rtt_keys().unwrap());
            for (from, to) in [(theirs.local, ours.remote), (ours.local, theirs.remote)] {
                let mut packet = BytesMut::from(&[7; 20][..]);
                from.encrypt(1, &mut packet, 0);
                assert!(to.decrypt(1, &[], &mut packet).is_ok());
                assert_eq!(packet[..], [7; 4]);
            }
        }
    }

    #[test]
    fn padding_is_cut_from_every_initial_but_the_first() {
        let id = ConnectionId::new(&[7; 8]);
        let [client, server] = established();
        let opened_len = |keys: Keys| {
            let mut packet = BytesMut::zeroed(1216);
            let sealer = client.initial_keys(&id, Side::Client).packet.local;
            sealer.encrypt(0, &mut packet, 0);
            assert!(keys.packet.remote.decrypt(0, &[], &mut packet).is_ok());
            packet.len()
        };
        assert_eq!(opened_len(config().initial_keys(1, &id).unwrap()), 1200);
        assert_eq!(opened_len(server.initial_keys(&id, Side::Server)), 1);
    }

    /// RFC 9001, section 6.
    #[test]
    fn a_key_update_message_is_error_0x010a() {
        let [_, mut server] = established();
        let error = server.read_handshake(&[24, 0, 0, 1, 0]).unwrap_err();
        assert_eq!(u64::from(error.code), 0x010a);
    }
}
