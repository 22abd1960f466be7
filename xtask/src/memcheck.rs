//! `cargo xtask memcheck`: the tests that exercise `unsafe` code, under valgrind.

use std::{
    path::Path,
    process::{Child, Stdio},
};

use anyhow::{Context, Result, ensure};

use crate::{
    cargo,
    packages::{self, Purpose},
    root,
};

/// A test program and its filters. valgrind uses one core, so each line gets a process.
const RUNS: [(&str, &[&str]); 4] = [
    (
        "quicpath",
        &[
            "udp::socket::tests::",
            "xsk::tests::a_short_walk",
            "lane::tests::",
            "packet::checksum::",
        ],
    ),
    ("suite", &["rings::queued_frames", "rings::a_long_train"]),
    ("suite", &["datapath::uring::"]),
    ("suite", &["conformance::trains_keep"]),
];

pub(crate) fn run() -> Result<()> {
    packages::ensure(&[
        Purpose::Build,
        Purpose::Lab,
        Purpose::Test,
        Purpose::Valgrind,
    ])?;
    let runs = RUNS.map(|(name, filters)| start(&cargo::build_tests(name)?, filters));

    let mut all_passed = true;
    for run in runs {
        let output = run?.wait_with_output()?;
        let report = String::from_utf8_lossy(&output.stdout);
        print!("{report}");
        all_passed &= output.status.success();
    }
    ensure!(all_passed, "valgrind found an error, or a test failed");
    println!("valgrind found no error");
    Ok(())
}

fn start(program: &Path, filters: &[&str]) -> Result<Child> {
    cargo::expect_tests(program, filters.iter().copied())?;
    let suppressions = Path::new(cargo::WORKSPACE).join("tests/valgrind.supp");
    root::without_nics("valgrind")
        .args(["--quiet", "--error-exitcode=1", "--fair-sched=yes"])
        .args(["--leak-check=full", "--show-leak-kinds=definite"])
        .args(["--errors-for-leak-kinds=definite", "--read-inline-info=no"])
        .arg(format!("--suppressions={}", suppressions.display()))
        .arg(program)
        .args(filters)
        .stdout(Stdio::piped())
        .spawn()
        .context("cannot run valgrind")
}
