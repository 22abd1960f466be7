//! The doctor in a container, where remedies are options of the engine and not commands.

use std::{env, path::Path};

use crate::{error::Error, host::nic::Nic};

/// With the engine's name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Container(pub(super) &'static str);

const KUBERNETES: Container = Container("Kubernetes");

impl Container {
    /// By the marks that the engines leave. Kubernetes comes first, because the engine under it leaves its own mark too.
    pub(super) fn detect() -> Option<Self> {
        // Under `--read-only`, Podman may leave only the variable.
        let variable = env::var_os("container");
        let says_podman = variable.as_ref().is_some_and(|name| name == "podman");
        if env::var_os("KUBERNETES_SERVICE_HOST").is_some() {
            Some(KUBERNETES)
        } else if says_podman || Path::new("/run/.containerenv").exists() {
            Some(Self("Podman"))
        } else if Path::new("/.dockerenv").exists() {
            Some(Self("Docker"))
        } else {
            variable.map(|_| Self("a container"))
        }
    }

    /// What to change in the container for a finding that needs a remedy.
    pub(super) fn remedy(self, finding: &str, cause: &str) -> Option<String> {
        let (option, in_pod) = match finding {
            // Nothing helps in a user namespace.
            "capabilities" if cause.contains("CAP_") => (
                "run it with `--user 0 --cap-add BPF --cap-add NET_ADMIN --cap-add NET_RAW`, and drop them with `serve --user`",
                "set `runAsUser: 0` and add BPF, NET_ADMIN and NET_RAW to `securityContext.capabilities`",
            ),
            "memlock" => (
                "run it with `--cap-add IPC_LOCK`",
                "add IPC_LOCK to `securityContext.capabilities`",
            ),
            "system_calls" | "io_uring" if cause.contains("seccomp") => (
                "allow that in a copy of the engine's profile, and give the copy to `--security-opt seccomp=FILE`",
                "allow that in a copy of the runtime's profile, and name the copy in `securityContext.seccompProfile`",
            ),
            "socket_buffers" => ("run that on the host", "run that on the node"),
            _ => return None,
        };
        let advice = if self == KUBERNETES { in_pod } else { option };
        Some(format!("In {}, {advice}", self.0))
    }

    /// Whether the interface is a NIC, or a device that the engine made for the container.
    pub(super) fn network(self, nic: &Nic) -> Result<String, Error> {
        let Nic { name, driver, .. } = nic;
        let cause = match &**driver {
            "veth" => format!(
                "{name} is a veth, so AF_XDP spares only the container's network stack, and not the host's"
            ),
            "macvlan" | "ipvlan" | "netkit" => {
                format!("{name} is a {driver} device, which has no native XDP")
            }
            "tun" => format!(
                "{name} is a tap device, as in a rootless network, so a program on the host copies every packet"
            ),
            _ => return Ok(format!("{name} is not a device of the container engine")),
        };
        let host_network = match self {
            KUBERNETES => "set `hostNetwork: true`",
            _ => "run it with `--network host`",
        };
        let remedy = format!(
            "{host_network} and name the host's NIC, or give the container a NIC of its own"
        );
        Err(Error::unavailable(cause, remedy))
    }
}
