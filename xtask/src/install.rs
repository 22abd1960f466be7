//! `cargo xtask install-test`: the ways that others get quicpath, from the last commit.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{
    cargo, complete,
    packages::{self, Purpose},
    root,
};

const LIBRARIES: [&str; 3] = ["quicpath", "quicpath-app", "quicpath-ebpf"];
const VERSION: &str = env!("CARGO_PKG_VERSION");

const USERS_PROGRAM: &str = "
fn main() {
    // It panics if quicpath has brought a second provider.
    quinn::rustls::ServerConfig::builder();
}

pub fn start(config: quinn::ServerConfig, address: std::net::SocketAddr) -> Result<(), quicpath::Error> {
    EXAMPLE
    Ok(())
}

async fn serve(_: quinn::Endpoint) -> Result<(), quicpath::BoxError> {
    Ok(())
}
";

struct Outside {
    folder: PathBuf,
    /// Kept, and shared by the three builds.
    target: PathBuf,
    url: String,
}

pub(crate) fn run() -> Result<()> {
    packages::ensure(&[Purpose::Build, Purpose::Lab])?;
    let folder = tempfile::tempdir()?;
    let outside = Outside {
        folder: folder.path().into(),
        target: cargo::target_folder()?.join("install"),
        url: format!(
            "file://{}",
            Path::new(cargo::WORKSPACE).canonicalize()?.display()
        ),
    };
    outside
        .install_and_serve(&["--locked", "--git", &outside.url, "quicpath-cli"])
        .context("from git")?;
    outside
        .install_packaged()
        .context("from the packaged crates")?;
    outside.depend_on_library().context("the README's example")
}

impl Outside {
    /// Nothing is optimised, and the profile of this workspace is overridden, so all can share.
    fn cargo(&self, subcommand: &str) -> Command {
        let mut command = cargo::anywhere(subcommand);
        command
            .current_dir(&self.folder)
            .env("CARGO_TARGET_DIR", &self.target)
            .env("AWS_LC_SYS_NO_JITTER_ENTROPY", "1");
        for setting in [
            "opt-level=0",
            "debug=false",
            "incremental=false",
            "package.'*'.debug-assertions=false",
        ] {
            command.args(["--config", &format!("profile.dev.{setting}")]);
        }
        command
    }

    fn install_and_serve(&self, source: &[&str]) -> Result<()> {
        complete(
            self.cargo("install")
                .args(["--debug", "--force", "--root", "."])
                .args(source),
        )?;
        let mut demo = root::command(cargo::this_program()?);
        complete(
            demo.current_dir(&self.folder)
                .arg("demo")
                .arg(self.folder.join("bin/quicpath")),
        )
    }

    fn install_packaged(&self) -> Result<()> {
        let flags = [
            "--workspace",
            "--no-verify",
            "--allow-dirty",
            "--quiet",
            "--target-dir",
        ];
        complete(cargo::command("package").args(flags).arg(&self.target))?;
        for name in LIBRARIES.into_iter().chain(["quicpath-cli"]) {
            let archive = self.target.join(format!("package/{name}-{VERSION}.crate"));
            // With fresh times, or cargo would take them for those of the last run.
            complete(
                Command::new("tar")
                    .current_dir(&self.folder)
                    .arg("-xmf")
                    .arg(archive),
            )?;
        }
        // The patches stand in for the registry.
        let patches = LIBRARIES
            .map(|name| format!("--config=patch.crates-io.{name}.path='{name}-{VERSION}'"));
        let program = format!("quicpath-cli-{VERSION}");
        let source = patches
            .iter()
            .map(String::as_str)
            .chain(["--offline", "--path", &program]);
        self.install_and_serve(&Vec::from_iter(source))
    }

    fn depend_on_library(&self) -> Result<()> {
        let readme = fs::read_to_string(Path::new(cargo::WORKSPACE).join("README.md"))?;
        let example = readme
            .split("```rust\n")
            .nth(1)
            .and_then(|rest| rest.split("```").next());
        let (project, url) = (self.folder.join("user"), &self.url);
        fs::create_dir_all(project.join("src"))?;
        fs::write(
            project.join("src/main.rs"),
            USERS_PROGRAM.replace("EXAMPLE", example.context("there is none")?),
        )?;
        let manifest = format!(
            "package = {{ name = 'user', edition = '2024' }}
            [dependencies]
            quicpath.git = '{url}'
            quinn = {{ version = '0.11', default-features = false, features = ['rustls-ring'] }}"
        );
        fs::write(project.join("Cargo.toml"), manifest)?;
        // As a start, so that it picks the versions that are built already.
        fs::copy(
            Path::new(cargo::WORKSPACE).join("Cargo.lock"),
            project.join("Cargo.lock"),
        )?;
        complete(self.cargo("run").current_dir(project))
    }
}
