//! Finds the public items of a release that its stored program does not use.
//!
//! The items come from the anchors of rustdoc's pages, since its JSON needs a nightly toolchain.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};

/// No program can ask for these in a bound, or has a reason to.
const NO_BOUNDS: [&str; 4] = ["Drop", "Freeze", "StructuralPartialEq", "UnsafeUnpin"];

/// One statement of the program must have `subject`, and after it the word `member`.
struct Item {
    subject: String,
    member: String,
}

impl Item {
    fn new(subject: String, member: &str) -> Self {
        let member = member.into();
        Self { subject, member }
    }

    fn is_in(&self, statement: &str) -> bool {
        let Some((_, rest)) = statement.split_once(&self.subject) else {
            return false;
        };
        let mut words = rest.split(|c: char| !c.is_alphanumeric() && c != '_');
        if self.subject.ends_with("::") {
            words.next() == Some(&self.member)
        } else {
            words.any(|word| word == self.member)
        }
    }
}

pub(super) fn unused_items(pages: &Path, program: &str) -> Result<Vec<String>> {
    let read = |name: &str| {
        fs::read_to_string(pages.join(name)).with_context(|| format!("rustdoc wrote no {name}"))
    };
    let (index, mut items) = (read("all.html")?, Vec::new());
    let (_, list) = (index.split_once("class=\"all-items\"")).context("rustdoc lists no item")?;
    for page in between(list, "<a href=\"", '"') {
        let name = page.split('.').nth(1).context("a page has no name")?;
        items.push(Item::new("use quicpath::{".into(), name));
        let html = read(page)?;
        // The page of a type that is another crate's has no source here.
        if !page.starts_with("type.") && html.contains("href=\"../src/quicpath/") {
            items.extend(members(name, &html));
        }
    }
    for subject in ["implements!(Builder:", "Builder::", "fields!(Stats {"] {
        ensure!(
            items.iter().any(|item| item.subject == subject),
            "rustdoc's pages have changed: none gives `{subject}`"
        );
    }
    // Each alone, because a line may have several paths of one type.
    let statements = program.split(";\n").flat_map(|text| text.split("&&"));
    let statements = Vec::from_iter(statements);
    items.retain(|item| !statements.iter().any(|statement| item.is_in(statement)));
    let describe = |item: Item| format!("{} {}", item.subject, item.member);
    Ok(items.into_iter().map(describe).collect())
}

/// The methods, constants, variants, fields and traits on a type's page.
fn members(name: &str, html: &str) -> Vec<Item> {
    let before = |id: &str| html.find(&format!("id=\"{id}\"")).unwrap_or(html.len());
    let (traits_at, blankets_at) = (
        before("trait-implementations").min(before("synthetic-implementations")),
        before("blanket-implementations"),
    );
    let mut items = Vec::new();
    for anchor in between(&html[..traits_at], " id=\"", '"') {
        match Vec::from_iter(anchor.split('.'))[..] {
            ["method" | "associatedconstant" | "variant", member] => {
                items.push(Item::new(format!("{name}::"), member));
            }
            ["structfield", field] => items.push(Item::new(format!("fields!({name} {{"), field)),
            ["variant", variant, "field", field] => {
                items.push(Item::new(format!("fields!({name}::{variant} {{"), field));
            }
            _ => {}
        }
    }
    for section in html[traits_at..blankets_at].split(" id=\"impl-").skip(1) {
        let bound = section.split(['-', '%']).next().unwrap_or_default();
        let heading = section.split("</h3>").next().unwrap_or_default();
        if !heading.contains("impl !") && !NO_BOUNDS.contains(&bound) {
            items.push(Item::new(format!("implements!({name}:"), bound));
        }
    }
    items
}

fn between<'a>(text: &'a str, start: &'a str, end: char) -> impl Iterator<Item = &'a str> {
    (text.split(start).skip(1)).filter_map(move |rest| rest.split(end).next())
}
