//! The values of flags that no library parses.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    num::{NonZeroU32, NonZeroU64},
    ops::RangeInclusive,
};

use bytesize::ByteSize;
use ipnet::IpNet;

/// An address stands for itself alone.
pub(crate) fn parse_prefix(text: &str) -> Result<IpNet, &'static str> {
    let prefix = text
        .parse()
        .or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    prefix
        .map(|prefix| prefix.trunc())
        .map_err(|_| "give an address or a prefix, such as 192.0.2.0/24 or 2001:db8::/32")
}

/// A port alone, also as `:443` or `*:443`, is on every address.
pub(crate) fn parse_listen_address(text: &str) -> Result<SocketAddr, &'static str> {
    let port = (text.strip_prefix("*:").or(text.strip_prefix(':'))).unwrap_or(text);
    let everywhere = |_| (port.parse()).map(|port: u16| (Ipv6Addr::UNSPECIFIED, port).into());
    text.parse().or_else(everywhere).map_err(
        |_| "give a port, or an IP address with one, such as 443, 192.0.2.1:443 or [2001:db8::1]:443",
    )
}

/// A port alone is on loopback.
pub(crate) fn parse_local_address(text: &str) -> Result<SocketAddr, &'static str> {
    let on_loopback = |_| {
        text.parse()
            .map(|port: u16| (Ipv4Addr::LOCALHOST, port).into())
    };
    text.parse()
        .or_else(on_loopback)
        .map_err(|_| "give a port, or an address with one, such as 0.0.0.0:9464")
}

pub(crate) fn parse_cpu_range(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err("give numbers and rising ranges, such as 0,4-7"),
    }
}

/// A bare `512` is more likely a missing unit than a wish to serve nobody.
pub(crate) fn parse_memory(text: &str) -> Result<ByteSize, &'static str> {
    (text.trim().parse().ok())
        .filter(|&size| size >= ByteSize::mb(4))
        .ok_or("give a size from 4MB up, such as 512MiB or 2GB")
}

#[derive(Clone, Copy)]
pub(crate) struct JunkRate(pub(crate) Option<NonZeroU32>);

pub(crate) fn parse_junk_rate(text: &str) -> Result<JunkRate, &'static str> {
    match &*text.to_lowercase() {
        "off" => Ok(JunkRate(None)),
        _ => text
            .parse()
            .map(|rate| JunkRate(Some(rate)))
            .map_err(|_| "give packets a second from 1 up, or off"),
    }
}

pub(crate) fn parse_server_id(text: &str) -> Result<Box<[u8]>, &'static str> {
    hex::decode(text.to_lowercase().trim_start_matches("0x"))
        .map(Into::into)
        .map_err(|_| "give 2, 4 or 6 hexadecimal digits, such as c4605e")
}

pub(crate) fn parse_lb_key(text: &str) -> Result<[u8; 16], &'static str> {
    hex::FromHex::from_hex(text.to_lowercase().trim_start_matches("0x"))
        .map_err(|_| "give 32 hexadecimal digits")
}

/// Takes tc's `50mbit` too, but nothing with a `B` that could mean bytes.
pub(crate) fn parse_rate(text: &str) -> Result<NonZeroU64, &'static str> {
    let lower = text.to_lowercase();
    let lower = lower.trim_end_matches("/s").trim_end_matches("bit");
    let (number, factor) = [("k", 1e3), ("m", 1e6), ("g", 1e9)]
        .iter()
        .find_map(|(prefix, factor)| Some((lower.strip_suffix(prefix)?, *factor)))
        .unwrap_or((lower, 1.0));
    let bits = number.trim().parse().map(|number: f64| number * factor);
    (bits.ok().filter(|bits| (1e4..=1e13).contains(bits)))
        .and_then(|bits| NonZeroU64::new(bits.round() as u64))
        .ok_or("give bits per second from 10k up, such as 800k, 50M or 1.5G")
}

#[cfg(test)]
mod tests {
    use super::parse_rate;

    #[test]
    fn rates_are_bits_and_never_guessed() {
        for (text, bits) in [
            ("64000", 64_000),
            ("800k", 800_000),
            ("50mbit", 50_000_000),
            ("1.5 Gbit/s", 1_500_000_000),
        ] {
            assert_eq!(parse_rate(text).unwrap().get(), bits);
        }
        for text in ["", "0", "50", "-5M", "5MB", "5mbps", "1,5G", "inf", "NaN"] {
            assert!(parse_rate(text).is_err(), "{text}");
        }
    }
}
