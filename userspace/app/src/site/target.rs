//! From the path of a URL to a path below the root.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt, path::PathBuf};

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

#[cfg(test)]
mod tests {
    use super::*;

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
}
