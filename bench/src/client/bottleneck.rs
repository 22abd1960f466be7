//! A router with a slow link and a shallow queue, and what it sees of a server's bursts.

use std::{io::IoSliceMut, os::fd::AsRawFd, time::Duration};

use anyhow::{Context, Result};
use nix::{
    errno::Errno,
    sys::{
        socket::{ControlMessageOwned, MsgFlags, recvmsg, setsockopt, sockopt},
        time::TimeSpec,
    },
};
use quicpath_lab::{Host, Lab, Profile, SERVER_V4};
use socket2::{Domain, Socket, Type};

use crate::metric::Bursts;

const QDISC: &str = "tbf rate 100mbit burst 5k limit 45k";
/// What the slow link takes for one full frame. Frames that come faster than this queue up.
const FRAME_TIME: Duration = Duration::from_micros(120);

const IPV4: u16 = 0x0800;
const SOURCE_ADDRESS: std::ops::Range<usize> = 12..16;

pub(crate) struct Bottleneck {
    /// Holds a whole run's packets, so that nothing reads while the run lasts.
    capture: Socket,
    drops_seen: u64,
}

impl Bottleneck {
    /// Also returns the host behind it.
    pub(crate) fn add_to(lab: &Lab, profile: Profile) -> Result<(Self, Host)> {
        let (far_host, router) = (lab.add_far_host(profile)?, &lab.client);
        router.run(&format!(
            "ethtool -K eth0 gro off; tc qdisc add dev eth1 root {QDISC}"
        ))?;
        let _there = router.enter()?;
        let capture = Socket::new(
            Domain::PACKET,
            Type::DGRAM,
            Some(i32::from(IPV4.to_be()).into()),
        )?;
        setsockopt(&capture, sockopt::RcvBufForce, &(128 << 20))?;
        setsockopt(&capture, sockopt::ReceiveTimestampns, &true)?;
        let bottleneck = Self {
            capture,
            drops_seen: 0,
        };
        Ok((bottleneck, far_host))
    }

    /// What has passed since the last call.
    pub(crate) fn read(&mut self, lab: &Lab) -> Result<Bursts> {
        let qdisc = lab
            .client
            .json("tc -json -statistics qdisc show dev eth1")?;
        let drops = qdisc[0]["drops"].as_u64().context("tc shows no drops")?;
        let lost = drops - std::mem::replace(&mut self.drops_seen, drops);
        let arrivals = self.arrivals()?;
        let [typical, largest] = burst_sizes(&arrivals);
        Ok(Bursts {
            typical,
            largest,
            loss: lost as f64 / arrivals.len().max(1) as f64,
        })
    }

    fn arrivals(&self) -> Result<Vec<Duration>> {
        let (mut arrivals, mut control) = (Vec::new(), nix::cmsg_space!(TimeSpec));
        loop {
            let mut header = [0; 20];
            let buffers = &mut [IoSliceMut::new(&mut header)];
            let received = recvmsg::<()>(
                self.capture.as_raw_fd(),
                buffers,
                Some(&mut control),
                MsgFlags::MSG_DONTWAIT,
            );
            let timestamp = match received {
                Err(Errno::EAGAIN) => return Ok(arrivals),
                received => received?.cmsgs()?.next(),
            };
            if let Some(ControlMessageOwned::ScmTimestampns(time)) = timestamp
                && header[SOURCE_ADDRESS] == SERVER_V4.octets()
            {
                arrivals.push(time.into());
            }
        }
    }
}

/// The size of the burst that the median frame is in, and of the largest.
fn burst_sizes(arrivals: &[Duration]) -> [usize; 2] {
    let bursts = arrivals.chunk_by(|earlier, later| later.saturating_sub(*earlier) < FRAME_TIME);
    let mut by_frame: Vec<usize> = bursts
        .flat_map(|burst| vec![burst.len(); burst.len()])
        .collect();
    by_frame.sort_unstable();
    [by_frame.get(by_frame.len() / 2), by_frame.last()].map(|size| size.copied().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gap_of_a_frame_time_ends_a_burst() {
        let arrivals = [0, 120, 500, 619, 900, 901, 902].map(Duration::from_micros);
        assert_eq!(burst_sizes(&arrivals), [2, 3]);
    }
}
