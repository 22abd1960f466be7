//! The same files over HTTP/1.1, TLS and TCP, which is where browsers learn of HTTP/3.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::Result;
use bytes::Bytes;
use futures_util::{Stream, stream};
use http::{Request, Response, header, uri::Authority};
use http_body_util::StreamBody;
use hyper::{body::Frame, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;

use crate::{
    Service,
    access::Entry,
    http3::{CHUNK_PATIENCE, MAX_HEADER_BYTES, REQUEST_PATIENCE},
    service::HANDSHAKE_PATIENCE,
    site::{Body, Site, with_header},
};

const MAX_CONNECTIONS: usize = 4096;
const ALT_SVC_SECONDS: u32 = 86_400;

/// What the TCP listeners have done.
#[derive(Debug, Default, serde::Serialize)]
pub struct HttpsTally {
    connections_accepted: AtomicU64,
    connections_refused: AtomicU64,
    connections_denied: AtomicU64,
}

impl Service {
    /// Accepts connections until `closing` is set, and returns when their responses have ended.
    pub async fn serve_https(
        self,
        listener: TcpListener,
        admits: impl Fn(IpAddr) -> bool + Clone + Send + Sync + 'static,
        tally: Arc<HttpsTally>,
        mut closing: watch::Receiver<bool>,
    ) {
        let mut connections = JoinSet::new();
        loop {
            let accepted = tokio::select! {
                accepted = listener.accept() => accepted,
                Some(_) = connections.join_next() => continue,
                _ = closing.wait_for(|&is_closing| is_closing) => break,
            };
            let Ok((tcp, peer)) = accepted else {
                // Out of descriptors, it fails again at once.
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            let counter = match () {
                () if !admits(peer.ip()) => &tally.connections_denied,
                () if connections.len() >= MAX_CONNECTIONS => &tally.connections_refused,
                () => {
                    let served =
                        self.clone()
                            .converse_over_tcp(tcp, peer, admits.clone(), closing.clone());
                    connections.spawn(async move {
                        if let Err(error) = served.await {
                            tracing::debug!(
                                "TCP connection from {peer} failed: {:?}",
                                error.to_string()
                            );
                        }
                    });
                    &tally.connections_accepted
                }
            };
            counter.fetch_add(1, Relaxed);
        }
        drop(listener);
        while connections.join_next().await.is_some() {}
    }

    async fn converse_over_tcp(
        self,
        tcp: TcpStream,
        peer: SocketAddr,
        admits: impl Fn(IpAddr) -> bool,
        mut closing: watch::Receiver<bool>,
    ) -> Result<()> {
        tcp.set_nodelay(true)?;
        // This also ends a client that stops reading.
        rustix::net::sockopt::set_tcp_user_timeout(&tcp, CHUNK_PATIENCE.as_millis() as u32)?;
        let tls = timeout(
            HANDSHAKE_PATIENCE,
            TlsAcceptor::from(self.0.tcp_tls.clone()).accept(tcp),
        )
        .await??;
        let was_asked = tokio::sync::Notify::new();
        let answer = service_fn(|request: Request<_>| {
            was_asked.notify_one();
            let (is_admitted, site) = (admits(peer.ip()), self.0.site.clone());
            async move {
                match is_admitted {
                    true => Ok(respond(&site, request.map(drop), peer).await),
                    false => Err("its address is denied by now"),
                }
            }
        });
        let mut connection = pin!(
            http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(REQUEST_PATIENCE)
                .max_header_size(MAX_HEADER_BYTES as usize)
                .serve_connection(TokioIo::new(tls), answer)
        );
        // A client does not try again if a new connection closes before its first request.
        let may_close = async {
            was_asked.notified().await;
            closing.wait_for(|&is_closing| is_closing).await.is_ok()
        };
        tokio::select! {
            ended = connection.as_mut() => return Ok(ended?),
            _ = may_close => connection.as_mut().graceful_shutdown(),
        }
        Ok(connection.await?)
    }
}

async fn respond(
    site: &Site,
    request: Request<()>,
    peer: SocketAddr,
) -> Response<StreamBody<impl Frames + use<>>> {
    let response = site.respond(&request).await;
    let mut logged = Entry::new(|| peer, &request, response.status());
    logged
        .iter_mut()
        .for_each(|entry| entry.is_complete = response.body().len() == 0);
    // The port that the client dialled, which a NAT rule may have changed on the way.
    let host = request
        .headers()
        .get(header::HOST)
        .and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let port = host.and_then(|host| host.port_u16()).unwrap_or(443);
    let advice = format!("h3=\":{port}\"; ma={ALT_SVC_SECONDS}");
    with_header(response, header::ALT_SVC, &advice)
        .map(|body| StreamBody::new(frames(body, logged)))
}

trait Frames: Stream<Item = io::Result<Frame<Bytes>>> + Send {}
impl<T: Stream<Item = io::Result<Frame<Bytes>>> + Send> Frames for T {}

fn frames(body: Body, logged: Option<Entry>) -> impl Frames {
    stream::try_unfold((body, logged), |(mut body, mut logged)| async move {
        let chunk = body.next_chunk().await?;
        if let Some((entry, chunk)) = logged.as_mut().zip(chunk.as_ref()) {
            (entry.bytes, entry.is_complete) = (entry.bytes + chunk.len() as u64, body.len() == 0);
        }
        Ok(chunk.map(|chunk| (Frame::data(chunk), (body, logged))))
    })
}
