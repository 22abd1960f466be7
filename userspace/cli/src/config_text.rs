//! Turns the text of a configuration file into the flags that it stands for.

use std::{
    any::TypeId,
    error::Error,
    ffi::OsString,
    num::ParseIntError,
    path::{Path, PathBuf},
};

use clap::{Arg, ArgAction, Command};
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

const NOT_IN_A_FILE: [&str; 3] = ["config", "check", "help"];

/// Format 1 has these keys for what is now always done.
const RETIRED: [&str; 1] = ["separate-datagrams"];

/// Its value may be the real key but for one digit, and errors end up in logs.
const SECRET: &str = "lb-key";

/// Jaro-Winkler's measure of a typing error, and not of another word.
const LEAST_LIKENESS: f64 = 0.8;

/// What other servers call things, with the lines to write here.
#[rustfmt::skip]
const OTHER_NAMES: &[(&[&str], &str)] = &[
    (&["port", "ports", "listen-port", "quic-port"], "listen = 443"),
    (&["address", "addr", "bind", "host", "ip"], r#"listen = "192.0.2.1:443""#),
    (&["dev", "device", "nic", "if", "ifname", "interfaces"], r#"iface = "eth0""#),
    (&["dir", "directory", "folder", "path", "docroot", "document-root", "webroot"], r#"root = "/srv/www""#),
    (&["certificate", "cert-file", "tls-cert", "ssl-cert", "ssl-certificate", "chain"], r#"cert = "chain.pem""#),
    (&["private-key", "tls-key", "ssl-key", "ssl-certificate-key"], r#"key = "key.pem""#),
    (&["threads", "worker-processes", "worker-threads"], "workers = 4"),
    (&["xdp", "af-xdp", "mode"], r#"backend = "xdp""#),
    (&["io-uring", "uring"], r#"backend = "uring""#),
    (&["log-level", "debug"], "verbose = true"),
    (&["prometheus", "metrics-port"], "metrics = 9464"),
    (&["block", "blocklist", "blacklist"], r#"deny = ["192.0.2.0/24"]"#),
    (&["whitelist"], r#"allow = ["192.0.2.0/24"]"#),
];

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
        let offset = error.span().map_or(0, |span| span.start);
        let advice = respell(line_at(source, offset), error.message(), flags);
        at(offset, &advice)
    })?;
    let mut entries: Vec<_> = table.get_ref().iter().collect();
    entries.retain(|(key, _)| !RETIRED.contains(&&*key.get_ref().replace('_', "-")));
    entries.sort_by_key(|(key, _)| key.span().start);

    let mut settings: Vec<(String, _)> = Vec::new();
    for (key, value) in entries {
        if value.get_ref().is_table() {
            let problem = format!(
                "{:?} is a section, and there are none; write each key alone, as `quicpath serve --help` names its flag",
                key.get_ref()
            );
            return Err(at(key.span().start, &problem));
        }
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

fn line_at(source: &str, offset: usize) -> &str {
    let before = source.get(..offset).unwrap_or_default();
    let start = before.rfind('\n').map_or(0, |end| end + 1);
    source[start..].lines().next().unwrap_or_default()
}

/// Shows in TOML a line that was written as for a shell, YAML, an INI file or nginx.
fn respell(line: &str, complaint: &str, flags: &Command) -> String {
    const QUOTES: [char; 6] = ['"', '\'', '“', '”', '‘', '’'];
    let line = line.trim_start_matches('\u{feff}').trim();
    if complaint.contains("carriage return") {
        return "a line ends in CR alone; save the file with LF or CRLF".into();
    }
    if line.starts_with(';') || line.starts_with("//") {
        return "this is not TOML; start a comment with #".into();
    }
    let line = line.split(" #").next().unwrap_or(line);
    let end_of_key = line.find(|letter: char| "=:".contains(letter) || letter.is_whitespace());
    let (key, rest) = line.split_at(end_of_key.unwrap_or(line.len()));
    let key = key.trim_start_matches('-').trim_matches(QUOTES);
    let is_word = |letter: char| letter.is_alphabetic() || "-_".contains(letter);
    let (name, flag) = match find_flag(key, flags) {
        Ok(found) => found,
        Err(problem) if !key.is_empty() && key.chars().all(is_word) => return problem,
        Err(_) => return format!("{complaint}; write key = \"value\""),
    };
    let is_list = matches!(flag.get_action(), ArgAction::Append);
    if complaint.contains("duplicate") && is_list {
        return format!("{name} is set twice; write one list, as in {name} = [\"...\", \"...\"]");
    } else if complaint.contains("duplicate") {
        return format!("{name} is set twice; remove one");
    }
    let value = (rest.strip_prefix(':').or(rest.trim().strip_prefix('='))).unwrap_or(rest);
    let value = value.trim().trim_end_matches([';', ',']);
    let quoted = |text: &str| format!("{:?}", text.trim().trim_matches(QUOTES));
    let spelling = match &*value.to_lowercase() {
        "" | "true" | "yes" | "on" if may_stand_alone(flag) => "true".into(),
        "false" | "no" | "off" if may_stand_alone(flag) => "false".into(),
        text if text.is_empty() || name == SECRET => quoted("..."),
        // A list over several lines.
        text if text.starts_with('[') && !text.contains(']') => {
            return format!("{complaint}; close the list of {name}");
        }
        _ if is_list => {
            // Not the brackets of an IPv6 address, which a port follows.
            let items = value.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
            let items = items.unwrap_or(value).split([',', ' ']);
            let items = Vec::from_iter(items.filter(|item| !item.is_empty()).map(quoted));
            format!("[{}]", items.join(", "))
        }
        _ => quoted(value),
    };
    format!("this is not TOML; write {name} = {spelling}")
}

fn find_flag<'a>(key: &str, flags: &'a Command) -> Result<(&'a str, &'a Arg), String> {
    let wanted = key.replace('_', "-").to_lowercase();
    let named = || {
        (flags.get_arguments())
            .filter_map(|flag| Some((flag.get_long()?, flag)))
            .filter(|(name, _)| !NOT_IN_A_FILE.contains(name))
    };
    let has_alias =
        |flag: &Arg| (flag.get_all_aliases()).is_some_and(|all| all.contains(&&*wanted));
    if let Some(found) = named().find(|(name, flag)| *name == wanted || has_alias(flag)) {
        return Ok(found);
    }
    let known = (OTHER_NAMES.iter()).find(|(names, _)| names.contains(&&*wanted));
    let nearest = named()
        .map(|(name, _)| (name, strsim::jaro_winkler(&wanted, name)))
        .max_by(|a, b| a.1.total_cmp(&b.1));
    let advice = match (known, nearest) {
        (Some((_, line)), _) => format!("write it as in {line}"),
        (None, Some((name, LEAST_LIKENESS..))) => format!("the nearest is {name:?}"),
        _ => "the keys are the flags that `quicpath serve --help` lists".into(),
    };
    Err(format!("there is no key {key:?}; {advice}"))
}

fn may_stand_alone(flag: &Arg) -> bool {
    !flag.get_action().takes_values()
        || (flag.get_num_args()).is_some_and(|count| count.min_values() == 0)
}

/// A flag that takes any text, as for a file's name, would take these words for a name.
fn names_on_and_off(flag: &Arg) -> bool {
    try_alone(flag, "any other text").is_err()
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

fn word(
    name: &str,
    flag: &Arg,
    value: &DeValue<'_>,
    written: &str,
    folder: &Path,
) -> Result<Option<OsString>, String> {
    let mut word = OsString::from(format!("--{name}"));
    let takes_value = flag.get_action().takes_values();
    let text = match value {
        DeValue::Boolean(is_on) if may_stand_alone(flag) => return Ok(is_on.then_some(word)),
        _ if !takes_value => return Err("is a switch; write true or false, without quotes".into()),
        DeValue::String(text) => text.to_string(),
        DeValue::Boolean(is_on) => {
            let text = if *is_on { "on" } else { "off" };
            if try_alone(flag, text).is_err() || !names_on_and_off(flag) {
                return Err(format!("is not a switch; {}", what_to_write(name, flag)));
            }
            text.into()
        }
        DeValue::Integer(_) | DeValue::Float(_) => written.replace('_', ""),
        other => {
            let (kind, advice) = (other.type_str(), what_to_write(name, flag));
            return Err(format!("cannot be of type {kind}; {advice}"));
        }
    };
    word.push("=");
    if flag.get_value_parser().type_id() == TypeId::of::<PathBuf>() && !text.is_empty() {
        word.push(folder.join(&text));
    } else {
        word.push(&text);
    }
    let Err(error) = try_alone(flag, &text) else {
        return Ok(Some(word));
    };
    let is_list = matches!(flag.get_action(), ArgAction::Append);
    let items = Vec::from_iter(text.split([',', ' ']).filter(|item| !item.is_empty()));
    let are_valid = || items.iter().all(|item| try_alone(flag, item).is_ok());
    let advice = match error.source() {
        Some(reason) if name == SECRET => return Err(format!("is no key: {reason}")),
        _ if is_list && items.len() > 1 && are_valid() => format!("write {name} = {items:?}"),
        Some(reason) if reason.is::<ParseIntError>() => {
            format!("{reason}; give a whole number, or remove the line to get the default")
        }
        Some(reason) => reason.to_string(),
        None => what_to_write(name, flag),
    };
    Err(format!("cannot be {text:?}: {advice}"))
}
