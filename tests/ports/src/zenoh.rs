//! Echoes on one of zenoh's QUIC links.

use std::net::SocketAddr;

use anyhow::{Error, Result};
use zenoh_link_commons::{LinkManagerUnicastTrait, LinkUnicast};
use zenoh_link_quic::LinkManagerUnicastQuic;

use crate::{
    tls::{AUTHORITY, CERTIFICATE, KEY},
    traffic::{self, REQUEST_LEN},
};

pub(crate) async fn serve(address: SocketAddr) -> Result<()> {
    let locator = format!(
        "quic/{address}#listen_certificate_file={CERTIFICATE};listen_private_key_file={KEY}"
    );
    let (accepted, links) = flume::bounded(1);
    let manager = LinkManagerUnicastQuic::new(accepted);
    let listener = manager.new_listener(locator.parse().map_err(Error::from_boxed)?);
    listener.await.map_err(Error::from_boxed)?;
    loop {
        tokio::spawn(echo(links.recv_async().await?));
    }
}

async fn echo(link: LinkUnicast) -> Result<()> {
    loop {
        write(&link, &read(&link).await?).await?;
    }
}

pub(crate) async fn ask(address: SocketAddr) -> Result<()> {
    let locator =
        format!("quic/{address}#root_ca_certificate_file={AUTHORITY};verify_name_on_connect=false");
    let manager = LinkManagerUnicastQuic::new(flume::bounded(1).0);
    let link = manager.new_link(locator.parse().map_err(Error::from_boxed)?);
    let link = link.await.map_err(Error::from_boxed)?;
    traffic::repeat(async |text| {
        write(&link, text).await?;
        traffic::expect(&read(&link).await?[..], text)
    })
    .await
}

async fn read(link: &LinkUnicast) -> Result<[u8; REQUEST_LEN]> {
    let mut text = [0; REQUEST_LEN];
    (link.read_exact(&mut text, None).await).map_err(Error::from_boxed)?;
    Ok(text)
}

async fn write(link: &LinkUnicast, text: &[u8]) -> Result<()> {
    link.write_all(text, None).await.map_err(Error::from_boxed)
}
