//! The QUIC perf protocol (draft-banks-quic-performance), on either engine.
//!
//! A request is a bidirectional stream: the size of the response as eight big-endian bytes, any
//! upload, and FIN. The server then sends that many bytes and FIN.

use std::{cell::Cell, rc::Rc};

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::task::spawn_local;

use crate::{
    budget::{Need, Resource},
    engine::{Connection, RecvStream, SendStream},
    input::Input,
};

/// The protocol's name in the TLS handshake.
pub const ALPN: &[u8] = b"perf";

static FILLER: [u8; 1 << 20] = [0; _];

/// The filler takes no memory, but quinn's record of each packet in flight takes an eighth as much.
const SENT_BYTES_PER_RECORD_BYTE: u64 = 8;
const FIRST_SEND_WINDOW: u64 = 128 << 10;
/// quinn's default.
const FULL_SEND_WINDOW: u64 = 10_000_000;
/// A hundred such responses fit in the first window.
const SMALL_RESPONSE: u64 = FIRST_SEND_WINDOW / 100;
/// For a task and quinn's two halves of a stream, each of the hundred times.
const REQUESTS_MEMORY: u64 = 100 << 10;
/// The connection's own charge covers this many requests at once.
const FEW_REQUESTS: usize = 8;

/// Why a request did not complete.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No stream could be opened.
    #[error(transparent)]
    Connection(#[from] quinn::ConnectionError),
    /// Sending failed.
    #[error(transparent)]
    Write(#[from] quinn::WriteError),
    /// Receiving failed.
    #[error(transparent)]
    Read(#[from] quinn::ReadError),
    /// The response was not of the size asked for.
    #[error("asked for {asked} bytes and got {got}")]
    #[allow(missing_docs, reason = "the message describes the fields")]
    WrongSize { asked: u64, got: u64 },
}

/// Answers requests until the connection ends.
pub async fn serve(connection: quinn::Connection) {
    while let Ok((send, receive)) = connection.accept_bi().await {
        // Whatever goes wrong with a stream is the client's to report.
        tokio::spawn(respond(send, receive, ()));
    }
}

pub(crate) async fn serve_within_budget(input: Rc<Input<impl Connection>>) {
    input.expect_uploads();
    input.quic.set_send_window(FIRST_SEND_WINDOW);
    let meter = Rc::new(Budgeted {
        input,
        has_full_window: Cell::new(false),
    });
    let mut has_paid_for_many = false;
    while let Ok((send, receive)) = meter.input.quic.accept_bi().await {
        if !has_paid_for_many && Rc::strong_count(&meter) > FEW_REQUESTS {
            let account = &meter.input.account;
            has_paid_for_many =
                account.take_until_close(Resource::Memory, REQUESTS_MEMORY, Need::Essential);
            if !has_paid_for_many {
                continue;
            }
        }
        // Most requests never wait, and need no task.
        let mut handler = Box::pin(respond(send, receive, meter.clone()));
        if handler.as_mut().now_or_never().is_none() {
            spawn_local(handler);
        }
    }
}

/// Is told what a request reads and is about to send. `()` takes no notice.
trait Meter {
    fn note_read(&self, _pieces: usize, _bytes: usize) {}
    fn prepare_to_send(&self, _len: u64) {}
}

impl Meter for () {}

/// Charges for a connection's windows. A request itself touches no lock that workers share.
struct Budgeted<C: Connection> {
    input: Rc<Input<C>>,
    has_full_window: Cell<bool>,
}

impl<C: Connection> Meter for Rc<Budgeted<C>> {
    fn note_read(&self, pieces: usize, bytes: usize) {
        self.input.note_read(pieces, bytes);
    }

    fn prepare_to_send(&self, len: u64) {
        let cost = FULL_SEND_WINDOW / SENT_BYTES_PER_RECORD_BYTE;
        if len > SMALL_RESPONSE
            && !self.has_full_window.get()
            && (self.input.account).take_until_close(Resource::Memory, cost, Need::Speed)
        {
            self.has_full_window.set(true);
            self.input.quic.set_send_window(FULL_SEND_WINDOW);
        }
    }
}

/// Sends `upload` bytes, then receives `download` bytes.
pub async fn request(
    connection: &impl Connection,
    upload: u64,
    download: u64,
) -> Result<(), Error> {
    let (mut send, mut receive) = connection.open_bi().await?;
    send.write_all(&download.to_be_bytes()).await?;
    fill(&mut send, upload).await?;
    match drain(&mut receive, &()).await? {
        got if got == download => Ok(()),
        got => Err(Error::WrongSize {
            asked: download,
            got,
        }),
    }
}

async fn respond(
    mut send: impl SendStream,
    mut receive: impl RecvStream,
    meter: impl Meter,
) -> Option<()> {
    let mut size = [0; 8];
    receive.read_exact(&mut size).await.ok()?;
    let size = u64::from_be_bytes(size);
    let upload = drain(&mut receive, &meter).await.ok()?;
    // With an upload, the rest of the size's frame is counted as a piece.
    meter.note_read(usize::from(upload == 0), 0);
    meter.prepare_to_send(size);
    fill(&mut send, size).await.ok()
}

async fn fill(send: &mut impl SendStream, mut left: u64) -> Result<(), quinn::WriteError> {
    while left > 0 {
        let len = left.min(FILLER.len() as u64);
        send.write_chunk(Bytes::from_static(&FILLER[..len as usize]))
            .await?;
        left -= len;
    }
    Ok(send.finish()?)
}

async fn drain(receive: &mut impl RecvStream, meter: &impl Meter) -> Result<u64, quinn::ReadError> {
    let (mut chunks, mut total) = ([const { Bytes::new() }; 16], 0);
    while let Some(count) = receive.read_chunks(&mut chunks).await? {
        let taken = chunks[..count].iter_mut().map(std::mem::take);
        let len: usize = taken.map(|chunk| chunk.len()).sum();
        total += len as u64;
        meter.note_read(count, len);
    }
    Ok(total)
}
