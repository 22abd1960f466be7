//! The access log.

use std::{net::SocketAddr, time::Instant};

use http::{Method, Request, StatusCode, Uri, Version};
use tracing::Level;

/// The `tracing` target of its lines.
pub const ACCESS_LOG: &str = "access";

/// Is logged when it is dropped, however the response ended.
pub(crate) struct Entry {
    peer: SocketAddr,
    request: (Version, Method, Uri),
    start: Instant,
    status: StatusCode,
    pub(crate) bytes: u64,
    pub(crate) is_complete: bool,
}

impl Entry {
    /// `None` while the log is off.
    pub(crate) fn new(
        peer: impl FnOnce() -> SocketAddr,
        request: &Request<()>,
        status: StatusCode,
    ) -> Option<Self> {
        tracing::enabled!(target: ACCESS_LOG, Level::INFO).then(|| Self {
            peer: peer(),
            request: (
                request.version(),
                request.method().clone(),
                request.uri().clone(),
            ),
            start: Instant::now(),
            status,
            bytes: 0,
            is_complete: false,
        })
    }
}

impl Drop for Entry {
    /// Fields of type `&str` are quoted and escaped, so a request cannot forge a line.
    fn drop(&mut self) {
        let (version, method, uri) = &self.request;
        tracing::info!(
            target: ACCESS_LOG,
            peer = %SocketAddr::new(self.peer.ip().to_canonical(), self.peer.port()),
            protocol = ?version,
            method = method.as_str(),
            path = uri.path_and_query().map_or("", |path| path.as_str()),
            status = self.status.as_u16(),
            bytes = self.bytes,
            complete = self.is_complete,
            seconds = self.start.elapsed().as_micros() as f64 / 1e6,
            "request"
        );
    }
}
