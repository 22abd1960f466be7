//! The calls that take the place of a stack's own, one for one.

use std::{
    fmt::Debug,
    io,
    net::{SocketAddr, UdpSocket},
    sync::{Arc, Mutex},
};

use quinn::{AsyncUdpSocket, Endpoint, EndpointConfig, Runtime, ServerConfig, TokioRuntime};

use crate::{
    error::Error,
    fallback::announce,
    io::udp::{bind::bind_alone, given},
    lane::parts::LaneParts,
    setup::seat::lane_on,
    stack::{self, current_runtime},
    sync::lock,
    takeover::keys::Secret,
};

/// Takes the place of [`quinn::Endpoint::new`], on the current tokio runtime of either kind.
///
/// The endpoint serves, dials or both, on your socket and with all of your configuration. What is set
/// on the socket before the call keeps holding: its DSCP, mark, bound device, buffer sizes,
/// `IPV6_V6ONLY` and `SO_REUSEPORT`. Buffers whose size you have not set are raised. The host's
/// firewall, NAT and qdiscs still decide each flow.
///
/// # NICs
///
/// XDP is attached to the NICs that the socket's device or address implies, by the rules of
/// [`Builder::interface`](crate::Builder::interface). The environment variable `QUICPATH_IFACE` names
/// them instead, as in `eth0,eth1`. Without that, an endpoint that has no server configuration never
/// takes a link down.
///
/// All endpoints of a process share the NICs, with each other and with a [`Builder`](crate::Builder)
/// that was bound before them, and up to 256 have AF_XDP at a time. The program is detached when the
/// last of them and its connections are gone, or their runtimes have ended. `quicpath stats` shows each.
///
/// The call blocks while it sets up, for some seconds if a NIC resets its link.
///
/// # Where AF_XDP cannot be had
///
/// The endpoint then serves on the socket alone, and one line says why. That and every later
/// [`Fallback`](crate::Fallback) is logged through `tracing`, or printed to stderr if the program has no
/// subscriber. A connected socket, and a runtime other than quinn's for tokio, get quinn's own code.
///
/// # Errors
///
/// If the socket is not a UDP socket, with the kind `InvalidInput`.
///
/// # Panics
///
/// If the tokio runtime lacks I/O or time.
pub fn endpoint(
    config: EndpointConfig,
    server_config: Option<ServerConfig>,
    socket: UdpSocket,
    runtime: Arc<dyn Runtime>,
) -> io::Result<Endpoint> {
    let usable = is_same(&runtime, &TokioRuntime);
    let plain = |socket| runtime.wrap_udp_socket(socket);
    let socket = open(
        socket,
        server_config.is_some(),
        usable,
        stack::quinn_socket,
        plain,
    )?;
    Endpoint::new_with_abstract_socket(config, server_config, socket, runtime)
}

/// Takes the place of [`quinn::Endpoint::server`]: it binds a socket, and calls [`endpoint`].
///
/// `[::]` takes IPv4 too. A port in use gives the kind `AddrInUse`, and the error's source is an [`Error`].
pub fn server(config: ServerConfig, address: SocketAddr) -> io::Result<Endpoint> {
    let settings = EndpointConfig::new(Arc::new(Secret::random()));
    endpoint(
        settings,
        Some(config),
        bind(address)?,
        Arc::new(TokioRuntime),
    )
}

/// As [`server`], in place of [`quinn::Endpoint::client`].
pub fn client(address: SocketAddr) -> io::Result<Endpoint> {
    let settings = EndpointConfig::new(Arc::new(Secret::random()));
    endpoint(settings, None, bind(address)?, Arc::new(TokioRuntime))
}

/// The socket of [`endpoint`] alone, in place of `TokioRuntime.wrap_udp_socket`. It is for a program
/// that calls [`quinn::Endpoint::new_with_abstract_socket`], and counts as a server's.
pub fn socket(socket: UdpSocket) -> io::Result<Arc<dyn AsyncUdpSocket>> {
    current_runtime().map_err(Error::into_io)?;
    let plain = |socket| TokioRuntime.wrap_udp_socket(socket);
    open(socket, true, Ok(()), stack::quinn_socket, plain)
}

