//! `quicpath get`.

use std::{net::SocketAddr, path::PathBuf};

use anyhow::{Result, anyhow, bail};
use futures_util::future::select_all;
use http::{Uri, header, response::Parts};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use quicpath_app::{
    Trust,
    engine::Endpoint,
    fetch::{self, Fetcher},
};
use tokio::signal::unix::{SignalKind, signal};

use crate::{
    backend_flags::{BackendFlags, Engine},
    dial::{self, DialFlags, Dialer},
    output::Output,
};

const H3_NO_ERROR: u32 = 0x100;

const NOTES: &str = "\
It speaks HTTP/3 only, and races a name's addresses 250 ms apart. A status other than 2xx is an
error. So is 206, and a body of another length than was announced. A redirect is reported, and not
followed. A failure exits with 1, and a wrong flag with 2. Without --iface it needs no privilege.
";

#[derive(clap::Args)]
#[command(after_long_help = NOTES)]
pub(crate) struct Args {
    /// Such as https://example.org:4433/file
    #[arg(value_parser = Url::parse)]
    url: Url,

    /// The file to write [default: standard output]
    ///
    /// It appears, or replaces another, only once the download is whole. A failure or a signal
    /// leaves nothing behind, but SIGKILL leaves a `.quicpath-*` on a file system without
    /// O_TMPFILE, such as NFS.
    #[arg(verbatim_doc_comment, long, short, value_name = "FILE")]
    output: Option<PathBuf>,

    /// Trust the certificates in this PEM file [default: the host's authorities]
    ///
    /// It may be the server's own self-signed certificate.
    #[arg(long, value_name = "FILE")]
    cacert: Option<PathBuf>,

    /// Accept any certificate
    #[arg(long, short = 'k', conflicts_with = "cacert")]
    insecure: bool,

    /// Connect to this address and port instead of the URL's, and still check the URL's name
    #[arg(long, value_name = "ADDR")]
    connect_to: Option<SocketAddr>,

    #[command(flatten)]
    dial: DialFlags,

    #[command(flatten, next_help_heading = "Datapath")]
    backend: BackendFlags,
}

#[derive(Debug, Clone)]
struct Url {
    uri: Uri,
    host: String,
    port: u16,
}

impl Url {
    fn parse(text: &str) -> Result<Self, &'static str> {
        const REMEDY: &str = "give a URL such as https://example.org:4433/a%20file";
        let text = match text.split_once("://") {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("https") => rest,
            Some(_) => return Err("HTTP/3 has only https:// URLs"),
            None => text,
        };
        let uri: Uri = format!("https://{text}").parse().map_err(|_| REMEDY)?;
        let authority = uri.authority().ok_or(REMEDY)?;
        let host = authority.host();
        let port = match authority.as_str().strip_prefix(host) {
            Some("") => 443,
            Some(_) => authority
                .port_u16()
                .filter(|&port| port > 0)
                .ok_or(REMEDY)?,
            None => return Err("HTTP/3 has no user name or password in the URL; leave them out"),
        };
        Ok(Self {
            host: Some(host)
                .filter(|host| !host.is_empty())
                .ok_or(REMEDY)?
                .into(),
            port,
            uri,
        })
    }
}

pub(crate) async fn run(args: &Args) -> Result<()> {
    let trust = match &args.cacert {
        Some(path) => Trust::File(path),
        None if args.insecure => Trust::Anyone,
        None => Trust::System,
    };
    let addresses = match args.connect_to {
        Some(address) => vec![address],
        None => dial::resolve(&args.url.host, args.url.port)?,
    };
    let dialer = (args.dial).dialer(&args.url.host, addresses, trust, fetch::ALPN)?;
    let signalled = ending_signal()?;
    let output = Output::open(args.output.as_deref())?;

    let builder = args.backend.builder().dial_from(dialer.local_ip());
    let (datapath, uri) = (builder.bind()?, &args.url.uri);
    match args.backend.engine {
        Engine::Direct => {
            let endpoint = datapath.into_direct_client()?;
            get(endpoint, dialer, uri, output, signalled).await
        }
        Engine::Quinn => get(datapath.into_client()?, dialer, uri, output, signalled).await,
    }
}

/// Resolves at a signal that would have ended the process before it had tidied up.
fn ending_signal() -> Result<impl Future<Output = anyhow::Error>> {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let ignored = ignored.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    let mut arrivals = Vec::new();
    for (kind, what, may_be_ignored) in [
        (SignalKind::interrupt(), "interrupted", false),
        (SignalKind::terminate(), "terminated", false),
        (SignalKind::quit(), "told to quit", false),
        // A handler would undo `nohup`.
        (SignalKind::hangup(), "hung up", true),
    ] {
        if may_be_ignored && ignored.is_none_or(|mask| mask >> (kind.as_raw_value() - 1) & 1 == 1) {
            continue;
        }
        let mut signal = signal(kind)?;
        arrivals.push(Box::pin(async move {
            signal.recv().await;
            anyhow!(what)
        }));
    }
    Ok(async { select_all(arrivals).await.0 })
}

