//! What a server and its successor say to each other over a Unix socket.

use std::{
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
        self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags, SocketFlags, sockopt,
    },
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{envelope, keys::Secret};

/// Rises with each change to the messages or their meaning. Only equal versions can take over.
/// Every release has it at `Offer.version` in its first message.
pub(super) const VERSION: u32 = 3;
/// For one step of the old process, which may include a NIC's reset.
pub(super) const STEP_TIMEOUT: Duration = Duration::from_secs(30);
/// After this long, a process says that it is waiting for the other.
pub(super) const LONG_SILENCE: Duration = Duration::from_secs(2);
pub(super) const MAX_MESSAGE_LEN: usize = envelope::LEN + u16::MAX as usize;
const ROOM_FOR_DESCRIPTOR: [MaybeUninit<u8>; rustix::cmsg_space!(ScmRights(1))] =
    [MaybeUninit::uninit(); _];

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
    /// The new process has started its workers, and is about to say that it is ready.
    Pause,
    /// The old one takes no new clients, unless the next message is late.
    Paused,
    /// The point of no return. From here on, the channel carries datagrams to the old process.
    Commit,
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

pub(super) struct Channel(pub(super) OwnedFd);

impl Channel {
    pub(super) fn accept(listener: impl AsFd) -> io::Result<Self> {
        Self::new(net::accept_with(listener, SocketFlags::CLOEXEC)?)
    }

    pub(super) fn new(socket: OwnedFd) -> io::Result<Self> {
        sockopt::set_socket_timeout(&socket, sockopt::Timeout::Send, Some(STEP_TIMEOUT))?;
        Ok(Self(socket))
    }

    pub(super) fn send(
        &self,
        message: &Message,
        descriptor: Option<BorrowedFd<'_>>,
    ) -> io::Result<()> {
        let bytes = serde_json::to_vec(message)?;
        let (parts, mut space) = ([IoSlice::new(&bytes)], ROOM_FOR_DESCRIPTOR);
        let mut control = SendAncillaryBuffer::new(&mut space);
        if descriptor.is_some() {
            control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
        }
        retry_on_intr(|| net::sendmsg(&self.0, &parts, &mut control, SendFlags::NOSIGNAL))?;
        Ok(())
    }

    /// Whether a message or the other's end is there to be received, or comes in time.
    pub(super) fn is_readable_within(&self, patience: Duration) -> bool {
        first_readable(&[self.0.as_fd()], Some(patience)).is_some()
    }

    pub(super) fn is_closed(&self) -> bool {
        let mut watched = [PollFd::new(&self.0, PollFlags::empty())];
        retry_on_intr(|| poll(&mut watched, Some(&Default::default()))) == Ok(1)
    }

    /// For a channel that is readable.
    pub(super) fn receive(&self) -> io::Result<(Message, Option<OwnedFd>)> {
        let (mut bytes, mut space) = (vec![0; MAX_MESSAGE_LEN], ROOM_FOR_DESCRIPTOR);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let parts = &mut [IoSliceMut::new(&mut bytes)];
        let len = net::recvmsg(&self.0, parts, &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes;
        let descriptor = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        if len == 0 {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it has ended"));
        }
        let message: Value = serde_json::from_slice(&bytes[..len])?;
        // First, because the rest of another release's offer may be anything.
        if let Some(version) = message["Offer"]["version"].as_u64() {
            check_version(version)?;
        }
        match Message::deserialize(message)? {
            Message::Refused(reason) => {
                Err(io::Error::new(io::ErrorKind::ConnectionRefused, reason))
            }
            message => Ok((message, descriptor)),
        }
    }
}

fn check_version(offered: u64) -> io::Result<()> {
    let age = match offered.cmp(&VERSION.into()) {
        std::cmp::Ordering::Less => "an older",
        std::cmp::Ordering::Equal => return Ok(()),
        std::cmp::Ordering::Greater => "a newer",
    };
    let cause = format!("it is of {age} release than this program, and hands over in another way");
    Err(io::Error::new(io::ErrorKind::Unsupported, cause))
}

/// Its position, or `None` if the time is over first.
pub(super) fn first_readable(fds: &[BorrowedFd<'_>], patience: Option<Duration>) -> Option<usize> {
    let mut watched = Vec::from_iter(fds.iter().map(|fd| PollFd::new(fd, PollFlags::IN)));
    let patience = patience.and_then(|time| time.try_into().ok());
    retry_on_intr(|| poll(&mut watched, patience.as_ref())).ok()?;
    watched.iter().position(|fd| !fd.revents().is_empty())
}

/// Whether the error only says that the other process has closed the channel.
pub(super) fn has_ended(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};

    matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
}

pub(super) fn out_of_turn() -> io::Error {
    io::Error::other("it spoke out of turn")
}
