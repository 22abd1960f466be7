//! Every `quicpath` and `cargo xtask` command of the manual must get past its program's parser.
//!
//! clap checks each flag and value as it comes to it, and stops at `--help`. So a command with
//! `--help` at its end does nothing, and fails if any word before that is wrong.

use std::{path::Path, process::Command};

use quicpath_lab::output;

use super::{Block, Page, expect_none};
use crate::support::built;

/// A program, and its arguments.
type Call = (Command, Vec<String>);

/// The words of each command in a script, up to any redirection.
fn simple_commands(script: &str) -> Vec<Vec<String>> {
    let (script, mut commands) = (script.replace("\\\n", " "), Vec::new());
    let mut lines = script.lines();
    while let Some(line) = lines.next() {
        let mut line = line.to_owned();
        // A quotation may span lines.
        let words = loop {
            if let Some(words) = shlex::split(&line.replace("$(", " ; ").replace("; ", " ; ")) {
                break words;
            }
            line += lines.next().expect("a quotation is not closed");
        };
        if let Some(end) = words.iter().find_map(|word| word.strip_prefix("<<")) {
            lines.find(|&line| line == end);
        }
        for command in words.split(|word| ["|", "||", "&", "&&", ";"].contains(&&**word)) {
            let is_argument =
                |word: &&String| !word.trim_start_matches('2').starts_with(['<', '>']);
            let arguments = command.iter().take_while(is_argument);
            commands.push(
                arguments
                    .map(|it| it.trim_end_matches(')').into())
                    .collect(),
            );
        }
    }
    commands
}

struct Parsers {
    /// Those of `quicpath`.
    subcommands: Vec<String>,
    /// The help of them all.
    help: String,
}

impl Parsers {
    fn new() -> Self {
        let usage = output(Command::new(built("quicpath")).arg("--help")).unwrap();
        let lines = usage
            .lines()
            .skip_while(|&line| line != "Commands:")
            .skip(1);
        let names = lines.map_while(|line| line.split_whitespace().next());
        let subcommands = Vec::from_iter(names.filter(|&name| name != "help").map(String::from));
        let help_of = |name| help(Command::new(built("quicpath")), [name].into_iter()).unwrap();
        Self {
            help: subcommands.iter().map(help_of).collect(),
            subcommands,
        }
    }

    /// Finds our program also behind another, such as `sudo` or `docker run`.
    fn call_in(&self, words: &[String]) -> Option<Call> {
        let words: Vec<_> = words.iter().map(String::as_str).collect();
        let is_prefix = |word: &&str| *word == "sudo" || word.contains('=');
        let (program, arguments) = (0..words.len()).find_map(|start| match &words[start..] {
            ["cargo", "xtask", task @ ..] => Some(parser_of_task(task)),
            [name, rest @ ..] if Path::new(name).ends_with("quicpath") => {
                let has_subcommand =
                    (rest.first()).is_some_and(|word| self.subcommands.iter().any(|it| it == word));
                (has_subcommand || words[..start].iter().all(is_prefix))
                    .then(|| (Command::new(built("quicpath")), rest))
            }
            _ => None,
        })?;
        Some((program, arguments.iter().map(|&it| it.into()).collect()))
    }

    /// A block of plain text may also have one of our commands on a line without a prompt.
    fn script_of(&self, block: &Block) -> String {
        let mut script = block.input();
        if ["", "text", "console"].contains(&&*block.language) {
            for line in block.text.replace("\\\n", " ").lines() {
                let words = Vec::from_iter(line.split_whitespace().map(String::from));
                if !line.contains("$ ") && self.call_in(&words).is_some() {
                    script.extend([line.trim_start_matches("# "), "\n"]);
                }
            }
        }
        script
    }

    /// What became of each of our commands in a block.
    fn check_block(&self, block: &Block) -> Vec<Result<(), String>> {
        let script = self.script_of(block);
        if let Err(error) = output(Command::new("bash").args(["-n", "-c", &script])) {
            return vec![Err(error.to_string())];
        }
        let commands = simple_commands(&script);
        let calls = commands.iter().filter_map(|words| self.call_in(words));
        (calls.map(|(program, arguments)| help(program, arguments.iter()).map(drop))).collect()
    }

