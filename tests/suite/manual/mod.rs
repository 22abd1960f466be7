//! Keeps the README and the pages in `docs/` true. `docs/testing.md` tells authors what is checked.

mod commands;
mod examples;
mod links;
mod names;
mod page;
mod rust;

use std::{
    fs,
    path::{Path, PathBuf},
};

fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// Every file below a folder of the checkout, as a path from the checkout.
fn files_in(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(checkout().join(&folder)).unwrap() {
        let entry = entry.unwrap();
        let path = folder.as_ref().join(entry.file_name());
        if !entry.file_type().unwrap().is_dir() {
            files.push(path);
        } else if entry.file_name() != "target" {
            files.extend(files_in(path));
        }
    }
    files.sort();
    files
}

/// The files of Rust and C.
fn sources() -> Vec<PathBuf> {
    let is_source = |path: &PathBuf| {
        path.extension()
            .is_some_and(|ending| ending == "rs" || ending == "c" || ending == "h")
    };
    let folders = ["bench", "ebpf", "tests", "userspace", "xtask"];
    (folders.into_iter().flat_map(files_in))
        .filter(is_source)
        .collect()
}

fn read(path: &Path) -> String {
    fs::read_to_string(checkout().join(path)).unwrap()
}

/// Reports all at once, so that an author can mend them in one go.
#[track_caller]
fn expect_none(faults: &[String]) {
    assert!(faults.is_empty(), "\n{}\n", faults.join("\n"));
}
