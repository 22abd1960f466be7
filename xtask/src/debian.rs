//! Unpacks packages of any Debian release into a folder, without root and without installing them.

use std::{
    fs, io,
    path::{self, Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::{
    command::complete,
    packages::{self, Purpose},
};

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
/// Holds the request that a folder answers. It is written last.
const STAMP: &str = ".unpacked";

/// Makes `into` hold the files of `packages`, which are names or apt patterns, and nothing else.
///
/// A suite such as `trixie-backports` or `bookworm-security` comes with its base release.
/// Repeating a request does nothing: delete the folder to get newer versions.
pub(crate) fn unpack(
    suite: &str,
    packages: &[&str],
    with_dependencies: bool,
    into: &Path,
) -> Result<()> {
    let request = format!("{suite} {packages:?} with_dependencies={with_dependencies}\n");
    fill_once(into, &request, |scratch, tree| {
        let apt = PrivateApt::new("deb", suite, scratch)?;
        for archive in apt.download(packages, with_dependencies)? {
            complete(Command::new("dpkg-deb").arg("-x").arg(archive).arg(tree))?;
        }
        Ok(())
    })
}

/// As [`unpack`], for the source of one package as its authors released it.
pub(crate) fn unpack_source(suite: &str, package: &str, into: &Path) -> Result<()> {
    fill_once(
        into,
        &format!("{suite} source {package}\n"),
        |scratch, tree| {
            let apt = PrivateApt::new("deb-src", suite, scratch)?;
            complete(apt.get("source").args(["--download-only", package]))?;
            let script = r#"tar -x --strip-components=1 -f archives/*.orig.tar.[gx]z -C "$0""#;
            let mut untar = Command::new("sh");
            complete(untar.args(["-c", script]).arg(tree).current_dir(scratch))
        },
    )
}

/// Unless `into` answers this request already, `fill` gets a scratch folder and the one to fill.
pub(crate) fn fill_once(
    into: &Path,
    request: &str,
    fill: impl FnOnce(&Path, &Path) -> Result<()>,
) -> Result<()> {
    let stamp = fs::read_to_string(into.join(STAMP)).ok();
    if stamp.as_deref() == Some(request) {
        return Ok(());
    }
    ensure!(
        stamp.is_some() || !fs::read_dir(into).is_ok_and(|mut files| files.next().is_some()),
        "{} holds files that came from no package; move them away",
        into.display()
    );
    packages::ensure(&[Purpose::Unpack])?;

    let into = path::absolute(into)?;
    fs::create_dir_all(&into).with_context(|| format!("cannot make {}", into.display()))?;
    // On the same file system, so that the finished tree appears by one rename.
    let scratch = tempfile::tempdir_in(into.parent().context("cannot unpack into /")?)?;
    let tree = scratch.path().join("tree");
    fs::create_dir(&tree)?;
    fill(scratch.path(), &tree)?;
    fs::write(tree.join(STAMP), request)?;
    fs::remove_dir_all(&into)?;
    Ok(fs::rename(tree, into)?)
}

/// apt with the host's network settings, but with its own sources and with nothing installed.
struct PrivateApt<'a> {
    suite: &'a str,
    folder: &'a Path,
}

impl<'a> PrivateApt<'a> {
    /// `kind` is `deb` or `deb-src`.
    fn new(kind: &str, suite: &'a str, folder: &'a Path) -> Result<Self> {
        for name in ["lists/partial", "archives/partial", "empty"] {
            fs::create_dir_all(folder.join(name))?;
        }
        let base = suite.split_once('-').map(|(base, _)| base);
        let sources: String = (base.into_iter().chain([suite]))
            .map(|suite| {
                format!(
                    "{kind} [signed-by={KEYRING}] {} {suite} main\n",
                    mirror(suite)
                )
            })
            .collect();
        fs::write(folder.join("sources.list"), sources)?;
        fs::write(folder.join("status"), "")?;
        fs::write(folder.join("apt.conf"), configuration(suite, folder))?;

        let apt = Self { suite, folder };
        complete(apt.get("update").arg("--error-on=any")).with_context(|| {
            format!(
                "cannot get the index of Debian {suite}; \
                 if a key is missing, upgrade debian-archive-keyring"
            )
        })?;
        Ok(apt)
    }

    fn download(&self, packages: &[&str], with_dependencies: bool) -> Result<Vec<PathBuf>> {
        let mut command = self.get(if with_dependencies {
            "install"
        } else {
            "download"
        });
        let wanted = format!("{packages:?} from Debian {}", self.suite);
        complete(command.args(packages)).with_context(|| format!("cannot download {wanted}"))?;

        let mut archives = Vec::new();
        for entry in fs::read_dir(self.folder.join("archives"))? {
            archives.push(entry?.path());
        }
        archives.retain(|file| file.extension().is_some_and(|ending| ending == "deb"));
        archives.sort();
        ensure!(!archives.is_empty(), "nothing matches {wanted}");
        Ok(archives)
    }

    fn get(&self, subcommand: &str) -> Command {
        let mut command = Command::new("apt-get");
        command
            .args([subcommand, "-qq", "--config-file"])
            .arg(self.folder.join("apt.conf"))
            // `download` writes to the working directory.
            .current_dir(self.folder.join("archives"))
            .stdout(io::stderr());
        command
    }
}

/// apt reads this after the host's files, whose hooks would act on the host's own state.
/// The user `_apt`, to which root's downloads would drop, cannot enter the private folder.
fn configuration(suite: &str, folder: &Path) -> String {
    let folder = folder.display();
    format!(
        r#"#clear APT::Update;
        #clear APT::Architectures;
        #clear DPkg;
        Dir::State "{folder}";
        Dir::State::status "{folder}/status";
        Dir::Cache "{folder}";
        Dir::Cache::pkgcache "pkgcache.bin";
        Dir::Log "{folder}";
        Dir::Etc::sourcelist "{folder}/sources.list";
        Dir::Etc::sourceparts "{folder}/empty";
        Dir::Etc::preferences "{folder}/empty/preferences";
        Dir::Etc::preferencesparts "{folder}/empty";
        APT::Default-Release "{suite}";
        APT::Get::Download-Only "true";
        APT::Install-Recommends "false";
        APT::Sandbox::User "root";
        Acquire::IndexTargets::deb::DEP-11::DefaultEnabled "false";
        Acquire::Languages "none";
        Acquire::Retries "3";
        "#
    )
}

/// The host's own mirror if it has one of Debian, else the public one.
fn mirror(suite: &str) -> String {
    let label = if suite.ends_with("-security") {
        "Debian-Security"
    } else {
        "Debian"
    };
    let output = Command::new("apt-get")
        .args(["indextargets", "--format", "$(REPO_URI)"])
        .arg(format!("Label: {label}"))
        .output();
    (output.ok())
        .and_then(|output| Some(str::from_utf8(&output.stdout).ok()?.lines().next()?.into()))
        .unwrap_or_else(|| format!("http://deb.debian.org/{}/", label.to_lowercase()))
}
