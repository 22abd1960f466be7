//! Runs the cells side by side, and prints the outcomes as a table, with the reasons below it.

use std::{
    collections::HashMap,
    sync::{
        atomic::{AtomicUsize, Ordering},
        mpsc,
    },
    thread,
};

use anyhow::anyhow;

use crate::{
    case::{Backend, Case, label},
    cell::{self, Cell, Outcome},
    clients::{Client, Tools},
    testbed::Testbed,
};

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

pub(crate) fn run(mut cells: Vec<Cell>, tools: &Tools, jobs: u16) -> HashMap<Cell, Outcome> {
    let mut outcomes = HashMap::from_iter(
        cells
            .iter()
            .filter_map(|&it| Some((it, it.known_outcome()?))),
    );
    cells.retain(|cell| !outcomes.contains_key(cell));
    // Cells that wait, or take turns, then run beside those that compute.
    fastrand::Rng::with_seed(1).shuffle(&mut cells);

    let mut testbeds = HashMap::new();
    for &Cell { case, backend, .. } in cells.iter().filter(|cell| cell.case != Case::Get) {
        (testbeds.entry((backend, case.setup()))).or_insert_with(|| {
            Testbed::new(
                &tools.quicpath,
                &tools.site,
                &tools.engine,
                backend,
                case.setup(),
            )
        });
    }
    let run_one = |cell: Cell| match cell.case {
        Case::Get => cell::get(cell, tools),
        case => match &testbeds[&(cell.backend, case.setup())] {
            Ok(testbed) => cell.run(tools, testbed),
            Err(error) => Err(anyhow!("no server: {error:#}")),
        },
    };

    let (next, (done, results)) = (AtomicUsize::new(0), mpsc::channel());
    thread::scope(|scope| {
        for _ in 0..jobs {
            scope.spawn(|| {
                while let Some(&cell) = cells.get(next.fetch_add(1, Ordering::Relaxed)) {
                    let outcome =
                        run_one(cell).unwrap_or_else(|it| Outcome::Fail(format!("{it:#}")));
                    _ = done.send((cell, outcome));
                }
            });
        }
    });
    outcomes.extend(results.try_iter());
    outcomes
}
