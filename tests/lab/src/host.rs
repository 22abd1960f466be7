//! One network namespace.

use std::{
    ffi::OsStr,
    fs::{self, File},
    marker::PhantomData,
    net::IpAddr,
    os::fd::{AsFd, AsRawFd},
    path::Path,
    process::Command,
    sync::Arc,
    thread,
};

use anyhow::{Context, Result, anyhow};
use nix::{
    ifaddrs::getifaddrs,
    sys::socket::{AddressFamily, SockFlag, SockType, bind, socket},
};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};
use serde_json::Value;

use crate::{Profile, output, wait_for};

const OWN_NAMESPACE: &str = "/proc/thread-self/ns/net";

/// A network namespace with its loopback interface up.
#[derive(Debug, Clone)]
pub struct Host {
    namespace: Arc<File>,
}

/// Keeps the thread in a host's namespace. Sockets and threads made meanwhile stay there.
#[derive(Debug)]
#[must_use]
pub struct Entered {
    previous: File,
    on_one_thread: PhantomData<*const ()>,
}

/// What the kernel's UDP stack has handled, over IPv4 and IPv6. A GSO or GRO batch counts once.
#[derive(Debug, Clone, Copy)]
pub struct UdpCounters {
    /// `InDatagrams`.
    pub received: u64,
    /// `OutDatagrams`.
    pub sent: u64,
}

impl Host {
    /// Makes a namespace.
    pub fn new() -> Result<Self> {
        let namespace = thread::spawn(|| {
            #[allow(unsafe_code)]
            // SAFETY: only unsharing the descriptor table can break Rust's assumptions.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
            File::open(OWN_NAMESPACE)
        });
        let namespace = (namespace.join().map_err(|_| anyhow!("a thread panicked"))?).context(
            "cannot make a network namespace; `cargo xtask` raises the privilege for it",
        )?;
        let host = Self {
            namespace: namespace.into(),
        };
        host.run("ip link set lo up")?;
        Ok(host)
    }

    /// Moves the calling thread here.
    pub fn enter(&self) -> Result<Entered> {
        let previous = File::open(OWN_NAMESPACE)?;
        move_into_link_name_space(self.namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
        Ok(Entered {
            previous,
            on_one_thread: PhantomData,
        })
    }

    /// A command that runs here, and is killed when the thread that spawns it ends.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        self.command_with(&[], program)
    }

    /// The same, with more options for `setpriv`, such as another user.
    pub fn command_with(&self, setpriv: &[&str], program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net={}", self.path()));
        command
            .args(["setpriv", "--pdeathsig", "KILL"])
            .args(setpriv)
            .arg(program);
        command
    }

    /// Runs a shell script here, up to its first failure, and returns its output.
    pub fn run(&self, script: &str) -> Result<String> {
        output(self.command("sh").args(["-ec", script]))
    }

