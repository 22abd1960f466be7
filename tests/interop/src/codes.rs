//! The error codes on the wire. A client may get every byte, and still be told of an error.

use std::collections::HashSet;

use anyhow::{Result, ensure};

use crate::wire::{
    Frame, Kind, Packet,
    Side::{self, Client, Server},
};

/// RFC 9000, section 20.1.
const NO_ERROR: u64 = 0;
const APPLICATION_ERROR: u64 = 0x0c;
/// RFC 9114, section 8.1.
const H3_NO_ERROR: u64 = 0x100;
const H3_STREAM_CREATION_ERROR: u64 = 0x103;

/// `packets` are those of one connection, on which every request was answered in full.
pub(crate) fn check(packets: &[Packet<'_>], is_perf: bool) -> Result<()> {
    let mut stopped = HashSet::new();
    for (at, packet) in packets.iter().enumerate() {
        let sender = packet.datagram.sender;
        for frame in &packet.frames {
            match *frame {
                // A repeat says nothing new.
                Frame::StopSending { id, code }
                    if stopped.insert((sender, id)) && sender == Server =>
                {
                    ensure!(!is_perf, "the server stopped stream {id} with {code:#x}");
                    stop_sending(id, code, &packets[..at])?;
                }
                // RFC 9000, section 3.5: it is the answer to STOP_SENDING, and has the same code.
                Frame::ResetStream { id, code } if sender == Server => ensure!(
                    stopped.contains(&(Client, id)),
                    "the server reset stream {id} with {code:#x}"
                ),
                Frame::Close {
                    by_application,
                    code,
                    ref reason,
                } => ensure!(
                    is_clean_close(packet, by_application, code, is_perf),
                    "the {sender:?} closed with {code:#x} {reason:?}"
                ),
                _ => {}
            }
        }
    }
    Ok(())
}

/// RFC 9114, sections 4.1 and 6.2: the server may do without the rest of a request, and without a
/// stream of a type that it does not know.
fn stop_sending(id: u64, code: u64, earlier: &[Packet<'_>]) -> Result<()> {
    let is_request = id.is_multiple_of(4);
    ensure!(
        !(is_request && came_whole(id, earlier)),
        "the server stopped stream {id} with {code:#x}, though it had the whole request"
    );
    ensure!(
        code == H3_NO_ERROR || (!is_request && code == H3_STREAM_CREATION_ERROR),
        "the server stopped stream {id} with {code:#x}"
    );
    Ok(())
}

/// Whether the request was in one frame, or the server has acknowledged all of it.
fn came_whole(id: u64, packets: &[Packet<'_>]) -> bool {
    let sent_by = |side: Side| packets.iter().filter(move |it| it.datagram.sender == side);
    let is_acknowledged = |number| {
        sent_by(Server).any(|answer| answer.kind == Kind::OneRtt && answer.acknowledges(number))
    };
    let whole = Frame::Stream {
        id,
        is_first: true,
        is_last: true,
    };
    let mut parts = sent_by(Client).filter(|it| it.requests().any(|(stream, _)| stream == id));
    let has_ended = (parts.clone().flat_map(Packet::requests)).any(|part| part == (id, true));
    parts.clone().any(|it| it.frames.contains(&whole))
        || (has_ended && parts.all(|it| is_acknowledged(it.number)))
}

fn is_clean_close(packet: &Packet<'_>, by_application: bool, code: u64, is_perf: bool) -> bool {
    if !by_application {
        // RFC 9000, section 10.2.3: only a 1-RTT packet may show the application's code.
        return code == NO_ERROR || (code == APPLICATION_ERROR && packet.kind != Kind::OneRtt);
    }
    // HTTP/3 gives 0 no meaning, but some clients close with it.
    code == H3_NO_ERROR || (code == 0 && (is_perf || packet.datagram.sender == Client))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::{Datagram, Fate};

    /// Each frame has a packet of its own, and its place is that packet's number.
    fn passes<const N: usize>(frames: [(Side, Frame); N]) -> bool {
        let datagrams = frames.each_ref().map(|&(sender, _)| Datagram {
            sender,
            path: ([10, 0, 0, 1], 1).into(),
            ecn: None,
            bytes: Vec::new(),
            fate: Fate::Delivered,
        });
        let packet = |((number, datagram), (_, frame))| Packet {
            datagram,
            kind: Kind::OneRtt,
            destination: &[],
            number,
            key_phase: 0,
            frames: vec![frame],
        };
        let packets = (0..).zip(&datagrams).zip(frames).map(packet);
        check(&Vec::from_iter(packets), false).is_ok()
    }

    #[test]
    fn only_an_unfinished_request_may_be_stopped_and_only_with_h3_no_error() {
        let part = |is_first, is_last| {
            (
                Client,
                Frame::Stream {
                    id: 0,
                    is_first,
                    is_last,
                },
            )
        };
        let stop = |code| (Server, Frame::StopSending { id: 0, code });
        let ack = || {
            (
                Server,
                Frame::Ack {
                    ranges: vec![0..=1],
                    ecn_counts: None,
                },
            )
        };
        let head = || part(true, false);
        let end = || part(false, true);
        let whole = || part(true, true);
        assert!(passes([head(), stop(H3_NO_ERROR)]));
        assert!(passes([head(), end(), stop(H3_NO_ERROR)]), "they crossed");
        assert!(!passes([head(), stop(0)]));
        assert!(!passes([head(), end(), ack(), stop(H3_NO_ERROR)]));
        assert!(!passes([whole(), stop(H3_NO_ERROR)]));
    }

    #[test]
    fn a_reset_must_be_asked_for_and_a_close_must_be_clean() {
        let reset = || (Server, Frame::ResetStream { id: 0, code: 0x10c });
        assert!(passes([
            (Client, Frame::StopSending { id: 0, code: 0x10c }),
            reset()
        ]));
        assert!(!passes([reset()]));

        let is_clean = |side, by_application, code| {
            passes([(
                side,
                Frame::Close {
                    by_application,
                    code,
                    reason: String::new(),
                },
            )])
        };
        let application_may_close = |side, code| is_clean(side, true, code);
        let transport_may_close = |side, code| is_clean(side, false, code);
        assert!(application_may_close(Server, H3_NO_ERROR));
        assert!(transport_may_close(Server, NO_ERROR));
        assert!(!application_may_close(Server, 0));
        assert!(!transport_may_close(Server, 0x100));
        assert!(application_may_close(Client, 0));
        assert!(!application_may_close(Client, 0x101));
    }
}
