//! What the attached XDP program costs, by the kernel's `test_run`: one frame over and over, with
//! warm caches, and without the redirect that follows.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    process::Command,
};

use anyhow::{Context, Result, bail, ensure};
use aya::{
    maps::{Array, HashMap, Map, MapData, MapInfo},
    programs::{ProgramInfo, TestRun, TestRunOptions, Xdp, loaded_programs},
};
use aya_obj::programs::XdpAttachType;
use etherparse::PacketBuilder;
use quicpath_app::measure::pairs::median;
use quicpath_ebpf::{
    QP_CID_LEN, QP_CID_PREFIX_LEN, QP_LANE_BITS, qp_address, qp_config, qp_flow, qp_lease,
};
use quicpath_lab::output;
use serde_json::Value;
use siphasher::sip::SipHasher24;

const XDP_PASS: u32 = 2;
const XDP_REDIRECT: u32 = 4;
const REPEATS: u32 = 100_000;
const ROUNDS: usize = 15;
const PEER_V4: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 7);
const PEER_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 7);
/// The two headers, up to their destination IDs.
const SHORT: &[u8] = &[0x40];
const HANDSHAKE: &[u8] = &[0xe0, 0, 0, 0, 1, QP_CID_LEN as u8];

pub(super) fn measure(iface: &str, server: SocketAddr) -> Result<[(&'static str, f64); 6]> {
    let link = output(Command::new("ip").args(["-json", "link", "show", iface]))?;
    let link = &serde_json::from_str::<Value>(&link)?[0];
    let interface = link["ifindex"]
        .as_u64()
        .context("the interface has no index")? as u32;
    let info = (loaded_programs().flatten())
        .find(|info| link["xdp"]["prog"]["id"] == info.id())
        .context("this contender attaches no XDP program")?;
    let (verified, translated) = (info.verified_instruction_count(), info.size_translated());
    let id = valid_id(&info)?;
    let mut leases: HashMap<_, qp_flow, qp_lease> =
        Map::HashMap(map(&info, "qp_leases")?).try_into()?;
    let program = Xdp::from_program_info(info, "xdp".into(), XdpAttachType::Interface)?;

    let nanos = |ports, head: &[&[u8]], verdict| {
        let frame = frame(server.ip(), ports, &head.concat())?;
        let xdp_md = [0, frame.len() as u32, 0, interface, 0, 0].map(u32::to_ne_bytes);
        let round = |_| {
            program.test_run(TestRunOptions {
                data_in: Some(&frame),
                ctx_in: Some(xdp_md.as_flattened()),
                repeat: REPEATS,
                ..TestRunOptions::default()
            })
        };
        let runs = (0..ROUNDS).map(round).collect::<Result<Vec<_>, _>>()?;
        ensure!(
            runs.iter().all(|run| run.return_value == verdict),
            "the program's verdict was not {verdict}"
        );
        median(runs.iter().map(|run| run.duration.as_nanos() as f64)).context("no test ran")
    };
    let (Some(verified), Some(translated)) = (verified, translated) else {
        bail!("the kernel does not tell the program's size");
    };
    let (flow, stranger) = ([5000, server.port()], [5001, server.port()]);
    let key = flow_key(server, flow[0]);
    leases.insert(key, qp_lease::default(), 0)?;
    let observed = nanos(flow, &[SHORT, &id], XDP_PASS)?;
    // No frame of a test reaches the socket, so the flow cannot earn its lease.
    let lease = qp_lease {
        until: u64::MAX,
        allowance: u64::MAX,
        // No frame of the flow is still in the kernel.
        last_passed: 0,
        unmarked: 0,
        ..leases.get(&key, 0)?
    };
    leases.insert(key, lease, 0)?;
    let leased = nanos(flow, &[SHORT, &id], XDP_REDIRECT)?;
    let handshake = nanos(stranger, &[HANDSHAKE, &id], XDP_PASS)?;
    let other_port = nanos([5000, 9], &[SHORT], XDP_PASS)?;
    Ok([
        ("ns to steer a leased flow", leased),
        ("ns to pass an observed one", observed),
        ("ns to pass a handshake", handshake),
        ("ns to pass another port's", other_port),
        ("instructions", f64::from(translated / 8)),
        ("instructions verified", verified.into()),
    ])
}

fn map(program: &ProgramInfo, name: &str) -> Result<MapData> {
    let is_it = |&id: &u32| MapInfo::from_id(id).is_ok_and(|map| map.name() == name.as_bytes());
    let id = program.map_ids()?.into_iter().flatten().find(is_it);
    Ok(MapData::from_id(
        id.with_context(|| format!("the program has no {name}"))?,
    )?)
}

fn flow_key(server: SocketAddr, peer_port: u16) -> qp_flow {
    let (source, destination) = match server.ip() {
        IpAddr::V4(ip) => (PEER_V4.to_ipv6_mapped(), ip.to_ipv6_mapped()),
        IpAddr::V6(ip) => (PEER_V6, ip),
    };
    let [source, destination] = [source, destination].map(|ip| qp_address {
        octets: ip.octets(),
    });
    qp_flow {
        source,
        destination,
        source_port: peer_port.into(),
        destination_port: server.port().into(),
    }
}

/// One that the server could have issued for its first lane.
fn valid_id(program: &ProgramInfo) -> Result<Vec<u8>> {
    let config: qp_config = Array::try_from(Map::Array(map(program, "qp_config")?))?.get(&0, 0)?;
    let prefix = [7; QP_CID_PREFIX_LEN as usize];
    let hash = SipHasher24::new_with_keys(config.cid_key[0], config.cid_key[1]).hash(&prefix);
    let tag = (config.generation << QP_LANE_BITS) ^ hash as u32;
    Ok([&prefix[..], &tag.to_le_bytes()].concat())
}

fn frame(server: IpAddr, [from, to]: [u16; 2], head: &[u8]) -> Result<Vec<u8>> {
    let ethernet = PacketBuilder::ethernet2([2; 6], [4; 6]);
    let ip = match server {
        IpAddr::V4(ip) => ethernet.ipv4(PEER_V4.octets(), ip.octets(), 64),
        IpAddr::V6(ip) => ethernet.ipv6(PEER_V6.octets(), ip.octets(), 64),
    };
    let (mut frame, mut payload) = (Vec::new(), head.to_vec());
    payload.resize(1200, 0);
    ip.udp(from, to).write(&mut frame, &payload)?;
    Ok(frame)
}
