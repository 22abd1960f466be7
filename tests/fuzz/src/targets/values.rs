//! A flag's value means what it says, and reads the same once it is printed.

#[path = "../../../../userspace/cli/src/values.rs"]
mod subject;

use std::num::NonZeroU64;

use subject::*;

const RATES: std::ops::RangeInclusive<u64> = 10_000..=10_000_000_000_000;

pub(super) fn check(input: &[u8]) {
    if let [high, low, unit, ..] = *input {
        let units = [
            ("", 1),
            ("k", 1000),
            ("Mbit", 1_000_000),
            (" Gbit/s", 1_000_000_000),
        ];
        let (unit, factor) = units[usize::from(unit) % units.len()];
        let number = u64::from(u16::from_be_bytes([high, low]));
        let expected = Some(number * factor).filter(|bits| RATES.contains(bits));
        let rate = parse_rate(&format!("{number}{unit}"));
        assert_eq!(rate.ok().map(NonZeroU64::get), expected);
    }
    let Ok(text) = str::from_utf8(input) else {
        return;
    };
    if let Ok(rate) = parse_rate(text) {
        assert!(RATES.contains(&rate.get()));
        assert!(
            !text.to_lowercase().replace("bit", "").contains('b'),
            "it may mean bytes"
        );
        assert_eq!(parse_rate(&rate.to_string()), Ok(rate));
    }
    if let Ok(size) = parse_memory(text) {
        assert!(size.0 >= 4_000_000);
        assert!(!text.contains('-'), "it may be negative");
    }
    if let Ok(prefix) = parse_prefix(text) {
        assert_eq!(prefix.addr(), prefix.network());
        assert!(text.contains('/') || prefix.prefix_len() == prefix.max_prefix_len());
        assert_eq!(parse_prefix(&prefix.to_string()), Ok(prefix));
    }
    if let Ok(address) = parse_listen_address(text) {
        assert!(text.contains(['.', '[']) || address.ip().is_unspecified());
        assert_eq!(parse_listen_address(&address.to_string()), Ok(address));
    }
    if let Ok(address) = parse_local_address(text) {
        assert!(text.contains(':') || address.ip().is_loopback());
    }
    if let Ok(JunkRate(rate)) = parse_junk_rate(text) {
        assert_eq!(rate.is_none(), text.eq_ignore_ascii_case("off"));
    }
    if let Ok(id) = parse_server_id(text) {
        assert!(text.to_lowercase().ends_with(&hex::encode(&id)));
        assert_eq!(parse_lb_key(text).is_ok(), id.len() == 16);
    }
}
