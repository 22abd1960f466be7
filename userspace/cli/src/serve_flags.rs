//! The flags of `quicpath serve`.

use std::{net::SocketAddr, num::NonZeroU64, path::PathBuf, time::Duration};

use quicpath::Builder;

use crate::backend_flags::BackendFlags;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// An address to listen on; may be repeated [default: IPv6 and IPv4, port 4433]
    #[arg(long, value_name = "ADDR")]
    listen: Vec<SocketAddr>,

    /// The folder to serve [default: a built-in page]
    #[arg(long, value_name = "DIR")]
    pub(crate) root: Option<PathBuf>,

    /// The certificate chain, as PEM [default: a self-signed one, held in memory]
    #[arg(long, value_name = "FILE", requires = "key")]
    pub(crate) cert: Option<PathBuf>,

    /// The certificate's private key, as PEM
    #[arg(long, value_name = "FILE", requires = "cert")]
    pub(crate) key: Option<PathBuf>,

    /// The number of workers [default: one for each CPU in the affinity mask]
    #[arg(long, value_name = "N")]
    workers: Option<usize>,

    #[command(flatten)]
    backend: BackendFlags,

    /// The most datagrams that leave back to back for one peer [default: 90]
    #[arg(long, value_name = "N")]
    max_burst: Option<usize>,

    /// How long a busy worker lets packets pile up; 0 turns that off [default: 100us]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    coalesce: Option<Duration>,

    /// A ceiling on each peer's rate in bits per second, such as 800k, 50M or 1.5G
    #[arg(long, value_name = "RATE", value_parser = parse_rate)]
    max_peer_rate: Option<NonZeroU64>,

    /// Also serve the QUIC perf protocol, which gives anyone unlimited downloads
    #[arg(long)]
    pub(crate) perf: bool,

    /// As a machine's process 1: stop at the power button, and power off at the end
    #[arg(long)]
    pub(crate) appliance: bool,
}

impl Args {
    pub(crate) fn builder(&self) -> Builder {
        let mut builder = self.backend.builder();
        builder = self.max_burst.into_iter().fold(builder, Builder::max_burst);
        builder = self
            .max_peer_rate
            .into_iter()
            .fold(builder, Builder::max_peer_rate);
        builder = self.coalesce.into_iter().fold(builder, Builder::coalesce);
        builder = self.listen.iter().copied().fold(builder, Builder::listen);
        self.workers.into_iter().fold(builder, Builder::workers)
    }
}

/// Takes tc's `50mbit` too, but nothing with a `B` that could mean bytes.
fn parse_rate(text: &str) -> Result<NonZeroU64, &'static str> {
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
