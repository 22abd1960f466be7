//! The Range header (RFC 9110 §14).

use std::ops::Range;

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
    let (unit, range) = str::from_utf8(header).ok()?.split_once('=')?;
    if !unit.trim().eq_ignore_ascii_case("bytes") {
        return None;
    }
    match range.trim().split_once('-')? {
        // The end of an empty file is all of it, and no Content-Range can say so.
        ("", suffix) => Some(len.saturating_sub(number(suffix)?)..len).filter(|_| len > 0),
        (first, "") => Some(number(first)?..len),
        (first, last) => {
            let (first, last) = (number(first)?, number(last)?);
            (first <= last).then(|| first..len.min(last.saturating_add(1)))
        }
    }
}

/// One that is too large is past the end of any file.
fn number(digits: &str) -> Option<u64> {
    let is_number = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
    is_number.then(|| digits.parse().unwrap_or(u64::MAX))
}

#[cfg(test)]
mod tests {
    use super::{Selection::*, *};

    #[test]
    fn ranges_are_cut_to_the_file_and_odd_ones_ignored() {
        for (header, len, expected) in [
            ("bytes=0-0", 10, Part(0..1)),
            ("Bytes= 3-", 10, Part(3..10)),
            ("bytes=-4", 10, Part(6..10)),
            ("bytes=-40", 10, Part(0..10)),
            ("bytes=9-99999999999999999999999", 10, Part(9..10)),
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
