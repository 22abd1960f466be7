//! `cargo xtask install-test`: the ways that others get quicpath, from the last commit.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use quicpath_lab::output;

use crate::{
    cargo,
    command::complete,
    packages::{self, Purpose},
    root,
};

const LIBRARIES: [&str; 3] = ["quicpath", "quicpath-app", "quicpath-ebpf"];
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Serves in a build without the `xdp` feature, and expects to be told what it lacks.
const PROGRAM_WITHOUT_XDP: &str = r#"
#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), quicpath::BoxError> {
    use quinn::rustls::{RootCertStore, pki_types::PrivateKeyDer};

    let identity = rcgen::generate_simple_self_signed(["localhost".to_owned()])?;
    let (certificate, key) = (identity.cert.der(), identity.signing_key.serialize_der());
    let config = quinn::ServerConfig::with_single_cert(vec![certificate.clone()], PrivateKeyDer::Pkcs8(key.into()))?;
    let builder = quicpath::Builder::new().interface("lo").listen("127.0.0.1:0".parse()?).workers(2);
    let refusal = builder.clone().backend(quicpath::Backend::Xdp).bind().unwrap_err().to_string();
    assert!(refusal.contains("`xdp`"), "{refusal}");

    let datapath = builder.bind()?;
    assert!(datapath.fallbacks()[0].contains("`xdp`"), "{:?}", datapath.fallbacks());
    let address = datapath.local_addrs()[0];
    let _server = datapath.serve(config, |endpoint, _| async move {
        while let Some(incoming) = endpoint.accept().await {
            incoming.await?.close(7u32.into(), b"served");
        }
        Ok(())
    })?;
    let mut roots = RootCertStore::empty();
    roots.add(certificate.clone())?;
    let (client, trust) = (quinn::Endpoint::client("127.0.0.1:0".parse()?)?, quinn::ClientConfig::with_root_certificates(roots.into())?);
    for _ in 0..8 {
        let end = client.connect_with(trust.clone(), address, "localhost")?.await?.closed().await;
        assert!(end.to_string().contains("served"), "{end}");
    }
    Ok(())
}
"#;

struct Outside {
    folder: PathBuf,
    /// Kept, and shared by all builds.
    target: PathBuf,
    url: String,
}

pub(crate) fn run() -> Result<()> {
    packages::ensure(&[Purpose::Build, Purpose::Lab])?;
    let folder = tempfile::tempdir()?;
    let outside = Outside {
        folder: folder.path().into(),
        target: cargo::outside_target()?,
        url: format!(
            "file://{}",
            Path::new(cargo::WORKSPACE).canonicalize()?.display()
        ),
    };
    outside.forget_own_crates()?;
    outside
        .install_and_serve(&["--locked", "--git", &outside.url, "quicpath-cli"])
        .context("from git")?;
    outside
        .install_packaged()
        .context("from the packaged crates")?;
    outside
        .depend_on_library()
        .context("the README's example")?;
    outside
        .depend_without_xdp()
        .context("the library without the xdp feature")
}

impl Outside {
    /// cargo takes a crate from git or a registry for unchanged as long as its version is.
    fn forget_own_crates(&self) -> Result<()> {
        let fingerprints = fs::read_dir(self.target.join("debug/.fingerprint"));
        for entry in fingerprints.into_iter().flatten() {
            let entry = entry?;
            if entry
                .file_name()
                .as_encoded_bytes()
                .starts_with(b"quicpath")
            {
                fs::remove_dir_all(entry.path())?;
            }
        }
        Ok(())
    }

    fn cargo(&self, subcommand: &str) -> Result<Command> {
        let mut command = cargo::outside(subcommand)?;
        command.current_dir(&self.folder);
        Ok(command)
    }

    fn install_and_serve(&self, source: &[&str]) -> Result<()> {
        complete(
            self.cargo("install")?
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
        let flags = ["--no-verify", "--allow-dirty", "--quiet", "--target-dir"];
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

    /// Moves a quinn server over with the README's one line.
    fn depend_on_library(&self) -> Result<()> {
        let read = |path| fs::read_to_string(Path::new(cargo::WORKSPACE).join(path));
        let (readme, stock) = (
            read("README.md")?,
            read("userspace/quicpath/examples/echo_on_quinn.rs")?,
        );
        let [before, after] = ["-let ", "+let "]
            .map(|start| Some(&readme.lines().find(|line| line.starts_with(start))?[1..]));
        let (before, after) = before.zip(after).context("it has no line to change")?;
        ensure!(
            stock.contains(before),
            "the echo server lacks the line {before:?}"
        );
        let project = self.new_project("user", "", &stock.replace(before, after))?;
        complete(self.cargo("build")?.current_dir(&project))?;
        // The suite's own test of the example, with this program in its place.
        let mut echo = std::ffi::OsString::from("QUICPATH_TEST_ECHO=");
        echo.push(self.target.join("debug/user"));
        let report = output(
            root::without_nics(echo)
                .arg(cargo::build_tests("suite")?)
                .arg("the_echo_server_"),
        )?;
        ensure!(report.contains(" 1 passed"), "{report}");
        self.expect_none_of(
            &project,
            &["aws-lc-rs", "axum", "noq", "web-transport-quinn"],
        )
    }

    fn depend_without_xdp(&self) -> Result<()> {
        let dependencies = "quicpath.default-features = false";
        let project = self.new_project("user-without-xdp", dependencies, PROGRAM_WITHOUT_XDP)?;
        complete(self.cargo("run")?.current_dir(&project))?;
        self.expect_none_of(
            &project,
            &[
                "aws-lc-rs",
                "aya",
                "bindgen",
                "hyper",
                "libbpf-sys",
                "quicpath-ebpf",
            ],
        )
    }

    /// A user's project, whose TLS provider is ring.
    fn new_project(&self, name: &str, dependencies: &str, program: &str) -> Result<PathBuf> {
        let (project, url) = (self.folder.join(name), &self.url);
        fs::create_dir_all(project.join("src"))?;
        fs::write(project.join("src/main.rs"), program)?;
        let manifest = format!(
            "package = {{ name = '{name}', edition = '2024' }}
            [dependencies]
            quinn = {{ version = '0.11', default-features = false, features = ['rustls-ring'] }}
            rcgen = {{ version = '0.14', default-features = false, features = ['ring'] }}
            tokio = {{ version = '1', features = ['io-util', 'macros'] }}
            quicpath.git = '{url}'
            {dependencies}"
        );
        fs::write(project.join("Cargo.toml"), manifest)?;
        // As a start, so that it picks the versions that are built already.
        fs::copy(
            Path::new(cargo::WORKSPACE).join("Cargo.lock"),
            project.join("Cargo.lock"),
        )?;
        Ok(project)
    }

    fn expect_none_of(&self, project: &Path, unwanted: &[&str]) -> Result<()> {
        let tree = output(
            self.cargo("tree")?
                .args(["--prefix", "none"])
                .current_dir(project),
        )?;
        for name in tree.lines().filter_map(|line| line.split(' ').next()) {
            ensure!(!unwanted.contains(&name), "quicpath has brought {name}");
        }
        Ok(())
    }
}
