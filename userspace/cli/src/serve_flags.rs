//! The flags of `quicpath serve`, which are also the keys of its configuration file.

use std::{
    ffi::CString, net::SocketAddr, num::NonZeroU64, ops::RangeInclusive, path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result};
use clap::ValueEnum;
use ipnet::IpNet;
use nix::unistd::{User, getgrouplist};
use quicpath::Builder;
use quicpath_app::Settings;

use crate::{
    backend_flags::BackendFlags,
    limits::LimitFlags,
    log::LogFormat,
    values::{self, JunkRate},
};

/// quinn's 20 ms would take minutes to reset the clients of a server that crashed.
const RESET_INTERVAL: Duration = Duration::from_micros(500);

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Retry {
    Auto,
    Always,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Pin {
    Auto,
    On,
    Off,
}

#[derive(clap::Args)]
#[command(after_long_help = include_str!("serve_help.txt"))]
pub(crate) struct Args {
    /// A TOML file whose keys are these flags; the command line overrides it
    ///
    /// Letter case does not matter in a key or a choice. A switch is true or false, which also
    /// stand for on and off. A flag that may be repeated takes a list, as in deny =
    /// ["192.0.2.0/24", "2001:db8::1"]. Relative paths start at the file's folder.
    #[arg(verbatim_doc_comment, long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// Only look for mistakes in the flags and in the files that they name
    ///
    /// It prints `ok`, or what a start would refuse, and changes nothing. It warns if there would be
    /// no AF_XDP. `quicpath doctor` takes the same flags, and tells all that a start would do.
    #[arg(long)]
    pub(crate) check: bool,

    /// An address to listen on, or a port of every address; may be repeated
    ///
    /// Up to eight, such as 443, 192.0.2.1:443 or `[::]:443`. `[::]` also takes IPv4, unless an
    /// IPv4 address is listed with the same port.
    #[arg(verbatim_doc_comment, long, value_name = "ADDR", default_value = "4433", value_parser = values::parse_listen_address)]
    pub(crate) listen: Vec<SocketAddr>,

    /// The folder to serve [default: a built-in page]
    ///
    /// If you replace it, or it is a link that you point elsewhere, the server follows within a
    /// second, or at once after SIGHUP. To update a file, rename a new one over it.
    #[arg(verbatim_doc_comment, long, value_name = "DIR")]
    pub(crate) root: Option<PathBuf>,

    /// Also serve files and folders whose names start with a dot
    #[arg(long)]
    dot_files: bool,

    /// The certificate chain, as PEM or DER [default: a self-signed one, held in memory]
    ///
    /// The server's own certificate comes first. SIGHUP reads the chain and the key again.
    #[arg(long, value_name = "FILE", requires = "key")]
    pub(crate) cert: Option<PathBuf>,

    /// The certificate's private key, as PEM or DER
    ///
    /// ECDSA, Ed25519 or RSA, and not encrypted.
    #[arg(long, value_name = "FILE", requires = "cert")]
    pub(crate) key: Option<PathBuf>,

    /// Also serve HTTPS over TCP on the same ports, so that browsers learn of HTTP/3
    ///
    /// That is HTTP/1.1 over TLS 1.3, with Alt-Svc.
    #[arg(long)]
    pub(crate) https: bool,

    /// Also serve the QUIC perf protocol, which gives anyone unlimited downloads
    ///
    /// ALPN `perf`: on each bidirectional stream, send the size of the response as 8 big-endian
    /// bytes, any upload, and FIN; datagrams are echoed. ALPN `quicpath-sha256`: each stream is
    /// answered with the SHA-256 of its contents. ALPN `quicpath-fanout`: each datagram goes to all
    /// other such connections. It also raises a stream's receive window from 128 KiB to 1.25 MB.
    #[arg(verbatim_doc_comment, long)]
    perf: bool,

    /// The number of workers [default: one for each CPU, within the cgroup's quota]
    ///
    /// A worker is a thread with its own sockets and connections. There may be more of them than of
    /// CPUs or of queues.
    #[arg(
        verbatim_doc_comment,
        long,
        value_name = "N",
        help_heading = "Datapath"
    )]
    workers: Option<usize>,

    /// The CPUs that workers run on, such as 0,4-7 [default: those in the affinity mask]
    ///
    /// Give two servers on one host different lists.
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = values::parse_cpu_range, help_heading = "Datapath")]
    cpus: Vec<RangeInclusive<u16>>,

    /// Whether each worker keeps to one CPU
    ///
    /// auto pins, unless a cgroup's quota is smaller than the allowed CPUs and --cpus is not given.
    #[arg(long, default_value = "auto", help_heading = "Datapath")]
    pin: Pin,

    /// The most datagrams that leave back to back for one peer [default: 90]
    ///
    /// Smaller bursts cost CPU.
    #[arg(long, value_name = "N", help_heading = "Datapath")]
    max_burst: Option<usize>,

    /// How long a busy worker lets packets pile up; 0 turns that off [default: 150us]
    ///
    /// --busy-poll also turns it off.
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration, help_heading = "Datapath")]
    coalesce: Option<Duration>,

    /// A ceiling on each peer's rate in bits per second, such as 800k, 50M or 1.5G
    ///
    /// It counts the UDP payload for each address and port. The kernel's socket then sends
    /// everything, with departure times that only the fq qdisc honours. Without fq the ceiling
    /// holds in bursts of up to 4 ms.
    #[arg(verbatim_doc_comment, long, value_name = "RATE", value_parser = values::parse_rate, help_heading = "Datapath")]
    max_peer_rate: Option<NonZeroU64>,

    #[command(flatten, next_help_heading = "Datapath")]
    pub(crate) backend: BackendFlags,

    /// Let in only these sources; may be repeated
    ///
    /// An address or a prefix, such as 192.0.2.0/24. `quicpath sources` changes both lists while
    /// the server runs.
    #[arg(verbatim_doc_comment, long, value_name = "PREFIX", value_parser = values::parse_prefix, help_heading = "Defence")]
    allow: Vec<IpNet>,

    /// Drop the packets of these sources; may be repeated
    #[arg(long, value_name = "PREFIX", value_parser = values::parse_prefix, help_heading = "Defence")]
    deny: Vec<IpNet>,

    /// Packets a second of each kind of junk that the kernel lets through, times the workers, or off [default: 250]
    ///
    /// Junk is packets without one of the server's connection IDs.
    #[arg(long, value_name = "N", value_parser = values::parse_junk_rate, help_heading = "Defence")]
    junk_rate: Option<JunkRate>,

    /// When clients must prove their address: under pressure, or always
    #[arg(long, default_value = "auto", help_heading = "Defence")]
    retry: Retry,

    #[command(flatten, next_help_heading = "Defence")]
    pub(crate) limits: LimitFlags,

    /// Become this user, without capabilities, once set up
    #[arg(long, value_name = "NAME", help_heading = "Operations")]
    user: Option<String>,

    /// Take the ports from the server that runs on them, if one does; it finishes its connections
    #[arg(long, help_heading = "Operations")]
    pub(crate) takeover: bool,

    /// How long connections may go on after SIGTERM
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = humantime::parse_duration, help_heading = "Operations")]
    pub(crate) drain_time: Duration,

    /// How long after being taken over it asks clients to move on; open requests still finish
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = humantime::parse_duration, help_heading = "Operations")]
    pub(crate) retire_time: Duration,

    /// Keep the keys of connection IDs, resets and tokens in this file, which is made if missing
    #[arg(long, value_name = "FILE", help_heading = "Operations")]
    key_file: Option<PathBuf>,

    /// Serve /metrics and /healthz on this port of loopback, or this address [default: off; 9464 without a value]
    #[arg(long, value_name = "ADDR", num_args = 0..=1, default_missing_value = "9464", value_parser = values::parse_local_address, help_heading = "Operations")]
    pub(crate) metrics: Option<SocketAddr>,

    /// Log a line for each request
    #[arg(long, help_heading = "Operations")]
    pub(crate) access_log: bool,

    /// The form of the log's lines
    #[arg(long, default_value = "text", help_heading = "Operations")]
    pub(crate) log_format: LogFormat,

    /// Write a qlog file into this folder for each of the first 1,000 connections
    ///
    /// Workers write the files, which slows them.
    #[arg(long, value_name = "DIR", help_heading = "Operations")]
    pub(crate) qlog: Option<PathBuf>,

    /// As a machine's process 1: stop at the power button, and power off at the end
    #[arg(long, conflicts_with = "user", help_heading = "Operations")]
    pub(crate) appliance: bool,

    /// Issue QUIC-LB connection IDs with this server ID of 1 to 3 bytes
    #[arg(long, value_name = "HEX", value_parser = values::parse_server_id, help_heading = "Load balancers")]
    server_id: Option<Box<[u8]>>,

    /// The number of the balancer's configuration, 0 to 6
    #[arg(
        long,
        value_name = "N",
        default_value = "0",
        requires = "server_id",
        help_heading = "Load balancers"
    )]
    lb_config: u8,

    /// Encrypt the server ID with this key; keep it in --config, where `ps` does not show it
    #[arg(long, value_name = "HEX", requires = "server_id", value_parser = values::parse_lb_key, help_heading = "Load balancers")]
    lb_key: Option<[u8; 16]>,
}

