//! Reads a Markdown page into the parts that the tests look at.

use std::path::{Path, PathBuf};

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

use super::{files_in, read};

#[derive(Default)]
pub(super) struct Page {
    /// From the checkout.
    pub(super) path: PathBuf,
    pub(super) anchors: Vec<String>,
    /// The targets of links and images.
    pub(super) links: Vec<Excerpt>,
    /// Code within a sentence or a table.
    pub(super) spans: Vec<Excerpt>,
    /// What the columns with the title "Message" quote.
    pub(super) messages: Vec<Excerpt>,
    pub(super) blocks: Vec<Block>,
}

pub(super) struct Excerpt {
    /// Such as `docs/server.md:12`.
    pub(super) place: String,
    pub(super) text: String,
}

pub(super) struct Block {
    pub(super) place: String,
    pub(super) language: String,
    /// The fence's words after the language, which a reader does not see.
    pub(super) marks: Vec<String>,
    pub(super) text: String,
}

impl Page {
    /// The README comes first.
    pub(super) fn all() -> Vec<Self> {
        let docs = files_in("docs").into_iter();
        let docs = docs.filter(|path| path.extension().is_some_and(|ending| ending == "md"));
        (["README.md".into()].into_iter().chain(docs))
            .map(|path: PathBuf| Self::parse(&path, &read(&path)))
            .collect()
    }

    pub(super) fn parse(path: &Path, markdown: &str) -> Self {
        let mut page = Self {
            path: path.into(),
            ..Self::default()
        };
        // The text of the heading, block or cell that began last.
        let mut text = String::new();
        let (mut column, mut column_of_messages) = (0, None);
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
                    if column_of_messages == Some(column) {
                        page.messages.push(excerpt(&code));
                    }
                }
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(excerpt(&dest_url));
                }
                Event::Start(Tag::Heading { .. } | Tag::TableCell) => text.clear(),
                Event::End(TagEnd::Heading(_)) => page.add_anchor(&text),
                Event::Start(Tag::CodeBlock(kind)) => {
                    text.clear();
                    page.blocks.push(Block::new(place(), &kind));
                }
                Event::End(TagEnd::CodeBlock) => {
                    page.blocks.last_mut().unwrap().text.clone_from(&text);
                }
                Event::End(TagEnd::TableCell) => {
                    if text == "Message" {
                        column_of_messages = Some(column);
                    }
                    column += 1;
                }
                Event::End(TagEnd::TableHead | TagEnd::TableRow) => column = 0,
                Event::End(TagEnd::Table) => column_of_messages = None,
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

    pub(super) fn is_script(&self) -> bool {
        ["sh", "bash", "shell"].contains(&&*self.language)
    }

    /// What a reader would type: all of a script, or else the lines after a prompt.
    pub(super) fn input(&self) -> String {
        if self.is_script() {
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
