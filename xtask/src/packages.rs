//! Finds out which system packages are missing, and installs them on Debian and Ubuntu.

use std::{
    env,
    fs::File,
    io::{self, IsTerminal},
    path::Path,
    process::Command,
};

use anyhow::{Result, bail, ensure};

use crate::{cargo, command::complete, root};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Build,
    Lab,
    Test,
    Lint,
    Valgrind,
    Fuzz,
    Profile,
    Vm,
    /// Unpacking the packages of another Debian release.
    Unpack,
    Msquic,
    Nginx,
    Interop,
    Chromium,
    Python,
}

/// Debian's name for a package, and a shell command that succeeds if it is there.
#[rustfmt::skip]
const PACKAGES: &[(Purpose, &str, &str)] = &[
    (Purpose::Build, "build-essential", "command -v cc && command -v make && command -v objcopy"),
    (Purpose::Build, "clang", "command -v clang"),
    (Purpose::Build, "libclang-dev", "ls /usr/lib*/libclang*.so* || ls /usr/lib/llvm-*/lib/libclang*.so*"),
    (Purpose::Build, "pkg-config", "command -v pkg-config"),
    (Purpose::Build, "libelf-dev", "echo '#include <libelf.h>' | cc -E -"),
    (Purpose::Build, "zlib1g-dev", "echo '#include <zlib.h>' | cc -E -"),
    (Purpose::Lab, "iproute2", "command -v ip"),
    (Purpose::Lab, "ethtool", "command -v ethtool"),
    (Purpose::Lab, "util-linux", "command -v nsenter && command -v setpriv && command -v unshare"),
    (Purpose::Lab, "mount", "command -v mount"),
    (Purpose::Lab, "ngtcp2-client", "command -v gtlsclient"),
    (Purpose::Lab, "nftables", "command -v nft"),
    (Purpose::Lab, "openssl", "command -v openssl"),
    (Purpose::Test, "bpftool", "bpftool version"),
    (Purpose::Test, "libbpf-dev", "test -e /usr/include/bpf/bpf_helpers.h"),
    (Purpose::Test, "curl", "command -v curl"),
    (Purpose::Test, "groff-base", "command -v groff"),
    (Purpose::Test, "systemd", "command -v systemd-analyze"),
    (Purpose::Test, "iptables", "command -v iptables-nft && command -v iptables-legacy"),
    (Purpose::Test, "ipset", "command -v ipset"),
    (Purpose::Test, "runc", "command -v runc"),
    (Purpose::Test, "tshark", "command -v tshark"),
    (Purpose::Lint, "clang-format", "command -v clang-format"),
    (Purpose::Valgrind, "valgrind", "command -v valgrind"),
    (Purpose::Fuzz, "g++", "command -v c++"),
    (Purpose::Profile, "linux-perf", "perf version"),
    (Purpose::Vm, "qemu-system-x86", "command -v qemu-system-x86_64"),
    (Purpose::Vm, "wireguard-tools", "command -v wg"),
    (Purpose::Vm, "xz-utils", "command -v xz"),
    (Purpose::Unpack, "apt", "command -v apt-get && command -v dpkg-deb"),
    (Purpose::Unpack, "debian-archive-keyring", "test -e /usr/share/keyrings/debian-archive-keyring.gpg"),
    (Purpose::Unpack, "xz-utils", "command -v xz"),
    (Purpose::Msquic, "cmake", "command -v cmake"),
    (Purpose::Msquic, "g++", "command -v c++"),
    (Purpose::Msquic, "perl", "perl -MFindBin -MIPC::Cmd -e 1"),
    (Purpose::Msquic, "libnuma-dev", "echo '#include <numa.h>' | cc -E -"),
    (Purpose::Nginx, "util-linux", "command -v unshare && command -v getopt"),
    (Purpose::Nginx, "mount", "command -v mount"),
    (Purpose::Interop, "ngtcp2-server", "command -v gtlsserver"),
    (Purpose::Chromium, "chromium-headless-shell", "command -v chromium-headless-shell"),
    (Purpose::Python, "python3-pip", "python3 -c 'import pip, venv'"),
];

pub(crate) fn ensure(purposes: &[Purpose]) -> Result<()> {
    // Tasks may run side by side, and apt does not.
    let lock = File::open(Path::new(cargo::WORKSPACE).join("Cargo.toml"))?;
    lock.lock()?;
    let wanted = missing(purposes);
    if wanted.is_empty() {
        return Ok(());
    }
    let names = wanted.join(" ");
    if !succeeds("command -v apt-get") {
        bail!("some system packages are missing; install what Debian calls: {names}");
    }
    if !root::is_root() && env::var_os("CI").is_none() && !agrees_to(&names)? {
        bail!("some system packages are missing; run `sudo apt-get install {names}`");
    }
    let apt_get = || {
        let mut command = root::command("DEBIAN_FRONTEND=noninteractive");
        // Standard output is kept for the server's `ready` line.
        command
            .args(["apt-get", "--quiet", "--yes"])
            .stdout(io::stderr());
        command
    };
    complete(apt_get().arg("update"))?;
    let packages = wanted.into_iter().map(local_name);
    complete(
        apt_get()
            .args(["install", "--no-install-recommends"])
            .args(packages),
    )?;
    let left = missing(purposes);
    ensure!(
        left.is_empty(),
        "installed, but still not working: {}",
        left.join(" ")
    );
    Ok(())
}

fn missing(purposes: &[Purpose]) -> Vec<&'static str> {
    (PACKAGES.iter())
        .filter(|(purpose, _, probe)| purposes.contains(purpose) && !succeeds(probe))
        .map(|(_, name, _)| *name)
        .collect()
}

/// Up to 24.04, Ubuntu has bpftool and perf only among the tools of each kernel.
fn local_name(debian_name: &str) -> String {
    if ["bpftool", "linux-perf"].contains(&debian_name)
        && !succeeds(&format!("apt-cache show {debian_name} | grep -q ^Package:"))
    {
        return format!(
            "linux-tools-{}",
            rustix::system::uname().release().to_string_lossy()
        );
    }
    debian_name.into()
}

fn succeeds(script: &str) -> bool {
    let output = Command::new("sh")
        .args(["-c", script])
        .env("PATH", root::search_path())
        .output();
    output.is_ok_and(|output| output.status.success())
}

fn agrees_to(names: &str) -> Result<bool> {
    if !io::stdin().is_terminal() {
        return Ok(false);
    }
    eprint!("These packages are missing: {names}\nInstall them with sudo apt-get? [y/N] ");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}
