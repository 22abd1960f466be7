//! The guest's kernel and initramfs: Debian's kernel and busybox, and this machine's programs.
//!
//! The image for the tests is the appliance's, with the suite and its tools added.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use quicpath_lab::{Site, output};

use crate::{debian, root};

const APPLIANCE_MODULES: [&str; 4] = ["virtio_pci", "virtio_net", "button", "evdev"];
const TEST_MODULES: [&str; 10] = [
    // Older kernels' nf_tables needs it, and does not say so.
    "crc32c_generic",
    "nf_tables",
    "igb",
    "veth",
    "vrf",
    "wireguard",
    "8021q",
    "bonding",
    "sch_fq",
    "sch_tbf",
];
/// busybox has too little of these, and its shell would prefer its own.
const TEST_TOOLS: [&str; 9] = [
    "nft",
    "sh",
    "ip",
    "tc",
    "ethtool",
    "nsenter",
    "setpriv",
    "gtlsclient",
    "wg",
];
const SCRIPTS: [(&str, &str); 5] = [
    ("name-nics.sh", include_str!("guest/name-nics.sh")),
    ("obey", include_str!("guest/obey.sh")),
    ("boot.sh", include_str!("guest/boot.sh")),
    ("init", include_str!("guest/init.sh")),
    ("run-tests", include_str!("guest/run-tests.sh")),
];

#[derive(Clone, Copy)]
pub(super) enum Kernel {
    New,
    /// The same version with drivers for physical NICs, which the cloud kernels leave out.
    NewGeneric,
    Old,
}

pub(super) struct Image {
    folder: PathBuf,
    busybox: PathBuf,
}

impl Image {
    /// Fetches the packages, unless they are there.
    pub(super) fn new(root: &Path, kernel: Kernel) -> Result<Self> {
        // Whatever Debian's package for that kind of kernel depends on at present.
        let backported = |package: &str| {
            format!(
                "?and(?or(?name(^linux-binary-),?name(^linux-modules-)),?reverse-depends(\
                 ?reverse-depends(?and(?archive(backports),?exact-name({package})))))"
            )
        };
        let (name, suite, pattern) = match kernel {
            Kernel::Old => (
                "old",
                "bookworm",
                "?reverse-depends(?exact-name(linux-image-cloud-amd64))".into(),
            ),
            Kernel::New => (
                "new",
                "trixie-backports",
                backported("linux-image-cloud-amd64"),
            ),
            Kernel::NewGeneric => (
                "generic",
                "trixie-backports",
                backported("linux-image-amd64"),
            ),
        };
        debian::unpack(suite, &[&pattern], false, &root.join(name).join("kernel"))?;
        debian::unpack(
            "bookworm",
            &["busybox-static"],
            false,
            &root.join("busybox"),
        )?;
        Ok(Self {
            folder: root.join(name),
            busybox: root.join("busybox/bin/busybox"),
        })
    }

    pub(super) fn kernel(&self) -> Result<PathBuf> {
        self.find("vmlinuz*")?
            .context("the kernel's package has no vmlinuz")
    }

    pub(super) fn appliance(&self) -> PathBuf {
        self.folder.join("appliance.cpio.gz")
    }

    pub(super) fn for_tests(&self) -> PathBuf {
        self.folder.join("tests.cpio")
    }

    pub(super) fn build_appliance(&self, quicpath: &Path) -> Result<()> {
        self.pack(&self.base(quicpath)?, "gzip -6", &self.appliance())
    }

    /// `suite` is in `deps`, below the other programs, and looks for them there.
    pub(super) fn build_for_tests(&self, suite: &Path) -> Result<()> {
        let programs = suite
            .ancestors()
            .nth(2)
            .context("the suite has no folder")?;
        let tree = self.base(&programs.join("quicpath"))?;
        self.add_modules(&tree, &TEST_MODULES)?;
        add_program(&tree, suite, "opt/deps/suite")?;
        add_tools(&tree, &TEST_TOOLS)?;
        // Emulated decompression would take longer than it saves.
        self.pack(&tree, "cat", &self.for_tests())
    }

    pub(super) fn for_counting(&self) -> PathBuf {
        self.folder.join("count.cpio")
    }

