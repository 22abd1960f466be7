//! A range lies within the file, and has the bytes that RFC 9110 §14.1.2 says.

use libfuzzer_sys::arbitrary::Unstructured;

use super::url::subject::{Selection, select};

pub(super) fn check(input: &[u8]) {
    if let Some((&len, header)) = input.split_first_chunk() {
        let len = u64::from_le_bytes(len);
        if let Selection::Part(range) = select(header, len) {
            assert!(range.start < range.end && range.end <= len);
            let plain = format!("bytes={}-{}", range.start, range.end - 1);
            assert_eq!(select(plain.as_bytes(), len), Selection::Part(range));
        }
    }
    if let Ok((first, last, len)) = Unstructured::new(input).arbitrary() {
        check_byte_by_byte(first, last, len);
    }
}

fn check_byte_by_byte(first: Option<u8>, last: Option<u8>, len: u8) {
    let text = |bound: Option<u8>| bound.map(|bound| bound.to_string()).unwrap_or_default();
    let header = format!("bytes={}-{}", text(first), text(last));
    let selection = select(header.as_bytes(), len.into());
    let wanted: Vec<u8> = match (first, last) {
        (Some(first), None) => (0..len).filter(|&at| at >= first).collect(),
        (Some(first), Some(last)) if first <= last => {
            (first..=last).filter(|&at| at < len).collect()
        }
        (None, Some(suffix)) if len > 0 => (0..len).filter(|&at| len - at <= suffix).collect(),
        _ => return assert_eq!(selection, Selection::Whole),
    };
    match selection {
        Selection::Part(range) => assert!(range.eq(wanted.into_iter().map(u64::from))),
        other => assert_eq!((other, wanted), (Selection::Unsatisfiable, Vec::new())),
    }
}
