//! The commands, flags and configuration keys that a binary offers.

use std::{fs, path::Path, process::Command};

use quicpath_lab::output;

use crate::support::complaint;

/// clap indents a long flag this far, and a description on a line of its own further.
const FLAG_INDENT: usize = 6;

/// Lines such as `flag quicpath serve --backend xdp`, for this command and those below it.
pub(super) fn flags(binary: &Path, command: &[&str]) -> Vec<String> {
    let help = output(Command::new(binary).args(command).arg("-h")).unwrap();
    let prefix = [&["quicpath"], command].concat().join(" ");
    let mut names = vec![format!("command {prefix}")];
    for (heading, entry) in entries(&help) {
        let (syntax, description) = entry.split_once("  ").unwrap_or((&entry, ""));
        if heading == "Commands:" {
            if syntax != "help" {
                names.extend(flags(binary, &[command, &[syntax]].concat()));
            }
        } else if heading == "Arguments:" {
            for value in values(description) {
                names.push(format!("argument {prefix} {value}"));
            }
        } else {
            for form in forms(syntax, description) {
                names.push(format!("flag {prefix} {form}"));
            }
        }
    }
    names
}

/// Each entry on one line, with the heading that it is under.
fn entries(help: &str) -> Vec<(&str, String)> {
    let (mut entries, mut heading) = (Vec::<(_, String)>::new(), "");
    for line in help.lines().filter(|line| !line.trim().is_empty()) {
        let indent = line.len() - line.trim_start().len();
        if indent == 0 {
            heading = line;
        } else if indent <= FLAG_INDENT {
            entries.push((heading, line.trim().into()));
        } else if let Some((_, entry)) = entries.last_mut() {
            *entry += &format!("  {}", line.trim());
        }
    }
    entries
}

/// Every way to write a flag. A value that becomes optional thus only adds a form.
fn forms(syntax: &str, description: &str) -> Vec<String> {
    let (spellings, value) = syntax.split_at(syntax.find(['<', '[']).unwrap_or(syntax.len()));
    let separator = if value.starts_with("[=") || spellings.ends_with('=') {
        '='
    } else {
        ' '
    };
    let mut forms = Vec::new();
    for flag in spellings.trim_end_matches([' ', '=']).split(", ") {
        if !value.starts_with('<') {
            forms.push(flag.into());
        }
        if !value.is_empty() {
            for value in values(description) {
                forms.push(format!("{flag}{separator}{value}"));
            }
        }
        if value.ends_with("...") {
            forms.push(format!("{flag} VALUE VALUE"));
        }
    }
    forms
}

fn values(description: &str) -> Vec<&str> {
    match description.split_once("[possible values: ") {
        Some((_, list)) => list.split(']').next().unwrap().split(", ").collect(),
        None => vec!["VALUE"],
    }
}

/// Lines such as `key workers`: the flags of `serve` that a configuration file may set.
pub(super) fn keys(binary: &Path) -> Vec<String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let is_key = |name: &str| {
        // No key takes a date, so the complaint is either of the key or of its value.
        fs::write(&file, format!("{name} = 1979-05-27")).unwrap();
        let mut check = Command::new(binary);
        check.args(["serve", "--check", "--config"]);
        !complaint(check.arg(file.path())).contains("there is no key")
    };
    assert!(!is_key("wokrers"), "an unknown key has a new message");
    let mut keys = Vec::new();
    for line in flags(binary, &["serve"]) {
        if let Some(form) = line.strip_prefix("flag quicpath serve --") {
            let name = form.split([' ', '=']).next().unwrap();
            if is_key(name) {
                keys.push(format!("key {name}"));
            }
        }
    }
    keys
}
