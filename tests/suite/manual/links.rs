//! Links between the pages, and from the code to them. Those to other sites are not followed.

use std::path::{Path, PathBuf};

use super::{checkout, expect_none, page::Page, read, sources};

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
                faults.push(format!("{}: {} is missing", link.place, link.text));
            }
        }
    }
    faults
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    expect_none(&broken_links(&Page::all()));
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
    expect_none(&Vec::from_iter(
        unlisted.map(|page| format!("the README lacks {:?}", page.path)),
    ));
}

#[test]
fn the_pages_that_comments_and_messages_name_exist() {
    let (mut named, mut faults) = (0, Vec::new());
    for source in sources() {
        if source.starts_with("tests/suite/manual") {
            continue;
        }
        let text = read(&source);
        let words = text.split(|it: char| !it.is_alphanumeric() && !"/.-_".contains(it));
        for word in words.map(|word| word.trim_end_matches('.')) {
            if word.starts_with("docs/") && word.ends_with(".md") {
                named += 1;
                if !checkout().join(word).exists() {
                    faults.push(format!("{}: {word} is missing", source.display()));
                }
            }
        }
    }
    assert!(named > 0);
    expect_none(&faults);
}
