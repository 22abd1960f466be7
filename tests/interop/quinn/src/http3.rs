//! Requests over one HTTP/3 connection.

use std::fs;

use anyhow::{Result, ensure};
use bytes::{BufMut, Bytes};
use h3::{
    client::SendRequest,
    error::{Code, StreamError},
};
use http::{Method, Request, header};

#[derive(Clone)]
pub(crate) struct Http3 {
    quic: quinn::Connection,
    requests: SendRequest<h3_quinn::OpenStreams, Bytes>,
    name: String,
}

impl Http3 {
    pub(crate) async fn over(quic: quinn::Connection, name: &str) -> Result<Self> {
        let (mut driver, requests) =
            h3::client::new(h3_quinn::Connection::new(quic.clone())).await?;
        tokio::spawn(async move { driver.wait_idle().await });
        Ok(Self {
            quic,
            requests,
            name: name.into(),
        })
    }

    pub(crate) async fn save(&self, file: &str) -> Result<()> {
        self.ask("plain", file).await
    }

    /// Fails unless the status is the one that `behaviour` calls for.
    pub(crate) async fn ask(&self, behaviour: &str, file: &str) -> Result<()> {
        let request = Request::get(format!("https://{}/{file}", self.name));
        let (request, upload, status) = match behaviour {
            "revalidate" => (request.header(header::IF_NONE_MATCH, "*"), 0, 304),
            "post" => (request.method(Method::POST), 10, 405),
            "long-post" => (request.method(Method::POST), 2_000_000, 405),
            _ => (request, 0, 200),
        };
        let mut stream = (self.requests.clone().send_request(request.body(())?)).await?;
        let sent = async {
            if upload > 0 {
                stream.send_data(vec![0; upload].into()).await?;
            }
            stream.finish().await
        };
        match sent.await {
            // RFC 9114, section 4.1: the server needs no more of the request.
            Err(StreamError::RemoteTerminate { code, .. }) if code == Code::H3_NO_ERROR => {}
            sent => sent?,
        }
        let got = stream.recv_response().await?.status();
        ensure!(got == status, "{file}: {got}, and not {status}");
        let mut body = Vec::new();
        while let Some(chunk) = stream.recv_data().await? {
            body.put(chunk);
        }
        Ok(fs::write(file, body)?)
    }

    pub(crate) fn close(self) {
        let no_error = Code::H3_NO_ERROR.value() as u32;
        self.quic.close(no_error.into(), b"");
    }
}
