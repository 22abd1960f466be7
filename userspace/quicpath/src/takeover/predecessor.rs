//! A takeover, as the new process goes through it.

use std::{
    fmt, io,
    net::{SocketAddr, UdpSocket},
    os::fd::OwnedFd,
    sync::Arc,
    time::Duration,
};

use super::{
    generations::Generations,
    names::{Callee, SocketName},
    protocol::{Channel, LONG_SILENCE, Message, Offer, Role, STEP_TIMEOUT, has_ended, out_of_turn},
};
use crate::{
    error::{During, Error},
    host::{link::Link, memory::raise_buffers},
    lane::misrouted::Inbox,
    packet::cid::GENERATIONS,
};

/// A killed process closes its channel first, and its BPF links only after all its AF_XDP sockets.
const HOOK_PATIENCE: Duration = Duration::from_secs(3);

/// A running server that [`Builder::take_over`](crate::Builder::take_over) can replace.
///
/// That server takes all new clients until [`Datapath::serve`](crate::Datapath::serve) commits to
/// the takeover. If this process ends or drops its datapath before that, that server goes on.
pub struct Predecessor {
    pub(crate) offer: Offer,
    pub(crate) sockets: Vec<UdpSocket>,
    pub(crate) generations: Arc<Generations>,
    pub(super) listener: Option<OwnedFd>,
    pub(crate) before_commit: Option<Box<dyn FnOnce() + Send + Sync>>,
    descriptors: Vec<(String, OwnedFd)>,
    channel: Channel,
}

impl Predecessor {
    /// Calls the [upgradable](crate::Builder::upgradable) server in this network namespace whose
    /// first address is `address`, if there is one.
    ///
    /// One that serves as neither root, this process's user nor `user` is passed over with
    /// a warning, because anyone could pose as it. One that ends during the call counts as none.
    pub fn find(address: SocketAddr, user: Option<u32>) -> Result<Option<Self>, Error> {
        match call(SocketName::Takeover, address, user).map_err(failed)? {
            Callee::Server(socket) => match Self::receive(socket) {
                Err(error) if has_ended(&error) => Ok(None),
                received => received.map(Some).map_err(failed),
            },
            Callee::Stranger(owner) => {
                tracing::warn!(
                    "not taking over {address}: its takeover socket belongs to user {owner}; if that is the server, run as that user"
                );
                Ok(None)
            }
            Callee::Nobody => Ok(None),
        }
    }

    /// An old process whose successor has ended. One that is just ending too counts as none.
    pub(crate) fn find_orphan(address: SocketAddr, user: Option<u32>) -> Option<Self> {
        match call(SocketName::Orphan, address, user) {
            Ok(Callee::Server(socket)) => Self::receive(socket).ok(),
            _ => None,
        }
    }

    /// Whether a server has this first address, and is not just ending.
    pub(crate) fn answers(address: SocketAddr, user: Option<u32>) -> bool {
        let Ok(Callee::Server(socket)) = call(SocketName::Takeover, address, user) else {
            return false;
        };
        let channel = Channel(socket);
        channel.is_readable_within(LONG_SILENCE)
            && !channel.receive().is_err_and(|error| has_ended(&error))
    }

    /// Has an orphan close its connections and sockets now.
    pub(crate) fn dismiss(self) {
        // If this fails, it has ended already.
        let _ = self.channel.send(&Message::Dismiss, None);
    }

    /// Takes one of the descriptors that the server [bequeathed](crate::Datapath::bequeath).
    pub fn descriptor(&mut self, name: &str) -> Option<OwnedFd> {
        let index = self.descriptors.iter().position(|(own, _)| own == name)?;
        Some(self.descriptors.swap_remove(index).1)
    }

    fn receive(socket: OwnedFd) -> io::Result<Self> {
        let channel = Channel::new(socket)?;
        let (Message::Offer(offer), _) = hear(&channel)? else {
            return Err(out_of_turn());
        };
        if offer.own_generation.max(offer.next_generation) >= GENERATIONS {
            return Err(out_of_turn());
        }
        let (mut sockets, mut listener, mut descriptors) = (Vec::new(), None, Vec::new());
        let mut older = vec![(offer.own_generation, channel.0.try_clone()?.into())];
        for _ in 0..offer.descriptors {
            let (Message::Descriptor(role), descriptor) = hear(&channel)? else {
                return Err(out_of_turn());
            };
            // The kernel leaves it out when this process has no room for it.
            let descriptor = descriptor.ok_or(io::Error::from_raw_os_error(libc::EMFILE))?;
            match role {
                Role::Udp => sockets.push(descriptor.into()),
                Role::Listener => listener = Some(descriptor),
                Role::OlderProcess(generation) => {
                    older.push((generation % GENERATIONS, Arc::new(descriptor)))
                }
                Role::Application(name) => descriptors.push((name, descriptor)),
                Role::BpfLink(_) => return Err(out_of_turn()),
            }
        }
        if sockets.is_empty() || sockets.len() != offer.addresses.len() * offer.workers as usize {
            return Err(out_of_turn());
        }
        let generations = Arc::new(Generations::default());
        // A client that this process accepted before the commit would be lost with it.
        generations.set_reading(false, &[]);
        generations.change_older(|known| known.extend(older));
        Ok(Self {
            offer,
            sockets,
            generations,
            listener,
            before_commit: None,
            descriptors,
            channel,
        })
    }

