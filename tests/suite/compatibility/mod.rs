//! What each release promised, from the files in `tests/release`. See `docs/compatibility.md`.
//!
//! The ignored tests need a release's own binary, which `cargo xtask release-check` builds.

#[path = "../../release/00df39f/api.rs"]
mod api_00df39f;

mod config_file;
mod help;
mod key_file;
mod names;
mod running;
mod takeover;

use std::{
    env, fs,
    path::{Path, PathBuf},
};

const STORE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/release");

/// The stored files of one release.
struct Release {
    commit: String,
}

impl Release {
    fn all() -> Vec<Self> {
        let mut releases = Vec::new();
        for folder in fs::read_dir(STORE).unwrap() {
            let commit = folder.unwrap().file_name().into_string().unwrap();
            releases.push(Self { commit });
        }
        assert!(!releases.is_empty(), "{STORE} is empty");
        releases
    }

    /// The release that `cargo xtask release-check` has built, and its binary.
    fn built() -> (Self, PathBuf) {
        let variable = |name| env::var(name).expect("run `cargo xtask release-check`");
        let commit = variable("QUICPATH_RELEASE");
        (Self { commit }, variable("QUICPATH_RELEASE_BINARY").into())
    }

    fn path(&self, name: &str) -> PathBuf {
        Path::new(STORE).join(&self.commit).join(name)
    }

    fn read(&self, name: &str) -> String {
        let path = self.path(name);
        fs::read_to_string(&path).unwrap_or_else(|error| panic!("cannot read {path:?}: {error}"))
    }
}

/// Whether `cargo xtask release-check` was given `--record`.
fn is_recording() -> bool {
    env::var_os("QUICPATH_RECORD").is_some()
}

#[test]
fn the_program_of_every_release_is_compiled() {
    for Release { commit } in Release::all() {
        assert!(
            include_str!("mod.rs").contains(&format!("release/{commit}/api.rs\"]")),
            "add the api.rs of release {commit} to the modules of {}",
            file!()
        );
    }
}

/// The stored programs follow the workspace to a new quinn, where a user's program would not.
#[test]
fn the_library_still_takes_the_types_of_quinn_0_11() {
    let lock = include_str!("../../../Cargo.lock");
    let versions = lock.split("name = \"quinn\"\nversion = \"").skip(1);
    let series = Vec::from_iter(versions.map(|version| &version[..5]));
    assert_eq!(series, ["0.11."]);
}
