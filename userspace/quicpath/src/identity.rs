//! What makes a server the same one to its clients, across restarts and takeovers.

use std::{net::SocketAddr, sync::Arc};

use quinn::{EndpointConfig, crypto::HandshakeTokenKey};

use crate::{
    Builder, Error, Predecessor,
    cid::{CidCodec, GENERATIONS, Generator},
    keys::{self, ResetKey, Secret},
    quic_lb::Issuer,
    succession::Relatives,
    topology::Topology,
};

pub(crate) struct Identity {
    pub(crate) secret: Secret,
    pub(crate) codec: CidCodec,
    pub(crate) relatives: Arc<Relatives>,
    pub(crate) quic_lb: Option<Arc<Issuer>>,
    /// If not, quinn's own key for tokens will do, or the one that the application gave it.
    outlives_process: bool,
}

impl Identity {
    pub(crate) fn new(
        settings: &Builder,
        topology: Topology,
        predecessor: Option<&Predecessor>,
        fallbacks: &mut Vec<String>,
    ) -> Result<Self, Error> {
        let mut secret = predecessor.map_or_else(Secret::random, |old| old.offer.secret);
        if let Some(path) = &settings.key_file {
            match keys::read_or_create(path, secret, fallbacks)? {
                stored if predecessor.is_none() => secret = stored,
                stored if stored == secret => {}
                _ => fallbacks.push(format!(
                    "not using the keys in {path:?}: a takeover keeps the running server's; restart to change them"
                )),
            }
        }
        let relatives = predecessor.map_or_else(Arc::default, |old| old.relatives.clone());
        Ok(Self {
            codec: CidCodec {
                key: secret.cid_key(),
                generation: predecessor.map_or(rand::random_range(..GENERATIONS), |old| {
                    old.offer.next_generation
                }),
                relatives: relatives.running(),
                workers: topology.workers,
                lanes: topology.lane_count(),
            },
            quic_lb: settings
                .quic_lb
                .as_ref()
                .map(Issuer::new)
                .transpose()?
                .map(Arc::new),
            outlives_process: settings.key_file.is_some() || settings.is_upgradable,
            secret,
            relatives,
        })
    }

    /// For the lane of this generator. `first` is the first address, and `None` for a client's port.
    pub(crate) fn endpoint_config(
        &self,
        settings: &Builder,
        generator: &Generator,
        first: Option<SocketAddr>,
    ) -> EndpointConfig {
        let mut config = settings.endpoint_config.clone();
        if let Some(first) = first {
            let server_id = settings
                .quic_lb
                .as_ref()
                .map_or(&[][..], |lb| &lb.server_id);
            let shared = self.secret.reset_key(first, server_id);
            config.reset_key(Arc::new(ResetKey::new(shared, generator.clone())));
        } else {
            // No later process has this port, so nobody else needs its key.
            config.reset_key(Arc::new(Secret::random()));
        }
        config
    }

    pub(crate) fn token_key(&self) -> Option<Arc<dyn HandshakeTokenKey>> {
        self.outlives_process.then(|| self.secret.token_key())
    }
}