    /// A sentence may leave values out, so only subcommands and flags are checked. Nothing if the
    /// span is neither one of our commands nor a flag.
    fn check_span(&self, span: &str) -> Option<Result<(), String>> {
        let words = span.split([' ', '[', ']']).filter(|word| !word.is_empty());
        let words = Vec::from_iter(words.map(String::from));
        if span.starts_with("--") {
            return Some(check_flags(&words, &self.help));
        }
        let (program, arguments) = self.call_in(&words)?;
        let is_name = |word: &&String| {
            !word.starts_with('-') && word.chars().all(|it| it.is_lowercase() || it == '-')
        };
        let help = help(program, arguments.iter().take_while(is_name));
        Some(help.and_then(|help| check_flags(&arguments, &help)))
    }
}

fn check_flags(arguments: &[String], help: &str) -> Result<(), String> {
    let known: Vec<_> = help.split([' ', '\n', '[', ',']).collect();
    let flags = arguments.iter().take_while(|&word| word != "--");
    let unknown = (flags.filter_map(|flag| flag.split('=').next()))
        .find(|flag| flag.starts_with("--") && !known.contains(flag));
    unknown.map_or(Ok(()), |flag| Err(format!("has the unknown flag {flag}")))
}

/// The command must never run. So nothing after a `--` is passed on, and there is a second `--help`
/// in case the last flag takes the first for its value.
fn help<'a>(
    mut program: Command,
    arguments: impl Iterator<Item = &'a String>,
) -> Result<String, String> {
    program.args(arguments.take_while(|&word| word != "--"));
    output(program.args(["--help", "--help"])).map_err(|error| error.to_string())
}

/// xtask builds before it hands some tasks' arguments on, so those go straight to their reader.
fn parser_of_task<'a>(task: &'a [&'a str]) -> (Command, &'a [&'a str]) {
    let with = |mut command: Command, word: &str| {
        command.arg(word);
        command
    };
    let program = |name| Command::new(built(name));
    match task {
        ["run", rest @ ..] => (with(program("quicpath"), "serve"), rest),
        ["test", rest @ ..] => (with(Command::new(env!("CARGO")), "test"), rest),
        ["bench", "instructions", ..] => (program("xtask"), task),
        ["bench", rest @ ..] => (program("quicpath-bench"), rest),
        ["interop" | "examples", rest @ ..] => (program("quicpath-interop"), rest),
        ["soak", rest @ ..] => (program("quicpath-soak"), rest),
        _ => (program("xtask"), task),
    }
}

#[test]
fn every_command_in_a_block_parses() {
    let (parsers, mut checked, mut faults) = (Parsers::new(), 0, Vec::new());
    for block in Page::all().iter().flat_map(|page| &page.blocks) {
        for result in parsers.check_block(block) {
            checked += 1;
            faults.extend(result.err().map(|why| format!("{}: {why}", block.place)));
        }
    }
    assert!(checked > 0);
    expect_none(faults);
}

#[test]
fn every_command_in_a_sentence_has_real_flags() {
    let (parsers, mut checked, mut faults) = (Parsers::new(), 0, Vec::new());
    for span in Page::all_spans() {
        if let Some(result) = parsers.check_span(&span.text) {
            checked += 1;
            faults.extend(result.err().map(|why| span.fault(why)));
        }
    }
    assert!(checked > 0);
    expect_none(faults);
}

#[test]
fn a_wrong_command_is_found_wherever_it_stands() {
    let parsers = Parsers::new();
    for (language, text) in [
        ("sh", "quicpath sevre"),
        ("sh", "quicpath serve --wokrers 2"),
        ("sh", "quicpath serve --workers many"),
        ("sh", "A=b sudo quicpath serve \\\n  --backend dpdk > log"),
        ("sh", "true && docker run --rm quicpath serve --no | cat"),
        ("sh", "cat <<'END'\nit's\nEND\na=$(quicpath stats --no)"),
        ("sh", "if true; then"),
        ("sh", "cargo xtask tset"),
        ("sh", "cargo xtask run --no"),
        ("sh", "cargo xtask test --no"),
        ("sh", "cargo xtask bench rpc --contenders none"),
        ("sh", "cargo xtask bench instructions --no"),
        ("sh", "cargo xtask soak --no"),
        ("sh", "cargo xtask interop --case none"),
        ("console", "client$ quicpath get --no"),
        ("", "# quicpath stats --no"),
        ("text", "podman run \\\n  quicpath serve --no"),
    ] {
        let page = Page::parse(Path::new("a.md"), &format!("```{language}\n{text}\n```"));
        let results = parsers.check_block(&page.blocks[0]);
        assert!(matches!(results[..], [Err(_)]), "{text}: {results:?}");
    }
    for span in ["quicpath sevre", "quicpath stats [--wat]", "--wokrers 2"] {
        assert!(matches!(parsers.check_span(span), Some(Err(_))), "{span}");
    }
}
