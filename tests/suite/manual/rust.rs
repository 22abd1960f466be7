//! The manual's Rust blocks compile: each has a copy here, in a function that supplies its variables.

use super::{expect_none, page::Page};

#[rustfmt::skip]
#[expect(dead_code, unused_variables, reason = "they need only compile")]
mod copies {
    use std::{net::{Ipv6Addr, SocketAddr}, sync::Arc};

    use quicpath::{BoxError, Builder, FallbackKind, Monitor, Socket};
    use quinn::ServerConfig;

    async fn serve(_: quinn::Incoming) {}

    fn one_call(address: SocketAddr, config: ServerConfig) -> Result<(), BoxError> {
        let builder = quicpath::Builder::new().interface("eth0").listen(address).workers(1);
        let endpoint = builder.observe(None).bind()?.into_server(config)?;
        Ok(())
    }

    fn rotation(datapath: quicpath::Datapath, config: ServerConfig, new_config: ServerConfig) -> Result<(), BoxError> {
        let keys = datapath.keys();
        let endpoint = datapath.into_server(config)?;
        endpoint.set_server_config(Some(keys.apply(new_config)));
        Ok(())
    }

    async fn all_cores(address: SocketAddr, config: ServerConfig) -> Result<(), BoxError> {
        let builder = quicpath::Builder::new().interface("eth0").listen(address);
        let acceptor = builder.bind()?.into_acceptor(config)?;
        while let Some(incoming) = acceptor.accept().await {
            tokio::spawn(serve(incoming));      // an ordinary quinn::Incoming
        }
        acceptor.finished().await?;
        Ok(())
    }

    async fn workers(address: SocketAddr, config: ServerConfig) -> Result<(), BoxError> {
        let builder = quicpath::Builder::new().interface("eth0").listen(address);
        let server = builder.bind()?.serve(config, |endpoint, _worker| async move {
            while let Some(incoming) = endpoint.accept().await {
                tokio::spawn(serve(incoming));  // stays on this worker
            }
            Ok(())
        })?;
        server.finished().await?;
        Ok(())
    }

    fn observing(builder: Builder) -> Result<(), BoxError> {
        let datapath = builder.observe(Some("127.0.0.1:9100".parse()?)).bind()?;
        Ok(())
    }

    fn fallbacks(monitor: &Monitor) -> Result<(), BoxError> {
        if let Some(fallback) = monitor.fallbacks().iter().find(|it| it.kind == FallbackKind::Xdp) {
            return Err(format!("this host is too slow: {}", fallback.cause).into());
        }
        Ok(())
    }

    fn dialling() -> Result<(), BoxError> {
        let builder = quicpath::Builder::new().interface("eth0").dial_from(Ipv6Addr::UNSPECIFIED.into());
        let endpoint = builder.bind()?.into_client()?;
        Ok(())
    }

    fn upgrading(address: SocketAddr) -> Result<(), BoxError> {
        let builder = quicpath::Builder::new().interface("eth0").listen(address).upgradable(true);
        let datapath = match quicpath::Predecessor::find(address, None)? {
            Some(predecessor) => builder.take_over(predecessor)?,
            None => builder.bind()?,
        };
        Ok(())
    }

    fn own_threads(socket: Socket, config: ServerConfig) -> Result<(), BoxError> {
        let (socket, endpoint_config) = socket.open()?;
        let runtime = Arc::new(quinn::TokioRuntime);
        let endpoint = quinn::Endpoint::new_with_abstract_socket(endpoint_config, Some(config), socket, runtime)?;
        Ok(())
    }
}

#[test]
fn every_rust_block_has_a_copy_that_compiles() {
    let words = |text: &str| Vec::from_iter(text.split_whitespace()).join(" ");
    let copies = words(include_str!("rust.rs"));
    let mut blocks = Vec::from_iter(Page::all().into_iter().flat_map(|page| page.blocks));
    blocks.retain(|block| block.language.starts_with("rust"));
    assert!(!blocks.is_empty());
    blocks.retain(|block| !copies.contains(&words(&block.text)));
    let faults = (blocks.iter()).map(|block| format!("{}: copy it to {}", block.place, file!()));
    expect_none(&Vec::from_iter(faults));
}
