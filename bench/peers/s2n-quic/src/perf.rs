//! The server's side of the perf protocol. No payload is copied here.

use std::mem;

use bytes::Bytes;
use peer_common::{FILLER, SizeReader};
use s2n_quic::{Connection, stream::BidirectionalStream};

pub(crate) async fn serve(mut connection: Connection) {
    while let Ok(Some(stream)) = connection.accept_bidirectional_stream().await {
        // Whatever goes wrong with a stream is the client's to report.
        tokio::spawn(respond(stream));
    }
}

async fn respond(mut stream: BidirectionalStream) -> Option<()> {
    let mut left = read_request(&mut stream).await?;
    while left > 0 {
        let len = left.min(FILLER.len() as u64);
        let chunk = Bytes::from_static(&FILLER[..len as usize]);
        stream.send(chunk).await.ok()?;
        left -= len;
    }
    stream.finish().ok()
}

/// Reads to the end of the upload, and returns the size of the response.
async fn read_request(stream: &mut BidirectionalStream) -> Option<u64> {
    let (mut chunks, mut reader) = ([const { Bytes::new() }; 16], SizeReader::default());
    loop {
        let (count, is_open) = stream.receive_vectored(&mut chunks).await.ok()?;
        for chunk in &mut chunks[..count] {
            reader.read(&mem::take(chunk));
        }
        if !is_open {
            return reader.size();
        }
    }
}
