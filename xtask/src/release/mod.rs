//! `cargo xtask release-check`: builds each release from git, and runs the tests that need it.

mod coverage;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use quicpath_lab::output;

use crate::{
    cargo, complete,
    packages::{self, Purpose},
    root,
};

/// The stored program becomes an example of the release's library, under this name.
const EXAMPLE: &str = "stored_program";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A folder's name in tests/release [default: all of them]
    commit: Option<String>,

    /// Write the release's list of names anew, and its key file if that is missing
    #[arg(long)]
    record: bool,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    packages::ensure(&[Purpose::Build, Purpose::Lab, Purpose::Test])?;
    let store = Path::new(cargo::WORKSPACE).join("tests/release");
    let mut commits = Vec::from_iter(args.commit.clone());
    if commits.is_empty() {
        for folder in fs::read_dir(&store)? {
            commits.push(folder?.file_name().display().to_string());
        }
    }
    ensure!(!commits.is_empty(), "{store:?} holds no release");
    let suite = cargo::build_suite()?;
    for commit in commits {
        let path = store.join(&commit).join("api.rs");
        let program = fs::read_to_string(&path).with_context(|| format!("cannot read {path:?}"))?;
        let release = Checkout::of(&commit)?;
        let binary = release.build_with(&program)?;
        let unused = coverage::unused_items(&release.document()?, &program)?;
        ensure!(
            unused.is_empty(),
            "the api.rs of release {commit} leaves out:\n{}",
            unused.join("\n")
        );
        test(&suite, &commit, &binary, args.record)?;
        println!("release {commit}: the stored files are true to it, and it can be taken over");
    }
    Ok(())
}

/// A release's source and build, which are kept for the next run.
struct Checkout {
    source: PathBuf,
    target: PathBuf,
}

impl Checkout {
    fn of(commit: &str) -> Result<Self> {
        let folder = cargo::target_folder()?.join("releases").join(commit);
        let source = folder.join("source");
        if !source.exists() {
            fs::create_dir_all(&folder)?;
            // Renamed at the end, so that an interrupted run leaves no half of a source.
            let unpacked = tempfile::tempdir_in(&folder)?;
            let archive = tempfile::NamedTempFile::new_in(&folder)?;
            let mut git = Command::new("git");
            git.current_dir(cargo::WORKSPACE).args(["archive", "-o"]);
            output(git.arg(archive.path()).arg(commit)).context(
                "this needs the history; in a shallow clone, run `git fetch --unshallow`",
            )?;
            let mut tar = Command::new("tar");
            complete(tar.current_dir(&unpacked).arg("-xmf").arg(archive.path()))?;
            fs::rename(unpacked.keep(), &source)?;
        }
        let target = folder.join("target");
        Ok(Self { source, target })
    }

    fn cargo(&self, subcommand: &str) -> Command {
        let mut command = cargo::command(subcommand);
        command
            .current_dir(&self.source)
            .env("CARGO_TARGET_DIR", &self.target);
        command
    }

    /// Returns the server's binary. It fails if the stored program does not fit the release.
    fn build_with(&self, program: &str) -> Result<PathBuf> {
        let example = format!("userspace/quicpath/examples/{EXAMPLE}.rs");
        fs::write(
            self.source.join(example),
            format!("{program}\nfn main() {{}}\n"),
        )?;
        let targets = ["--bin", "quicpath", "--example", EXAMPLE];
        complete(self.cargo("build").args(targets))?;
        Ok(self.target.join("debug/quicpath"))
    }

    /// Returns the folder with the library's pages.
    fn document(&self) -> Result<PathBuf> {
        complete(self.cargo("doc").args(["--no-deps", "--lib"]))?;
        Ok(self.target.join("doc/quicpath"))
    }
}

fn test(suite: &Path, commit: &str, binary: &Path, record: bool) -> Result<()> {
    let mut filters = vec!["compatibility::"];
    if record {
        // The other tests read what this one writes.
        filters.insert(0, "compatibility::key_file::");
    }
    for filter in filters {
        let output = root::command("env")
            .arg(format!("QUICPATH_RELEASE={commit}"))
            .arg(format!("QUICPATH_RELEASE_BINARY={}", binary.display()))
            .args(record.then_some("QUICPATH_RECORD=1"))
            .arg(suite)
            .args(["--ignored", filter])
            .output()
            .context("cannot run the suite")?;
        let report = String::from_utf8_lossy(&output.stdout);
        print!("{report}");
        eprint!("{}", String::from_utf8_lossy(&output.stderr));
        ensure!(
            output.status.success() && !report.contains(" 0 passed"),
            "a test against release {commit} failed or is gone"
        );
    }
    Ok(())
}
