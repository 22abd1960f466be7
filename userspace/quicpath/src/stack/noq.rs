//! A lane as the socket of a noq endpoint. A connection's paths share one generator, so all their
//! IDs name its worker.

use std::{
    io::{self, IoSliceMut},
    net::SocketAddr,
    num::NonZeroUsize,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use noq::{
    AsyncUdpSocket, Endpoint, EndpointConfig, Runtime, ServerConfig, TokioRuntime, UdpSender,
    crypto::{CryptoError, HandshakeTokenKey},
    udp,
};
use tokio::task::JoinHandle;

use super::{
    alike::implement_traits,
    shared::{SharedLane, Wait},
    socket::{CLOSE_REASON, Engine, Owner, Socket},
};
use crate::{
    error::{During, Error},
    lane::parts::LaneParts,
    packet::datagram::{Ecn, Transmit},
    takeover::keys::TokenKey,
};

#[derive(Debug)]
struct Adapter(Arc<SharedLane>);

impl AsyncUdpSocket for Adapter {
    fn poll_recv(
        &mut self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [udp::RecvMeta],
    ) -> Poll<io::Result<usize>> {
        self.0.poll_receive(cx, buffers, metas, |ours| {
            let mut theirs = udp::RecvMeta::default();
            (theirs.addr, theirs.dst_ip) = (ours.source, ours.destination);
            (theirs.len, theirs.stride) = (ours.len, ours.stride);
            theirs.ecn = udp::EcnCodepoint::from_bits(Ecn::bits(ours.ecn));
            theirs
        })
    }

    fn create_sender(&self) -> Pin<Box<dyn UdpSender>> {
        Box::pin(Sender {
            lane: self.0.clone(),
            wait: Wait::default(),
        })
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.0.local_addr)
    }

    fn max_receive_segments(&self) -> NonZeroUsize {
        at_least_one(self.0.max_receive_segments)
    }

    fn may_fragment(&self) -> bool {
        self.0.may_fragment
    }
}

/// One for each connection, and one for the endpoint's own answers.
#[derive(Debug)]
struct Sender {
    lane: Arc<SharedLane>,
    wait: Wait,
}

impl UdpSender for Sender {
    /// It tries even during a pause: the endpoint's next answer is for another peer.
    fn poll_send(
        mut self: Pin<&mut Self>,
        transmit: &udp::Transmit<'_>,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        let transmit = Transmit {
            destination: transmit.destination,
            source: transmit.src_ip,
            ecn: transmit.ecn.and_then(|ecn| Ecn::from_bits(ecn as u8)),
            contents: transmit.contents,
            segment_size: transmit.segment_size,
        };
        let Self { lane, wait } = &mut *self;
        while let Err(refusal) = lane.send(&transmit)? {
            ready!(wait.after(refusal, lane, cx));
        }
        Poll::Ready(Ok(()))
    }

    fn max_transmit_segments(&self) -> NonZeroUsize {
        at_least_one(self.lane.max_transmit_segments)
    }
}

fn at_least_one(count: usize) -> NonZeroUsize {
    NonZeroUsize::new(count).unwrap_or(NonZeroUsize::MIN)
}

impl Socket {
    /// As [`Self::open`], for [`noq::Endpoint::new_with_abstract_socket`].
    pub fn open_noq(self) -> Result<(Box<dyn AsyncUdpSocket>, EndpointConfig), Error> {
        let config = endpoint_config(&self)?;
        let (lane, _) = SharedLane::open(self.lane, &self.settings, Owner::Caller)?;
        Ok((Box::new(Adapter(lane)), config))
    }
}

pub(crate) fn noq_socket(parts: LaneParts) -> Result<Box<dyn AsyncUdpSocket>, Error> {
    let (lane, _) = SharedLane::open(parts, &Default::default(), Owner::Caller)?;
    Ok(Box::new(Adapter(lane)))
}

fn endpoint_config(socket: &Socket) -> Result<EndpointConfig, Error> {
    if socket.settings.endpoint_config.is_some() {
        return Err(Error::InvalidSettings(
            "`Builder::endpoint_config` is for quinn; change the configuration that `Socket::open_noq` returns".into(),
        ));
    }
    let identity = socket.identity.clone();
    let mut config = EndpointConfig::new(Arc::new(identity.clone()));
    config.cid_generator(Arc::new(move || Box::new(identity.clone())));
    Ok(config)
}

impl Engine for Endpoint {
    type Config = ServerConfig;

    fn open(
        socket: Socket,
        config: Option<ServerConfig>,
        owner: Owner,
    ) -> Result<(Self, JoinHandle<io::Result<()>>), Error> {
        let settings = endpoint_config(&socket)?;
        let (lane, flush_task) = SharedLane::open(socket.lane, &socket.settings, owner)?;
        let runtime: Arc<dyn Runtime> = match owner {
            Owner::Worker(_) => lane.home.clone(),
            Owner::Caller => Arc::new(TokioRuntime),
        };
        let endpoint =
            Self::new_with_abstract_socket(settings, config, Box::new(Adapter(lane)), runtime);
        Ok((endpoint.during("create an endpoint")?, flush_task))
    }

    fn set_server_config(&self, config: ServerConfig) {
        self.set_server_config(Some(config));
    }

    fn close(&self) {
        self.close(0u32.into(), CLOSE_REASON);
    }

    fn wait_idle(&self) -> impl Future<Output = ()> {
        self.wait_idle()
    }
}

implement_traits!(noq, noq, socket: Box<dyn AsyncUdpSocket>, id: noq::ConnectionId);

/// Tells noq's tokens from quinn's, which may have the same key and have another format.
const CONTEXT: &[u8] = b"noq";

impl HandshakeTokenKey for TokenKey {
    fn seal(&self, nonce: u128, data: &mut Vec<u8>) -> Result<(), CryptoError> {
        let cipher = self.for_token(&nonce.to_le_bytes());
        cipher.encrypt(data, CONTEXT).ok_or(CryptoError)
    }

    fn open<'a>(&self, nonce: u128, data: &'a mut [u8]) -> Result<&'a [u8], CryptoError> {
        let cipher = self.for_token(&nonce.to_le_bytes());
        Ok(cipher.decrypt(data, CONTEXT).ok_or(CryptoError)?)
    }
}
