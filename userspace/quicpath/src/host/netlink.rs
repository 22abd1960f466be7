//! A netlink socket.

use std::{
    convert::Infallible,
    io,
    os::fd::{AsFd, BorrowedFd},
};

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NetlinkDeserializable, NetlinkHeader, NetlinkMessage,
    NetlinkPayload, NetlinkSerializable, NlasIterator,
};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_sys::{
    Socket,
    protocols::{NETLINK_GENERIC, NETLINK_ROUTE},
};

/// The kernel fills at most 32 KiB for each read of a dump.
const BUFFER_LEN: usize = 64 * 1024;

/// A message of any kind, even one that is newer than the parser.
pub(super) struct Unparsed {
    pub(super) header: NetlinkHeader,
    pub(super) bytes: Vec<u8>,
}

impl NetlinkDeserializable for Unparsed {
    type Error = Infallible;

    fn deserialize(&header: &NetlinkHeader, bytes: &[u8]) -> Result<Self, Infallible> {
        let bytes = bytes.into();
        Ok(Self { header, bytes })
    }
}

impl NetlinkSerializable for Unparsed {
    fn message_type(&self) -> u16 {
        self.header.message_type
    }

    fn buffer_len(&self) -> usize {
        self.bytes.len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        buffer.copy_from_slice(&self.bytes);
    }
}

impl Unparsed {
    pub(super) fn parse(&self) -> Option<Message> {
        Message::deserialize(&self.header, &self.bytes).ok()
    }
}

/// The value of the first attribute of this kind.
pub(super) fn attribute(attributes: &[u8], kind: u16) -> Option<Vec<u8>> {
    let mut attributes = NlasIterator::new(attributes).map_while(Result::ok);
    Some(attributes.find(|it| it.kind() == kind)?.value().into())
}

pub(super) struct Netlink {
    socket: Socket,
    buffer: Vec<u8>,
    /// The message that came with the last error, if any.
    pub(super) complaint: Option<String>,
}

impl Netlink {
    pub(super) fn open() -> io::Result<Self> {
        Self::for_protocol(NETLINK_ROUTE)
    }

    /// A socket for [`Self::command`].
    pub(super) fn generic() -> io::Result<Self> {
        Self::for_protocol(NETLINK_GENERIC)
    }

    fn for_protocol(protocol: isize) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        socket.set_ext_ack(true)?;
        socket.set_cap_ack(true)?;
        let buffer = Vec::with_capacity(BUFFER_LEN);
        Ok(Self {
            socket,
            buffer,
            complaint: None,
        })
    }

    /// A socket for [`Self::receive`] that never blocks.
    pub(super) fn subscribe(protocol: isize, groups: &[u32]) -> io::Result<Self> {
        let netlink = Self::for_protocol(protocol)?;
        netlink.socket.set_non_blocking(true)?;
        for &group in groups {
            netlink.socket.add_membership(group)?;
        }
        Ok(netlink)
    }

    pub(super) fn get(&mut self, request: Message) -> io::Result<Option<Message>> {
        Ok(self.request(request, NLM_F_ACK)?.pop())
    }

    /// Skips what it cannot parse, such as a kind of device that is newer than the parser.
    pub(super) fn dump(&mut self, request: Message) -> io::Result<Vec<Message>> {
        self.request(request, NLM_F_DUMP)
    }

    pub(super) fn dump_unparsed(&mut self, request: Message) -> io::Result<Vec<Unparsed>> {
        self.request(request, NLM_F_DUMP)
    }

    /// Returns the reply's attributes.
    pub(super) fn command(
        &mut self,
        family: u16,
        command: u8,
        attributes: &[u8],
    ) -> io::Result<Vec<u8>> {
        const VERSION: u8 = 1;
        let (mut header, preamble) = (NetlinkHeader::default(), [command, VERSION, 0, 0]);
        header.message_type = family;
        let bytes = [&preamble, attributes].concat();
        let reply: Option<Unparsed> = self.request(Unparsed { header, bytes }, NLM_F_ACK)?.pop();
        let attributes = reply.as_ref().and_then(|it| it.bytes.get(preamble.len()..));
        Ok(attributes.unwrap_or_default().into())
    }

    fn request<T: NetlinkDeserializable>(
        &mut self,
        request: impl NetlinkSerializable,
        flags: u16,
    ) -> io::Result<Vec<T>> {
        let mut request = NetlinkMessage::new(
            NetlinkHeader::default(),
            NetlinkPayload::InnerMessage(request),
        );
        request.header.flags = NLM_F_REQUEST | flags;
        request.finalize();
        self.buffer.clear();
        self.buffer.resize(request.buffer_len(), 0);
        request.serialize(&mut self.buffer);
        self.socket.send(&self.buffer, 0)?;

        let mut replies = Vec::new();
        loop {
            for payload in self.receive()? {
                match payload {
                    Ok(NetlinkPayload::InnerMessage(reply)) => replies.push(reply),
                    Ok(NetlinkPayload::Error(error)) if error.code.is_some() => {
                        self.complaint = complaint(&error.header);
                        return Err(error.to_io());
                    }
                    Ok(NetlinkPayload::Done(done)) if done.code < 0 => {
                        return Err(io::Error::from_raw_os_error(-done.code));
                    }
                    Ok(_) => return Ok(replies),
                    Err(error) => tracing::debug!("cannot read a netlink message: {error}"),
                }
            }
        }
    }

    /// The messages of one datagram.
    pub(super) fn receive<T: NetlinkDeserializable>(
        &mut self,
    ) -> io::Result<Vec<io::Result<NetlinkPayload<T>>>> {
        self.buffer.clear();
        while let Err(error) = self.socket.recv(&mut self.buffer, 0) {
            if error.kind() != io::ErrorKind::Interrupted {
                return Err(error);
            }
        }
        let mut payloads = Vec::new();
        let mut rest = &self.buffer[..];
        while let Some(&len) = rest.first_chunk() {
            let message = NetlinkMessage::deserialize(rest).map_err(io::Error::other);
            payloads.push(message.map(|message| message.payload));
            let len = (u32::from_ne_bytes(len) as usize)
                .max(1)
                .next_multiple_of(4);
            rest = rest.get(len..).unwrap_or_default();
        }
        Ok(payloads)
    }
}

/// An error has the request's bare header, and then attributes.
fn complaint(error: &[u8]) -> Option<String> {
    const HEADER_LEN: usize = 16;
    const NLMSGERR_ATTR_MSG: u16 = 1;
    let message = attribute(error.get(HEADER_LEN..)?, NLMSGERR_ATTR_MSG)?;
    Some(
        String::from_utf8_lossy(&message)
            .trim_end_matches('\0')
            .into(),
    )
}

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