    /// Runs a script that prints JSON.
    pub fn json(&self, script: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.run(script)?)?)
    }

    /// Makes a veth pair between this host and another. Both ends are down.
    pub fn connect(&self, name: &str, peer: &Self, peer_name: &str, queues: u32) -> Result<()> {
        let queues = format!("numrxqueues {queues} numtxqueues {queues}");
        self.run(&format!(
            "ip link add {name} {queues} type veth peer name {peer_name} {queues} netns {}",
            peer.path()
        ))?;
        Ok(())
    }

    /// Moves an interface to another host.
    pub fn give(&self, name: &str, to: &Self) -> Result<()> {
        self.run(&format!("ip link set {name} netns {}", to.path()))
            .map(drop)
    }

    /// Gives an interface the profile's offloads, and sets it up.
    pub fn bring_up(&self, name: &str, profile: Profile) -> Result<()> {
        if matches!(profile, Profile::Wire | Profile::Hosts) {
            self.run(&format!(
                "ethtool -K {name} tx-udp-segmentation off tso off tx-gso-list off gro on"
            ))?;
        }
        self.run(&format!("ip link set {name} up"))?;
        Ok(())
    }

    /// Gives an interface that is up a NAPI thread for each queue. After a poll that found
    /// packets, the thread waits 50 µs for more, as with a NIC's interrupt moderation.
    pub(crate) fn receive_in_threads(&self, name: &str) -> Result<()> {
        // sysfs shows the interfaces of the namespace that mounted it.
        let script = format!(
            "mount -t sysfs sysfs /sys
             cd /sys/class/net/{name}
             echo 1 > threaded
             echo 1 > napi_defer_hard_irqs
             echo 50000 > gro_flush_timeout"
        );
        let in_own_mounts = ["--mount", "--propagation", "private", "sh", "-ec", &script];
        output(self.command("unshare").args(in_own_mounts)).map(drop)
    }

    /// Waits until an interface sends, which is some time after both ends are up.
    pub fn await_carrier(&self, name: &str) -> Result<()> {
        wait_for(&format!("a carrier on {name}"), || {
            Ok(self.link(name)?["operstate"] == "UP")
        })
    }

    /// An interface as `ip -json -statistics link` describes it.
    pub fn link(&self, name: &str) -> Result<Value> {
        Ok(self.json(&format!("ip -json -statistics link show {name}"))?[0].take())
    }

    /// The ID of the XDP program on `eth0`.
    pub fn xdp_program(&self) -> Result<Option<u64>> {
        Ok(self.link("eth0")?["xdp"]["prog"]["id"].as_u64())
    }

    /// Fetches a file from port 4433 into `folder` with ngtcp2's HTTP/3 client.
    pub fn download(&self, server: IpAddr, name: &str, folder: &Path) -> Result<()> {
        let flags = "--quiet --exit-on-all-streams-close --timeout=10s --download";
        let mut client = self.command("gtlsclient");
        client.args(flags.split(' ')).arg(folder);
        let url = format!("https://localhost/{name}");
        output(client.args([&server.to_string(), "4433", &url])).map(drop)
    }

    /// A socket that puts whole frames on an interface.
    pub fn packet_socket(&self, name: &str) -> Result<File> {
        let _here = self.enter()?;
        let socket = socket(
            AddressFamily::Packet,
            SockType::Raw,
            SockFlag::SOCK_CLOEXEC,
            None,
        )?;
        let mut addresses = getifaddrs()?.filter(|interface| interface.interface_name == name);
        let link = addresses.find_map(|interface| interface.address?.as_link_addr().copied());
        bind(
            socket.as_raw_fd(),
            &link.with_context(|| format!("there is no {name}"))?,
        )?;
        Ok(socket.into())
    }

    /// Reads `/proc/net/snmp` and `/proc/net/snmp6`.
    pub fn udp_counters(&self) -> Result<UdpCounters> {
        let _here = self.enter()?;
        let v4 = fs::read_to_string("/proc/thread-self/net/snmp")?;
        let v6 = fs::read_to_string("/proc/thread-self/net/snmp6")?;
        let count = |name: &str| -> Option<u64> {
            let mut rows = v4.lines().filter(|row| row.starts_with("Udp:"));
            let mut columns = rows.next()?.split(' ').zip(rows.next()?.split(' '));
            let (_, v4) = columns.find(|(column, _)| *column == name)?;
            let v6 = v6
                .lines()
                .find_map(|row| row.strip_prefix("Udp6")?.strip_prefix(name))?;
            Some(v4.parse::<u64>().ok()? + v6.trim().parse::<u64>().ok()?)
        };
        Ok(UdpCounters {
            received: count("InDatagrams").context("no UDP counters")?,
            sent: count("OutDatagrams").context("no UDP counters")?,
        })
    }

    /// The file by which another process can enter it.
    pub fn path(&self) -> String {
        format!(
            "/proc/{}/fd/{}",
            std::process::id(),
            self.namespace.as_raw_fd()
        )
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        move_into_link_name_space(self.previous.as_fd(), Some(LinkNameSpaceType::Network))
            .expect("a thread can return to the namespace it came from");
    }
}
