//! A network interface as the kernel describes it.

use std::io;

use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    link::{LinkAttribute, LinkFlags, LinkLayerType, LinkMessage, LinkXdp},
};

use super::netlink::Netlink;
use crate::{
    Error,
    error::During,
    sys::{self, Ethtool},
    wire::Mac,
};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Link {
    pub(crate) name: String,
    pub(crate) index: u32,
    pub(crate) is_ethernet: bool,
    pub(crate) is_up: bool,
    pub(crate) mac: Mac,
    pub(crate) mtu: u32,
    /// The ID of the XDP program that is attached.
    pub(crate) xdp_program: Option<u32>,
}

impl Link {
    pub(crate) fn named(name: &str) -> Result<Self, Error> {
        let unknown = || Error::UnknownInterface { name: name.into() };
        if name.is_empty() || name.contains('\0') || name.len() >= libc::IFNAMSIZ {
            return Err(unknown());
        }
        let mut request = LinkMessage::default();
        request.attributes.push(LinkAttribute::IfName(name.into()));
        let reply = Netlink::open().and_then(|mut netlink| netlink.get(Message::GetLink(request)));
        match reply {
            Ok(Some(Message::NewLink(message))) => Ok(Self::from_message(&message)),
            Err(error) if error.raw_os_error() != Some(libc::ENODEV) => {
                Err(error).during("look up the interface")
            }
            _ => Err(unknown()),
        }
    }

    pub(super) fn from_message(message: &LinkMessage) -> Self {
        let mut link = Self {
            index: message.header.index,
            is_ethernet: message.header.link_layer_type == LinkLayerType::Ether,
            is_up: message.header.flags.contains(LinkFlags::Up),
            ..Self::default()
        };
        for attribute in &message.attributes {
            match attribute {
                LinkAttribute::IfName(name) => link.name.clone_from(name),
                LinkAttribute::Mtu(mtu) => link.mtu = *mtu,
                LinkAttribute::Address(mac) => link.mac = mac[..].try_into().unwrap_or_default(),
                LinkAttribute::Xdp(xdp) => {
                    link.xdp_program = xdp.iter().find_map(|attribute| match attribute {
                        LinkXdp::DrvProgId(id) | LinkXdp::SkbProgId(id) => Some(*id),
                        _ => None,
                    });
                }
                _ => {}
            }
        }
        link
    }

    /// The receive queues in use. Netlink tells only how many are allocated.
    pub(crate) fn active_queues(&self) -> u32 {
        const RX_COUNT: usize = 5;
        const COMBINED_COUNT: usize = 8;
        let channels = sys::ethtool(&self.name, Ethtool::Channels);
        channels.map_or(1, |words| (words[RX_COUNT] + words[COMBINED_COUNT]).max(1))
    }

    /// How many frames the driver keeps in each receive ring, if it tells.
    pub(crate) fn driver_ring_len(&self) -> Option<u32> {
        const RX_PENDING: usize = 5;
        Some(sys::ethtool(&self.name, Ethtool::Rings).ok()?[RX_PENDING])
    }

    pub(crate) fn explain_refused_attach(&self, cause: &io::Error) -> Error {
        let name = &self.name;
        if let Some(id) = Self::named(name).ok().and_then(|now| now.xdp_program) {
            return Error::unavailable(
                format!("{name} already has an XDP program (ID {id})"),
                format!("stop its owner (`bpftool prog show id {id}`), or use another back end"),
            );
        }
        Error::unavailable(
            format!("the driver of {name} refused the XDP program: {cause}"),
            "look for its reason in `dmesg`, or use another back end",
        )
    }
}