impl Args {
    /// A number is taken for a user ID.
    pub(crate) fn user(&self) -> Result<Option<User>> {
        self.user.as_deref().map(find_user).transpose()
    }

    pub(crate) fn service(&self) -> Settings {
        Settings {
            root: self.root.clone(),
            identity: self.cert.clone().zip(self.key.clone()),
            perf: self.perf,
            dot_files: self.dot_files,
            always_retries: self.retry == Retry::Always,
            qlog: self.qlog.clone(),
        }
    }

    pub(crate) fn builder(&self, user: Option<&User>) -> Result<Builder> {
        let mut endpoint = quinn::EndpointConfig::default();
        endpoint.min_reset_interval(RESET_INTERVAL);
        let mut builder = (self.backend.builder())
            .endpoint_config(endpoint)
            .upgradable(true)
            .observe(None)
            .local_tasks(true)
            .shutdown_grace(self.drain_time);
        for &address in &self.listen {
            builder = builder.listen(address);
        }
        builder = self.allow.iter().copied().fold(builder, Builder::allow);
        builder = self.deny.iter().copied().fold(builder, Builder::deny);
        if let Some(workers) = self.workers {
            builder = builder.workers(workers);
        }
        if !self.cpus.is_empty() {
            builder = builder.cpus(self.cpus.iter().cloned().flatten().map(usize::from));
        }
        if self.pin != Pin::Auto {
            builder = builder.pin(self.pin == Pin::On);
        }
        if let Some(max_burst) = self.max_burst {
            builder = builder.max_burst(max_burst);
        }
        if let Some(coalesce) = self.coalesce {
            builder = builder.coalesce(coalesce);
        }
        if let Some(max_peer_rate) = self.max_peer_rate {
            builder = builder.max_peer_rate(max_peer_rate);
        }
        if let Some(JunkRate(rate)) = self.junk_rate {
            builder = builder.junk_rate(rate);
        }
        if let Some(key_file) = &self.key_file {
            builder = builder.key_file(key_file);
        }
        if let Some(server_id) = &self.server_id {
            builder = builder.quic_lb(self.lb_config, server_id, self.lb_key);
        }
        if let Some(user) = user {
            let groups = getgrouplist(&CString::new(&*user.name)?, user.gid)
                .context("cannot list the user's groups")?;
            let groups: Vec<u32> = groups.into_iter().map(Into::into).collect();
            builder = builder.run_as(user.uid.into(), user.gid.into(), &groups);
        }
        Ok(builder)
    }
}

/// By name or by number.
pub(crate) fn find_user(name: &str) -> Result<User> {
    let found = name.parse().map_or_else(
        |_| User::from_name(name),
        |uid: u32| User::from_uid(uid.into()),
    );
    (found.ok().flatten())
        .with_context(|| format!("there is no user {name:?}; make one with `useradd --system`"))
}
