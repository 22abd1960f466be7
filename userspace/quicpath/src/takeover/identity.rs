//! What makes a server the same one to its clients, across restarts and takeovers.

use std::{net::SocketAddr, path::PathBuf, sync::Arc};

use super::{
    generations::Generations,
    key_file,
    keys::{Secret, TokenKey},
    predecessor::Predecessor,
};
use crate::{
    error::Error,
    fallback::{FallbackKind, Fallbacks},
    lane::misrouted::OtherProcesses,
    packet::{
        cid::{self, CidCodec, GENERATIONS},
        quic_lb::{QuicLb, QuicLbSettings},
        topology::Topology,
    },
};

#[derive(Debug, Clone, Default)]
pub(crate) struct IdentitySettings {
    pub(crate) key_file: Option<PathBuf>,
    pub(crate) quic_lb: Option<QuicLbSettings>,
    pub(crate) is_upgradable: bool,
}

pub(crate) struct Identity {
    pub(crate) secret: Secret,
    pub(crate) codec: CidCodec,
    pub(crate) generations: Arc<Generations>,
    quic_lb: Option<QuicLb>,
    server_id: Vec<u8>,
    outlives_process: bool,
}

impl Identity {
    pub(crate) fn new(
        settings: &IdentitySettings,
        topology: Topology,
        predecessor: Option<&Predecessor>,
        fallbacks: &Fallbacks,
    ) -> Result<Self, Error> {
        let mut secret = predecessor.map_or_else(Secret::random, |old| old.offer.secret);
        if let Some(path) = &settings.key_file {
            let stored = key_file::read_or_create(path, secret, fallbacks)?;
            if predecessor.is_none() {
                secret = stored;
            } else if stored != secret {
                fallbacks.note(
                    FallbackKind::KeyFile,
                    format!("not using the keys in {path:?}"),
                    Error::unavailable(
                        "a takeover keeps the running server's",
                        "restart to change them",
                    ),
                );
            }
        }
        let (generation, generations) = match predecessor {
            Some(old) => (old.offer.next_generation, old.generations.clone()),
            None => (rand::random_range(..GENERATIONS), Arc::default()),
        };
        let quic_lb = settings.quic_lb.as_ref();
        Ok(Self {
            secret,
            codec: CidCodec {
                key: secret.cid_key(),
                generation,
                other_generations: generations.running(),
                workers: topology.workers,
                lanes: topology.lane_count(),
            },
            generations,
            quic_lb: quic_lb.map(QuicLb::new),
            server_id: quic_lb.map_or(Vec::new(), |settings| settings.server_id.clone()),
            outlives_process: settings.key_file.is_some() || settings.is_upgradable,
        })
    }

    /// All listening lanes share a reset key, by the server's first address, so that any of them can
    /// reset the clients of a process that has ended. A client's lane has no such address: no later
    /// process has its port, so nobody else needs its key.
    pub(crate) fn of_lane(
        self: &Arc<Self>,
        lane: u32,
        first_address: Option<SocketAddr>,
    ) -> LaneIdentity {
        let decoy_key = Secret::random();
        let shared_key = |address| self.secret.reset_key(address, &self.server_id);
        LaneIdentity {
            server: self.clone(),
            lane,
            reset_key: first_address.map_or(decoy_key, shared_key),
            decoy_key,
            token_key: first_address.and(self.token_key()),
        }
    }

    /// `None` if the stack's own key for tokens will do, or the one that the application gave it.
    pub(crate) fn token_key(&self) -> Option<TokenKey> {
        self.outlives_process.then(|| self.secret.token_key())
    }
}

/// What a QUIC stack needs to issue one lane's connection IDs and their reset tokens.
#[derive(Clone)]
pub(crate) struct LaneIdentity {
    server: Arc<Identity>,
    lane: u32,
    reset_key: Secret,
    /// Gives tokens that end no connection.
    decoy_key: Secret,
    /// See [`Identity::token_key`].
    pub(crate) token_key: Option<TokenKey>,
}

impl LaneIdentity {
    pub(crate) fn issue_id(&self) -> [u8; cid::LEN] {
        let prefix = (self.server.quic_lb.as_ref()).map_or_else(rand::random, QuicLb::prefix);
        self.server.codec.tagged(prefix, self.lane)
    }

    /// See [`CidCodec::may_reset`].
    pub(crate) fn may_reset(&self, id: &[u8]) -> bool {
        let mut codec = self.server.codec;
        codec.other_generations = self.server.generations.running();
        codec.may_reset(id, self.lane)
    }

    /// Never gives away the token of a connection that another lane or process has.
    pub(crate) fn reset_key_for(&self, id: &[u8]) -> &Secret {
        if self.may_reset(id) {
            &self.reset_key
        } else {
            &self.decoy_key
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lanes_own_ids_and_those_of_ended_processes_get_the_stored_key() {
        let server = Arc::new(Identity {
            secret: Secret::random(),
            codec: CidCodec::random(2, 1),
            generations: Arc::default(),
            quic_lb: None,
            server_id: Vec::new(),
            outlives_process: true,
        });
        let identity = server.of_lane(0, Some(([192, 0, 2, 1], 443).into()));
        server.generations.expect_newer(1 << 5);
        for (generation, lane, gets_it) in
            [(0, 0, true), (0, 1, false), (5, 0, false), (6, 1, true)]
        {
            let id = CidCodec {
                generation,
                ..server.codec
            }
            .issue(lane);
            assert_eq!(*identity.reset_key_for(&id) == identity.reset_key, gets_it);
        }
    }
}
