//! What a request asks for: a path below the root, and a range of its bytes (RFC 9110 §14).

use std::{ffi::OsStr, ops::Range, os::unix::ffi::OsStrExt, path::PathBuf};

use http_range_header::{
    SyntacticallyCorrectRange::{FromLast, FromStart, Indexed},
    parse_range_header,
};
use percent_encoding::percent_decode_str;

pub(super) const INDEX: &str = "index.html";

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Target {
    /// Relative, and without `.` or `..`.
    pub(super) path: PathBuf,
    /// Whether the URL ended in a slash, which stands for the folder's index.
    pub(super) is_index: bool,
}

impl Target {
    /// `None` for what is not served: hidden dot files, `..` and names that no file can have.
    pub(super) fn parse(url_path: &str, shows_dot_files: bool) -> Option<Self> {
        let mut path = PathBuf::new();
        for segment in url_path
            .strip_prefix('/')?
            .split('/')
            .filter(|s| !s.is_empty())
        {
            let name: Vec<u8> = percent_decode_str(segment).collect();
            let is_hidden = match &name[..] {
                b"." | b".." => true,
                b".well-known" => false,
                name => name.starts_with(b".") && !shows_dot_files,
            };
            if is_hidden || name.contains(&b'/') || name.contains(&0) {
                return None;
            }
            path.push(OsStr::from_bytes(&name));
        }
        let is_index = url_path.ends_with('/');
        path.extend(is_index.then_some(INDEX));
        Some(Self { path, is_index })
    }
}

/// The same URL with a slash. It is relative, so that `//host/folder` cannot lead to that host.
pub(super) fn folder_location(uri: &http::Uri) -> String {
    let name = uri.path().rsplit('/').next().unwrap_or_default();
    match uri.query() {
        Some(query) => format!("./{name}/?{query}"),
        None => format!("./{name}/"),
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Selection {
    /// Also for what a server may ignore: other units, mistakes, and several ranges at once.
    Whole,
    /// Within the file, and not empty.
    Part(Range<u64>),
    Unsatisfiable,
}

pub(crate) fn select(header: &[u8], len: u64) -> Selection {
    match bounds(header, len) {
        None => Selection::Whole,
        Some(range) if range.is_empty() => Selection::Unsatisfiable,
        Some(range) => Selection::Part(range),
    }
}

fn bounds(header: &[u8], len: u64) -> Option<Range<u64>> {
    let ranges = parse_range_header(str::from_utf8(header).ok()?).ok()?;
    match ranges.into_ranges()[..] {
        [Indexed(first, last)] => Some(first..len.min(last.saturating_add(1))),
        [FromStart(first)] => Some(first..len),
        // The end of an empty file is all of it, and no Content-Range can say so.
        [FromLast(count)] if len > 0 => Some(len.saturating_sub(count)..len),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::{Selection::*, *};

    #[test]
    fn urls_map_to_relative_paths() {
        for (url, path) in [
            ("/", "index.html"),
            ("/a/", "a/index.html"),
            ("//etc//passwd", "etc/passwd"),
            ("/caf%C3%A9%20menu.txt", "café menu.txt"),
            ("/100%", "100%"),
            ("/.well-known/x", ".well-known/x"),
        ] {
            assert_eq!(Target::parse(url, false).unwrap().path, PathBuf::from(path));
        }
    }

    #[test]
    fn ways_out_and_dot_files_are_refused() {
        for url in [
            "",
            "*",
            "/..",
            "/a/../b",
            "/%2e%2e/b",
            "/%2fetc",
            "/a%2f..",
            "/.git/x",
            "/a%00",
        ] {
            assert_eq!(Target::parse(url, false), None, "{url}");
            assert_eq!(
                Target::parse(url, true).is_some(),
                url == "/.git/x",
                "{url}"
            );
        }
    }

    #[test]
    fn a_redirect_stays_on_this_host() {
        let uri = "https://localhost//example.org/docs?page=2"
            .parse()
            .unwrap();
        assert_eq!(folder_location(&uri), "./docs/?page=2");
    }

    #[test]
    fn ranges_are_cut_to_the_file_and_odd_ones_ignored() {
        for (header, len, expected) in [
            ("bytes=0-0", 10, Part(0..1)),
            ("Bytes= 3-", 10, Part(3..10)),
            ("bytes=-4", 10, Part(6..10)),
            ("bytes=-40", 10, Part(0..10)),
            ("bytes=9-99999999999999999999999", 10, Part(9..10)),
            ("bytes=0-1,", 10, Part(0..2)),
            ("bytes=10-", 10, Unsatisfiable),
            ("bytes=20-30", 10, Unsatisfiable),
            ("bytes=-0", 10, Unsatisfiable),
            ("bytes=0-", 0, Unsatisfiable),
            ("bytes=-1", 0, Whole),
            ("bytes=5-4", 10, Whole),
            ("bytes=0-1,3-4", 10, Whole),
            ("bytes=+1-2", 10, Whole),
            ("bytes=-", 10, Whole),
            ("pages=1-2", 10, Whole),
        ] {
            assert_eq!(select(header.as_bytes(), len), expected, "{header}");
        }
    }
}
