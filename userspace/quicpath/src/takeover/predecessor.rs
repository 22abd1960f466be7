//! A takeover, as the new process goes through it.

use std::{
    fmt, io,
    mem::discriminant,
    net::{SocketAddr, UdpSocket},
    os::fd::OwnedFd,
    sync::Arc,
};

use super::{
    generations::Generations,
    protocol::{Channel, Message, Offer, Role, SocketName, VERSION, is_trusted, out_of_turn},
};
use crate::{
    error::{During, Error},
    host::socket_buffers::raise_buffers,
    packet::cid::GENERATIONS,
};

/// A running server that [`Builder::take_over`](crate::Builder::take_over) can replace.
///
/// That server goes on as before unless the new one gets as far as serving.
pub struct Predecessor {
    pub(crate) offer: Offer,
    pub(crate) sockets: Vec<UdpSocket>,
    pub(crate) generations: Arc<Generations>,
    pub(super) listener: Option<OwnedFd>,
    descriptors: Vec<(String, OwnedFd)>,
    channel: Channel,
}

impl Predecessor {
    /// Calls the [upgradable](crate::Builder::upgradable) server in this network namespace whose
    /// first address is `address`, if there is one.
    ///
    /// One that serves as neither root, this process's user nor `user` is passed over with
    /// a warning, because anyone could pose as it.
    pub fn find(address: SocketAddr, user: Option<u32>) -> Result<Option<Self>, Error> {
        let channel = match Channel::connect(SocketName::Takeover, address) {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => return Ok(None),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                tracing::warn!(
                    "not taking over {address}: nobody answers at its takeover socket; `ss -xlp` shows who has it"
                );
                return Ok(None);
            }
            channel => channel.map_err(failed)?,
        };
        let owner = channel.peer_user().map_err(failed)?;
        if !is_trusted(owner) && user != Some(owner) {
            tracing::warn!(
                "not taking over {address}: its takeover socket belongs to user {owner}; if that is the server, run as that user"
            );
            return Ok(None);
        }
        Self::receive(channel).map(Some).map_err(failed)
    }

    /// An old process whose successor has ended. One that is just ending too counts as none.
    pub(crate) fn find_orphan(address: SocketAddr, user: Option<u32>) -> Option<Self> {
        let channel = Channel::connect(SocketName::Orphan, address).ok()?;
        let owner = channel.peer_user().ok()?;
        if !is_trusted(owner) && user != Some(owner) {
            return None;
        }
        Self::receive(channel).ok()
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

    fn receive(channel: Channel) -> io::Result<Self> {
        let (Message::Offer(offer), _) = channel.receive(None)? else {
            return Err(out_of_turn());
        };
        if offer.version != VERSION {
            let age = if offer.version < VERSION {
                "an earlier"
            } else {
                "a later"
            };
            return Err(io::Error::other(format!(
                "it is of {age} release, which hands over in another way"
            )));
        }
        if offer.own_generation.max(offer.next_generation) >= GENERATIONS {
            return Err(out_of_turn());
        }
        let (mut sockets, mut listener, mut descriptors) = (Vec::new(), None, Vec::new());
        let mut older = vec![(offer.own_generation, channel.0.try_clone()?)];
        for _ in 0..offer.descriptors {
            let (Message::Descriptor(role), descriptor) = channel.receive(None)? else {
                return Err(out_of_turn());
            };
            // The kernel leaves it out when this process has no room for it.
            let descriptor = descriptor.ok_or(io::Error::from_raw_os_error(libc::EMFILE))?;
            match role {
                Role::Udp => sockets.push(descriptor.into()),
                Role::Listener => listener = Some(descriptor),
                Role::OlderProcess(generation) => {
                    older.push((generation % GENERATIONS, descriptor))
                }
                Role::Application(name) => descriptors.push((name, descriptor)),
                Role::BpfLink(_) => return Err(out_of_turn()),
            }
        }
        if sockets.is_empty() || sockets.len() != offer.addresses.len() * offer.workers as usize {
            return Err(out_of_turn());
        }
        let generations = Arc::new(Generations::default());
        generations.change_older(|known| {
            known.extend(
                older
                    .into_iter()
                    .map(|(generation, fd)| (generation, fd.into())),
            )
        });
        Ok(Self {
            offer,
            sockets,
            generations,
            listener,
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
        self.exchange(&Message::Release(interfaces), &Message::Released)
    }

    pub(crate) fn commit(&self) -> Result<(), Error> {
        self.exchange(&Message::Commit, &Message::Retired).map(drop)
    }

    /// One that has given up on this process has the sockets back, and their programs must stay.
    pub(crate) fn check_still_waits(&self) -> Result<(), Error> {
        check_silence(&self.channel)
    }

    /// Returns the BPF links that came before the answer.
    fn exchange(&self, request: &Message, answer: &Message) -> Result<Vec<(u32, OwnedFd)>, Error> {
        // If this fails, the answer says why.
        let _ = self.channel.send(request, None);
        let mut bpf_links = Vec::new();
        let heard = loop {
            match self.channel.receive(None) {
                Ok((Message::Descriptor(Role::BpfLink(interface)), bpf_link)) => {
                    bpf_links.extend(bpf_link.map(|bpf_link| (interface, bpf_link)))
                }
                Ok((message, _)) if discriminant(&message) == discriminant(answer) => break Ok(()),
                other => break other.and(Err(out_of_turn())),
            }
        };
        unless_ended(heard).map(|()| bpf_links)
    }
}

fn check_silence(channel: &Channel) -> Result<(), Error> {
    if !channel.is_readable() {
        return Ok(());
    }
    unless_ended(channel.receive(None).and_then(|_| Err(out_of_turn())))
}

/// A predecessor that has ended meanwhile has let go of everything.
fn unless_ended(heard: io::Result<()>) -> Result<(), Error> {
    use io::ErrorKind::{ConnectionReset, UnexpectedEof};

    match heard {
        Err(error) if !matches!(error.kind(), UnexpectedEof | ConnectionReset) => {
            Err(failed(error))
        }
        _ => Ok(()),
    }
}

fn failed(cause: io::Error) -> Error {
    Error::unavailable(
        format!("cannot take over from the running server: {cause}"),
        "look at its log, or stop it and start without a takeover",
    )
}

impl fmt::Debug for Predecessor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Predecessor")
            .field("addresses", &self.offer.addresses)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

    use super::*;

    #[test]
    fn a_successor_goes_on_unless_the_old_process_has_given_up_on_it() {
        let (family, flags) = (AddressFamily::UNIX, SocketFlags::CLOEXEC);
        let (old, new) = socketpair(family, SocketType::SEQPACKET, flags, None).unwrap();
        let (old, new) = (Channel(old), Channel(new));
        check_silence(&new).unwrap();
        old.send(&Message::Refused("timed out".into()), None)
            .unwrap();
        drop(old);
        assert!(
            check_silence(&new)
                .unwrap_err()
                .to_string()
                .contains("timed out")
        );
        check_silence(&new).expect("one that has ended is in nobody's way");
    }
}
