//! The Unix socket between a server and its successor.
//!
//! Its name is abstract, so it belongs to the network namespace as the port does. Anyone could
//! listen or call there, so each side checks the other's user.

use std::{
    fs,
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    time::Duration,
};

use rustix::{
    event::{PollFd, PollFlags, poll},
    io::retry_on_intr,
    net::{
        self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags,
        SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags,
        SocketType, sockopt,
    },
};
use serde::{Deserialize, Serialize};

use super::{envelope, keys::Secret};

/// Rises with each change to the messages or their meaning. Only equal versions can take over.
pub(super) const VERSION: u32 = 2;
/// For one step, which may include a NIC's reset.
const STEP_TIMEOUT: Duration = Duration::from_secs(30);
pub(super) const MAX_MESSAGE_LEN: usize = envelope::LEN + u16::MAX as usize;

/// In the order of a takeover. They travel as JSON.
#[derive(Serialize, Deserialize)]
pub(crate) enum Message {
    /// From the old process, and followed by its descriptors.
    Offer(Offer),
    Descriptor(Role),
    /// The new process wants the XDP hooks, the queues and the sockets' slots. The XDP program is to
    /// stay on the interfaces with these indexes, whose BPF links come before the answer.
    Release(Vec<u32>),
    Released,
    /// Its workers may forward some before it says the next.
    #[serde(skip)]
    Datagrams(Vec<u8>),
    /// The new process serves.
    Commit,
    /// The old one reads the sockets no more. From here on, the channel carries datagrams to it.
    Retired,
    Refused(String),
    /// To an orphan, in place of `Release`: the new process cannot use its sockets, and needs the ports.
    Dismiss,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Offer {
    pub(super) version: u32,
    pub(crate) secret: Secret,
    pub(super) own_generation: u32,
    pub(crate) next_generation: u32,
    pub(crate) addresses: Vec<SocketAddr>,
    pub(crate) workers: u32,
    pub(super) descriptors: usize,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Role {
    /// In the order of the lanes.
    Udp,
    /// Where successors connect.
    Listener,
    /// The channel to a still older process, of this generation.
    OlderProcess(u32),
    Application(String),
    /// It holds the XDP program on the interface with this index.
    BpfLink(u32),
}

/// The name under which a process listens for a successor.
#[derive(Clone, Copy)]
pub(super) enum SocketName {
    /// The newest process has it, and passes it on.
    Takeover,
    /// An old process opens it when all newer ones have ended.
    Orphan,
}

impl SocketName {
    fn text(self, address: SocketAddr) -> String {
        match self {
            Self::Takeover => format!("quicpath-takeover/{address}"),
            Self::Orphan => format!("quicpath-orphan/{address}"),
        }
    }

    fn socket_address(self, address: SocketAddr) -> io::Result<SocketAddrUnix> {
        Ok(SocketAddrUnix::new_abstract_name(
            self.text(address).as_bytes(),
        )?)
    }

    pub(super) fn listen(self, address: SocketAddr) -> io::Result<OwnedFd> {
        let listener = socket(SocketFlags::NONBLOCK)?;
        net::bind(&listener, &self.socket_address(address)?)?;
        net::listen(&listener, 8)?;
        Ok(listener)
    }
}

/// Whether an upgradable server has this first address. Calling it would start a takeover.
pub(crate) fn server_runs(address: SocketAddr) -> bool {
    const LISTENING: &str = " 00010000 ";
    let name = format!(" @{}", SocketName::Takeover.text(address));
    let table = fs::read("/proc/thread-self/net/unix").unwrap_or_default();
    (String::from_utf8_lossy(&table).lines())
        .any(|line| line.ends_with(&name) && line.contains(LISTENING))
}

fn socket(flags: SocketFlags) -> io::Result<OwnedFd> {
    Ok(net::socket_with(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        flags | SocketFlags::CLOEXEC,
        None,
    )?)
}

pub(super) struct Channel(pub(super) OwnedFd);

impl Channel {
    pub(super) fn connect(name: SocketName, address: SocketAddr) -> io::Result<Self> {
        // Anyone can take an orphan's name and fill its backlog, which must not hold up a restart.
        let flags = match name {
            SocketName::Orphan => SocketFlags::NONBLOCK,
            SocketName::Takeover => SocketFlags::empty(),
        };
        let channel = Self::new(socket(flags)?)?;
        net::connect(&channel.0, &name.socket_address(address)?)?;
        rustix::io::ioctl_fionbio(&channel.0, false)?;
        Ok(channel)
    }

    pub(super) fn accept(listener: impl AsFd) -> io::Result<Self> {
        Self::new(net::accept_with(listener, SocketFlags::CLOEXEC)?)
    }

    fn new(socket: OwnedFd) -> io::Result<Self> {
        sockopt::set_socket_timeout(&socket, sockopt::Timeout::Send, Some(STEP_TIMEOUT))?;
        Ok(Self(socket))
    }

    pub(super) fn peer_user(&self) -> io::Result<u32> {
        Ok(sockopt::socket_peercred(&self.0)?.uid.as_raw())
    }

    pub(super) fn send(
        &self,
        message: &Message,
        descriptor: Option<BorrowedFd<'_>>,
    ) -> io::Result<()> {
        let (bytes, mut space) = (
            serde_json::to_vec(message)?,
            [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))],
        );
        let mut control = SendAncillaryBuffer::new(&mut space);
        if descriptor.is_some() {
            control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
        }
        retry_on_intr(|| {
            net::sendmsg(
                &self.0,
                &[IoSlice::new(&bytes)],
                &mut control,
                SendFlags::NOSIGNAL,
            )
        })?;
        Ok(())
    }

    /// Whether a message or the other's end is there to be received.
    pub(super) fn is_readable(&self) -> bool {
        let mut watched = [PollFd::new(&self.0, PollFlags::IN)];
        retry_on_intr(|| poll(&mut watched, Some(&Default::default()))) == Ok(1)
    }

    /// Gives up early if `interruption` becomes readable.
    pub(super) fn receive(
        &self,
        interruption: Option<BorrowedFd<'_>>,
    ) -> io::Result<(Message, Option<OwnedFd>)> {
        let watched = [self.0.as_fd()].into_iter().chain(interruption);
        let mut watched: Vec<_> = watched
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
            .collect();
        retry_on_intr(|| poll(&mut watched, STEP_TIMEOUT.try_into().ok().as_ref()))?;
        match watched.iter().position(|fd| !fd.revents().is_empty()) {
            Some(0) => {}
            Some(_) => return Err(io::ErrorKind::Interrupted.into()),
            None => return Err(io::ErrorKind::TimedOut.into()),
        }
        let (mut bytes, mut space) = (
            vec![0; MAX_MESSAGE_LEN],
            [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))],
        );
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let len = net::recvmsg(
            &self.0,
            &mut [IoSliceMut::new(&mut bytes)],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )?
        .bytes;
        let descriptor = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        match len {
            0 => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it has ended")),
            _ if bytes[0] == envelope::MARK => Ok((Message::Datagrams(bytes[..len].into()), None)),
            _ => match serde_json::from_slice(&bytes[..len])? {
                Message::Refused(reason) => {
                    Err(io::Error::new(io::ErrorKind::ConnectionRefused, reason))
                }
                message => Ok((message, descriptor)),
            },
        }
    }
}

pub(super) fn out_of_turn() -> io::Error {
    io::Error::other("it spoke out of turn")
}

pub(super) fn is_trusted(user: u32) -> bool {
    [0, rustix::process::geteuid().as_raw()].contains(&user)
}
