//! DATAGRAM frames: echoed, or passed on to every other connection of the fan-out.

use std::{
    ffi::c_void,
    mem::ManuallyDrop,
    slice,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use msquic::{BufferRef, Connection, DatagramSendState, SendFlags, ffi::HQUIC};

/// A connection leaves this before its handle is closed.
static FAN_OUT: Mutex<Vec<Member>> = Mutex::new(Vec::new());

#[derive(PartialEq)]
struct Member(HQUIC);

// SAFETY: msquic takes calls on a connection from any thread.
unsafe impl Send for Member {}

/// One copy for all its receivers. Each send holds a reference, until msquic is done with it.
struct Payload {
    buffer: BufferRef,
    _bytes: Vec<u8>,
}

// SAFETY: `buffer` points into `_bytes`, and neither ever changes.
unsafe impl Send for Payload {}
// SAFETY: as above.
unsafe impl Sync for Payload {}

pub(crate) fn join_fan_out(connection: HQUIC) {
    members().push(Member(connection));
}

pub(crate) fn leave_fan_out(connection: HQUIC) {
    members().retain(|member| member.0 != connection);
}

/// Only for the callback of `sender`.
pub(crate) fn pass_on(sender: HQUIC, datagram: &[u8]) {
    let bytes = datagram.to_vec();
    let payload = Arc::new(Payload {
        buffer: bytes.as_slice().into(),
        _bytes: bytes,
    });
    let members = members();
    if !members.contains(&Member(sender)) {
        return send(sender, payload);
    }
    for member in members.iter().filter(|member| member.0 != sender) {
        send(member.0, payload.clone());
    }
}

/// Only for the context and the state of a `DatagramSendStateChanged` event.
pub(crate) fn note_progress(context: *const c_void, state: &DatagramSendState) {
    use DatagramSendState::{Acknowledged, AcknowledgedSpurious, Canceled, LostDiscarded};
    if matches!(
        state,
        Acknowledged | AcknowledgedSpurious | Canceled | LostDiscarded
    ) {
        // SAFETY: `send` made the context, and a send reaches one of these states once.
        drop(unsafe { Arc::from_raw(context.cast::<Payload>()) });
    }
}

fn members() -> MutexGuard<'static, Vec<Member>> {
    FAN_OUT.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A datagram that cannot be sent is the client's to count as lost.
fn send(connection: HQUIC, payload: Arc<Payload>) {
    let payload = Arc::into_raw(payload);
    // SAFETY: the handle is a member's or that of the running callback, so it is open, and
    // `ManuallyDrop` leaves it so. The payload lives until `note_progress`, which a send that
    // fails here never reaches.
    unsafe {
        let connection = ManuallyDrop::new(Connection::from_raw(connection));
        let buffers = slice::from_ref(&(*payload).buffer);
        if (connection.datagram_send(buffers, SendFlags::NONE, payload.cast())).is_err() {
            drop(Arc::from_raw(payload));
        }
    }
}
