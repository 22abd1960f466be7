//! The host's qdiscs and tc filters. A shaper delays packets and loses none, so watching a flow
//! would not reveal it.
//!
//! The messages are read unparsed, because a qdisc that is newer than the parser must not be missed.

use std::io;

use netlink_packet_route::{RouteNetlinkMessage as Message, tc::TcMessage};

use super::netlink::{Netlink, Unparsed, attribute};

/// The defaults and their like. They only hold packets back while the link is full.
const WORK_CONSERVING: [&str; 10] = [
    "noqueue",
    "mq",
    "pfifo_fast",
    "pfifo",
    "bfifo",
    "fq",
    "fq_codel",
    "fq_pie",
    "codel",
    "sfq",
];

const INGRESS_FILTERS: u32 = 0xffff_fff2;
const EGRESS_FILTERS: u32 = 0xffff_fff3;

/// Whether tc may do something to a device's packets that the fast path would not.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Shaping {
    pub(crate) inbound: bool,
    pub(crate) outbound: bool,
}

struct Qdisc {
    interface: u32,
    handle: u32,
    kind: String,
    options: Vec<u8>,
}

impl Qdisc {
    fn read(message: &Unparsed) -> Option<Self> {
        const TCA_KIND: u16 = 1;
        const TCA_OPTIONS: u16 = 2;
        let (header, attributes) = message.bytes.split_first_chunk::<20>()?;
        let (&[_, interface, handle, ..], _) = header.as_chunks() else {
            return None;
        };
        let kind = attribute(attributes, TCA_KIND)?;
        Some(Self {
            interface: u32::from_ne_bytes(interface),
            handle: u32::from_ne_bytes(handle),
            kind: String::from_utf8_lossy(&kind).trim_end_matches('\0').into(),
            options: attribute(attributes, TCA_OPTIONS).unwrap_or_default(),
        })
    }

    fn shapes(&self) -> bool {
        const TCA_FQ_FLOW_MAX_RATE: u16 = 7;
        let has_ceiling =
            || attribute(&self.options, TCA_FQ_FLOW_MAX_RATE).is_some_and(|it| it != [0xff; 4]);
        !WORK_CONSERVING.contains(&&*self.kind) || (self.kind == "fq" && has_ceiling())
    }

    fn has_filters(&self, parent: u32) -> io::Result<bool> {
        let mut request = TcMessage::with_index(self.interface.cast_signed());
        request.header.parent = parent.into();
        let filters = Netlink::open()?.dump_unparsed(Message::GetTrafficFilter(request))?;
        Ok(!filters.is_empty())
    }
}

pub(crate) struct Qdiscs(Vec<Qdisc>);

impl Qdiscs {
    pub(crate) fn of_host() -> io::Result<Self> {
        let request = Message::GetQueueDiscipline(TcMessage::default());
        let replies = Netlink::open()?.dump_unparsed(request)?;
        Ok(Self(replies.iter().filter_map(Qdisc::read).collect()))
    }

    /// Whether one of the interfaces, or else any, has the fq qdisc, which honours `SO_TXTIME`.
    pub(crate) fn has_fq(&self, interfaces: &[u32]) -> bool {
        let is_wanted = |index| interfaces.is_empty() || interfaces.contains(index);
        (self.0.iter()).any(|qdisc| qdisc.kind == "fq" && is_wanted(&qdisc.interface))
    }

    pub(super) fn shaping(&self, interface: u32) -> io::Result<Shaping> {
        let mut shaping = Shaping::default();
        for qdisc in self.0.iter().filter(|qdisc| qdisc.interface == interface) {
            if ["ingress", "clsact"].contains(&&*qdisc.kind) {
                shaping.inbound |= qdisc.has_filters(INGRESS_FILTERS)?;
            }
            shaping.outbound |= match &*qdisc.kind {
                "ingress" => false,
                "clsact" => qdisc.has_filters(EGRESS_FILTERS)?,
                _ => qdisc.shapes() || qdisc.has_filters(qdisc.handle)?,
            };
        }
        Ok(shaping)
    }
}
