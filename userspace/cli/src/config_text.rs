//! Turns the text of a configuration file into the flags that it stands for.

use std::{
    any::TypeId,
    error::Error,
    ffi::OsString,
    path::{Path, PathBuf},
};

use clap::{Arg, ArgAction, Command};
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

const NOT_IN_A_FILE: [&str; 3] = ["config", "check", "help"];

/// Each key's flag, by its ID, with the words for the command line. Relative paths start at
/// `folder`. An error begins with its line.
pub(crate) fn words(
    text: &[u8],
    flags: &Command,
    folder: &Path,
) -> Result<Vec<(String, Vec<OsString>)>, String> {
    let at = |offset: usize, problem: &str| {
        let line = 1 + text
            .iter()
            .take(offset)
            .filter(|&&byte| byte == b'\n')
            .count();
        format!("line {line}: {problem}")
    };
    let source = str::from_utf8(text).map_err(|error| {
        at(
            error.valid_up_to(),
            "this is not UTF-8; save the file as that",
        )
    })?;
    let table = DeTable::parse(source).map_err(|error| {
        at(
            error.span().map_or(0, |span| span.start),
            &format!("{}; write key = \"value\"", error.message()),
        )
    })?;
    let mut entries: Vec<_> = table.get_ref().iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);

    let mut settings: Vec<(String, _)> = Vec::new();
    for (key, value) in entries {
        let (name, flag) =
            find_flag(key.get_ref(), flags).map_err(|problem| at(key.span().start, &problem))?;
        if settings.iter().any(|(id, _)| flag.get_id() == id) {
            return Err(at(
                key.span().start,
                &format!("{name} is set twice; remove one"),
            ));
        }
        let values = match value.get_ref() {
            DeValue::Array(values) if matches!(flag.get_action(), ArgAction::Append) => values,
            _ => std::slice::from_ref(value),
        };
        let word = |value: &Spanned<DeValue<'_>>| {
            let written = source.get(value.span()).unwrap_or_default();
            word(name, flag, value.get_ref(), written, folder)
                .map_err(|problem| at(value.span().start, &format!("{name} {problem}")))
        };
        let words: Vec<_> = values
            .iter()
            .map(word)
            .filter_map(Result::transpose)
            .collect::<Result<_, _>>()?;
        settings.push((flag.get_id().to_string(), words));
    }
    Ok(settings)
}

fn find_flag<'a>(key: &str, flags: &'a Command) -> Result<(&'a str, &'a Arg), String> {
    let wanted = key.replace('_', "-");
    let named = flags
        .get_arguments()
        .filter_map(|flag| Some((flag.get_long()?, flag)));
    let likeness = |name| strsim::jaro_winkler(&wanted.to_lowercase(), name);
    let nearest = (named.filter(|(name, _)| !NOT_IN_A_FILE.contains(name)))
        .max_by(|a, b| likeness(a.0).total_cmp(&likeness(b.0)));
    match nearest {
        Some(found) if found.0 == wanted => Ok(found),
        _ => Err(format!(
            "there is no key {key:?}; the nearest is {:?}",
            nearest.map_or("", |(name, _)| name)
        )),
    }
}

fn word(
    name: &str,
    flag: &Arg,
    value: &DeValue<'_>,
    written: &str,
    folder: &Path,
) -> Result<Option<OsString>, String> {
    let mut word = OsString::from(format!("--{name}"));
    let takes_value = flag.get_action().takes_values();
    let may_stand_alone = !takes_value
        || flag
            .get_num_args()
            .is_some_and(|count| count.min_values() == 0);
    let text = match value {
        DeValue::Boolean(is_on) if may_stand_alone => return Ok(is_on.then_some(word)),
        _ if !takes_value => return Err("is a switch; write true or false, without quotes".into()),
        DeValue::String(text) => text.to_string(),
        DeValue::Integer(_) | DeValue::Float(_) => written.replace('_', ""),
        other => {
            return Err(format!(
                "cannot be of type {}; write one value in quotes",
                other.type_str()
            ));
        }
    };
    word.push("=");
    if flag.get_value_parser().type_id() == TypeId::of::<PathBuf>() && !text.is_empty() {
        word.push(folder.join(&text));
    } else {
        word.push(&text);
    }
    // Alone, so that a mistake can be told with its line.
    let alone = Command::new("")
        .no_binary_name(true)
        .arg(Arg::new("value").value_parser(flag.get_value_parser().clone()));
    let Err(error) = alone.try_get_matches_from(["--", &text]) else {
        return Ok(Some(word));
    };
    let choices: Vec<_> = flag
        .get_possible_values()
        .iter()
        .map(|choice| choice.get_name().to_owned())
        .collect();
    Err(match error.source() {
        // It may be the real key but for one digit, and errors end up in logs.
        Some(reason) if name == "lb-key" => format!("is no key: {reason}"),
        Some(reason) => format!("cannot be {text:?}: {reason}"),
        None if choices.is_empty() => {
            format!("cannot be {text:?}; give a value, or remove the line")
        }
        None => format!("cannot be {text:?}; choose among {}", choices.join(", ")),
    })
}
