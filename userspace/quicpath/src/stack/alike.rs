//! The traits that quinn and its fork noq have alike, each in its own crate.

/// Gives a stack our runtime, connection IDs and reset key. Its own would depend on which TLS
/// provider a user has turned on. `$proto` is the crate with its generator of IDs.
macro_rules! implement_traits {
    ($stack:ident, $proto:ident, socket: $socket:ty, id: $id:ty) => {
        const _: () = {
            use std::{
                io,
                net::UdpSocket,
                pin::Pin,
                sync::Arc,
                time::{Duration, Instant},
            };

            use $proto::{ConnectionId, ConnectionIdGenerator, InvalidCid};
            use $stack::crypto::{CryptoError, HmacKey};
            use $stack::{AsyncTimer, Runtime, ServerConfig, TokioRuntime};

            use $crate::packet::cid;
            use $crate::stack::{
                shared::{Home, refuse_rebind},
                socket::EngineConfig,
            };
            use $crate::takeover::{
                identity::LaneIdentity,
                keys::{Secret, TokenKey},
            };

            impl EngineConfig for ServerConfig {
                fn set_token_key(&mut self, key: TokenKey) {
                    self.token_key(Arc::new(key));
                }

                fn ignore_new_clients(&mut self) {
                    self.max_incoming(0);
                }
            }

            impl Runtime for Home {
                /// Only a connection's own task calls this.
                fn new_timer(&self, deadline: Instant) -> Pin<Box<dyn AsyncTimer>> {
                    TokioRuntime.new_timer(deadline)
                }

                fn spawn(&self, task: Pin<Box<dyn Future<Output = ()> + Send>>) {
                    self.spawn(task);
                }

                fn wrap_udp_socket(&self, _: UdpSocket) -> io::Result<$socket> {
                    Err(refuse_rebind())
                }

                fn now(&self) -> Instant {
                    TokioRuntime.now()
                }
            }

            impl ConnectionIdGenerator for LaneIdentity {
                fn generate_cid(&mut self) -> ConnectionId {
                    ConnectionId::new(&self.issue_id())
                }

                /// The stack sends a stateless reset only for an ID that passes.
                fn validate(&self, id: $id) -> Result<(), InvalidCid> {
                    self.may_reset(&id).then_some(()).ok_or(InvalidCid)
                }

                fn cid_len(&self) -> usize {
                    cid::LEN
                }

                fn cid_lifetime(&self) -> Option<Duration> {
                    None
                }
            }

            impl HmacKey for Secret {
                fn sign(&self, id: &[u8], signature: &mut [u8]) {
                    signature.copy_from_slice(&self.sign(id));
                }

                fn signature_len(&self) -> usize {
                    Self::LEN
                }

                fn verify(&self, id: &[u8], signature: &[u8]) -> Result<(), CryptoError> {
                    self.has_signed(id, signature)
                        .then_some(())
                        .ok_or(CryptoError)
                }
            }

            /// An endpoint without a server configuration answers any Initial with a reset for its ID, and
            /// does not ask the generator first. So the key itself must know which IDs are the lane's.
            impl HmacKey for LaneIdentity {
                fn sign(&self, id: &[u8], signature: &mut [u8]) {
                    HmacKey::sign(self.reset_key_for(id), id, signature);
                }

                fn signature_len(&self) -> usize {
                    Secret::LEN
                }

                fn verify(&self, id: &[u8], signature: &[u8]) -> Result<(), CryptoError> {
                    HmacKey::verify(self.reset_key_for(id), id, signature)
                }
            }
        };
    };
}

pub(super) use implement_traits;
