//! The counters, messages and source files that the pages name must exist.

use std::path::Path;

use super::{expect_none, page::Page, read, sources};
use crate::support::*;

/// How the names of the datapath's counters start.
const COUNTERS: [&str; 7] = [
    "drop_",
    "off_ring_",
    "pass_",
    "redirect_",
    "rx_",
    "strays_",
    "tx_",
];

#[test]
fn named_counters_exist() {
    let stats = Served::new(lab(), XDP).stats().to_string();
    let is_counter = |text: &str| {
        COUNTERS.iter().any(|start| text.starts_with(start))
            && text.chars().all(|it| it.is_ascii_lowercase() || it == '_')
            && !text.ends_with('_')
    };
    let spans = Page::all().into_iter().flat_map(|page| page.spans);
    let named: Vec<_> = spans.filter(|span| is_counter(&span.text)).collect();
    assert!(!named.is_empty());
    let unknown = (named.iter()).filter(|span| !stats.contains(&format!("{:?}:", span.text)));
    expect_none(&Vec::from_iter(unknown.map(|span| {
        format!("{}: there is no counter {}", span.place, span.text)
    })));
}

/// A page writes `…` for what varies.
#[test]
fn quoted_messages_are_in_the_code() {
    let product = sources().into_iter();
    let code: Vec<String> = (product.filter(|path| path.starts_with("userspace")))
        .map(|path| read(&path).split("\\\n").map(str::trim_start).collect())
        .collect();
    let is_in_code = |message: &str| {
        (code.iter()).any(|file| message.split('…').all(|part| file.contains(part.trim())))
    };
    let messages = Vec::from_iter(Page::all().into_iter().flat_map(|page| page.messages));
    assert!(!messages.is_empty());
    let unknown = messages.iter().filter(|it| !is_in_code(&it.text));
    expect_none(&Vec::from_iter(
        unknown.map(|it| format!("{}: nothing says {:?}", it.place, it.text)),
    ));
}

#[test]
fn the_architecture_names_files_that_exist() {
    let (path, sources) = (Path::new("docs/architecture.md"), sources());
    let mut named = Page::parse(path, &read(path)).spans;
    named.retain(|span| span.text.ends_with(".rs") || span.text.ends_with(".h"));
    assert!(!named.is_empty());
    let unknown = (named.iter()).filter(|span| !sources.iter().any(|it| it.ends_with(&span.text)));
    expect_none(&Vec::from_iter(
        unknown.map(|span| format!("{}: {} is missing", span.place, span.text)),
    ));
}
