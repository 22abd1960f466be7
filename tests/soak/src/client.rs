//! A stock quinn client that makes one connection after another, and checks every byte in both directions.

use std::{
    io::BufWriter,
    net::{IpAddr, UdpSocket},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest::SHA256;
use fastrand::Rng;
use futures_util::future::try_join_all;
use quicpath_app::{
    Trust, digest,
    fetch::{self, Fetcher},
};
use quicpath_lab::{SERVER_V4, SERVER_V6};
use quinn::{
    Connection, Endpoint, QlogConfig, TokioRuntime, TransportConfig,
    crypto::rustls::QuicClientConfig,
};
use tempfile::NamedTempFile;
use tokio::time::{sleep, timeout};

use crate::{Soak, faults::millis, server::PORT, site::File, tally::Event};

/// For the transfers of one visit. Faults delay it by seconds.
const TIMEOUT: Duration = Duration::from_secs(90);

#[derive(Debug, Clone, Copy)]
enum Visit {
    Download,
    MigrateInDownload,
    AbandonDownload,
    Upload,
    /// Small requests for a whole round. Other visits are mostly too short for a lease.
    Stay,
}

pub(crate) struct Client<'a> {
    soak: Soak<'a>,
    rng: Rng,
}

impl<'a> Client<'a> {
    pub(crate) fn new(soak: Soak<'a>, rng: Rng) -> Self {
        Self { soak, rng }
    }

    pub(crate) async fn run(mut self, is_over: &AtomicBool) -> Result<()> {
        let endpoint = self.endpoint()?;
        let mut visits = [
            Visit::Download,
            Visit::MigrateInDownload,
            Visit::AbandonDownload,
            Visit::Upload,
        ];
        while !is_over.load(Relaxed) {
            self.rng.shuffle(&mut visits);
            for visit in visits {
                self.visit(&endpoint, visit, is_over).await?;
                sleep(millis(&mut self.rng, 0..300)).await;
            }
        }
        endpoint.wait_idle().await;
        Ok(())
    }

    pub(crate) async fn run_as_regular(mut self, is_over: &AtomicBool) -> Result<()> {
        let endpoint = self.endpoint()?;
        while !is_over.load(Relaxed) {
            self.visit(&endpoint, Visit::Stay, is_over).await?;
        }
        endpoint.wait_idle().await;
        Ok(())
    }

    /// Keeps the connection's qlog if it fails. That counts time from the same start as the journal.
    async fn visit(
        &mut self,
        endpoint: &Endpoint,
        visit: Visit,
        is_over: &AtomicBool,
    ) -> Result<()> {
        let address: IpAddr = if self.rng.bool() {
            SERVER_V4.into()
        } else {
            SERVER_V6.into()
        };
        let protocol = match visit {
            Visit::Upload => digest::ALPN,
            _ => fetch::ALPN,
        };
        let (soak, start) = (self.soak, self.soak.seconds());
        let (qlog, mut logging) = (NamedTempFile::with_suffix(".sqlog")?, QlogConfig::default());
        logging.writer(Box::new(BufWriter::new(qlog.reopen()?)));
        logging.start_time(soak.start);
        let (mut config, mut transport) = (config(protocol)?, TransportConfig::default());
        // A server that could not validate a new path returns to the old one, until it hears again.
        transport.keep_alive_interval(Some(Duration::from_secs(1)));
        transport.qlog_stream(logging.into_stream());
        config.transport_config(transport.into());

        let handshake = (endpoint.connect_with(config, (address, PORT).into(), "localhost")?).await;
        let time = start..soak.seconds();
        soak.journal.add_handshake(time.clone());
        let is_excused = handshake.is_err() && soak.journal.explains(&time);
        let outcome = match handshake {
            Ok(connection) => self.act(endpoint, &connection, visit, is_over).await,
            Err(error) => Err(error).context("the handshake failed"),
        };
        let Err(error) = outcome else { return Ok(()) };
        let path = qlog.keep()?.1;
        let failure =
            format!("{visit:?} at {address}, begun at {start:.1} s, failed: see {path:?}");
        if is_excused {
            println!("{failure}. Each attempt at its handshake met a fault.");
            return Ok(());
        }
        Err(error.context(failure))
    }

    async fn act(
        &mut self,
        endpoint: &Endpoint,
        quic: &Connection,
        visit: Visit,
        is_over: &AtomicBool,
    ) -> Result<()> {
        self.soak.tally.add(Event::Connection, 1);
        match visit {
            Visit::Stay => self.stay(quic, is_over).await?,
            Visit::Upload => timeout(TIMEOUT, self.upload(quic)).await??,
            _ => timeout(TIMEOUT, self.browse(endpoint, quic, visit)).await??,
        }
        quic.close(0x100u32.into(), b"");
        Ok(())
    }

