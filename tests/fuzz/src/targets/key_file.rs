//! A key file yields the secret that is written in it, and any other text yields none.

#[path = "../../../../userspace/quicpath/src/takeover/key_file.rs"]
mod subject;

use keys::Secret;
use subject::parse;

mod keys {
    #[derive(Debug, Clone, Copy, PartialEq)]
    pub(crate) struct Secret(pub(super) [u8; 32]);
}

pub(super) fn check(bytes: &[u8]) {
    match parse(bytes) {
        Ok(Secret(secret)) => {
            let text = str::from_utf8(bytes).expect("a file that is not UTF-8 is taken");
            let squeezed = text.replace(char::is_whitespace, "").to_ascii_lowercase();
            let expected = format!("quicpath-keys1{}", hex::encode(secret));
            assert_eq!(squeezed.trim_start_matches('\u{feff}'), expected);
        }
        Err((cause, remedy)) => assert!(!cause.is_empty() && !remedy.is_empty()),
    }
    if let Some((&secret, rest)) = bytes.split_first_chunk() {
        let file = format!("quicpath-keys 1\n{}\n", hex::encode(secret));
        assert_eq!(parse(file.as_bytes()), Ok(Secret(secret)));
        let is_blank = String::from_utf8_lossy(rest).trim().is_empty();
        assert_eq!(parse(&[file.as_bytes(), rest].concat()).is_ok(), is_blank);
    }
}
