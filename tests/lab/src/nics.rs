//! The VM's pair of NICs, on loan to a lab.

use std::{env, process::Command};

use anyhow::{Context, Result, ensure};

use crate::{Host, output};

/// Only the VM's start-up script sets it, so no machine's own interface is ever taken.
const NAMES: &str = "QUICPATH_LAB_NICS";

/// Whether this is the guest of `cargo xtask vm`.
pub fn in_vm() -> bool {
    env::var_os(NAMES).is_some()
}

/// The commands that allow zero-copy mode on an igb that is up, with packets on so many queues.
pub fn pair_igb_queues(name: &str, used: u32) -> String {
    format!("ethtool -L {name} combined 8 && ethtool -X {name} equal {used}")
}

impl Host {
    /// Whether `eth0` has Intel's igb driver.
    pub fn has_igb(&self) -> Result<bool> {
        Ok(self.run("ethtool -i eth0")?.starts_with("driver: igb\n"))
    }

    /// Moves one of the guest's own interfaces here. Anywhere but in the VM this is an error.
    pub fn take_from_vm(&self, name: &str, new_name: &str) -> Result<()> {
        ensure!(in_vm(), "this machine's own interfaces are left alone");
        let moved = ["netns", &self.path(), "name", new_name, "mtu", "1500"];
        output(Command::new("ip").args(["link", "set", name]).args(moved)).map(drop)
    }
}

/// Each host with the name that its NIC had. Dropping it returns them.
#[derive(Debug)]
pub(crate) struct Borrowed(Vec<(Host, String)>);

impl Borrowed {
    pub(crate) fn lend_to(hosts: [&Host; 2]) -> Result<Self> {
        let names = env::var(NAMES).context("this lab exists only in `cargo xtask vm`")?;
        let mut borrowed = Self(Vec::new());
        for (host, name) in hosts.into_iter().zip(names.split(',')) {
            host.take_from_vm(name, "eth0")?;
            borrowed.0.push((host.clone(), name.into()));
        }
        Ok(borrowed)
    }
}

impl Drop for Borrowed {
    /// The kernel would return them by itself, but only some time after the namespace goes.
    fn drop(&mut self) {
        // It also takes its time to free the queues of closed sockets.
        let await_queues =
            "timeout 20 sh -c 'until ethtool -L eth0 combined 1; do sleep 0.1; done'";
        for (host, name) in &self.0 {
            // A table of RSS that was set by hand keeps its queues. Not every NIC has one.
            let _ = host.run("ethtool -X eth0 default");
            if let Err(error) = host.run(&format!(
                "{await_queues}; ip link set eth0 netns 1 name {name}"
            )) {
                eprintln!("{name} stays in its lab: {error}");
            }
        }
    }
}
