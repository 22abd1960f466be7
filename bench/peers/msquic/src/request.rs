//! One stream of the perf protocol. No payload is copied here.

use std::{
    cell::{Cell, OnceCell},
    ffi::c_void,
    mem::ManuallyDrop,
    ptr, slice,
};

use msquic::{
    Api, BufferRef, SendFlags, StatusCode, Stream, StreamEvent, StreamShutdownFlags,
    ffi::{HQUIC, QUIC_STATUS, QUIC_STREAM_EVENT},
};
use peer_common::{FILLER, SizeReader};

/// A send completes when it is acknowledged, so this many must cover the client's window.
const PENDING_SENDS: usize = 10;

/// A stream's events come on one thread, but a call to msquic can raise one inside another:
/// hence the cells.
struct Request {
    reader: Cell<SizeReader>,
    /// Has a value from the end of the upload until the FIN is queued.
    unsent: Cell<Option<u64>>,
    /// msquic refers to these two until the sends complete.
    whole_chunk: BufferRef,
    last_chunk: OnceCell<BufferRef>,
}

pub(crate) fn accept(stream: &Stream) {
    let request = Box::into_raw(Box::new(Request {
        reader: Cell::default(),
        unsent: Cell::default(),
        whole_chunk: FILLER.as_slice().into(),
        last_chunk: OnceCell::new(),
    }));
    let handler = on_event as *const c_void;
    // SAFETY: the handle is open, and `on_event` is a stream callback whose context is a `Request`.
    unsafe { Api::set_callback_handler(stream.as_raw(), handler, request.cast()) };
}

extern "C" fn on_event(
    handle: HQUIC,
    request: *mut Request,
    event: &mut QUIC_STREAM_EVENT,
) -> QUIC_STATUS {
    match event.into() {
        StreamEvent::ShutdownComplete { .. } => {
            let close = Api::get_ffi().StreamClose.expect("the table is full");
            // SAFETY: this is the stream's last event, so every send has completed and nothing
            // else holds the handle or the box that `accept` made.
            unsafe {
                close(handle);
                drop(Box::from_raw(request));
            }
        }
        event => {
            // SAFETY: both live until the last event, and `ManuallyDrop` leaves the handle open.
            let (request, stream) =
                unsafe { (&*request, ManuallyDrop::new(Stream::from_raw(handle))) };
            request.handle(&stream, event);
        }
    }
    StatusCode::QUIC_STATUS_SUCCESS.into()
}

impl Request {
    fn handle(&self, stream: &Stream, event: StreamEvent) {
        match event {
            StreamEvent::Receive { buffers, .. } => {
                let mut reader = self.reader.get();
                for buffer in buffers {
                    reader.read(buffer.as_bytes());
                }
                self.reader.set(reader);
            }
            StreamEvent::PeerSendShutdown => match self.reader.get().size() {
                Some(size) => {
                    self.unsent.set(Some(size));
                    (0..PENDING_SENDS).for_each(|_| self.send_next(stream));
                }
                None => self.abort(stream),
            },
            StreamEvent::SendComplete {
                cancelled: false, ..
            } => self.send_next(stream),
            StreamEvent::PeerSendAborted { .. } | StreamEvent::PeerReceiveAborted { .. } => {
                self.abort(stream);
            }
            _ => {}
        }
    }

    fn send_next(&self, stream: &Stream) {
        let Some(unsent) = self.unsent.take() else {
            return;
        };
        let (chunk, flags) = if unsent > FILLER.len() as u64 {
            self.unsent.set(Some(unsent - FILLER.len() as u64));
            (&self.whole_chunk, SendFlags::NONE)
        } else {
            let rest = || FILLER[..unsent as usize].into();
            (self.last_chunk.get_or_init(rest), SendFlags::FIN)
        };
        // SAFETY: the bytes are static, and `chunk` stays unchanged until the stream's last event.
        if unsafe { stream.send(slice::from_ref(chunk), flags, ptr::null()) }.is_err() {
            self.abort(stream);
        }
    }

    fn abort(&self, stream: &Stream) {
        self.unsent.set(None);
        // Whatever goes wrong with a stream is the client's to report.
        _ = stream.shutdown(StreamShutdownFlags::ABORT, 0);
    }
}
