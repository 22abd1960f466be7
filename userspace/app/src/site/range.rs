//! The Range header (RFC 9110 §14).

use std::ops::Range;

use http_range_header::{
    SyntacticallyCorrectRange::{FromLast, FromStart, Indexed},
    parse_range_header,
};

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
