//! Certificates and keys come out as they went in, however an editor saved the file.

#[path = "../../../../userspace/app/src/pem.rs"]
mod subject;

use base64::prelude::{BASE64_STANDARD, Engine};
use subject::{chain, key};

pub(super) fn check(input: &[u8]) {
    let is_der = !input.contains(&b'-');
    if let Ok(chain) = chain(input) {
        assert!(!chain.is_empty());
        let joined: Vec<u8> = chain.iter().flat_map(|der| der.iter().copied()).collect();
        if is_der {
            let rest = input.strip_prefix(&joined[..]).expect("DER was changed");
            assert!(rest.trim_ascii().is_empty());
        }
    }
    if let Ok(key) = key(input) {
        assert!(!is_der || key.secret_der() == input);
    }
    if let [style, _, _, ..] = *input {
        let (certificate, secret) = input[1..].split_at(input.len() / 2);
        let [first, second] = [certificate, secret].map(as_sequence);
        let sections = [
            section("CERTIFICATE", &first),
            section("PRIVATE KEY", secret),
            section("CERTIFICATE", &second),
        ];
        let file = as_saved(&sections.concat(), style);
        assert_eq!(chain(&file), Ok(vec![first.into(), second.into()]));
        assert_eq!(key(&file).unwrap().secret_der(), secret);
    }
}

fn as_sequence(contents: &[u8]) -> Vec<u8> {
    let len = u16::try_from(contents.len()).unwrap_or(u16::MAX);
    [&[0x30, 0x82], &len.to_be_bytes(), &contents[..len.into()]].concat()
}

fn section(label: &str, der: &[u8]) -> String {
    let lines: String = (der
        .chunks(48)
        .map(|line| BASE64_STANDARD.encode(line) + "\n"))
    .collect();
    format!("-----BEGIN {label}-----\n{lines}-----END {label}-----\n")
}

/// The bits of `style` choose line endings, indentation, a byte order mark and the encoding.
fn as_saved(pem: &str, style: u8) -> Vec<u8> {
    let ending = ["\n", "\r\n", "\r", " \n\n\t"][usize::from(style & 3)];
    let mark = if style & 4 == 0 { "" } else { "\u{feff}" };
    let text = format!("{mark}{}", pem.replace('\n', ending));
    match style >> 3 & 3 {
        0 => text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        1 => text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        _ => text.into_bytes(),
    }
}
