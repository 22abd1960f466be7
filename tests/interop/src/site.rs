//! The files and certificates that every server is given.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use quicpath_lab::output;
use ring::digest::{SHA256, digest};
use tempfile::TempDir;

/// The name in the certificates. Each client is told its address.
pub(crate) const NAME: &str = "quicpath.test";
/// More than the 100 streams that the server grants at first.
const MANY: usize = 120;

#[derive(Debug, Clone, Copy)]
pub(crate) enum Files {
    None,
    Empty,
    Small,
    TwoSmall,
    Many,
    Medium,
    /// Over 1,000 packets, within which quinn starts a key update. Also over a stream's first
    /// flow-control window in most clients.
    Large,
}

impl Files {
    pub(crate) fn names(self) -> Vec<String> {
        let small = |count| (0..count).map(|n| format!("small-{n}")).collect();
        match self {
            Self::None => Vec::new(),
            Self::Empty => vec!["empty".into()],
            Self::Small => small(1),
            Self::TwoSmall => small(2),
            Self::Many => small(MANY),
            Self::Medium => vec!["medium".into()],
            Self::Large => vec!["large".into()],
        }
    }
}

pub(crate) struct Site {
    folder: TempDir,
    /// The Base64 of the SHA-256 of the server's public key.
    pub(crate) key_hash: String,
}

impl Site {
    pub(crate) fn new() -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let root = folder.path().join("root");
        fs::create_dir(&root)?;
        fs::write(root.join("page.html"), include_str!("clients/page.html"))?;
        let mut random = fastrand::Rng::with_seed(1);
        for (files, size) in [
            (Files::Empty, 0),
            (Files::Many, 1000),
            (Files::Medium, 300_000),
            (Files::Large, 2_000_000),
        ] {
            for name in files.names() {
                let mut content = vec![0; size];
                random.fill(&mut content);
                fs::write(root.join(name), content)?;
            }
        }
        let key_hash = output(
            Command::new("sh")
                .args(["-ec", include_str!("certificates.sh"), "sh", NAME])
                .current_dir(&folder),
        )?;
        Ok(Self {
            folder,
            key_hash: key_hash.trim().into(),
        })
    }

    /// `root`, or a file that `certificates.sh` makes.
    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// A new folder that goes when the site does.
    pub(crate) fn scratch(&self) -> Result<PathBuf> {
        Ok(tempfile::tempdir_in(&self.folder)?.keep())
    }

    pub(crate) fn compare(&self, name: &str, folder: &Path) -> Result<()> {
        let copy = fs::read(folder.join(name)).with_context(|| format!("{name} was not saved"))?;
        self.compare_digest(name, digest(&SHA256, &copy).as_ref())
    }

    pub(crate) fn compare_digest(&self, name: &str, sha256: &[u8]) -> Result<()> {
        let original = fs::read(self.path("root").join(name))?;
        ensure!(
            digest(&SHA256, &original).as_ref() == sha256,
            "{name} differs from the original"
        );
        Ok(())
    }
}
