//! Samples the server with perf, and sorts the samples by what the time went to.

use std::{
    collections::BTreeMap,
    process::{Child, Command, Stdio},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use quicpath_lab::output;
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

const DATA: &str = "perf.data";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Part {
    Crypto,
    Quic,
    UserSend,
    KernelSend,
    /// On veth, a send goes on to run the other end's receive path.
    OtherEnd,
    UserReceive,
    KernelReceive,
    /// The runtime, the allocator, `memcpy`, waiting and waking.
    Rest,
}

impl Part {
    pub(crate) const NAMES: [(Self, &'static str); 8] = [
        (Self::Crypto, "crypto"),
        (Self::Quic, "QUIC"),
        (Self::UserSend, "send, user"),
        (Self::KernelSend, "send, kernel"),
        (Self::OtherEnd, "other end of veth"),
        (Self::UserReceive, "receive, user"),
        (Self::KernelReceive, "receive, kernel"),
        (Self::Rest, "rest"),
    ];

    /// `stack` is one sample of `perf script`: an address and a symbol on each line, innermost first.
    fn of(stack: &str) -> Self {
        let has = |text: &str, words: &str| words.split(' ').any(|word| text.contains(word));
        let leaf = stack.trim_start().lines().next().unwrap_or_default();
        if !leaf.starts_with("ffff") {
            // User code has no frame pointers, so only the innermost function is known.
            return match () {
                () if has(leaf, "aes gcm aws_lc ring_core ring::aead rustls") => Self::Crypto,
                () if has(
                    leaf,
                    "try_send imp::send lane::sender lane::router Headers checksum TxRing udp::batch flush",
                ) =>
                {
                    Self::UserSend
                }
                () if has(
                    leaf,
                    "poll_recv poll_receive imp::recv lane::receiver headers::parse RxRing quinn::buffers",
                ) =>
                {
                    Self::UserReceive
                }
                () if has(leaf, "quinn") => Self::Quic,
                () => Self::Rest,
            };
        }
        match (
            has(stack, "sendmsg sendmmsg sendto"),
            has(stack, "net_rx_action napi_threaded_poll"),
        ) {
            (true, true) => Self::OtherEnd,
            (true, false) => Self::KernelSend,
            (false, true) => Self::KernelReceive,
            _ if has(stack, "recvmsg recvmmsg recvfrom") => Self::KernelReceive,
            _ => Self::Rest,
        }
    }
}

pub(super) struct Profiler {
    perf: Child,
    folder: TempDir,
}

impl Profiler {
    pub(super) fn start(processes: &[u32]) -> Result<Self> {
        let (folder, processes): (_, Vec<_>) = (
            tempfile::tempdir()?,
            processes.iter().map(u32::to_string).collect(),
        );
        let perf = Command::new("perf")
            .args("record --quiet --no-buildid --no-buildid-cache --no-bpf-event -g -e cpu-clock -F 2999".split(' '))
            .args(["--output", DATA, "--pid", &processes.join(",")])
            .current_dir(&folder)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .spawn()
            .context("cannot run perf; install linux-perf")?;
        let mut profiler = Self { perf, folder };
        // It writes the file's header once its events are open.
        while !profiler
            .folder
            .path()
            .join(DATA)
            .metadata()
            .is_ok_and(|file| file.len() > 0)
        {
            ensure!(
                profiler.perf.try_wait()?.is_none(),
                "perf cannot sample; its reason is above"
            );
            thread::sleep(Duration::from_millis(10));
        }
        thread::sleep(Duration::from_millis(100));
        Ok(profiler)
    }

    pub(super) fn end(mut self) -> Result<BTreeMap<Part, f64>> {
        kill_process(Pid::from_child(&self.perf), Signal::INT)?;
        self.perf.wait()?;
        let script = [
            "script",
            "--no-inline",
            "--fields",
            "ip,sym",
            "--input",
            DATA,
        ];
        let text = output(Command::new("perf").args(script).current_dir(&self.folder))?;
        let stacks: Vec<&str> = text
            .split("\n\n")
            .filter(|stack| !stack.trim().is_empty())
            .collect();
        ensure!(!stacks.is_empty(), "perf took no samples");
        let mut shares = BTreeMap::new();
        for stack in &stacks {
            *shares.entry(Part::of(stack)).or_default() += 1.0 / stacks.len() as f64;
        }
        Ok(shares)
    }
}

impl Drop for Profiler {
    fn drop(&mut self) {
        let _ = self.perf.kill();
        let _ = self.perf.wait();
    }
}

#[cfg(test)]
mod tests {
    use super::Part;

    #[test]
    fn kernel_time_goes_by_its_callers_and_user_time_by_its_function() {
        for (stack, part) in [
            (
                "\tffff01 memcpy\n\tffff02 udp_sendmsg\n\t55 quinn::x",
                Part::KernelSend,
            ),
            (
                "\tffff01 udp_rcv\n\tffff02 net_rx_action\n\tffff03 xsk_sendmsg",
                Part::OtherEnd,
            ),
            ("\tffff01 copy\n\tffff02 udpv6_recvmsg", Part::KernelReceive),
            ("\tffff01 schedule\n\tffff02 ep_poll", Part::Rest),
            (
                "\n\t55 aws_lc_0_1_aes_gcm_encrypt\n\t56 quinn::x",
                Part::Crypto,
            ),
            ("\t55 <quinn::runtime::UdpSocket>::try_send", Part::UserSend),
            (
                "\t55 quinn_proto::Connection::poll_transmit\n\t56 sendmsg",
                Part::Quic,
            ),
            ("\t55 mi_free\n\t56 quinn::x", Part::Rest),
        ] {
            assert_eq!(Part::of(stack), part, "{stack}");
        }
    }
}
