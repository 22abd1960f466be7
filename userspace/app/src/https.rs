//! The same files over HTTP/1.1, TLS and TCP, which is where browsers learn of HTTP/3.

use std::{
    io::{self, IoSlice},
    net::{IpAddr, SocketAddr},
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use anyhow::{Result, anyhow};
use bytes::Bytes;
use futures_util::{Stream, stream};
use http::{Request, Response, StatusCode, Version, header, uri::Authority};
use http_body_util::StreamBody;
use hyper::{body::Frame, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{
    access::Entry,
    budget::{Account, Charge, Need, Resource},
    service::Service,
    site::{Body, MAX_HEADER_BYTES, REQUEST_TIMEOUT, STALL_TIMEOUT, Site, refusal, with_header},
    tally::{HttpsTally, count},
};

/// From the end of TCP's handshake to the end of TLS's. TCP has measured the round trip by then, so
/// it repeats a lost hello much sooner than QUIC does.
const TLS_HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(20);
/// The most that hyper buffers each way, and that a chunk has. The kernel's buffers are twice that.
const BUFFER_LEN: u64 = 64 << 10;
/// The input buffers of the kernel, rustls and hyper.
const CONNECTION_MEMORY: u64 = 4 * BUFFER_LEN;
/// From the first request on: the output buffers of those three, and the chunk that waits for them.
const OUTPUT_MEMORY: u64 = 6 * BUFFER_LEN;
/// The default maximum of `net.ipv4.tcp_wmem`.
const LARGEST_SEND_BUFFER: u64 = 4 << 20;
const ALT_SVC_SECONDS: u32 = 86_400;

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
            if !admits(peer.ip()) {
                count(&tally.connections_denied);
                continue;
            }
            // TCP's own handshake has proved the address.
            let costs = [
                (Resource::Descriptors, 1),
                (Resource::Memory, CONNECTION_MEMORY),
            ];
            let Some(account) = self.budget().open(peer.ip().into(), costs) else {
                count(&tally.connections_refused);
                continue;
            };
            count(&tally.connections_accepted);
            let (service, admits, closing) = (self.clone(), admits.clone(), closing.clone());
            let tally = tally.clone();
            connections.spawn(async move {
                let ended = tokio::select! {
                    ended = service.serve_tcp_connection(tcp, peer, &account, &tally, admits, closing) => ended,
                    () = account.evicted() => Err(anyhow!("the server is full, and its address holds the most")),
                };
                if let Err(error) = ended {
                    tracing::debug!("TCP connection from {peer} failed: {:?}", error.to_string());
                }
            });
        }
        drop(listener);
        while connections.join_next().await.is_some() {}
    }

    async fn serve_tcp_connection(
        self,
        tcp: TcpStream,
        peer: SocketAddr,
        account: &Account,
        tally: &Arc<HttpsTally>,
        admits: impl Fn(IpAddr) -> bool,
        mut closing: watch::Receiver<bool>,
    ) -> Result<()> {
        let tcp = Socket::new(tcp, account.clone())?;
        let tls = timeout(TLS_HANDSHAKE_TIMEOUT, self.0.tcp_tls.accept(tcp)).await??;
        let (was_asked, has_paid) = (tokio::sync::Notify::new(), AtomicBool::new(false));
        let answer = service_fn(|request: Request<_>| {
            was_asked.notify_one();
            let is_admitted = admits(peer.ip());
            let has_room = has_paid.load(Relaxed)
                || account.take_until_close(Resource::Memory, OUTPUT_MEMORY, Need::Essential);
            has_paid.store(has_room, Relaxed);
            let (site, account) = (self.0.site.clone(), account.clone());
            async move {
                if !is_admitted {
                    return Err("its address is denied by now");
                }
                if !has_room {
                    return Err("there is no memory for a response");
                }
                Ok(respond(&site, request.map(drop), peer, &account, tally.clone()).await)
            }
        });
        let mut connection = pin!(
            http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(REQUEST_TIMEOUT)
                .max_header_size(MAX_HEADER_BYTES as usize)
                .max_buf_size(BUFFER_LEN as usize)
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
    account: &Account,
    tally: Arc<HttpsTally>,
) -> Response<StreamBody<impl Frames + use<>>> {
    let host = host(&request);
    let (response, charge) = match host {
        Ok(_) => site.respond(&request, account).await,
        Err(code) => (refusal(&request, code), None),
    };
    tally.responses.count(response.status());
    let mut logged = Entry::new(|| peer, &request, response.status());
    if let Some(entry) = &mut logged {
        entry.is_complete = response.body().len() == 0;
    }
    // The port that the client dialled, which a NAT rule may have changed on the way.
    let port = host.ok().flatten().and_then(|host| host.port_u16());
    let advice = format!("h3=\":{}\"; ma={ALT_SVC_SECONDS}", port.unwrap_or(443));
    with_header(response, header::ALT_SVC, &advice)
        .map(|body| StreamBody::new(frames(body, logged, charge, tally)))
}

/// RFC 9112, section 3.2: there is exactly one, and it is valid or empty. HTTP/1.0 may have none.
fn host(request: &Request<()>) -> Result<Option<Authority>, StatusCode> {
    let mut hosts = request.headers().get_all(header::HOST).iter();
    match (hosts.next(), hosts.next()) {
        (None, _) if request.version() == Version::HTTP_10 => Ok(None),
        (Some(host), None) if host.is_empty() => Ok(None),
        (Some(host), None) if !host.as_bytes().contains(&b'@') => {
            let host = Authority::try_from(host.as_bytes());
            host.map(Some).map_err(|_| StatusCode::BAD_REQUEST)
        }
        _ => Err(StatusCode::BAD_REQUEST),
    }
}

trait Frames: Stream<Item = io::Result<Frame<Bytes>>> + Send {}
impl<T: Stream<Item = io::Result<Frame<Bytes>>> + Send> Frames for T {}

fn frames(
    body: Body,
    logged: Option<Entry>,
    charge: Option<Charge>,
    tally: Arc<HttpsTally>,
) -> impl Frames {
    let state = (body, logged, charge, tally);
    stream::try_unfold(state, |(mut body, mut logged, charge, tally)| async move {
        let chunk = body.next_chunk(BUFFER_LEN).await?;
        (tally.responses).add_bytes(chunk.as_ref().map_or(0, Bytes::len) as u64);
        if let Some((entry, chunk)) = logged.as_mut().zip(chunk.as_ref()) {
            (entry.bytes, entry.is_complete) = (entry.bytes + chunk.len() as u64, body.len() == 0);
        }
        Ok(chunk.map(|chunk| (Frame::data(chunk), (body, logged, charge, tally))))
    })
}

/// A client's socket, with the kernel's buffers kept within what the client is charged. They count
/// against a cgroup's limit, and the kernel would let them grow to megabytes each way.
struct Socket {
    tcp: TcpStream,
    account: Account,
    /// What can be written before the send buffer needs a charge or a limit. `None` once it has one.
    prepaid: Option<usize>,
}

impl Socket {
    fn new(tcp: TcpStream, account: Account) -> io::Result<Self> {
        let options = SockRef::from(&tcp);
        options.set_tcp_nodelay(true)?;
        // This also ends a client that stops reading.
        options.set_tcp_user_timeout(Some(STALL_TIMEOUT))?;
        options.set_recv_buffer_size(BUFFER_LEN as usize)?;
        Ok(Self {
            tcp,
            account,
            prepaid: Some(2 * BUFFER_LEN as usize),
        })
    }

    fn note_written(&mut self, len: usize) -> io::Result<usize> {
        let Some(prepaid) = self.prepaid else {
            return Ok(len);
        };
        self.prepaid = prepaid.checked_sub(len);
        if self.prepaid.is_none()
            && !(self.account).take_until_close(Resource::Memory, LARGEST_SEND_BUFFER, Need::Speed)
        {
            SockRef::from(&self.tcp).set_send_buffer_size(BUFFER_LEN as usize)?;
        }
        Ok(len)
    }
}

/// After an orderly close, the kernel would keep what an evicted client has not taken.
impl Drop for Socket {
    fn drop(&mut self) {
        if self.account.is_closed() {
            let _ = SockRef::from(&self.tcp).set_linger(Some(Duration::ZERO));
        }
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let len = ready!(Pin::new(&mut self.tcp).poll_write_vectored(cx, slices))?;
        Poll::Ready(self.note_written(len))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_shutdown(cx)
    }
}
