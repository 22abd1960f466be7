//! Samples the server with perf, and sorts the samples by what the time went to.

use std::{
    hint::black_box,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use quicpath_app::measure::{pairs::median, stock};
use quicpath_lab::output;
use rustix::process::{Pid, Signal, kill_process};
use rustls::{Side, quic::Version};
use tempfile::TempDir;

const DATA: &str = "perf.data";

const CRYPTO: &str = "crypto";
const QUIC: &str = "QUIC";
const USER_SEND: &str = "send, user";
pub(crate) const KERNEL_SEND: &str = "send, kernel";
/// On veth, a send goes on to run the other end's receive path.
pub(crate) const OTHER_END: &str = "other end of veth";
const USER_RECEIVE: &str = "receive, user";
const KERNEL_RECEIVE: &str = "receive, kernel";
/// The runtime, the allocator, `memcpy`, waiting and waking.
const REST: &str = "rest";
pub(crate) const PARTS: [&str; 8] = [
    CRYPTO,
    QUIC,
    USER_SEND,
    KERNEL_SEND,
    OTHER_END,
    USER_RECEIVE,
    KERNEL_RECEIVE,
    REST,
];

/// User code has no frame pointers, so it goes by the first of these that has a word of its innermost function.
const USER_FUNCTIONS: [(&str, &str); 4] = [
    (CRYPTO, "aes gcm aws_lc ring_core ring::aead rustls"),
    (
        USER_SEND,
        "try_send imp::send Lane::send send_by_ lane::router Headers checksum TxRing udp::batch flush",
    ),
    (
        USER_RECEIVE,
        "poll_recv poll_receive imp::recv Lane::receive Lane::read_ Device::read_ FrameParser headers::parse RxRing stack::buffers",
    ),
    (QUIC, "quinn"),
];

/// `stack` is one sample of `perf script`: an address and a symbol on each line, innermost first.
fn part_of(stack: &str) -> &'static str {
    let has = |text: &str, words: &str| words.split(' ').any(|word| text.contains(word));
    let leaf = stack.trim_start().lines().next().unwrap_or_default();
    if !leaf.starts_with("ffff") {
        let found = USER_FUNCTIONS.iter().find(|(_, words)| has(leaf, words));
        return found.map_or(REST, |(part, _)| part);
    }
    let is_in_softirq = has(stack, "net_rx_action napi_threaded_poll");
    match (has(stack, "sendmsg sendmmsg sendto"), is_in_softirq) {
        (true, true) => OTHER_END,
        (true, false) => KERNEL_SEND,
        _ if is_in_softirq || has(stack, "recvmsg recvmmsg recvfrom") => KERNEL_RECEIVE,
        _ => REST,
    }
}

pub(super) struct Profiler {
    perf: Child,
    folder: TempDir,
}

impl Profiler {
    pub(super) fn start(processes: &[u32]) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let processes = Vec::from_iter(processes.iter().map(u32::to_string));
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
        let data = profiler.folder.path().join(DATA);
        while !data.metadata().is_ok_and(|file| file.len() > 0) {
            ensure!(
                profiler.perf.try_wait()?.is_none(),
                "perf cannot sample; its reason is above"
            );
            thread::sleep(Duration::from_millis(10));
        }
        thread::sleep(Duration::from_millis(100));
        Ok(profiler)
    }

    pub(super) fn end(mut self) -> Result<[f64; PARTS.len()]> {
        kill_process(Pid::from_child(&self.perf), Signal::INT)?;
        self.perf.wait()?;
        let script = format!("script --no-inline --fields ip,sym --input {DATA}");
        let text = output(
            Command::new("perf")
                .args(script.split(' '))
                .current_dir(&self.folder),
        )?;
        let stacks = text.split("\n\n").filter(|stack| !stack.trim().is_empty());
        let parts = Vec::from_iter(stacks.map(part_of));
        ensure!(!parts.is_empty(), "perf took no samples");
        let count = |part| parts.iter().filter(|it| **it == part).count();
        Ok(PARTS.map(|part| count(part) as f64 / parts.len() as f64))
    }
}

impl Drop for Profiler {
    fn drop(&mut self) {
        let _ = self.perf.kill();
        let _ = self.perf.wait();
    }
}

/// How fast this CPU can protect a full packet at all, with the servers' own library and cipher.
pub(super) fn aead_nanos() -> Result<f64> {
    const HEADER: [u8; 15] = [0; _];
    const PACKETS_PER_ROUND: u64 = 2000;
    let suites = stock::one_cipher().cipher_suites;
    let suite = suites.first().and_then(|suite| suite.tls13()?.quic_suite());
    let keys = (suite.context("no AES-GCM for QUIC")?).keys(&[0; 8], Side::Server, Version::V1);
    // What a datagram of 1,452 bytes holds beside the header and the tag.
    let (key, mut payload) = (keys.local.packet, [0; 1421]);
    let round = |_| {
        let start = Instant::now();
        for number in 0..PACKETS_PER_ROUND {
            black_box(key.encrypt_in_place(number, &HEADER, &mut payload)?);
        }
        Ok(start.elapsed().as_nanos() as f64 / PACKETS_PER_ROUND as f64)
    };
    median((0..25).map(round).collect::<Result<Vec<_>>>()?).context("the clock stands still")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernel_time_goes_by_its_callers_and_user_time_by_its_function() {
        for (stack, part) in [
            (
                "\tffff01 memcpy\n\tffff02 udp_sendmsg\n\t55 quinn::x",
                KERNEL_SEND,
            ),
            (
                "\tffff01 udp_rcv\n\tffff02 net_rx_action\n\tffff03 xsk_sendmsg",
                OTHER_END,
            ),
            ("\tffff01 copy\n\tffff02 udpv6_recvmsg", KERNEL_RECEIVE),
            ("\tffff01 schedule\n\tffff02 ep_poll", REST),
            ("\n\t55 aws_lc_0_1_aes_gcm_encrypt\n\t56 quinn::x", CRYPTO),
            ("\t55 <quinn::runtime::UdpSocket>::try_send", USER_SEND),
            (
                "\t55 quinn_proto::Connection::poll_transmit\n\t56 sendmsg",
                QUIC,
            ),
            ("\t55 mi_free\n\t56 quinn::x", REST),
        ] {
            assert_eq!(part_of(stack), part, "{stack}");
        }
    }
}
