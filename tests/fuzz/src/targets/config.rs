//! A configuration file stands for a valid command line in which each key sets its own flag alone,
//! or else its error names one of its lines.

#[path = "../../../../userspace/cli/src/config.rs"]
mod subject;

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
};

use clap::{Arg, ArgAction, Command, parser::ValueSource, value_parser};
use subject::settings;

const FOLDER: &str = "/etc/quicpath";

/// One of each kind that `quicpath serve` has.
fn flags() -> Command {
    let flag = |name| Arg::new(name).long(name);
    let mut flags = Command::new("serve").no_binary_name(true).args([
        flag("config"),
        flag("iface"),
        flag("perf").action(ArgAction::SetTrue),
        flag("root").value_parser(value_parser!(PathBuf)),
        flag("workers").value_parser(value_parser!(usize)),
        flag("backend").value_parser(["auto", "xdp"]),
        flag("busy-poll").num_args(0..=1).require_equals(true),
        (flag("listen").action(ArgAction::Append)).value_parser(value_parser!(SocketAddr)),
    ]);
    flags.build();
    flags
}

pub(super) fn check(text: &[u8]) {
    let (flags, folder) = (flags(), Path::new(FOLDER));
    let settings = match settings(text, &flags, folder) {
        Ok(settings) => settings,
        Err(problem) => {
            let (line, _) = problem
                .strip_prefix("line ")
                .unwrap()
                .split_once(':')
                .unwrap();
            let lines = text.split(|byte| b"\r\n".contains(byte)).count();
            return assert!((1..=lines).contains(&line.parse().unwrap()));
        }
    };
    let command_line = settings.iter().flat_map(|(_, words)| words);
    let matches = flags.clone().try_get_matches_from(command_line).unwrap();
    for id in flags
        .get_arguments()
        .map(Arg::get_id)
        .filter(|&id| id != "help")
    {
        let is_set = settings
            .iter()
            .any(|(key, words)| id == key && !words.is_empty());
        let source = matches.value_source(id.as_str());
        assert_eq!(source == Some(ValueSource::CommandLine), is_set);
    }
    assert!(
        settings
            .iter()
            .all(|(key, _)| key != "config" && key != "help")
    );
    assert!(
        matches
            .get_one("root")
            .is_none_or(|root: &PathBuf| root.is_absolute())
    );
}
