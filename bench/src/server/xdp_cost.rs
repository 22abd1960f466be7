//! What the attached XDP program costs, by the kernel's `test_run`: one frame over and over, with
//! warm caches, and without the redirect that follows.

use std::{
    net::{IpAddr, SocketAddr},
    process::Command,
};

use anyhow::{Context, Result, bail, ensure};
use aya::{
    maps::{Array, Map, MapData, MapInfo},
    programs::{ProgramInfo, TestRun, TestRunOptions, Xdp, loaded_programs},
};
use aya_obj::programs::XdpAttachType;
use etherparse::PacketBuilder;
use quicpath_ebpf::{QP_CID_LEN, QP_CID_PREFIX_LEN, QP_LANE_BITS, qp_config};
use quicpath_lab::output;
use serde_json::Value;
use siphasher::sip::SipHasher24;

use crate::metric::{Readings, median};

const XDP_DROP: u32 = 1;
const XDP_PASS: u32 = 2;
const XDP_REDIRECT: u32 = 4;
const REPEATS: u32 = 100_000;
const ROUNDS: usize = 15;
/// The two headers, up to their destination IDs.
const SHORT: &[u8] = &[0x40];
const HANDSHAKE: &[u8] = &[0xe0, 0, 0, 0, 1, QP_CID_LEN as u8];

pub(super) fn measure(iface: &str, server: SocketAddr) -> Result<Readings> {
    let link = output(Command::new("ip").args(["-json", "link", "show", iface]))?;
    let link = &serde_json::from_str::<Value>(&link)?[0];
    let octets = link["address"].as_str().unwrap_or_default().split(':');
    let mac: Vec<u8> = octets
        .flat_map(|octet| u8::from_str_radix(octet, 16))
        .collect();
    let mac = mac.try_into().ok().context("the interface has no MAC")?;
    let info = (loaded_programs().flatten())
        .find(|info| link["xdp"]["prog"]["id"] == info.id())
        .context("this contender attaches no XDP program")?;
    let (verified, translated) = (info.verified_instruction_count(), info.size_translated());
    let id = valid_id(&info)?;
    let program = Xdp::from_program_info(info, "xdp".into(), XdpAttachType::Interface)?;

    let nanos = |ports, head: &[&[u8]], verdict| {
        let frame = frame(mac, server.ip(), ports, &head.concat())?;
        let round = |_| {
            program.test_run(TestRunOptions {
                data_in: Some(&frame),
                repeat: REPEATS,
                ..TestRunOptions::default()
            })
        };
        let mut runs = (0..ROUNDS).map(round).collect::<Result<Vec<_>, _>>()?;
        // A round's verdict is its last frame's, and now and then the budget lets junk through.
        runs.retain(|run| run.return_value == verdict);
        ensure!(
            runs.len() > ROUNDS / 2,
            "the program's verdict was not {verdict}"
        );
        Ok(median(
            runs.iter().map(|run| run.duration.as_nanos() as f64),
        ))
    };
    let (Some(verified), Some(translated)) = (verified, translated) else {
        bail!("the kernel does not tell the program's size");
    };
    let (flow, stranger) = ([5000, server.port()], [5001, server.port()]);
    let readings = [
        (
            "ns to steer a known flow",
            nanos(flow, &[SHORT, &id], XDP_REDIRECT)?,
        ),
        (
            "ns to steer a Handshake packet: ID hashed, budgets refunded",
            nanos(flow, &[HANDSHAKE, &id], XDP_REDIRECT)?,
        ),
        (
            "ns to drop an unknown ID",
            nanos(stranger, &[SHORT], XDP_DROP)?,
        ),
        (
            "ns to pass another port's",
            nanos([5000, 9], &[SHORT], XDP_PASS)?,
        ),
        ("instructions", f64::from(translated / 8)),
        ("instructions verified", verified.into()),
    ];
    Ok(readings.map(|(name, value)| (name.into(), value)).into())
}

/// One that the server could have issued for its first lane.
fn valid_id(program: &ProgramInfo) -> Result<Vec<u8>> {
    let is_config = |&id: &u32| MapInfo::from_id(id).is_ok_and(|map| map.name() == b"qp_config");
    let map = program.map_ids()?.into_iter().flatten().find(is_config);
    let map = MapData::from_id(map.context("the program has no qp_config")?)?;
    let config: qp_config = Array::try_from(Map::Array(map))?.get(&0, 0)?;
    let prefix = [7; QP_CID_PREFIX_LEN as usize];
    let hash = SipHasher24::new_with_keys(config.cid_key[0], config.cid_key[1]).hash(&prefix);
    let tag = (config.generation << QP_LANE_BITS) ^ hash as u32;
    Ok([&prefix[..], &tag.to_le_bytes()].concat())
}

fn frame(mac: [u8; 6], server: IpAddr, [from, to]: [u16; 2], head: &[u8]) -> Result<Vec<u8>> {
    let ethernet = PacketBuilder::ethernet2([2; 6], mac);
    let ip = match server {
        IpAddr::V4(ip) => ethernet.ipv4([198, 51, 100, 7], ip.octets(), 64),
        IpAddr::V6(ip) => ethernet.ipv6([0x20; 16], ip.octets(), 64),
    };
    let (mut frame, mut payload) = (Vec::new(), head.to_vec());
    payload.resize(1200, 0);
    ip.udp(from, to).write(&mut frame, &payload)?;
    Ok(frame)
}