    /// The sockets are the old process's, so there is one for each of its addresses and workers.
    pub(crate) fn check_fit(
        &self,
        addresses: &[SocketAddr],
        workers: Option<usize>,
    ) -> Result<(), Error> {
        let cause = match &self.offer {
            offer if offer.addresses != addresses => format!("listens on {:?}", offer.addresses),
            offer if workers.is_some_and(|count| count != offer.workers as usize) => {
                format!("has {} workers", offer.workers)
            }
            _ => return Ok(()),
        };
        Err(Error::InvalidSettings(format!(
            "the running server {cause}, which a takeover cannot change; keep that, or restart"
        )))
    }

    /// Has it give up the queues. Returns the BPF links of its program on these interfaces, each with
    /// its index. From any other, the program is detached.
    pub(crate) fn ask_for_nics(&self, interfaces: Vec<u32>) -> Result<Vec<(u32, OwnedFd)>, Error> {
        raise_buffers(&self.channel.0).during("raise a socket's buffers")?;
        // If this fails, the answer says why.
        let _ = self
            .channel
            .send(&Message::Release(interfaces.clone()), None);
        let mut bpf_links = Vec::new();
        loop {
            match hear(&self.channel) {
                Ok((Message::Descriptor(Role::BpfLink(interface)), bpf_link)) => {
                    bpf_links.extend(bpf_link.map(|bpf_link| (interface, bpf_link)))
                }
                Ok((Message::Released, _)) => return Ok(bpf_links),
                other => break go_on_if_ended(other)?,
            }
        }
        let is_missing = |index: &u32| bpf_links.iter().all(|(passed, _)| passed != index);
        for link in (interfaces.into_iter().filter(is_missing)).filter_map(Link::with_index) {
            link.await_state(HOOK_PATIENCE, |link| link.xdp_program.is_none())?;
        }
        Ok(bpf_links)
    }

    /// One that has refused to go on has the sockets back, and their programs must stay.
    pub(crate) fn check_still_waits(&self) -> Result<(), Error> {
        if !self.channel.is_readable_within(Duration::ZERO) {
            return Ok(());
        }
        go_on_if_ended(self.channel.receive())
    }

    /// Has it retire, and the lanes with these inboxes read the sockets in its place.
    pub(crate) fn commit(self, inboxes: &[Inbox]) -> Result<(), Error> {
        let _ = self.channel.send(&Message::Pause, None);
        if self.channel.is_readable_within(LONG_SILENCE) {
            match self.channel.receive() {
                Ok((Message::Paused, _)) => {}
                other => go_on_if_ended(other)?,
            }
        } else {
            // It has let go of all that is needed, and reads the rest when it wakes.
            tracing::warn!(
                "the running server does not answer, so this one serves without its word"
            );
        }
        if let Some(before_commit) = self.before_commit {
            before_commit();
        }
        // If this fails, it has ended.
        let _ = self.channel.send(&Message::Commit, None);
        self.generations.set_reading(true, inboxes);
        Ok(())
    }
}

fn call(name: SocketName, address: SocketAddr, user: Option<u32>) -> io::Result<Callee> {
    name.call(address, |owner| user == Some(owner))
}

fn hear(channel: &Channel) -> io::Result<(Message, Option<OwnedFd>)> {
    if !channel.is_readable_within(LONG_SILENCE) {
        tracing::warn!(
            "waiting up to {STEP_TIMEOUT:?} for the running server, which is stalled or ending; if you kill it, this one serves"
        );
        if !channel.is_readable_within(STEP_TIMEOUT) {
            return Err(io::Error::new(
                io::ErrorKind::TimedOut,
                "it does not answer",
            ));
        }
    }
    channel.receive()
}

/// For what came in place of the answer. A predecessor that has ended has let go of everything.
fn go_on_if_ended<T>(heard: io::Result<T>) -> Result<(), Error> {
    match heard {
        Ok(_) => Err(failed(out_of_turn())),
        Err(error) if has_ended(&error) => Ok(()),
        Err(error) => Err(failed(error)),
    }
}

fn failed(cause: io::Error) -> Error {
    let remedy = match cause.kind() {
        io::ErrorKind::Unsupported => "it goes on serving, so stop it and then start this one",
        _ => "look at its log, or stop it and start without a takeover",
    };
    Error::unavailable(
        format!("cannot take over from the running server: {cause}"),
        remedy,
    )
}

impl fmt::Debug for Predecessor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Predecessor")
            .field("addresses", &self.offer.addresses)
            .finish_non_exhaustive()
    }
}
