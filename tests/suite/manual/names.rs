//! What the pages name must exist: links, counters and source files. So must the pages that the
//! code names. Links to other sites are not followed.

use std::path::{Path, PathBuf};

use super::{Page, checkout, expect_none, files_in, read};
use crate::support::*;

/// How the names of counters start.
const COUNTERS: [&str; 10] = [
    "drop_",
    "handshakes_",
    "off_ring_",
    "pass_",
    "redirect_",
    "refused_for_",
    "rx_",
    "slowed_for_",
    "strays_",
    "tx_",
];

fn is_source(path: &Path) -> bool {
    (path.extension()).is_some_and(|ending| ending == "rs" || ending == "c" || ending == "h")
}

fn sources() -> Vec<PathBuf> {
    let folders = ["bench", "ebpf", "tests", "userspace", "xtask"];
    let files = folders.into_iter().flat_map(files_in);
    files.filter(|path| is_source(path)).collect()
}

/// The file and the anchor that a link leads to, unless it leads to another site.
fn target<'a>(page: &Page, link: &'a str) -> Option<(PathBuf, Option<&'a str>)> {
    if link.contains("://") {
        return None;
    }
    let (file, anchor) = (link.split_once('#')).map_or((link, None), |(a, b)| (a, Some(b)));
    let mut path = page.path.clone();
    if !file.is_empty() {
        path.pop();
    }
    for part in Path::new(file) {
        // Popping past the checkout leaves a `..`, which no page's path has.
        if part != ".." || !path.pop() {
            path.push(part);
        }
    }
    Some((path, anchor))
}

fn broken_links(pages: &[Page]) -> Vec<String> {
    let mut faults = Vec::new();
    for page in pages {
        for link in &page.links {
            let Some((path, anchor)) = target(page, &link.text) else {
                continue;
            };
            let leads_somewhere = match (pages.iter().find(|it| it.path == path), anchor) {
                (Some(page), Some(anchor)) => page.anchors.iter().any(|it| it == anchor),
                (None, Some(_)) => false,
                (_, None) => !path.starts_with("..") && checkout().join(path).exists(),
            };
            if !leads_somewhere {
                faults.push(link.fault("is missing"));
            }
        }
    }
    faults
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    expect_none(broken_links(&Page::all()));
}

#[test]
fn a_missing_file_or_heading_is_found() {
    let markdown = "# Here\n[a](#here) [b](../README.md) [c](a.md#here) [d](https://example.org)\n\
                    [e](#there) ![f](none.svg)";
    assert_eq!(
        broken_links(&[Page::parse(Path::new("docs/a.md"), markdown)]),
        [
            "docs/a.md:3: #there is missing",
            "docs/a.md:3: none.svg is missing"
        ]
    );
}

#[test]
fn the_readme_lists_every_page() {
    let pages = Page::all();
    let (readme, docs) = pages.split_first().unwrap();
    let listed: Vec<_> = (readme.links.iter())
        .filter_map(|link| Some(target(readme, &link.text)?.0))
        .collect();
    let unlisted = docs.iter().filter(|page| !listed.contains(&page.path));
    expect_none(unlisted.map(|page| format!("the README lacks {:?}", page.path)));
}

#[test]
fn named_counters_exist() {
    let stats = Served::new(lab(), XDP).stats().to_string();
    let mut named = Page::all_spans();
    named.retain(|span| {
        COUNTERS.iter().any(|start| span.text.starts_with(start))
            && span
                .text
                .chars()
                .all(|it| it.is_ascii_lowercase() || it == '_')
            && !span.text.ends_with('_')
    });
    assert!(!named.is_empty());
    named.retain(|span| !stats.contains(&format!("{:?}:", span.text)));
    expect_none(named.iter().map(|span| span.fault("is no counter")));
}

#[test]
fn named_source_files_and_folders_exist() {
    let (mut named, sources) = (Page::all_spans(), sources());
    named.retain(|span| span.text.ends_with('/') || is_source(span.text.as_ref()));
    assert!(!named.is_empty());
    let paths = Vec::from_iter(sources.iter().flat_map(|source| source.ancestors()));
    named.retain(|span| !paths.iter().any(|path| path.ends_with(&span.text)));
    expect_none(named.iter().map(|span| span.fault("is missing")));
}

#[test]
fn the_pages_that_comments_and_messages_name_exist() {
    let mut named = Vec::new();
    for source in sources() {
        let text = read(&source);
        let words = text.split(|it: char| !it.is_alphanumeric() && !"/.-_".contains(it));
        for word in words.map(|word| word.trim_end_matches('.')) {
            if word.starts_with("docs/") && word.ends_with(".md") {
                named.push((source.clone(), word.to_owned()));
            }
        }
    }
    named.retain(|(source, _)| !source.starts_with("tests/suite/manual"));
    assert!(!named.is_empty());
    named.retain(|(_, page)| !checkout().join(page).exists());
    let fault = |(source, page)| format!("{source:?}: {page} is missing");
    expect_none(named.into_iter().map(fault));
}
