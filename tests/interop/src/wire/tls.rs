//! The few fields of the TLS handshake that the checks need (RFC 8446, section 4).

use super::reader::Reader;

const PRE_SHARED_KEY: u64 = 41;
const EARLY_DATA: u64 = 42;

pub(crate) struct ServerHello {
    pub(crate) suite: u16,
    pub(crate) resumes: bool,
    /// A HelloRetryRequest came first.
    pub(crate) was_retried: bool,
}

/// Like the others here, it takes a stream of handshake messages.
pub(super) fn client_random(stream: &[u8]) -> Option<&[u8]> {
    stream.get(6..38)
}

pub(super) fn server_hello(stream: &[u8]) -> Option<ServerHello> {
    // Under the Initial keys, a server's second message can only follow a HelloRetryRequest.
    let first = first_message(stream)?;
    let second = first_message(&stream[4 + first.0.len()..]);
    let was_retried = second.is_some();
    let mut body = second.unwrap_or(first);
    let (_version_and_random, _session) = (body.bytes(34)?, body.vector(1)?);
    let (suite, _compression) = (body.number(2)? as u16, body.number(1)?);
    let resumes = has_extension(body, PRE_SHARED_KEY)?;
    Some(ServerHello {
        suite,
        resumes,
        was_retried,
    })
}

/// Reads EncryptedExtensions.
pub(super) fn accepts_early_data(stream: &[u8]) -> Option<bool> {
    has_extension(first_message(stream)?, EARLY_DATA)
}

fn first_message(stream: &[u8]) -> Option<Reader<'_>> {
    Reader(stream.get(1..)?).vector(3).map(Reader)
}

fn has_extension(mut body: Reader<'_>, wanted: u64) -> Option<bool> {
    let mut extensions = Reader(body.vector(2)?);
    while let Some(code) = extensions.number(2) {
        if code == wanted {
            return Some(true);
        }
        extensions.vector(2)?;
    }
    Some(false)
}
