//! Decides from the decrypted packets whether a case really happened.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};
use quinn_udp::EcnCodepoint;

use crate::{
    case::Case,
    clients, codes,
    faults::Fault,
    wire::{
        self, Connection, Datagram, Fate, Frame, Kind, Packet, Sealed,
        Side::{self, Client, Server},
    },
};

pub(crate) enum Finding {
    Shown,
    /// Nothing went wrong, but by chance the case did not arise.
    Missed(&'static str),
    QuinnLacks(&'static str),
}

pub(crate) fn check(
    case: Case,
    client: clients::Client,
    datagrams: &[Datagram],
    connections: &[Connection<'_>],
) -> Result<Finding> {
    let resumes = matches!(
        case,
        Case::Resumption | Case::ZeroRtt | Case::ZeroRttOtherWorker
    );
    let connection = match (connections, resumes) {
        ([only], false) | ([_, only], true) => only,
        _ => bail!("the responses took {} connections", connections.len()),
    };
    let hello = connection.server_hello().context("no ServerHello")?;
    ensure!(
        hello.resumes == resumes,
        "the session was {}resumed",
        if resumes { "not " } else { "" }
    );
    ensure!(
        hello.was_retried == (case == Case::HelloRetry),
        "the server sent {} HelloRetryRequest",
        if hello.was_retried { "a" } else { "no" }
    );
    for connection in connections {
        codes::check(&connection.packets, case == Case::Perf)?;
    }
    match case {
        Case::Handshake => ensure!(
            sealed(datagrams, Server, Kind::Retry).next().is_none(),
            "the server sent a Retry"
        ),
        Case::Multiplexing => multiplexing(connection, case.files().names().len())?,
        Case::Retry => retry(datagrams)?,
        Case::EmptyFile
        | Case::NotModified
        | Case::LongHeaders
        | Case::Post
        | Case::LongPost
        | Case::Perf
        | Case::HelloRetry
        | Case::P384
        | Case::Resumption => {}
        Case::ZeroRtt | Case::ZeroRttOtherWorker => return early_data(connection),
        Case::Chacha20 => ensure!(
            hello.suite == wire::CHACHA20_POLY1305,
            "the cipher suite was {:#x}",
            hello.suite
        ),
        Case::KeyUpdate => return key_update(connection, client.starts_key_updates()),
        Case::Ecn => ecn(connection)?,
        Case::VersionNegotiation => version_negotiation(datagrams)?,
        Case::Amplification => return amplification(datagrams),
        Case::HandshakeLoss
        | Case::TransferLoss
        | Case::HandshakeCorruption
        | Case::TransferCorruption
        | Case::Blackhole => harm(datagrams, case.fault())?,
        Case::PortRebinding | Case::AddressRebinding | Case::Migration => {
            new_path(connection, case)?
        }
        Case::Transfer | Case::Ipv6 | Case::V2 | Case::AltSvc | Case::Get => {
            bail!("this case does not go through the relay")
        }
    }
    Ok(Finding::Shown)
}

fn sealed(datagrams: &[Datagram], sender: Side, kind: Kind) -> impl Iterator<Item = Sealed<'_>> {
    (datagrams.iter())
        .filter(move |datagram| datagram.sender == sender)
        .flat_map(|datagram| wire::split(&datagram.bytes))
        .filter(move |packet| packet.kind == kind)
}

fn multiplexing(connection: &Connection<'_>, files: usize) -> Result<()> {
    let (mut asked, mut answered, mut most_open) = (HashSet::new(), HashSet::new(), 0);
    for packet in &connection.packets {
        for (id, is_last) in packet.requests() {
            match packet.datagram.sender {
                Client => _ = asked.insert(id),
                Server => answered.extend(is_last.then_some(id)),
            }
        }
        most_open = most_open.max(asked.len() - answered.len());
    }
    ensure!(asked.len() >= files, "only {} streams", asked.len());
    ensure!(most_open > 1, "the requests went one at a time");
    Ok(())
}

fn retry(datagrams: &[Datagram]) -> Result<()> {
    let tokens = Vec::from_iter(sealed(datagrams, Server, Kind::Retry).map(|it| it.token));
    ensure!(!tokens.is_empty(), "the server sent no Retry");
    ensure!(
        sealed(datagrams, Client, Kind::Initial).any(|it| tokens.contains(&it.token)),
        "the client did not return the token"
    );
    Ok(())
}

fn early_data(connection: &Connection<'_>) -> Result<Finding> {
    ensure!(
        connection.accepts_early_data(),
        "the server did not accept early data"
    );
    let Some(request) = (connection.sent(Client, Kind::ZeroRtt)).find(|it| it.has_request_data())
    else {
        return Ok(Finding::Missed("no request was sent in 0-RTT"));
    };
    ensure!(
        (connection.sent(Server, Kind::OneRtt)).any(|it| it.acknowledges(request.number)),
        "the server did not acknowledge the request in 0-RTT"
    );
    Ok(Finding::Shown)
}

fn key_update(connection: &Connection<'_>, client_starts: bool) -> Result<Finding> {
    let updated = || connection.packets.iter().filter(|it| it.key_phase > 0);
    let first = updated().next().context("the key phase never changed")?;
    ensure!(
        updated().any(|it| it.datagram.sender == first.datagram.sender.other()),
        "only the {:?} changed its keys",
        first.datagram.sender
    );
    Ok(if client_starts && first.datagram.sender == Server {
        Finding::Missed("the server always updated its keys before the client could")
    } else if !updated().any(|it| it.datagram.sender == Server && it.has_request_data()) {
        Finding::Missed("the download was over before the key update")
    } else {
        Finding::Shown
    })
}

/// The server must mark. A client need only report, but if it marks, the server must report too.
fn ecn(connection: &Connection<'_>) -> Result<()> {
    let is_marked = |packet: &&Packet<'_>| packet.datagram.ecn == Some(EcnCodepoint::Ect0);
    let last = (connection.sent(Server, Kind::OneRtt)).filter(|it| it.has_request_data());
    ensure!(
        last.last().is_some_and(|packet| is_marked(&packet)),
        "the server did not mark to the end"
    );
    for sender in [Server, Client] {
        let marked = Vec::from_iter(connection.sent(sender, Kind::OneRtt).filter(is_marked));
        if marked.is_empty() {
            continue;
        }
        let mut reports = 0;
        for answer in connection.sent(sender.other(), Kind::OneRtt) {
            let acknowledged = marked.iter().filter(|it| answer.acknowledges(it.number));
            // RFC 9000, section 13.4.2.1.
            let valid = acknowledged.count() as u64..=marked.len() as u64;
            for frame in &answer.frames {
                if let Frame::Ack { ecn_counts, .. } = frame {
                    let [ect0, ect1, ce] = ecn_counts.unwrap_or_default();
                    ensure!(
                        valid.contains(&ect0) && ect1 + ce == 0,
                        "the {sender:?}'s marks were counted as {ecn_counts:?}, not in {valid:?}"
                    );
                    reports += usize::from(ect0 > 0);
                }
            }
        }
        ensure!(reports > 0, "the {sender:?}'s marks were never reported");
    }
    Ok(())
}

fn version_negotiation(datagrams: &[Datagram]) -> Result<()> {
    let answer = (sealed(datagrams, Server, Kind::VersionNegotiation).next())
        .context("the server sent no Version Negotiation")?;
    ensure!(
        sealed(datagrams, Client, Kind::OtherVersion)
            .any(|it| (it.source, it.destination) == (answer.destination, answer.source)),
        "the Version Negotiation answers no packet of the client"
    );
    let offers = |version: u32| answer.rest.as_chunks().0.contains(&version.to_be_bytes());
    ensure!(offers(wire::VERSION_1), "the server did not offer v1");
    ensure!(
        !offers(wire::VERSION_2),
        "the server offers v2 now, so the case v2 must be run"
    );
    Ok(())
}

/// RFC 9000, section 8.1: a Handshake packet validates the client's address.
fn amplification(datagrams: &[Datagram]) -> Result<Finding> {
    let arrived = |it: &&Datagram| it.sender == Server || it.fate == Fate::Delivered;
    let validates = |it: &Datagram| {
        it.sender == Client && wire::split(&it.bytes).any(|it| it.kind == Kind::Handshake)
    };
    let (mut allowed, mut sent, mut overshot) = (0, 0, false);
    for datagram in (datagrams.iter().filter(arrived)).take_while(|it| !validates(it)) {
        if datagram.sender == Client {
            allowed += 3 * datagram.bytes.len();
            continue;
        }
        ensure!(
            sent < allowed,
            "the server went on after {sent} bytes, of {allowed} allowed"
        );
        sent += datagram.bytes.len();
        overshot |= sent > allowed;
    }
    Ok(if overshot {
        Finding::QuinnLacks(
            "it stops at three times what it received, but sends whole the datagram that crosses \
             that limit",
        )
    } else if sent + 1200 <= allowed {
        Finding::Missed("the server never came to the limit")
    } else {
        Finding::Shown
    })
}

fn harm(datagrams: &[Datagram], fault: Fault) -> Result<()> {
    let (harm, senders): (_, &[_]) = match fault {
        Fault::Handshake(harm) | Fault::Transfer(harm) => (harm, &[Client, Server]),
        // A client that has nothing to acknowledge may be silent throughout.
        _ => (Fate::Dropped, &[Server]),
    };
    for &sender in senders {
        ensure!(
            (datagrams.iter()).any(|it| it.sender == sender && it.fate == harm),
            "none of the {sender:?}'s datagrams was {harm:?}"
        );
    }
    Ok(())
}

fn new_path(connection: &Connection<'_>, case: Case) -> Result<()> {
    let old = (connection.packets.first().context("no packets")?)
        .datagram
        .path;
    let on_new_path =
        |sender| (connection.sent(sender, Kind::OneRtt)).filter(|it| it.datagram.path != old);
    let moved = on_new_path(Client)
        .next()
        .context("the path never changed")?;
    let new = moved.datagram.path;
    ensure!(
        (new.ip() != old.ip()) == (case == Case::AddressRebinding),
        "the path changed from {old} to {new}"
    );
    ensure!(
        on_new_path(Server).any(Packet::has_request_data),
        "no response took the new path"
    );
    let challenges = Vec::from_iter(on_new_path(Server).flat_map(|it| &it.frames));
    let answers_one = |frame: &Frame| match *frame {
        Frame::PathResponse(data) => challenges.contains(&&Frame::PathChallenge(data)),
        _ => false,
    };
    ensure!(
        on_new_path(Client).any(|it| it.frames.iter().any(answers_one)),
        "the server did not validate the new path"
    );
    let mut before = (connection.sent(Client, Kind::OneRtt)).filter(|it| it.datagram.path == old);
    ensure!(
        case != Case::Migration || before.all(|it| it.destination != moved.destination),
        "the client kept its connection ID"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The client sends 1,250 bytes, and the server datagrams of these sizes.
    fn answering_with(sizes: &[usize]) -> Result<Finding> {
        let datagram = |sender, size| Datagram {
            sender,
            path: ([10, 0, 0, 1], 1).into(),
            ecn: None,
            bytes: vec![0; size],
            fate: Fate::Delivered,
        };
        let mut datagrams = vec![datagram(Client, 1250)];
        datagrams.extend(sizes.iter().map(|&size| datagram(Server, size)));
        amplification(&datagrams)
    }

    #[test]
    fn only_the_datagram_that_crosses_the_amplification_limit_is_put_down_to_quinn() {
        assert!(matches!(answering_with(&[1200; 2]), Ok(Finding::Missed(_))));
        assert!(matches!(answering_with(&[1250; 3]), Ok(Finding::Shown)));
        assert!(matches!(
            answering_with(&[1200; 4]),
            Ok(Finding::QuinnLacks(_))
        ));
        assert!(answering_with(&[1250, 1250, 1250, 1]).is_err());
    }
}
