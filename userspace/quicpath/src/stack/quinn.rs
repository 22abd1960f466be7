//! A lane as the socket of a quinn endpoint.

use std::{
    cell::Cell,
    io::{self, IoSliceMut},
    net::SocketAddr,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use quinn::{
    AsyncUdpSocket, Endpoint, EndpointConfig, Runtime, ServerConfig, TokioRuntime, UdpPoller,
    crypto::{AeadKey, CryptoError, HandshakeTokenKey},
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
    lane::{Refusal, parts::LaneParts},
    packet::datagram::{Ecn, Transmit},
    takeover::keys::{TokenCipher, TokenKey},
};

// `try_send` does not say whose datagrams it has. But a connection polls for writability just
// before it, and again just after a refusal, all on one thread. These hold a `Poller::id`.
thread_local! {
    static POLLED_LAST: Cell<usize> = const { Cell::new(0) };
    static REFUSED: Cell<Option<(usize, Refusal)>> = const { Cell::new(None) };
}

impl AsyncUdpSocket for SharedLane {
    fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [udp::RecvMeta],
    ) -> Poll<io::Result<usize>> {
        self.poll_receive(cx, buffers, metas, |ours| udp::RecvMeta {
            addr: ours.source,
            dst_ip: ours.destination,
            ecn: udp::EcnCodepoint::from_bits(Ecn::bits(ours.ecn)),
            len: ours.len,
            stride: ours.stride,
        })
    }

    fn try_send(&self, transmit: &udp::Transmit<'_>) -> io::Result<()> {
        let transmit = Transmit {
            destination: transmit.destination,
            source: transmit.src_ip,
            ecn: transmit.ecn.and_then(|ecn| Ecn::from_bits(ecn as u8)),
            contents: transmit.contents,
            segment_size: transmit.segment_size,
        };
        let sender = POLLED_LAST.take();
        self.send(&transmit)?.map_err(|refusal| {
            REFUSED.set(Some((sender, refusal)));
            io::ErrorKind::WouldBlock.into()
        })
    }

    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(Poller {
            lane: self,
            wait: Wait::default(),
        })
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.local_addr)
    }

    fn max_transmit_segments(&self) -> usize {
        self.max_transmit_segments
    }

    fn max_receive_segments(&self) -> usize {
        self.max_receive_segments
    }

    fn may_fragment(&self) -> bool {
        self.may_fragment
    }
}

/// One for each connection.
#[derive(Debug)]
struct Poller {
    lane: Arc<SharedLane>,
    wait: Wait,
}

impl Poller {
    fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

impl UdpPoller for Poller {
    fn poll_writable(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let id = self.id();
        let Self { lane, wait } = &mut *self;
        if let Some((refused, refusal)) = REFUSED.get()
            && refused == id
        {
            REFUSED.set(None);
            ready!(wait.after(refusal, lane, cx));
        }
        ready!(wait.poll_pause(cx));
        POLLED_LAST.set(id);
        Poll::Ready(Ok(()))
    }
}

impl Socket {
    /// Returns the arguments for [`quinn::Endpoint::new_with_abstract_socket`]. The configuration
    /// may be changed, except for its connection ID generator and its reset key.
    ///
    /// The socket works on any thread, for as long as the current tokio runtime runs.
    ///
    /// # Panics
    ///
    /// If that runtime lacks I/O or time.
    pub fn open(self) -> Result<(Arc<dyn AsyncUdpSocket>, EndpointConfig), Error> {
        let config = endpoint_config(&self);
        Ok((
            SharedLane::open(self.lane, &self.settings, Owner::Caller)?.0,
            config,
        ))
    }
}

pub(crate) fn quinn_socket(parts: LaneParts) -> Result<Arc<dyn AsyncUdpSocket>, Error> {
    Ok(SharedLane::open(parts, &Default::default(), Owner::Caller)?.0)
}

impl Engine for Endpoint {
    type Config = ServerConfig;

    fn open(
        socket: Socket,
        config: Option<ServerConfig>,
        owner: Owner,
    ) -> Result<(Self, JoinHandle<io::Result<()>>), Error> {
        let settings = endpoint_config(&socket);
        let (lane, flush_task) = SharedLane::open(socket.lane, &socket.settings, owner)?;
        let runtime: Arc<dyn Runtime> = match owner {
            Owner::Worker(_) => lane.home.clone(),
            Owner::Caller => Arc::new(TokioRuntime),
        };
        let endpoint = Self::new_with_abstract_socket(settings, config, lane, runtime);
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

implement_traits!(quinn, quinn_proto, socket: Arc<dyn AsyncUdpSocket>, id: &quinn::ConnectionId);

/// The user's settings, with the socket's own IDs and reset key.
pub(super) fn endpoint_config(socket: &Socket) -> EndpointConfig {
    let (identity, chosen) = (
        socket.identity.clone(),
        socket.settings.endpoint_config.clone(),
    );
    let reset_key = Arc::new(identity.clone());
    let mut config = chosen.unwrap_or_else(|| EndpointConfig::new(reset_key.clone()));
    config.reset_key(reset_key);
    config.cid_generator(move || Box::new(identity.clone()));
    config
}

impl HandshakeTokenKey for TokenKey {
    fn aead_from_hkdf(&self, random_bytes: &[u8]) -> Box<dyn AeadKey> {
        Box::new(self.for_token(random_bytes))
    }
}

impl AeadKey for TokenCipher {
    fn seal(&self, data: &mut Vec<u8>, context: &[u8]) -> Result<(), CryptoError> {
        self.encrypt(data, context).ok_or(CryptoError)
    }

    fn open<'a>(&self, data: &'a mut [u8], context: &[u8]) -> Result<&'a mut [u8], CryptoError> {
        self.decrypt(data, context).ok_or(CryptoError)
    }
}
