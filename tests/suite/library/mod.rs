//! The library's public API: each way to serve and to dial, and the mistakes that a program can make.

mod acceptor;
mod bulk;
mod dialling;
mod given;
mod mistakes;
mod noq;
mod one_call;
mod privileges;
mod rotation;
mod sharing;
mod threads;
mod wildcards;
mod workers;

use std::{
    net::{SocketAddr, UdpSocket},
    sync::Arc,
};

use futures_util::future::join_all;
use quicpath_lab::Lab;
use socket2::{Domain, Socket, Type};

pub(crate) use crate::support::*;

/// Answers each stream with its own bytes. quinn and noq have the same names for this.
macro_rules! echo {
    ($incoming:expr) => {
        tokio::spawn(async move {
            let connection = $incoming.await.ok()?;
            while let Ok((mut send, mut receive)) = connection.accept_bi().await {
                tokio::spawn(async move { tokio::io::copy(&mut receive, &mut send).await });
            }
            Some(())
        })
    };
}
use echo;

async fn serve_echo(endpoint: quinn::Endpoint) -> Result<(), quicpath::BoxError> {
    while let Some(incoming) = endpoint.accept().await {
        echo!(incoming);
    }
    Ok(())
}

/// On the lab's server, with options that are set before it is bound.
fn given_socket(
    lab: &Lab,
    address: SocketAddr,
    set_up: impl Fn(&Socket) -> std::io::Result<()>,
) -> UdpSocket {
    let _there = lab.server.enter().unwrap();
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None).unwrap();
    set_up(&socket).unwrap();
    socket.bind(&address.into()).unwrap();
    socket.into()
}

/// Serves echoes by the one call, until the endpoint is closed.
fn serve_on(lab: &Lab, socket: UdpSocket) -> quinn::Endpoint {
    let _there = lab.server.enter().unwrap();
    let (config, runtime) = (Some(server_config()), Arc::new(quinn::TokioRuntime));
    let endpoint = quicpath::endpoint(Default::default(), config, socket, runtime).unwrap();
    tokio::spawn(serve_echo(endpoint.clone()));
    endpoint
}

/// Each has a port of its own, and all talk at once.
async fn expect_echoes(lab: &Lab, clients: usize, len: usize) {
    let talk = async |_| {
        let connection = Client::on(&lab.client).perf(V4).await;
        expect_echo(&connection, len).await;
    };
    join_all((0..clients).map(talk)).await;
}

/// Small ones until AF_XDP has received all of a round, and then one of this length. Large ones
/// again and again would be bulk.
async fn expect_echoes_by_xdp(lab: &Lab, clients: usize, len: usize) {
    let connect = async |_| Client::on(&lab.client).perf(V4).await;
    let connections = join_all((0..clients).map(connect)).await;
    let round = async |len| _ = join_all(connections.iter().map(|it| expect_echo(it, len))).await;
    expect_all_by_xdp(&lab.server, || round(1000)).await;
    round(len).await;
}

fn is_port_free(lab: &Lab) -> bool {
    let _there = lab.server.enter().unwrap();
    UdpSocket::bind("[::]:4433").is_ok()
}