/// As [`endpoint`], in place of [`noq::Endpoint::new`].
#[cfg(feature = "noq")]
pub fn noq_endpoint(
    config: noq::EndpointConfig,
    server_config: Option<noq::ServerConfig>,
    socket: UdpSocket,
    runtime: Arc<dyn noq::Runtime>,
) -> io::Result<noq::Endpoint> {
    let usable = is_same(&runtime, &noq::TokioRuntime);
    let plain = |socket| runtime.wrap_udp_socket(socket);
    let socket = open(
        socket,
        server_config.is_some(),
        usable,
        stack::noq_socket,
        plain,
    )?;
    noq::Endpoint::new_with_abstract_socket(config, server_config, socket, runtime)
}

/// As [`server`], in place of [`noq::Endpoint::server`].
#[cfg(feature = "noq")]
pub fn noq_server(config: noq::ServerConfig, address: SocketAddr) -> io::Result<noq::Endpoint> {
    let settings = noq::EndpointConfig::new(Arc::new(Secret::random()));
    noq_endpoint(
        settings,
        Some(config),
        bind(address)?,
        Arc::new(noq::TokioRuntime),
    )
}

/// As [`client`], in place of [`noq::Endpoint::client`].
#[cfg(feature = "noq")]
pub fn noq_client(address: SocketAddr) -> io::Result<noq::Endpoint> {
    let settings = noq::EndpointConfig::new(Arc::new(Secret::random()));
    noq_endpoint(settings, None, bind(address)?, Arc::new(noq::TokioRuntime))
}

/// As [`socket`], for [`noq::Endpoint::new_with_abstract_socket`].
#[cfg(feature = "noq")]
pub fn noq_socket(socket: UdpSocket) -> io::Result<Box<dyn noq::AsyncUdpSocket>> {
    current_runtime().map_err(Error::into_io)?;
    let plain = |socket| noq::Runtime::wrap_udp_socket(&noq::TokioRuntime, socket);
    open(socket, true, Ok(()), stack::noq_socket, plain)
}

fn bind(address: SocketAddr) -> io::Result<UdpSocket> {
    (current_runtime().and_then(|_| bind_alone(address))).map_err(Error::into_io)
}

/// Another runtime may wrap its sockets, as one that disguises packets does, and quicpath would pass
/// that by. Only its name tells which it is.
fn is_same(runtime: &dyn Debug, tokio: &dyn Debug) -> Result<(), Error> {
    if format!("{runtime:?}") != format!("{tokio:?}") {
        return Err(Error::unavailable(
            "the runtime is not the stack's `TokioRuntime`",
            "pass that one, or wrap `quicpath::socket` in your own",
        ));
    }
    Ok(())
}

/// Opens the socket as a lane, or else in the stack's own way.
fn open<S>(
    socket: UdpSocket,
    serves: bool,
    runtime_is_usable: Result<(), Error>,
    as_lane: fn(LaneParts) -> Result<S, Error>,
    plain: impl FnOnce(UdpSocket) -> io::Result<S>,
) -> io::Result<S> {
    /// Only one call can be the first on a NIC, and the next must be able to recall this one's rings.
    static OPENING: Mutex<()> = Mutex::new(());

    given::require_udp(&socket)?;
    match runtime_is_usable.and_then(|()| given::address_for_a_lane(&socket)) {
        Ok(address) => {
            // First, because an attach can reset a NIC.
            current_runtime().map_err(Error::into_io)?;
            let _alone = lock(&OPENING);
            lane_on(socket, address, serves)
                .and_then(as_lane)
                .map_err(Error::into_io)
        }
        Err(reason) => {
            announce(format_args!("not using AF_XDP: {reason}"));
            plain(socket)
        }
    }
}
