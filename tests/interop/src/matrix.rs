//! Prints the outcomes as a table, with the reasons below it.

use std::collections::HashMap;

use clap::ValueEnum;

use crate::{
    case::Case,
    cell::{Cell, Outcome},
    clients::Client,
    testbed::Backend,
};

/// The name that the command line has for a value.
pub(crate) fn label(value: &impl ValueEnum) -> String {
    (value.to_possible_value()).map_or_else(String::new, |value| value.get_name().into())
}

pub(crate) struct Axes {
    pub(crate) cases: Vec<Case>,
    pub(crate) clients: Vec<Client>,
    pub(crate) backends: Vec<Backend>,
}

impl Axes {
    pub(crate) fn cells(&self) -> impl Iterator<Item = Cell> {
        let pairs = (self.cases.iter()).flat_map(|&a| self.clients.iter().map(move |&b| (a, b)));
        pairs.flat_map(|(case, client)| self.entry(case, client))
    }

    fn entry(&self, case: Case, client: Client) -> impl Iterator<Item = Cell> {
        (self.backends.iter()).map(move |&backend| Cell {
            case,
            client,
            backend,
        })
    }

    pub(crate) fn print(&self, outcomes: &HashMap<Cell, Outcome>) {
        let backends = Vec::from_iter(self.backends.iter().map(label)).join(" ");
        print_row("", self.clients.iter().map(label));
        print_row("", self.clients.iter().map(|_| backends.clone()));
        for &case in &self.cases {
            let entries = (self.clients.iter()).map(|&client| {
                describe(self.entry(case, client).filter_map(|it| outcomes.get(&it)))
            });
            print_row(&label(&case), entries);
        }

        let mut notes = Vec::new();
        for cell in self.cells() {
            let (case, client) = (label(&cell.case), label(&cell.client));
            let note = match outcomes.get(&cell) {
                Some(Outcome::QuinnLacks(what)) => format!("quinn lacks {case}: {what}"),
                Some(Outcome::Fail(why)) => {
                    format!("FAIL {case}, {client}, {}: {why}", label(&cell.backend))
                }
                _ => continue,
            };
            if !notes.contains(&note) {
                notes.push(note);
            }
        }
        println!();
        for note in &notes {
            println!("{note}");
        }
    }
}

fn print_row(head: &str, entries: impl Iterator<Item = String>) {
    let entries: String = entries.map(|entry| format!("{entry:18}")).collect();
    println!("{head:22}{}", entries.trim_end());
}

/// One client's outcomes on each back end. A lack that they all share is said once.
fn describe<'a>(outcomes: impl Iterator<Item = &'a Outcome>) -> String {
    let words = Vec::from_iter(outcomes.map(|outcome| match outcome {
        Outcome::Pass => "pass",
        Outcome::Fail(_) => "FAIL",
        Outcome::ClientLacks => "client",
        Outcome::QuinnLacks(_) => "quinn",
    }));
    match words[..] {
        [] => "-".into(),
        [who @ ("client" | "quinn"), ..] if words.iter().all(|&word| word == who) => {
            format!("{who} lacks it")
        }
        _ => words.join(" "),
    }
}
