//! The flags that choose a back end, for every command that moves packets.

use std::{path::PathBuf, time::Duration};

use clap::ValueEnum;
use quicpath::Builder;

#[derive(clap::Args)]
pub(crate) struct BackendFlags {
    #[command(flatten)]
    interface: InterfaceFlags,

    /// How packets move: auto takes the first of the others that works, and logs why it passed one over
    #[arg(long, default_value = "auto")]
    backend: Backend,

    /// What drives the connections: quicpath's own loop, which is faster, or quinn's tasks
    #[arg(long, default_value = "direct")]
    pub(crate) engine: Engine,

    /// Whether AF_XDP runs in zero-copy mode: auto does only on igb, the driver that quicpath's tests have run; on implies --backend xdp
    #[arg(long, default_value = "auto")]
    zero_copy: ZeroCopy,

    /// How AF_XDP sends: xdp keeps long trains (runs of datagrams for one peer) on the TX ring in copy mode too, and implies --backend xdp
    #[arg(long, default_value = "auto")]
    tx: Tx,

    /// How long a flow may use AF_XDP before the host's rules see it again, from 100ms to 25s [default: 4s]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    lease: Option<Duration>,

    /// Have io_uring send GSO messages of 16 KiB or more without copying them; implies --backend uring
    #[arg(long)]
    uring_zero_copy: bool,

    /// Give each io_uring a kernel thread that polls it, and sleeps after 10 ms idle; implies --backend uring
    #[arg(long)]
    uring_sqpoll: bool,

    /// Keep polling for a time after each packet before sleeping, such as 200us [default: off; 1ms without a value]
    #[arg(long, value_name = "TIME", num_args = 0..=1, require_equals = true, default_missing_value = "1ms", value_parser = humantime::parse_duration)]
    busy_poll: Option<Duration>,

    /// Write every datagram to a pcapng file; with SSLKEYLOGFILE set, Wireshark can decrypt it
    #[arg(long, value_name = "FILE")]
    capture: Option<PathBuf>,
}

#[derive(clap::Args)]
struct InterfaceFlags {
    /// A NIC to attach XDP to, or a VLAN, macvlan, bond or bridge for the NICs under it; may be repeated [default: for a server, the NICs that its clients can use; for a client, none]
    ///
    /// A server on a wildcard, or on an address of lo, takes each NIC that has an address or a default
    /// route. Where attaching may take the link down, it takes only a NIC under a default route.
    #[arg(long, alias = "interface", value_name = "IF")]
    iface: Vec<String>,

    /// Leave the XDP hook to your own program, which calls ours through this pinned program array
    #[arg(long, value_name = "MAP", requires = "iface")]
    tail_call: Option<PathBuf>,

    /// The entry of that array [default: 0]
    #[arg(long, value_name = "N", requires = "tail_call")]
    tail_call_slot: Option<u32>,
}

impl InterfaceFlags {
    fn builder(&self) -> Builder {
        let builder = self.iface.iter().fold(Builder::new(), Builder::interface);
        match &self.tail_call {
            Some(map) => builder.tail_call(map, self.tail_call_slot.unwrap_or(0)),
            None => builder,
        }
    }
}

#[derive(Debug, Clone, Copy, ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Engine {
    Direct,
    Quinn,
}

/// Declares a flag's values, which have the names of one of the library's enums.
macro_rules! choices {
    ($name:ident: $($value:ident),*) => {
        #[derive(Clone, Copy, ValueEnum)]
        pub(crate) enum $name { $($value),* }

        impl From<$name> for quicpath::$name {
            fn from(choice: $name) -> Self {
                match choice { $($name::$value => Self::$value),* }
            }
        }
    };
}

choices!(Backend: Auto, Xdp, Uring, Udp);
choices!(ZeroCopy: Auto, On, Off);
choices!(Tx: Auto, Xdp);

impl BackendFlags {
    /// How many ports a client can afford: each has its own rings, and its own poller if any.
    pub(crate) fn most_client_ports(&self) -> u32 {
        if self.uring_sqpoll || self.busy_poll.is_some() {
            1
        } else if !self.interface.iface.is_empty() {
            16
        } else {
            64
        }
    }

    pub(crate) fn builder(&self) -> Builder {
        let mut builder = (self.interface.builder())
            .backend(self.backend.into())
            .zero_copy(self.zero_copy.into())
            .tx(self.tx.into())
            .uring_zero_copy(self.uring_zero_copy)
            .uring_sqpoll(self.uring_sqpoll);
        if let Some(time) = self.busy_poll {
            builder = builder.busy_poll(time);
        }
        if let Some(time) = self.lease {
            builder = builder.lease(time);
        }
        if let Some(path) = &self.capture {
            builder = builder.capture(path);
        }
        builder
    }
}
