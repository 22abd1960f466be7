//! A program written against release 00df39f. It names every public item of the library with its
//! exact type and traits, and need only compile.
//!
//! If it no longer compiles, a user's program does not either: mend the library, not this file.

#![allow(dead_code, deprecated, clippy::type_complexity)]

use std::{
    fmt::{Debug, Display},
    io,
    net::{IpAddr, SocketAddr},
    num::{NonZeroU32, NonZeroU64},
    os::fd::OwnedFd,
    panic::{RefUnwindSafe, UnwindSafe},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use quicpath::{
    Backend, BoxError, Builder, Counters, Datapath, Diagnosis, Error, Finding, IpNet, Monitor,
    Predecessor, Server, Socket, Sources, Stats, Tx, Worker, ZeroCopy,
};
use quinn::{AsyncUdpSocket, Endpoint, EndpointConfig, ServerConfig};
use serde::Serialize;

macro_rules! implements {
    ($type:ty: $($bound:path),*) => {
        const _: () = {
            const fn has_the_traits_of_the_release<T: 'static $(+ $bound)*>() {}
            has_the_traits_of_the_release::<$type>()
        };
    };
}

macro_rules! fields {
    ($whole:ident { $($field:ident: $type:ty),* }) => {
        $(const _: fn($whole) -> $type = |whole| whole.$field;)*
    };
    ($whole:ident::$variant:ident { $($field:tt: $type:ty),* }) => {
        $(const _: fn($whole) -> Option<$type> = |whole| match whole {
            $whole::$variant { $field: value, .. } => Some(value),
            _ => None,
        };)*
    };
}

const _: fn(BoxError) -> Box<dyn std::error::Error + Send + Sync> = std::convert::identity;
const _: fn(IpNet) -> ipnet::IpNet = std::convert::identity;

implements!(Builder: Clone, Debug, Default, Send, Sync, Unpin);
const _: fn() -> Builder = Builder::new;
const _: fn(Builder, SocketAddr) -> Builder = Builder::listen;
const _: fn(Builder, IpAddr) -> Builder = Builder::dial_from;
const _: fn(Builder, usize) -> Builder = Builder::workers;
const _: fn(Builder, Backend) -> Builder = Builder::backend;
const _: fn(Builder, ZeroCopy) -> Builder = Builder::zero_copy;
const _: fn(Builder, Tx) -> Builder = Builder::tx;
const _: fn(Builder, bool) -> Builder = Builder::uring_zero_copy;
const _: fn(Builder, bool) -> Builder = Builder::uring_sqpoll;
const _: fn(Builder, Duration) -> Builder = Builder::busy_poll;
const _: fn(Builder, Duration) -> Builder = Builder::coalesce;
const _: fn(Builder, usize) -> Builder = Builder::max_burst;
const _: fn(Builder, NonZeroU64) -> Builder = Builder::max_peer_rate;
const _: fn(Builder, EndpointConfig) -> Builder = Builder::endpoint_config;
const _: fn(Builder, Duration) -> Builder = Builder::shutdown_grace;
const _: fn(Builder, Option<NonZeroU32>) -> Builder = Builder::junk_rate;
const _: fn(Builder, IpNet) -> Builder = Builder::allow;
const _: fn(Builder, IpNet) -> Builder = Builder::deny;
const _: fn(Builder, u8, &[u8], Option<[u8; 16]>) -> Builder = Builder::quic_lb;
const _: fn(Builder, u32, u32, &[u32]) -> Builder = Builder::run_as;
const _: fn(Builder, bool) -> Builder = Builder::upgradable;
const _: fn(Builder) -> Result<Datapath, Error> = Builder::bind;
const _: fn(Builder, Predecessor) -> Result<Datapath, Error> = Builder::take_over;
const _: fn(&Builder) -> Result<(), Error> = Builder::check;
const _: fn(&Builder) -> Result<Diagnosis, Error> = Builder::diagnose;

fn builder_generics<Name: Into<String>, Path: Into<PathBuf>>() {
    let _: fn(Builder, Name) -> Builder = Builder::interface;
    let _: fn(Builder, Path) -> Builder = Builder::capture;
    let _: fn(Builder, Path) -> Builder = Builder::key_file;
}

implements!(Backend: Clone, Copy, Debug, Default, Display, Eq, PartialEq, Serialize);
implements!(Backend: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe);
const _: () = assert!(Backend::Auto as u8 == 0 && Backend::Xdp as u8 == 1);
const _: () = assert!(Backend::Uring as u8 == 2 && Backend::Udp as u8 == 3);

implements!(ZeroCopy: Clone, Copy, Debug, Default, Eq, PartialEq);
implements!(ZeroCopy: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe);
const _: () = assert!(ZeroCopy::Auto as u8 == 0 && ZeroCopy::On as u8 == 1);
const _: () = assert!(ZeroCopy::Off as u8 == 2);

implements!(Tx: Clone, Copy, Debug, Default, Eq, PartialEq);
implements!(Tx: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe);
const _: () = assert!(Tx::Auto as u8 == 0 && Tx::Xdp as u8 == 1);

implements!(Datapath: Debug, Send, Unpin);
const _: fn(&Datapath) -> Backend = Datapath::backend;
const _: fn(&Datapath) -> bool = Datapath::is_zero_copy;
const _: fn(&Datapath) -> usize = Datapath::workers;
const _: fn(&Datapath) -> &[SocketAddr] = Datapath::local_addrs;
const _: fn(&Datapath) -> &[String] = Datapath::fallbacks;
const _: fn(&Datapath) -> Monitor = Datapath::monitor;
const _: fn(&Datapath) -> Sources = Datapath::sources;
const _: fn(Datapath) -> Result<Endpoint, Error> = Datapath::into_client;
const _: fn(Datapath) -> Result<Vec<Socket>, Error> = Datapath::into_sockets;

fn datapath_generics<Name: Into<String>, A, F>()
where
    A: Fn(Endpoint, Worker) -> F + Clone + Send + 'static,
    F: Future<Output = Result<(), BoxError>>,
{
    let _: fn(&mut Datapath, Name, OwnedFd) = Datapath::bequeath;
    let _: fn(Datapath, ServerConfig, A) -> Result<Server, Error> = Datapath::serve::<A, F>;
}

implements!(Socket: Debug, Send, Unpin);
const _: fn(&Socket) -> usize = Socket::worker;
const _: fn(&Socket) -> usize = Socket::cpu;
const _: fn(&Socket) -> bool = Socket::is_client;
const _: fn(&Socket) -> SocketAddr = Socket::local_addr;
const _: fn(Socket) -> Result<(Arc<dyn AsyncUdpSocket>, EndpointConfig), Error> = Socket::open;

implements!(Server: Debug, Send, Sync, Unpin, UnwindSafe, RefUnwindSafe);
const _: fn(&Server) = Server::shutdown;
const _: fn(&Server) -> Result<(), Error> = Server::wait;

implements!(Worker: Clone, Debug, Send, Sync, Unpin);
const _: fn(&Worker) -> usize = Worker::index;
const _: fn(&Worker) -> Option<&Endpoint> = Worker::client;

fn futures(server: &Server, worker: &Worker) {
    fn can_be_shared(_: impl Future<Output = ()> + Send + Sync) {}
    can_be_shared(Server::retiring(server));
    can_be_shared(Server::stopped(server));
    can_be_shared(Worker::retiring(worker));
    can_be_shared(Worker::stopping(worker));
}

implements!(Predecessor: Debug, Send, Sync, Unpin, UnwindSafe, RefUnwindSafe);
const _: fn(SocketAddr, Option<u32>) -> Result<Option<Predecessor>, Error> = Predecessor::find;
const _: fn(&mut Predecessor, &str) -> Option<OwnedFd> = Predecessor::descriptor;

implements!(Sources: Clone, Debug, Send, Sync, Unpin, UnwindSafe, RefUnwindSafe);
const _: fn(&Sources, &[IpNet], &[IpNet]) -> Result<(), Error> = Sources::set;
const _: fn(&Sources, IpAddr) -> bool = Sources::admits;

implements!(Monitor: Clone, Debug, Send, Sync, Unpin, UnwindSafe, RefUnwindSafe);
const _: fn(&Monitor) -> Result<Stats, Error> = Monitor::stats;

implements!(Stats: Clone, Debug, Default, Serialize);
implements!(Stats: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe);
fields!(Stats { steering: Counters, workers: Vec<Counters>, queues: Vec<Counters> });

implements!(Counters: Clone, Debug, Default, Eq, PartialEq, Serialize);
implements!(Counters: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe);
const _: fn(&Counters, &str) -> Option<u64> = Counters::get;

fn iterator(
    counters: &Counters,
) -> impl Iterator<Item = (&'static str, u64)> + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe {
    Counters::iter(counters)
}

implements!(Diagnosis: Clone, Debug, Serialize, Send, Sync, Unpin, UnwindSafe, RefUnwindSafe);
fields!(Diagnosis { backend: Backend, zero_copy: bool, findings: Vec<Finding> });

implements!(Finding: Clone, Debug, Serialize, Send, Sync, Unpin, UnwindSafe, RefUnwindSafe);
fields!(Finding { name: &'static str, detail: String, remedy: Option<String> });

implements!(Error: Debug, Display, std::error::Error, Send, Sync, Unpin);
const _: fn(String) -> Error = Error::InvalidSettings;
fields!(Error::InvalidSettings { 0: String });
fields!(Error::UnknownInterface { name: String });
fields!(Error::AddressInUse {
    address: SocketAddr
});
fields!(Error::Listen {
    address: SocketAddr,
    cause: io::Error
});
fields!(Error::MissingPrivilege { needed_by: &'static str, missing: String });
fields!(Error::Unavailable {
    cause: String,
    remedy: String
});
fields!(Error::Verifier { program: &'static str, cause: io::Error, verifier_log: String });
fields!(Error::System { action: &'static str, cause: io::Error });
fields!(Error::WorkerFailed {
    worker: usize,
    cause: BoxError
});
fields!(Error::WorkerPanicked {
    worker: usize,
    message: String
});
