//! DNS over QUIC, with one answer for every query.
//!
//! The server is hickory-net's own. hickory-server, which is built on it, closes a connection after
//! 100 queries, and so before its flow is busy.

use std::{
    net::{Ipv6Addr, SocketAddr},
    sync::Arc,
};

use anyhow::{Context, Result};
use futures::{StreamExt, future::try_join};
use hickory_net::{
    proto::{
        op::{DnsRequest, DnsRequestOptions, Message, Query},
        rr::{Name, RData, Record, RecordType, rdata::A},
    },
    quic::{QuicClientStream, QuicServer, QuicStreams},
    xfer::DnsRequestSender,
};
use rustls::{
    crypto::aws_lc_rs::default_provider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
};
use socket2::{Domain, Socket, Type};
use tokio::net::UdpSocket;

use crate::{tls, traffic};

fn record() -> Result<Record> {
    let (name, address) = (Name::from_ascii("example.")?, A::new(192, 0, 2, 1));
    Ok(Record::from_rdata(name, 60, RData::A(address)))
}

/// As is usual for a name server, IPv6 has a socket of its own on the same port.
pub(crate) async fn serve(address: SocketAddr) -> Result<()> {
    let v6 = Socket::new(Domain::IPV6, Type::DGRAM.nonblocking(), None)?;
    v6.set_only_v6(true)?;
    v6.bind(&SocketAddr::from((Ipv6Addr::UNSPECIFIED, address.port())).into())?;
    let (v4, v6) = (
        UdpSocket::bind(address).await?,
        UdpSocket::from_std(v6.into())?,
    );
    try_join(accept(v4), accept(v6)).await.map(drop)
}

async fn accept(socket: UdpSocket) -> Result<()> {
    let identity = SingleCertAndKey::from(CertifiedKey::from_der(
        vec![CertificateDer::from_pem_file(tls::CERTIFICATE)?],
        PrivateKeyDer::from_pem_file(tls::KEY)?,
        &default_provider(),
    )?);
    let mut server = QuicServer::with_socket(socket, Arc::new(identity))?;
    while let Some((streams, _)) = server.next().await? {
        tokio::spawn(answer(streams));
    }
    Ok(())
}

async fn answer(mut streams: QuicStreams) -> Result<()> {
    while let Some(stream) = streams.next().await {
        let mut stream = stream?;
        let mut reply = Message::from_vec(&stream.receive_bytes().await?)?.into_response();
        reply.add_answer(record()?);
        stream.send(reply).await?;
    }
    Ok(())
}

pub(crate) async fn ask(address: SocketAddr) -> Result<()> {
    let builder = QuicClientStream::builder().crypto_config(tls::client("doq")?);
    let mut client = builder.build(address, tls::SERVER_NAME.into()).await?;
    let wanted = [record()?];
    let query = Query::query(wanted[0].name.clone(), RecordType::A);
    traffic::repeat(async |_| {
        let request = DnsRequest::from_query(query.clone(), DnsRequestOptions::default());
        let reply = (client.send_message(request).next().await).context("no reply")??;
        traffic::expect(&reply.answers[..], &wanted[..])
    })
    .await
}
