//! Counts a server's instructions and cache misses with callgrind. The kernel's are not among them.

use std::{env, ffi::OsString, fs, path::Path, process::Command};

use anyhow::Result;
use quicpath_app::measure::machine::field;
use quicpath_lab::output;

use super::Readings;

/// The caches are the same on every machine. The last stands for one core's L2.
const FLAGS: &str = "--quiet --tool=callgrind --instr-atstart=no --cache-sim=yes \
    --I1=32768,8,64 --D1=32768,8,64 --LL=1048576,16,64";

/// Each is the sum of some of callgrind's events.
const READINGS: [(&str, &[&str]); 3] = [
    ("instructions", &["Ir"]),
    ("L1 misses", &["I1mr", "D1mr", "D1mw"]),
    ("L2 misses", &["ILmr", "DLmr", "DLmw"]),
];

/// What goes before a server's command. Its files are in `folder`.
pub(super) fn words(folder: &Path) -> Vec<OsString> {
    let in_folder =
        |flag: &str, name| [flag.as_ref(), folder.join(name).as_os_str()].join("=".as_ref());
    let files = [
        in_folder("--callgrind-out-file", "counts"),
        in_folder("--vgdb-prefix", "vgdb"),
    ];
    let fixed = ["valgrind"].into_iter().chain(FLAGS.split(' '));
    fixed.map(Into::into).chain(files).collect()
}

pub(super) fn start(folder: &Path) -> Result<()> {
    tell(folder, "instrumentation on")?;
    tell(folder, "zero")
}

/// Keeps the whole profile beside this program, for `callgrind_annotate`.
pub(super) fn end(folder: &Path, contender: &str) -> Result<Readings> {
    tell(folder, "dump")?;
    let profile = fs::read_to_string(folder.join("counts.1"))?;
    let kept = format!("callgrind.{contender}");
    fs::write(env::current_exe()?.with_file_name(kept), &profile)?;
    let words = |name| field(&profile, name).unwrap_or_default().split(' ');
    let sum = |events: &[&str]| {
        let all = words("events").zip(words("totals"));
        let counts = all.filter(|(event, _)| events.contains(event));
        counts
            .map(|(_, count)| count.parse::<f64>())
            .sum::<Result<f64, _>>()
    };
    let reading = |(name, events): (&str, _)| Ok((name.into(), sum(events)?));
    READINGS.into_iter().map(reading).collect()
}

fn tell(folder: &Path, words: &str) -> Result<()> {
    let mut vgdb = Command::new("vgdb");
    vgdb.arg("--vgdb-prefix=./vgdb").args(words.split(' '));
    output(vgdb.current_dir(folder)).map(drop)
}
