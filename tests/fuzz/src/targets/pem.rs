//! Certificates and keys come out as they went in, however an editor saved the file.

#[path = "../../../../userspace/app/src/tls/pem.rs"]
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
    if let Some(key) = key(input) {
        assert!(!is_der || key.secret_der() == input);
    }
    if let [style, _, _, ..] = *input {
        let (first, second, secret) = (certificate(style), certificate(!style), &input[1..]);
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

/// The least that parses as X.509.
fn certificate(serial: u8) -> Vec<u8> {
    let item = |tag: u8, contents: &[u8]| [&[tag, contents.len() as u8], contents].concat();
    let sequence = |items: &[&[u8]]| item(0x30, &items.concat());
    let (ed25519, bits) = (
        sequence(&[&item(6, &[43, 101, 112])]),
        item(3, &[0, serial]),
    );
    let (nobody, time) = (sequence(&[]), item(0x17, b"260101000000Z"));
    let (dates, key) = (sequence(&[&time, &time]), sequence(&[&ed25519, &bits]));
    let signed = sequence(&[
        &item(2, &[1, serial]),
        &ed25519,
        &nobody,
        &dates,
        &nobody,
        &key,
    ]);
    sequence(&[&signed, &ed25519, &bits])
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
    let text = format!("\u{feff}{}", pem.replace('\n', ending));
    match style >> 2 & 3 {
        0 => text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        1 => text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        2 => text.replace('\u{feff}', "").into_bytes(),
        _ => text.into_bytes(),
    }
}
