//! Keeps the README and the pages in `docs/` true. `docs/development.md` tells authors what is checked.

mod commands;
mod examples;
mod names;

use std::{
    fmt::Display,
    fs,
    path::{Path, PathBuf},
};

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

/// The parts of a Markdown page that the tests look at.
#[derive(Default)]
struct Page {
    /// From the checkout.
    path: PathBuf,
    anchors: Vec<String>,
    /// The targets of links and images.
    links: Vec<Excerpt>,
    /// Code within a sentence or a table.
    spans: Vec<Excerpt>,
    blocks: Vec<Block>,
}

struct Excerpt {
    /// Such as `docs/deploy.md:12`.
    place: String,
    text: String,
}

struct Block {
    place: String,
    language: String,
    /// The fence's words after the language, which a reader does not see.
    marks: Vec<String>,
    text: String,
}

impl Page {
    /// The README comes first.
    fn all() -> Vec<Self> {
        let docs = files_in("docs").into_iter();
        let docs = docs.filter(|path| path.extension().is_some_and(|ending| ending == "md"));
        (["README.md".into()].into_iter().chain(docs))
            .map(|path: PathBuf| Self::parse(&path, &read(&path)))
            .collect()
    }

    fn all_spans() -> Vec<Excerpt> {
        Vec::from_iter(Self::all().into_iter().flat_map(|page| page.spans))
    }

    fn parse(path: &Path, markdown: &str) -> Self {
        let mut page = Self {
            path: path.into(),
            ..Self::default()
        };
        // The text of the heading or block that began last.
        let mut text = String::new();
        for (event, range) in Parser::new_ext(markdown, Options::ENABLE_TABLES).into_offset_iter() {
            let place = || {
                let line = markdown[..range.start].matches('\n').count() + 1;
                format!("{}:{line}", path.display())
            };
            let excerpt = |text: &str| Excerpt {
                place: place(),
                text: text.into(),
            };
            match event {
                Event::Text(more) => text += &more,
                Event::Code(code) => {
                    text += &code;
                    page.spans.push(excerpt(&code));
                }
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(excerpt(&dest_url));
                }
                Event::Start(Tag::Heading { .. }) => text.clear(),
                Event::End(TagEnd::Heading(_)) => page.add_anchor(&text),
                Event::Start(Tag::CodeBlock(kind)) => {
                    text.clear();
                    page.blocks.push(Block::new(place(), &kind));
                }
                Event::End(TagEnd::CodeBlock) => {
                    page.blocks.last_mut().unwrap().text.clone_from(&text);
                }
                _ => {}
            }
        }
        page
    }

    /// By GitHub's rule.
    fn add_anchor(&mut self, heading: &str) {
        let slug: String = (heading.to_lowercase().replace(' ', "-").chars())
            .filter(|&letter| letter.is_alphanumeric() || letter == '-' || letter == '_')
            .collect();
        let numbered = (1..).map(|number| format!("{slug}-{number}"));
        let free = ([slug.clone()].into_iter().chain(numbered))
            .find(|anchor| !self.anchors.contains(anchor));
        self.anchors.push(free.unwrap());
    }
}

impl Excerpt {
    fn fault(&self, why: impl Display) -> String {
        format!("{}: {} {why}", self.place, self.text)
    }
}

impl Block {
    fn new(place: String, kind: &CodeBlockKind<'_>) -> Self {
        let fence = match kind {
            CodeBlockKind::Fenced(fence) => fence,
            CodeBlockKind::Indented => "",
        };
        let mut words = fence.split_whitespace().map(String::from);
        Self {
            place,
            language: words.next().unwrap_or_default(),
            marks: words.collect(),
            text: String::new(),
        }
    }

    /// What a reader would type: all of a script, or else the lines after a prompt.
    fn input(&self) -> String {
        if ["sh", "bash", "shell"].contains(&&*self.language) {
            return self.text.clone();
        }
        let text = self.text.replace("\\\n", " ");
        let typed = text.lines().filter_map(|line| {
            let (host, command) = line.split_once("$ ")?;
            host.chars().all(char::is_alphabetic).then_some(command)
        });
        typed.flat_map(|command| [command, "\n"]).collect()
    }
}

fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// Every file below a folder of the checkout, as a path from the checkout.
fn files_in(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(checkout().join(&folder)).unwrap() {
        let entry = entry.unwrap();
        let path = folder.as_ref().join(entry.file_name());
        if !entry.file_type().unwrap().is_dir() {
            files.push(path);
        } else if entry.file_name() != "target" {
            files.extend(files_in(path));
        }
    }
    files.sort();
    files
}

fn read(path: &Path) -> String {
    fs::read_to_string(checkout().join(path)).unwrap()
}

/// Reports all at once, so that an author can mend them in one go.
#[track_caller]
fn expect_none(faults: impl IntoIterator<Item = String>) {
    let faults = Vec::from_iter(faults);
    assert!(faults.is_empty(), "\n{}\n", faults.join("\n"));
}

#[test]
fn anchors_are_those_of_github() {
    let markdown =
        "# The `ready` line\n## Zero-copy, on io_uring?\n## Twice\n## Twice\n```sh\n# No\n```";
    assert_eq!(
        Page::parse(Path::new("a.md"), markdown).anchors,
        [
            "the-ready-line",
            "zero-copy-on-io_uring",
            "twice",
            "twice-1"
        ]
    );
}
