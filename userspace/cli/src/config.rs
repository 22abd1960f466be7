//! Adds what `serve --config` names to the command line, and sets how both are read.

use std::{
    ffi::OsString,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Result, anyhow, ensure};
use clap::{Arg, Command, parser::ValueSource};

use crate::config_text;

/// Enough for the longest lists of prefixes.
const MAX_LEN: u64 = 8 << 20;

pub(crate) fn complete(command: Command, words: &mut Vec<OsString>) -> Result<()> {
    // The file may have what a flag requires. The real parse will tell of any other mistake.
    let mut lenient = command.ignore_errors(true);
    lenient.build();
    let Ok(matches) = lenient.clone().try_get_matches_from(&*words) else {
        return Ok(());
    };
    let Some((given, flags)) = matches
        .subcommand_matches("serve")
        .zip(lenient.find_subcommand("serve"))
    else {
        return Ok(());
    };
    let Some(path) = given.get_one::<PathBuf>("config") else {
        return Ok(());
    };
    let mut text = Vec::new();
    (File::open(path).and_then(|file| file.take(MAX_LEN).read_to_end(&mut text))).map_err(
        |error| anyhow!("cannot read {path:?}: {error}; check its path and permissions"),
    )?;
    ensure!(
        (text.len() as u64) < MAX_LEN,
        "{path:?} is longer than 8 MiB; give --config a TOML file"
    );
    let settings = config_text::words(&text, flags, path.parent().unwrap_or(Path::new("")))
        .map_err(|problem| anyhow!("{}, {problem}", path.display()))?;
    for (id, more) in settings {
        if given.value_source(&id) != Some(ValueSource::CommandLine) {
            words.extend(more);
        }
    }
    Ok(())
}

/// Lets every choice of every subcommand be written in any letter case.
pub(crate) fn ignoring_case(command: Command) -> Command {
    let relax = |flag: Arg| {
        let takes_values = flag.get_action().takes_values();
        flag.ignore_case(takes_values)
    };
    command.mut_args(relax).mut_subcommands(ignoring_case)
}
