//! The library's servers in a lab.

use std::{any::Any, sync::Arc, time::Instant};

use quicpath::{Backend, BoxError, Builder, Datapath, Monitor, Socket, Worker};
use quicpath_app::perf;
use quicpath_lab::Lab;
use quinn::{
    Endpoint, TokioRuntime,
    congestion::{Controller, ControllerFactory},
    crypto::rustls::QuicServerConfig,
};

pub(crate) fn xdp() -> Builder {
    Builder::new().interface("eth0").backend(Backend::Xdp)
}

/// The builder for xdp, uring and udp.
pub(crate) fn each_back_end() -> [Builder; 3] {
    [Backend::Xdp, Backend::Uring, Backend::Udp].map(|it| xdp().backend(it))
}

pub(crate) fn server_tls() -> rustls::ServerConfig {
    let made = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    let mut tls = rustls::ServerConfig::builder_with_provider(
        rustls::crypto::aws_lc_rs::default_provider().into(),
    )
    .with_safe_default_protocol_versions()
    .unwrap()
    .with_no_client_auth()
    .with_single_cert(vec![made.cert.into()], made.signing_key.into())
    .unwrap();
    tls.alpn_protocols = vec![perf::ALPN.into()];
    tls
}

pub(crate) fn server_config() -> quinn::ServerConfig {
    quinn::ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(server_tls()).unwrap()))
}

pub(crate) fn bind(lab: &Lab, builder: Builder) -> Datapath {
    let _there = lab.server.enter().unwrap();
    builder.interface("eth0").bind().unwrap()
}

pub(crate) async fn serve_perf(endpoint: Endpoint, _: Worker) -> Result<(), BoxError> {
    while let Some(incoming) = endpoint.accept().await {
        tokio::spawn(perf::serve(incoming.await?));
    }
    Ok(())
}

/// The same for an endpoint without a worker, and for clients whose handshakes may fail.
pub(crate) fn spawn_perf(endpoint: Endpoint) {
    tokio::spawn(async move {
        while let Some(incoming) = endpoint.accept().await {
            tokio::spawn(async {
                if let Ok(connection) = incoming.await {
                    perf::serve(connection).await;
                }
            });
        }
    });
}

/// A server that the caller makes from one worker's socket.
pub(crate) fn endpoint_on(socket: Socket) -> Endpoint {
    let ((socket, config), runtime) = (socket.open().unwrap(), Arc::new(TokioRuntime));
    Endpoint::new_with_abstract_socket(config, Some(server_config()), socket, runtime).unwrap()
}

/// The sum of a counter over the workers.
pub(crate) fn total(monitor: &Monitor, name: &str) -> u64 {
    let workers = monitor.stats().unwrap().workers;
    workers.iter().map(|worker| worker.get(name).unwrap()).sum()
}

/// A congestion controller with a fixed window, and a call for each packet that is sent.
#[derive(Clone)]
pub(crate) struct FixedWindow(u64, Arc<dyn Fn() + Send + Sync>);

impl FixedWindow {
    pub(crate) fn new(window: u64, on_sent: impl Fn() + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self(window, Arc::new(on_sent)))
    }
}

impl Controller for FixedWindow {
    fn on_sent(&mut self, _: Instant, _: u64, _: u64) {
        self.1();
    }

    fn on_congestion_event(&mut self, _: Instant, _: Instant, _: bool, _: u64) {}

    fn on_mtu_update(&mut self, _: u16) {}

    fn window(&self) -> u64 {
        self.0
    }

    fn initial_window(&self) -> u64 {
        self.0
    }

    fn clone_box(&self) -> Box<dyn Controller> {
        Box::new(self.clone())
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}

impl ControllerFactory for FixedWindow {
    fn build(self: Arc<Self>, _: Instant, _: u16) -> Box<dyn Controller> {
        self.clone_box()
    }
}