    async fn stay(&mut self, quic: &Connection, is_over: &AtomicBool) -> Result<()> {
        let (soak, fetcher) = (self.soak, Fetcher::new(quic.clone()).await?);
        while !is_over.load(Relaxed) {
            let file = soak.site.small_file(&mut self.rng);
            let download = Download::start(soak, fetcher.clone(), file);
            timeout(TIMEOUT, async { download.await?.finish().await }).await??;
            sleep(Duration::from_millis(2)).await;
        }
        Ok(())
    }

    async fn browse(&mut self, endpoint: &Endpoint, quic: &Connection, visit: Visit) -> Result<()> {
        let (soak, fetcher) = (self.soak, Fetcher::new(quic.clone()).await?);
        if let Visit::MigrateInDownload | Visit::AbandonDownload = visit {
            let file = soak.site.long_file();
            let mut download = Download::start(soak, fetcher.clone(), file).await?;
            download.read_to(self.rng.usize(1..1 << 20)).await?;
            if let Visit::MigrateInDownload = visit {
                // A new port is as likely to hash to the other queue as to the same one.
                endpoint.rebind(self.socket()?)?;
                download.finish().await?;
                soak.tally.add(Event::Migration, 1);
            } else {
                soak.tally.add(Event::AbandonedDownload, 1);
            }
        }
        let downloads = (0..self.rng.u8(1..=8)).map(|_| {
            let download =
                Download::start(soak, fetcher.clone(), soak.site.any_file(&mut self.rng));
            async { download.await?.finish().await }
        });
        try_join_all(downloads).await.map(drop)
    }

    async fn upload(&mut self, connection: &Connection) -> Result<()> {
        let upload = &self.soak.site.long_file().contents;
        let upload = &upload[..self.rng.usize(1..upload.len())];
        let expected = aws_lc_rs::digest::digest(&SHA256, upload);
        let (mut send, mut receive) = connection.open_bi().await?;
        send.write_all(upload).await?;
        send.finish()?;
        let reply = receive.read_to_end(SHA256.output_len()).await?;
        ensure!(reply == expected.as_ref(), "wrong bytes in an upload");
        let tally = self.soak.tally;
        tally.add(Event::Upload, 1);
        tally.add(Event::ByteUploaded, upload.len() as u64);
        Ok(())
    }

    fn endpoint(&self) -> Result<Endpoint> {
        let (socket, runtime) = (self.socket()?, Arc::new(TokioRuntime));
        Ok(Endpoint::new(Default::default(), None, socket, runtime)?)
    }

    fn socket(&self) -> Result<UdpSocket> {
        let _there = self.soak.lab.client.enter()?;
        Ok(UdpSocket::bind("[::]:0")?)
    }
}

pub(crate) fn config(protocol: &[u8]) -> Result<quinn::ClientConfig> {
    let tls = Trust::Anyone.client_config(protocol)?;
    Ok(quinn::ClientConfig::new(Arc::new(
        QuicClientConfig::try_from(tls)?,
    )))
}

struct Download<'a> {
    soak: Soak<'a>,
    file: &'a File,
    response: fetch::Response,
    offset: usize,
}

impl<'a> Download<'a> {
    async fn start(soak: Soak<'a>, mut fetcher: Fetcher, file: &'a File) -> Result<Self> {
        let uri = format!("https://localhost/{}", file.name).parse()?;
        let response = fetcher.get(uri).await?;
        let status = response.head.status;
        ensure!(status == 200, "{} got {status}", file.name);
        Ok(Self {
            soak,
            file,
            response,
            offset: 0,
        })
    }

    /// Reads and compares until it has at least `len` bytes, or the body ends.
    async fn read_to(&mut self, len: usize) -> Result<()> {
        while self.offset < len
            && let Some(chunk) = self.response.next_chunk().await?
        {
            let range = self.offset..self.offset + chunk.len();
            ensure!(
                self.file.contents.get(range.clone()) == Some(&chunk),
                "wrong bytes in {range:?} of {}",
                self.file.name
            );
            self.offset = range.end;
            self.soak.tally.add(Event::ByteCompared, chunk.len() as u64);
        }
        Ok(())
    }

    async fn finish(mut self) -> Result<()> {
        self.read_to(usize::MAX).await?;
        let (name, got) = (&self.file.name, self.offset);
        ensure!(got == self.file.contents.len(), "{name} ended at {got}");
        self.soak.tally.add(Event::Download, 1);
        Ok(())
    }
}
