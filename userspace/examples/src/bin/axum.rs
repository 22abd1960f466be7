//! An axum router over HTTP/3. SIGHUP loads a renewed certificate, and Ctrl-C drains the server.
//!
//! Step 3: a closure runs on each worker, so a request never leaves the thread that has its packets.

use anyhow::Result;
use axum::{
    Router,
    body::Body,
    extract::Path,
    http::{Request, request::Parts},
    middleware::map_request,
    routing::{get, post},
};
use bytes::Bytes;
use quicpath::Worker;
use quicpath_examples::Args;
use quinn::Incoming;
use tokio::signal::unix::{SignalKind, signal};

const ALPN: &str = "h3";

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args = Args::read()?;
    let router = Router::new()
        .route(
            "/hello/{name}",
            get(async |Path(name): Path<String>| format!("Hello, {name}!\n")),
        )
        .route("/echo", post(async |body: Bytes| body))
        .layer(map_request(read_to_the_end));
    let (mut hang_up, mut interrupt) = (
        signal(SignalKind::hangup())?,
        signal(SignalKind::interrupt())?,
    );

    let (config, datapath) = (args.server_config(ALPN)?, args.builder().bind()?);
    let address = datapath.local_addrs()[0];
    let server = datapath.serve(config, move |endpoint, worker| {
        let router = router.clone();
        async move {
            while let Some(incoming) = endpoint.accept().await {
                tokio::spawn(serve(incoming, router.clone(), worker.clone()));
            }
            Ok(())
        }
    })?;
    println!("ready on {address}");

    loop {
        tokio::select! {
            result = server.finished() => return Ok(result?),
            _ = interrupt.recv() => server.shutdown(),
            _ = hang_up.recv() => match args.server_config(ALPN) {
                Ok(config) => {
                    server.set_server_config(config);
                    tracing::info!("the certificate is reloaded");
                }
                Err(error) => tracing::error!("the old certificate stays: {error:#}"),
            },
        }
    }
}

/// quinn stops a stream that is dropped unread with the code 0, which curl takes for a failure.
async fn read_to_the_end(head: Parts, body: Bytes) -> Request<Body> {
    Request::from_parts(head, body.into())
}

async fn serve(incoming: Incoming, router: Router, worker: Worker) -> Result<()> {
    let mut http = h3::server::Connection::new(h3_quinn::Connection::new(incoming.await?)).await?;
    let mut has_said_goodbye = false;
    loop {
        tokio::select! {
            request = http.accept() => match request? {
                Some(request) => _ = tokio::spawn(h3_axum::serve_h3_with_axum(router.clone(), request)),
                None => return Ok(()),
            },
            () = worker.stopping(), if !has_said_goodbye => {
                has_said_goodbye = true;
                http.shutdown(0).await?;
            }
        }
    }
}
