//! A file's `Content-Type`.

use std::path::Path;

use super::Body;

/// Where mime_guess has no type for an ending, or not the one that is registered with IANA.
const REGISTERED: &[(&[&str], &str)] = &[
    (&["cjs", "mjs"], "text/javascript"),
    (&["cmfa", "m4a", "m4b"], "audio/mp4"),
    (&["cmfv", "m4v"], "video/mp4"),
    (&["m3u8"], "application/vnd.apple.mpegurl"),
    (&["m4s"], "video/iso.segment"),
    (&["mka"], "audio/matroska"),
    (&["mkv"], "video/matroska"),
    (&["otf"], "font/otf"),
    (&["toml"], "application/toml"),
    (&["ts"], "video/mp2t"),
    (&["woff"], "font/woff"),
    (&["yaml", "yml"], "application/yaml"),
    (&["zst"], "application/zstd"),
];

/// A declaration must lie within this many bytes, in HTML and in CSS.
const DECLARATION_LEN: u64 = 1024;

/// Text is UTF-8 unless it names its own encoding, which a `charset` here would override.
pub(super) async fn of(path: &Path, body: &mut Body) -> String {
    let ending = path.extension().unwrap_or_default();
    let registered = (REGISTERED.iter())
        .find(|(endings, _)| endings.iter().any(|it| ending.eq_ignore_ascii_case(it)));
    let media_type = (registered.map(|(_, media_type)| *media_type))
        .or_else(|| mime_guess::from_path(path).first_raw())
        .unwrap_or("application/octet-stream");
    let names_its_own = match media_type {
        "text/html" | "text/css" | "text/xml" => {
            declares_encoding(&body.peek(DECLARATION_LEN).await.unwrap_or_default())
        }
        _ => false,
    };
    if media_type.starts_with("text/") && !names_its_own {
        format!("{media_type}; charset=utf-8")
    } else {
        media_type.into()
    }
}

fn declares_encoding(start: &[u8]) -> bool {
    let start = String::from_utf8_lossy(start).to_ascii_lowercase();
    let has_tag = |name: &str, attribute: &str| {
        let mut tags = start
            .split(name)
            .skip(1)
            .filter_map(|rest| rest.split_once('>'));
        tags.any(|(attributes, _)| attributes.contains(attribute))
    };
    start.starts_with("@charset") || has_tag("<meta", "charset") || has_tag("<?xml", "encoding")
}
