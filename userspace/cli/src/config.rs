//! The configuration file of `quicpath serve`. Each key stands for the flag of its name, so the file
//! is turned into words for the command line, and a setting is declared only as a flag.

use std::{
    any::TypeId,
    error::Error,
    ffi::OsString,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Result, anyhow, ensure};
use clap::{Arg, ArgAction, Command, parser::ValueSource};
use toml::de::{DeTable, DeValue};

/// Enough for the longest lists of prefixes.
const MAX_LEN: u64 = 8 << 20;

const NOT_IN_A_FILE: [&str; 3] = ["config", "check", "help"];

/// Format 1 has these keys for what is now always done.
const RETIRED: [&str; 1] = ["separate-datagrams"];

/// Its value may be the real key but for one digit, and errors end up in logs.
const SECRET: &str = "lb-key";

/// Jaro-Winkler's measure of a typing error, and not of another word.
const LEAST_LIKENESS: f64 = 0.8;

/// Adds what the `--config` of `serve` or `doctor` names to the command line.
pub(crate) fn complete(command: Command, words: &mut Vec<OsString>) -> Result<()> {
    // The file may have what a flag requires. The real parse will tell of any other mistake.
    let mut lenient = command.ignore_errors(true);
    lenient.build();
    let Ok(matches) = lenient.clone().try_get_matches_from(&*words) else {
        return Ok(());
    };
    let (Some(("serve" | "doctor", given)), Some(flags)) =
        (matches.subcommand(), lenient.find_subcommand("serve"))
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
    let settings = settings(&text, flags, path.parent().unwrap_or(Path::new("")))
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

/// Each key's flag, by its ID, with the words for the command line. Relative paths start at
/// `folder`. An error begins with its line.
pub(crate) fn settings(
    file: &[u8],
    flags: &Command,
    folder: &Path,
) -> Result<Vec<(String, Vec<OsString>)>, String> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(file);
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let at = |offset: usize, problem: String| {
        let ends = text.bytes().take(offset).filter(|&byte| byte == b'\n');
        format!("line {}: {problem}", 1 + ends.count())
    };
    if is_malformed {
        let offset = text.find(char::REPLACEMENT_CHARACTER).unwrap_or(0);
        return Err(at(
            offset,
            "this is not UTF-8; save the file as that".into(),
        ));
    }
    let table = DeTable::parse(&text).map_err(|error| {
        let problem = format!("{}; write TOML, as in root = \"/srv/www\"", error.message());
        at(error.span().map_or(0, |span| span.start), problem)
    })?;
    let mut entries = Vec::from_iter(table.get_ref());
    entries.sort_by_key(|(key, _)| key.span().start);

    let mut settings: Vec<(String, _)> = Vec::new();
    for (key, value) in entries {
        let name = key.get_ref().replace('_', "-").to_lowercase();
        if RETIRED.contains(&&*name) {
            continue;
        }
        let at_key = |problem| at(key.span().start, problem);
        if value.get_ref().is_table() {
            let problem =
                format!("{name:?} is a section, and there are none; write each key alone");
            return Err(at_key(problem));
        }
        let flag = find_flag(&name, flags).map_err(at_key)?;
        if settings.iter().any(|(id, _)| flag.get_id() == id) {
            return Err(at_key(format!("{name} is set twice; remove one")));
        }
        let values = match value.get_ref() {
            DeValue::Array(values) if matches!(flag.get_action(), ArgAction::Append) => values,
            _ => std::slice::from_ref(value),
        };
        let mut words = Vec::new();
        for value in values {
            let written = text.get(value.span()).unwrap_or_default();
            let word = word(&name, flag, value.get_ref(), written, folder);
            words.extend(word.map_err(|it| at(value.span().start, format!("{name} {it}")))?);
        }
        settings.push((flag.get_id().to_string(), words));
    }
    Ok(settings)
}

fn find_flag<'a>(key: &str, flags: &'a Command) -> Result<&'a Arg, String> {
    let named = || {
        (flags.get_arguments())
            .filter_map(|flag| Some((flag.get_long()?, flag)))
            .filter(|(name, _)| !NOT_IN_A_FILE.contains(name))
    };
    let has_alias = |flag: &Arg| flag.get_all_aliases().is_some_and(|all| all.contains(&key));
    if let Some((_, flag)) = named().find(|(name, flag)| *name == key || has_alias(flag)) {
        return Ok(flag);
    }
    let nearest = named()
        .map(|(name, _)| (name, strsim::jaro_winkler(key, name)))
        .max_by(|a, b| a.1.total_cmp(&b.1));
    let advice = match nearest {
        Some((name, LEAST_LIKENESS..)) => format!("the nearest is {name:?}"),
        _ => "the keys are the flags that `quicpath serve --help` lists".into(),
    };
    Err(format!("there is no key {key:?}; {advice}"))
}

/// `None` for a switch that is off. `written` is the value as the file has it.
fn word(
    name: &str,
    flag: &Arg,
    value: &DeValue<'_>,
    written: &str,
    folder: &Path,
) -> Result<Option<OsString>, String> {
    let mut word = OsString::from(format!("--{name}"));
    let is_switch = !flag.get_action().takes_values();
    let needs_no_value = (flag.get_num_args()).is_some_and(|count| count.min_values() == 0);
    let text = match value {
        DeValue::Boolean(is_on) if is_switch || needs_no_value => return Ok(is_on.then_some(word)),
        _ if is_switch => return Err("is a switch; write true or false, without quotes".into()),
        DeValue::String(text) => text.to_string(),
        DeValue::Integer(_) | DeValue::Float(_) => written.replace('_', ""),
        // A flag that takes any text, as for a file's name, would take these words for a name.
        DeValue::Boolean(is_on) if try_alone(flag, "any text").is_err() => {
            if *is_on { "on" } else { "off" }.into()
        }
        other => {
            let (kind, advice) = (other.type_str(), what_to_write(name, flag));
            return Err(format!("cannot be of type {kind}; {advice}"));
        }
    };
    if let Err(error) = try_alone(flag, &text) {
        let advice =
            (error.source()).map_or_else(|| what_to_write(name, flag), ToString::to_string);
        let shown = if name == SECRET { "that" } else { written };
        return Err(format!(
            "cannot be {}: {advice}",
            shown.replace(char::is_control, " ")
        ));
    }
    word.push("=");
    if flag.get_value_parser().type_id() == TypeId::of::<PathBuf>() {
        word.push(folder.join(text));
    } else {
        word.push(text);
    }
    Ok(Some(word))
}

/// Alone, so that a mistake can be told with its line.
fn try_alone(flag: &Arg, text: &str) -> Result<(), clap::Error> {
    let value = Arg::new("value")
        .value_parser(flag.get_value_parser().clone())
        .ignore_case(flag.is_ignore_case_set())
        .value_delimiter(flag.get_value_delimiter());
    let alone = Command::new("").no_binary_name(true).arg(value);
    alone.try_get_matches_from(["--", text]).map(drop)
}

fn what_to_write(name: &str, flag: &Arg) -> String {
    let choices = flag.get_possible_values();
    let choices = Vec::from_iter(choices.iter().map(|choice| choice.get_name()));
    if !choices.is_empty() {
        return format!("choose among {}", choices.join(", "));
    }
    let kind = flag.get_value_names().and_then(<[_]>::first);
    let kind = kind.map_or("VALUE", |kind| kind.as_str());
    format!("write {name} = \"{kind}\", or remove the line")
}
