//! What the attached XDP program costs, by the kernel's `test_run`: one frame over and over, with
//! warm caches, and without the redirect that follows.

use std::{
    net::{IpAddr, SocketAddr},
    process::Command,
};

use anyhow::{Context, Result, bail, ensure};
use aya::programs::{TestRun, TestRunOptions, Xdp, loaded_programs};
use aya_obj::programs::XdpAttachType;
use etherparse::PacketBuilder;
use quicpath_lab::output;
use serde_json::Value;

use crate::{metric::median, results::Readings};

const XDP_PASS: u32 = 2;
const XDP_REDIRECT: u32 = 4;
const REPEATS: u32 = 100_000;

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
    let program = Xdp::from_program_info(info, "xdp".into(), XdpAttachType::Interface)?;

    let nanos = |port, verdict| {
        let frame = frame(mac, server.ip(), port)?;
        let round = |_| {
            let run = program.test_run(TestRunOptions {
                data_in: Some(&frame),
                repeat: REPEATS,
                ..TestRunOptions::default()
            })?;
            ensure!(
                run.return_value == verdict,
                "the program's verdict was {}",
                run.return_value
            );
            Ok(run.duration.as_nanos() as f64)
        };
        anyhow::Ok(median((0..15).map(round).collect::<Result<Vec<_>>>()?))
    };
    let (Some(verified), Some(translated)) = (verified, translated) else {
        bail!("the kernel does not tell the program's size");
    };
    Ok(vec![
        (
            "ns to steer a packet".into(),
            nanos(server.port(), XDP_REDIRECT)?,
        ),
        ("ns to pass another port's".into(), nanos(9, XDP_PASS)?),
        ("instructions".into(), f64::from(translated / 8)),
        ("instructions verified".into(), verified.into()),
    ])
}

/// A short header. Its ID is unknown, which takes the same hash and look-ups as a valid one.
fn frame(mac: [u8; 6], server: IpAddr, port: u16) -> Result<Vec<u8>> {
    let ethernet = PacketBuilder::ethernet2([2; 6], mac);
    let ip = match server {
        IpAddr::V4(ip) => ethernet.ipv4([198, 51, 100, 7], ip.octets(), 64),
        IpAddr::V6(ip) => ethernet.ipv6([0x20; 16], ip.octets(), 64),
    };
    let mut frame = Vec::new();
    ip.udp(5000, port).write(&mut frame, &[0x40; 1200])?;
    Ok(frame)
}
