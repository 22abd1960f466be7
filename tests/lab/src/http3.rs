//! HTTP/3 requests as bytes, for clients that misbehave in ways that no library would.

/// The start of a HEADERS frame that declares 30,000 bytes.
pub const UNFINISHED_HEADERS: [u8; 5] = [0x01, 0x80, 0x00, 0x75, 0x30];

/// The HEADERS frame of a GET. The path has at most 50 bytes, so that each length fits in one.
pub fn get_request(path: &str) -> Vec<u8> {
    assert!(path.len() <= 50, "{path} is too long");
    // From QPACK's static table: GET, https, and the names :authority and :path.
    let start = [0, 0, 0xd1, 0xd7, 0x50, 1, b'a', 0x51, path.len() as u8];
    let len = (start.len() + path.len()) as u8;
    [&[0x01, len][..], &start, path.as_bytes()].concat()
}