    /// For a profile, the servers keep their symbols.
    pub(super) fn build_for_counting(&self, programs: &Path, with_perf: bool) -> Result<()> {
        let tree = self.base(&programs.join("quicpath"))?;
        self.add_modules(&tree, &["igb"])?;
        add_program(&tree, &programs.join("baseline"), "opt/baseline")?;
        add_tools(&tree, &["ethtool"])?;
        if with_perf {
            add_tools(&tree, &["perf"])?;
            for name in ["quicpath", "baseline"] {
                fs::copy(programs.join(name), tree.join("opt").join(name))?;
            }
        }
        let site = Site::new()?;
        site.certify("guest")?;
        for name in ["cert.pem", "key.pem"] {
            fs::copy(site.path(name), tree.join(name))?;
        }
        self.pack(&tree, "cat", &self.for_counting())
    }

    fn base(&self, quicpath: &Path) -> Result<PathBuf> {
        let tree = self.folder.join("tree");
        let _ = fs::remove_dir_all(&tree);
        for name in ["bin", "dev", "modules", "opt/deps", "proc", "sys", "tmp"] {
            fs::create_dir_all(tree.join(name))?;
        }
        fs::copy(&self.busybox, tree.join("bin/busybox"))?;
        for (name, script) in SCRIPTS {
            fs::write(tree.join(name), script)?;
            fs::set_permissions(tree.join(name), fs::Permissions::from_mode(0o755))?;
        }
        add_program(&tree, quicpath, "opt/quicpath")?;
        self.add_modules(&tree, &APPLIANCE_MODULES)?;
        Ok(tree)
    }

    /// Numbers them in the order to load them in. One that has no file is built into the kernel.
    fn add_modules(&self, tree: &Path, names: &[&str]) -> Result<()> {
        let folder = tree.join("modules");
        for name in names.iter().filter(|name| !name.is_empty()) {
            let is_it =
                |file: fs::DirEntry| file.file_name().as_encoded_bytes()[3..] == *name.as_bytes();
            let is_present = fs::read_dir(&folder)?.flatten().any(is_it);
            let pattern = format!("{}.ko*", name.replace(['_', '-'], "[_-]"));
            let Some(file) = self.find(&pattern)?.filter(|_| !is_present) else {
                continue;
            };
            // With --force, xz passes on what is not compressed.
            let module = Command::new("xz")
                .args(["--decompress", "--stdout", "--force"])
                .arg(file)
                .output()?
                .stdout;
            let mut facts = module.split(|&byte| byte == 0);
            let depends =
                facts.find_map(|fact| str::from_utf8(fact.strip_prefix(b"depends=")?).ok());
            self.add_modules(
                tree,
                &Vec::from_iter(depends.unwrap_or_default().split(',')),
            )?;
            let number = fs::read_dir(&folder)?.count();
            fs::write(folder.join(format!("{number:02}-{name}")), module)?;
        }
        Ok(())
    }

    fn find(&self, pattern: &str) -> Result<Option<PathBuf>> {
        let found = output(
            Command::new("find")
                .arg(self.folder.join("kernel"))
                .args(["-type", "f", "-name", pattern]),
        )?;
        Ok(found.lines().next().map(PathBuf::from))
    }

    fn pack(&self, tree: &Path, filter: &str, archive: &Path) -> Result<()> {
        let script =
            format!(r#"set -o pipefail; find . | cpio -o -H newc -R 0:0 | {filter} > "$0""#);
        output(
            Command::new(&self.busybox)
                .args(["sh", "-c", &script])
                .arg(archive)
                .current_dir(tree),
        )?;
        Ok(fs::remove_dir_all(tree)?)
    }
}

fn add_tools(tree: &Path, tools: &[&str]) -> Result<()> {
    for tool in tools {
        let found = output(
            Command::new("sh")
                .args(["-c", "command -v $0", tool])
                .env("PATH", root::search_path()),
        )?;
        add_program(tree, Path::new(found.trim()), &format!("opt/{tool}"))?;
    }
    Ok(())
}

/// Without its debugging information, and with the libraries that it needs.
fn add_program(tree: &Path, program: &Path, name: &str) -> Result<()> {
    output(
        Command::new("objcopy")
            .arg("--strip-all")
            .arg(program)
            .arg(tree.join(name)),
    )?;
    let libraries = output(Command::new("ldd").arg(program))?;
    for library in libraries
        .split_whitespace()
        .filter_map(|word| word.strip_prefix('/'))
    {
        let copy = tree.join(library);
        fs::create_dir_all(copy.parent().unwrap_or(tree))?;
        fs::copy(Path::new("/").join(library), copy)?;
    }
    Ok(())
}
