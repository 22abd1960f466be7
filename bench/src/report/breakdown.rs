//! The profile's table, and what it suggests for hardware that was not measured.

use super::tables::{by_case, table};
use crate::{
    contender::Contender,
    metric::{median, plain, with_prefix},
    observe::{AEAD_NANOS, PAYLOAD_BYTES, TOTAL_NANOS},
    results::Observation,
    server::Part,
};

const FULL_PACKET_BITS: f64 = 1452.0 * 8.0;
const MANY_CORES: f64 = 16.0;

pub(super) fn tables(observations: &[Observation]) -> String {
    if observations.is_empty() {
        return String::new();
    }
    let aead = median(observations.iter().filter_map(|it| it.get(AEAD_NANOS)));
    let measured = by_case(observations, |name| {
        ![AEAD_NANOS, PAYLOAD_BYTES].contains(&name)
    });
    format!(
        "\nNanoseconds, from one unpaired profile each, so compare shares and not totals.\n{measured}\n\
         AES-128-GCM alone takes {} ns for a full packet, which limits one core to {}.\n{}",
        plain(aead),
        with_prefix(1e9 * FULL_PACKET_BITS / aead, "bit/s"),
        projection(observations),
    )
}

fn projection(observations: &[Observation]) -> String {
    let row = |profile: &Observation| {
        let is_copying = |(part, _): &&(Part, _)| matches!(part, Part::KernelSend | Part::OtherEnd);
        let copying: f64 = Part::NAMES
            .iter()
            .filter(is_copying)
            .filter_map(|(_, name)| profile.get(name))
            .sum();
        let nanos = profile.get(TOTAL_NANOS)? - copying;
        let goodput = 8e9 * profile.get(PAYLOAD_BYTES)? / nanos;
        Some(vec![
            profile.label.text.clone(),
            plain(nanos),
            with_prefix(1e9 / nanos, "packets/s"),
            with_prefix(goodput, "bit/s"),
            with_prefix(MANY_CORES * goodput, "bit/s"),
        ])
    };
    let is_copy_mode_ring = |it: &&Observation| {
        it.contender == Contender::XdpRing && it.ready.contains("zero_copy=false")
    };
    let rows: Vec<_> = observations
        .iter()
        .filter(is_copy_mode_ring)
        .filter_map(row)
        .collect();
    if rows.is_empty() {
        return String::new();
    }
    let head = [
        "Projection",
        "ns a packet",
        "One core",
        "Its goodput",
        &format!("{MANY_CORES} cores"),
    ];
    format!(
        "\n**A projection, not a measurement:** xdp-ring without the kernel's send path, as on a zero-copy NIC. It leaves \
         out the driver and the XDP program, and assumes that cores add up, so it is an upper bound.\n{}",
        table(head.map(String::from), rows)
    )
}
