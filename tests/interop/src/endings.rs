//! Why a connection failed. A client's own message seldom says who gave up, or why.

use anyhow::{Error, Result};

use crate::{
    checks::Finding,
    clients::Client,
    wire::{Frame, Kind, Packet, Side},
};

const KEY_UPDATE_ERROR: u64 = 0x0e;

/// Returns the failure with the first close, unless the packets show that quinn is the cause.
/// That was shown only for OpenSSL's QUIC.
pub(crate) fn explain(client: Client, failure: Error, packets: &[&Packet<'_>]) -> Result<Finding> {
    let close = packets.iter().find_map(|packet| {
        packet.frames.iter().find_map(|frame| match frame {
            Frame::Close { code, reason, .. } => Some((packet.datagram.sender, *code, reason)),
            _ => None,
        })
    });
    match close {
        Some((Side::Client, KEY_UPDATE_ERROR, _))
            if client == Client::Curl && new_keys_came_first(packets) =>
        {
            Ok(Finding::QuinnLacks(
                "it may update its keys before the client has read HANDSHAKE_DONE, and OpenSSL then \
                 ends the connection",
            ))
        }
        Some((sender, code, reason)) => {
            Err(failure.context(format!("the {sender:?} closed with {code:#x} {reason:?}")))
        }
        None => Err(failure),
    }
}

/// Whether the server changed its keys after a HANDSHAKE_DONE that the client had yet to act on.
/// OpenSSL decrypts all that has arrived before it looks at any frame.
fn new_keys_came_first(packets: &[&Packet<'_>]) -> bool {
    let sent_by = |side| {
        (packets.iter()).filter(move |it| it.datagram.sender == side && it.kind == Kind::OneRtt)
    };
    let confirmations =
        sent_by(Side::Server).filter(|it| it.frames.contains(&Frame::HandshakeDone));
    let confirmations = Vec::from_iter(confirmations);
    let is_acknowledged = |number| sent_by(Side::Client).any(|it| it.acknowledges(number));
    confirmations.iter().any(|it| it.key_phase == 0)
        && !confirmations.iter().any(|it| is_acknowledged(it.number))
        && sent_by(Side::Server).any(|it| it.key_phase > 0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::{Datagram, Fate};

    #[test]
    fn only_a_key_update_that_overtakes_handshake_done_is_put_down_to_quinn() {
        let [server, client] = [Side::Server, Side::Client].map(|sender| Datagram {
            sender,
            path: ([10, 0, 0, 1], 1).into(),
            ecn: None,
            bytes: Vec::new(),
            fate: Fate::Delivered,
        });
        let packet = |datagram, number, key_phase, frame| Packet {
            datagram,
            kind: Kind::OneRtt,
            destination: &[],
            number,
            key_phase,
            frames: vec![frame],
        };
        let is_excused = |stack, acknowledged, key_phase, code| {
            let (ranges, ecn_counts, reason) = (vec![acknowledged], None, String::new());
            let close = Frame::Close {
                by_application: false,
                code,
                reason,
            };
            let packets = [
                &packet(&server, 1, 0, Frame::HandshakeDone),
                &packet(&client, 0, 0, Frame::Ack { ranges, ecn_counts }),
                &packet(&server, 2, key_phase, Frame::Other),
                &packet(&client, 1, 0, close),
            ];
            explain(stack, Error::msg("it failed"), &packets).is_ok()
        };
        assert!(is_excused(Client::Curl, 0..=0, 1, KEY_UPDATE_ERROR));
        assert!(!is_excused(Client::Curl, 0..=1, 1, KEY_UPDATE_ERROR));
        assert!(!is_excused(Client::Curl, 0..=0, 0, KEY_UPDATE_ERROR));
        assert!(!is_excused(Client::Curl, 0..=0, 1, 0x0a));
        assert!(!is_excused(Client::CurlNgtcp2, 0..=0, 1, KEY_UPDATE_ERROR));
    }
}
