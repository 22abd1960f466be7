//! Turns results into Markdown with SVG plots.

mod breakdown;
mod losses;
mod plots;
mod summary;
mod tables;

use std::{fmt::Write, fs, path::Path};

use anyhow::{Context, Result, ensure};

use crate::{
    results::{Results, Section, distinct},
    scenario::Scenario,
};

const HEADING: &str = "## Figures\n";
const README_HEADING: &str = "\n## Speed\n";
const PLOTS: &str = "plots";

pub(crate) struct Report {
    text: String,
    summary: String,
    /// Each with its file's name.
    plots: Vec<(String, String)>,
}

impl Report {
    pub(crate) fn of(results: &Results) -> Result<Self> {
        let mut report = Self {
            text: format!("{HEADING}\n{}", conditions(results)),
            summary: summary::of(results),
            plots: Vec::new(),
        };
        if !report.summary.is_empty() {
            report.text += "\n### Summary\n\nWork per server CPU, against stock quinn's.\n";
            report.text += &report.summary;
        }
        for section in &results.sections {
            report.add(section)?;
        }
        report.text += &losses::list(results);
        Ok(report)
    }

    fn add(&mut self, section: &Section) -> Result<()> {
        let Section { scenario, link, .. } = section;
        writeln!(
            self.text,
            "\n### {scenario}, {link}\n\n{}.{}",
            scenario.about(),
            pair_count(section)
        )?;
        if let Some(svg) = plots::draw(section)? {
            let name = format!("{scenario}-{link}.svg");
            writeln!(self.text, "\n![{scenario}, {link}]({PLOTS}/{name})")?;
            self.plots.push((name, svg));
        }
        self.text += &tables::comparisons(section);
        self.text += &match scenario {
            Scenario::Breakdown => breakdown::tables(&section.observations),
            Scenario::Memory => tables::by_contender(&section.observations),
            _ => tables::by_case(&section.observations, |_| true),
        };
        for gap in &section.gaps {
            writeln!(self.text, "\n**Missing:** {gap}.")?;
        }
        Ok(())
    }

    pub(crate) fn without_plots(&self) -> String {
        let paragraphs = self.text.split_inclusive("\n\n");
        paragraphs
            .filter(|paragraph| !paragraph.starts_with("!["))
            .collect()
    }

    pub(crate) fn write(&self, page: &Path, preface: &str) -> Result<()> {
        let plots = page.with_file_name(PLOTS);
        let write_files = || {
            fs::create_dir_all(&plots)?;
            for (name, svg) in &self.plots {
                fs::write(plots.join(name), svg)?;
            }
            fs::write(page, [preface, &self.text].concat())
        };
        write_files().with_context(|| format!("cannot write {page:?} and its plots"))
    }

    pub(crate) fn replace_figures(&self, page: &Path) -> Result<()> {
        let old = fs::read_to_string(page).with_context(|| format!("cannot read {page:?}"))?;
        let start = old.find(&format!("\n{}", HEADING.trim_end()));
        self.write(
            page,
            &old[..=start.with_context(|| format!("{page:?} has no line {HEADING:?}"))?],
        )
    }

    pub(crate) fn replace_summary(&self, readme: &Path) -> Result<()> {
        ensure!(
            !self.summary.is_empty(),
            "these results have nothing for {readme:?}; measure the default scenarios"
        );
        let old = fs::read_to_string(readme).with_context(|| format!("cannot read {readme:?}"))?;
        let table = first_table_under(README_HEADING, &old).with_context(|| {
            format!("{readme:?} has no table under {:?}", README_HEADING.trim())
        })?;
        fs::write(readme, old.replacen(table, self.summary.trim(), 1))
            .with_context(|| format!("cannot write {readme:?}"))
    }
}

fn first_table_under<'a>(heading: &str, page: &'a str) -> Option<&'a str> {
    let (_, rest) = page.split_once(heading)?;
    let paragraphs = rest.split("\n\n").map(str::trim);
    paragraphs
        .take_while(|paragraph| !paragraph.starts_with('#'))
        .find(|paragraph| paragraph.starts_with('|'))
}

fn conditions(results: &Results) -> String {
    let machine = &results.machine;
    let mut text = format!(
        "The server ran on Linux {} with {} cores ({}), over {}.",
        machine.kernel, machine.cores, machine.cpu, machine.driver
    );
    if machine.driver == "veth" {
        text += " veth has no zero-copy mode.";
    }
    if !results.flags.is_empty() {
        text += &format!(" quicpath had the flags `{}`.", results.flags);
    }
    if results.is_smoke {
        text +=
            " **This was a smoke run: the loads are not as named, and the figures mean nothing.**";
    }
    text += "\n\nA ratio is the median of the pairs, with their quartiles; those without quartiles are over all runs together. For times, less is better. The baseline's own \
             medians are there for scale. † marks a client-limited result.\n";

    let mut modes = Vec::new();
    for section in &results.sections {
        modes.extend(
            section
                .comparisons
                .iter()
                .map(|it| (it.contender, &it.ready)),
        );
        modes.extend(
            section
                .observations
                .iter()
                .map(|it| (it.contender, &it.ready)),
        );
    }
    modes.sort();
    let rows = distinct(modes.into_iter().map(|(contender, ready)| {
        let is_mode = |field: &&str| {
            !["ready", "workers=", "listen="]
                .iter()
                .any(|start| field.starts_with(start))
        };
        vec![
            contender.to_string(),
            format!(
                "`{}`",
                Vec::from_iter(ready.split(' ').filter(is_mode)).join(" ")
            ),
        ]
    }));
    text + &tables::table(["Contender", "The server's mode"].map(String::from), rows)
}

fn pair_count(section: &Section) -> String {
    let counts = || {
        section
            .comparisons
            .iter()
            .map(|comparison| comparison.pairs.len())
    };
    match counts().min().zip(counts().max()) {
        None => String::new(),
        Some((least, most)) if least == most => format!(" Pairs: {most}."),
        Some((least, most)) => format!(" Pairs: {least} to {most}."),
    }
}
