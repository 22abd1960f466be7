//! Whether this process runs in a container, by the marks that the engines leave.

use std::{env, fmt, path::Path};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Container {
    Kubernetes,
    Podman,
    Docker,
    Other,
}

impl Container {
    /// Kubernetes comes first, because the engine under it leaves its own mark too.
    pub(crate) fn detect() -> Option<Self> {
        // Under `--read-only`, Podman may leave only the variable.
        let variable = env::var_os("container");
        let says_podman = variable.as_ref().is_some_and(|name| name == "podman");
        if env::var_os("KUBERNETES_SERVICE_HOST").is_some() {
            Some(Self::Kubernetes)
        } else if says_podman || Path::new("/run/.containerenv").exists() {
            Some(Self::Podman)
        } else if Path::new("/.dockerenv").exists() {
            Some(Self::Docker)
        } else {
            variable.map(|_| Self::Other)
        }
    }
}

impl fmt::Display for Container {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Kubernetes => "Kubernetes",
            Self::Podman => "Podman",
            Self::Docker => "Docker",
            Self::Other => "a container",
        })
    }
}
