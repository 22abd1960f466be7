//! Every name in a release's `names.txt` is still there. New names are welcome.

use std::{collections::BTreeSet, fs, path::Path};

use super::{Release, help, is_recording, running};
use crate::support::built;

const FILE: &str = "names.txt";

async fn offered_by(binary: &Path) -> BTreeSet<String> {
    let mut names = BTreeSet::from_iter(help::flags(binary, &[]));
    names.extend(help::keys(binary));
    names.extend(running::names(binary).await);
    names
}

pub(super) fn stored(release: &Release) -> BTreeSet<String> {
    let names = BTreeSet::from_iter(release.read(FILE).lines().map(String::from));
    assert!(!names.is_empty(), "{:?} is empty", release.path(FILE));
    names
}

fn lines<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    String::from_iter(names.into_iter().flat_map(|name| [name, "\n"]))
}

#[tokio::test]
async fn no_name_of_a_release_is_gone() {
    let today = offered_by(&built("quicpath")).await;
    for release in Release::all() {
        let gone = lines(stored(&release).difference(&today));
        assert!(
            gone.is_empty(),
            "release {} had these, so they must stay:\n{gone}",
            release.commit
        );
    }
}

#[tokio::test]
#[ignore = "runs in `cargo xtask release-check`"]
async fn the_stored_names_are_those_of_the_release() {
    let (release, binary) = Release::built();
    let offered = offered_by(&binary).await;
    if is_recording() {
        fs::write(release.path(FILE), lines(&offered)).unwrap();
    }
    let stored = stored(&release);
    assert!(
        stored == offered,
        "{FILE} lacks:\n{}and the release lacks:\n{}`--record` writes the file anew",
        lines(offered.difference(&stored)),
        lines(stored.difference(&offered)),
    );
}
