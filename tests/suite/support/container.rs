//! `quicpath` in an OCI container, under runc, with a lab host's network namespace.

use std::{fs, os::unix::fs::PermissionsExt, path::Path, process::Command};

use quicpath_lab::{Host, output};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{built, public_folder};

/// The Containerfile's user.
pub(crate) const IMAGE_USER: u32 = 65532;

/// What an engine's options decide.
#[derive(Clone, Copy)]
pub(crate) struct Options<'a> {
    pub(crate) user: u32,
    pub(crate) capabilities: &'a [&'a str],
    /// The system calls that the seccomp profile refuses.
    pub(crate) denied: &'a [&'a str],
    /// CPU time, in percent of one CPU.
    pub(crate) quota: Option<u32>,
    /// The file by which the engine marks its containers, if it has one.
    pub(crate) mark: Option<&'a str>,
    pub(crate) variable: &'a str,
}

/// A read-only root with the program, its libraries, one user and `/srv`. Dropping it removes the container.
pub(crate) struct Container {
    bundle: TempDir,
    spec: Value,
    host: Host,
}

impl Container {
    pub(crate) fn new(host: &Host, options: Options<'_>) -> Self {
        let bundle = public_folder();
        let root = bundle.path().join("rootfs");
        for folder in ["etc", "run", "srv"] {
            fs::create_dir_all(root.join(folder)).unwrap();
        }
        fs::set_permissions(&root, fs::Permissions::from_mode(0o755)).unwrap();
        let user = format!("quicpath:x:{IMAGE_USER}:{IMAGE_USER}::/:/\n");
        fs::write(root.join("etc/passwd"), user).unwrap();
        if let Some(mark) = options.mark {
            fs::write(root.join(mark), "").unwrap();
        }
        let held = Vec::from_iter(
            options
                .capabilities
                .iter()
                .map(|name| format!("CAP_{name}")),
        );
        // Without any call, runc refuses the rule.
        let denied = [options.denied, &["reboot"]].concat();
        let quota = options
            .quota
            .map(|percent| json!({ "quota": percent * 1000, "period": 100_000 }));
        let spec = json!({
            "ociVersion": "1.0.2",
            "root": { "path": "rootfs", "readonly": true },
            "process": {
                "cwd": "/",
                "env": [options.variable],
                "user": { "uid": options.user, "gid": options.user },
                "capabilities": { "bounding": held, "effective": held, "permitted": held },
                "noNewPrivileges": true,
                "rlimits": [{ "type": "RLIMIT_MEMLOCK", "soft": 4 << 20, "hard": 4 << 20 }],
            },
            "mounts": mounts(),
            "linux": {
                "namespaces": [
                    { "type": "network", "path": host.path() },
                    { "type": "pid" }, { "type": "mount" }, { "type": "ipc" }, { "type": "cgroup" },
                ],
                "resources": { "cpu": quota },
                "readonlyPaths": ["/proc/sys", "/proc/irq"],
                "seccomp": {
                    "defaultAction": "SCMP_ACT_ALLOW",
                    "syscalls": [{ "names": denied, "action": "SCMP_ACT_ERRNO" }],
                },
            },
        });
        let host = host.clone();
        Self { bundle, spec, host }
    }

    pub(crate) fn put_file(&self, contents: &[u8]) {
        fs::write(self.bundle.path().join("rootfs/srv/file"), contents).unwrap();
    }

    /// Runs `quicpath` as the container's process 1. runc passes signals and the exit status on.
    pub(crate) fn quicpath(&self, args: &str) -> Command {
        // So that not even `kill -9` of the tests leaves a container running.
        let start = ["/setpriv", "--pdeathsig", "KILL", "/quicpath"];
        let mut spec = self.spec.clone();
        spec["process"]["args"] = Value::from_iter(start.into_iter().chain(args.split(' ')));
        fs::write(self.bundle.path().join("config.json"), spec.to_string()).unwrap();
        self.runc(&["run"])
    }

    /// The container's name is also that of its cgroup, so no other may have it.
    fn runc(&self, args: &[&str]) -> Command {
        let unique = self.bundle.path().file_name().unwrap().display();
        let mut runc = self.host.command("runc");
        runc.current_dir(&self.bundle).args(["--root", "state"]);
        runc.args(args).arg(format!("quicpath{unique}"));
        runc
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        let _ = self.runc(&["delete", "--force"]).output();
    }
}

fn mounts() -> Vec<Value> {
    let of_type = |kind, at, option| json!({ "type": kind, "source": kind, "destination": at, "options": [option] });
    let bound = |from: &Path, at: &str| json!({ "source": from, "destination": at, "options": ["bind", "ro"] });
    let mut mounts = vec![
        of_type("proc", "/proc", "nosuid"),
        of_type("tmpfs", "/dev", "nosuid"),
        of_type("sysfs", "/sys", "ro"),
        of_type("cgroup", "/sys/fs/cgroup", "ro"),
    ];
    for (program, at) in [
        (built("quicpath"), "/quicpath"),
        ("/usr/bin/setpriv".into(), "/setpriv"),
    ] {
        let libraries = output(Command::new("ldd").arg(&program)).unwrap();
        let libraries = libraries
            .split_whitespace()
            .filter(|word| word.starts_with('/'));
        mounts.extend(libraries.map(|path| bound(Path::new(path), path)));
        mounts.push(bound(&program, at));
    }
    mounts
}