async fn get(
    endpoint: impl Endpoint,
    dialer: Dialer,
    uri: &Uri,
    output: Output,
    signalled: impl Future<Output = anyhow::Error>,
) -> Result<()> {
    // Dropping the download removes its unfinished file.
    let result = tokio::select! {
        result = download(&endpoint, dialer, uri, output) => result,
        error = signalled => Err(error),
    };
    dial::hang_up(&endpoint, H3_NO_ERROR).await;
    result
}

async fn download(
    endpoint: &impl Endpoint,
    mut dialer: Dialer,
    uri: &Uri,
    output: Output,
) -> Result<()> {
    let mut fetcher = Fetcher::new(dialer.connect(endpoint).await?)
        .await
        .map_err(broken)?;
    let mut response = fetcher.get(uri.clone()).await.map_err(broken)?;
    check_status(&response.head)?;
    let progress = progress_bar(response.announced_len(), output.is_terminal)?;
    while let Some(chunk) = response.next_chunk().await.map_err(broken)? {
        progress.inc(chunk.len() as u64);
        if !output.write(chunk).await? {
            break;
        }
    }
    output.finish().await
}

fn check_status(head: &Parts) -> Result<()> {
    let status = head.status;
    let remedy = match (status.as_u16(), head.headers.get(header::LOCATION)) {
        (206, _) => "it sent only a part, though all was asked for, so look at its log",
        (200..300, _) => return Ok(()),
        (300..400, Some(location)) => bail!("the server answered {status}; ask for {location:?}"),
        (400 | 404 | 410 | 414, _) => "check the URL",
        (401 | 403 | 407, _) => "ask its operator for permission",
        (408 | 429 | 502..=504, _) => "try again later",
        _ => "look at the server's log",
    };
    bail!("the server answered {status}; {remedy}")
}

/// The cause may hold the peer's text.
fn broken(error: anyhow::Error) -> anyhow::Error {
    anyhow!(
        "the download broke off: {:?}; try again, or look at the server's log",
        error.to_string()
    )
}

/// indicatif draws only if stderr is a terminal.
fn progress_bar(len: Option<u64>, shares_terminal: bool) -> Result<ProgressBar> {
    let (bar, template) = match len {
        _ if shares_terminal => return Ok(ProgressBar::hidden()),
        Some(len) => (
            ProgressBar::new(len),
            "{wide_bar} {decimal_bytes} of {decimal_total_bytes}, {decimal_bytes_per_sec}, {eta}",
        ),
        None => (
            ProgressBar::no_length(),
            "{spinner} {decimal_bytes}, {decimal_bytes_per_sec}",
        ),
    };
    let style = ProgressStyle::with_template(template)?;
    Ok(bar.with_style(style).with_finish(ProgressFinish::Abandon))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_remedy_fits_the_status() {
        let remedy = |status: u16| {
            let response = http::Response::builder().status(status);
            let response = response.header(header::LOCATION, "/there").body(());
            let said = check_status(&response.unwrap().into_parts().0).unwrap_err();
            let said = said.to_string();
            let (cause, remedy) = said.split_once(';').unwrap();
            assert!(cause.contains(&status.to_string()), "{said}");
            remedy.to_owned()
        };
        let different = std::collections::HashSet::from([206, 301, 403, 404, 429, 500].map(remedy));
        assert_eq!(different.len(), 6);
        assert_eq!(remedy(429), remedy(503));
        assert!(remedy(301).contains("/there"));
    }

    #[test]
    fn a_url_gives_a_host_and_a_port_or_is_refused() {
        for (text, host, port, path) in [
            ("https://example.org", "example.org", 443, "/"),
            ("HTTPS://[::1]:4433/a?b#c", "[::1]", 4433, "/a"),
            ("10.0.0.1:4433/file", "10.0.0.1", 4433, "/file"),
        ] {
            let url = Url::parse(text).unwrap();
            assert_eq!((&*url.host, url.port, url.uri.path()), (host, port, path));
        }
        for text in [
            "",
            "http://a/",
            "https://",
            "https://:1/",
            "a:0",
            "a:99999",
            "u:p@a",
            "a@a",
            "a/b c",
        ] {
            assert!(Url::parse(text).is_err(), "{text}");
        }
    }
}
