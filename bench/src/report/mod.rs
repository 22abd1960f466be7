//! Turns results into Markdown with SVG plots.

mod plots;
mod tables;

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};

use crate::{
    catalog,
    results::{Results, Section},
};

const README_HEADING: &str = "\n## Speed\n";
const LEGEND: &str = "\
A ratio is the median of the pairs, with their quartiles; those without quartiles are over all runs \
together. For times, less is better. The baseline's own medians are there for scale, and `control` is \
the baseline against itself. † marks a client-limited result.";

/// Writes the page, and its plots beside it. Returns the text without those.
pub(crate) fn write(results: &Results, page: &Path) -> Result<String> {
    let save = |path: &Path, text: &str| {
        let folder = path.parent().map_or(Ok(()), fs::create_dir_all);
        (folder.and_then(|()| fs::write(path, text)))
            .with_context(|| format!("cannot write {path:?}"))
    };
    let mut paragraphs = vec![
        "# quicpath benchmark".into(),
        conditions(results),
        LEGEND.into(),
        tables::modes(results),
    ];
    let summary = tables::summary(results);
    if !summary.is_empty() {
        let heading = "## Summary\n\nWork per server CPU, against stock quinn's.";
        paragraphs.extend([heading.into(), summary]);
    }
    for section in &results.sections {
        let (scenario, link) = (catalog::scenario(&section.scenario)?, &section.link);
        let (name, about, pairs) = (&scenario.name, &scenario.about, pair_count(section));
        paragraphs.push(format!("## {name}, {link}\n\n{about}.{pairs}"));
        if let Some(svg) = plots::draw(scenario, section)? {
            let file = format!("plots/{name}-{link}.svg");
            save(&page.with_file_name(&file), &svg)?;
            paragraphs.push(format!("![{name}, {link}]({file})"));
        }
        paragraphs.extend(tables::comparisons(section, &scenario.metrics));
        paragraphs.extend(tables::observations(section));
        paragraphs.extend(
            section
                .gaps
                .iter()
                .map(|gap| format!("**Missing:** {gap}.")),
        );
    }
    paragraphs.extend(["## Where quicpath loses".into(), tables::losses(results)?]);

    paragraphs.retain(|paragraph| !paragraph.is_empty());
    save(page, &(paragraphs.join("\n\n") + "\n"))?;
    paragraphs.retain(|paragraph| !paragraph.starts_with("!["));
    Ok(paragraphs.join("\n\n") + "\n")
}

pub(crate) fn replace_summary(results: &Results, readme: &Path) -> Result<()> {
    let summary = tables::summary(results);
    ensure!(
        !summary.is_empty(),
        "these results have nothing for {readme:?}; measure the default scenarios"
    );
    let old = fs::read_to_string(readme).with_context(|| format!("cannot read {readme:?}"))?;
    let (_, rest) = old.split_once(README_HEADING).unwrap_or_default();
    let table = (rest.split("\n\n").map(str::trim))
        .take_while(|paragraph| !paragraph.starts_with('#'))
        .find(|paragraph| paragraph.starts_with('|'))
        .with_context(|| format!("{readme:?} has no table under {:?}", README_HEADING.trim()))?;
    fs::write(readme, old.replacen(table, &summary, 1))
        .with_context(|| format!("cannot write {readme:?}"))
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
    text
}

fn pair_count(section: &Section) -> String {
    let counts = (section.comparisons.iter()).map(|it| it.pairs.contender().len());
    match counts.clone().min().zip(counts.max()) {
        None => String::new(),
        Some((least, most)) if least == most => format!(" Pairs: {most}."),
        Some((least, most)) => format!(" Pairs: {least} to {most}."),
    }
}
