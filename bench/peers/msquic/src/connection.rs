//! One connection, which msquic hands over to us and we close after its last event.
//!
//! The handlers here and in `request` are plain C callbacks, because the crate's closures must not
//! close their own handle.

use std::{ffi::c_void, ptr};

use msquic::{
    Api, Configuration, Connection, ConnectionEvent, Settings, Status, StatusCode,
    ffi::{self, HQUIC, QUIC_CONNECTION_EVENT, QUIC_STATUS},
};
use peer_common::FAN_OUT_ALPN;

use crate::{configuration::STREAM_WINDOW, datagrams, request};

pub(crate) fn accept(connection: &Connection, configuration: &Configuration) -> Result<(), Status> {
    // If this fails, msquic keeps the connection and frees it.
    connection.set_configuration(configuration)?;
    let handler = on_event as *const c_void;
    // SAFETY: the handle is open, and `on_event` is a connection callback that needs no context.
    unsafe { Api::set_callback_handler(connection.as_raw(), handler, ptr::null()) };
    Ok(())
}

extern "C" fn on_event(
    handle: HQUIC,
    _: *mut c_void,
    event: &QUIC_CONNECTION_EVENT,
) -> QUIC_STATUS {
    match event.into() {
        ConnectionEvent::PeerStreamStarted { stream, .. } => request::accept(&stream),
        ConnectionEvent::DatagramReceived { buffer, .. } => {
            datagrams::pass_on(handle, buffer.as_bytes())
        }
        ConnectionEvent::DatagramSendStateChanged {
            client_context,
            state,
        } => datagrams::note_progress(client_context, &state),
        ConnectionEvent::Connected {
            negotiated_alpn, ..
        } => {
            if negotiated_alpn == FAN_OUT_ALPN {
                datagrams::join_fan_out(handle);
            }
            if let Err(status) = stop_window_growth(handle).and_then(|()| send_ticket(handle)) {
                eprintln!("cannot set a connection up: {status}");
            }
        }
        ConnectionEvent::ShutdownComplete { .. } => {
            datagrams::leave_fan_out(handle);
            let close = Api::get_ffi().ConnectionClose.expect("the table is full");
            // SAFETY: this is the connection's last event, and nothing else holds its handle.
            unsafe { close(handle) };
        }
        _ => {}
    }
    StatusCode::QUIC_STATUS_SUCCESS.into()
}

/// msquic doubles a stream's window until it reaches the connection's setting. Lowering that after
/// the handshake stops it, and takes back none of the connection's credit.
fn stop_window_growth(handle: HQUIC) -> Result<(), Status> {
    let settings = Settings::new().set_ConnFlowControlWindow(STREAM_WINDOW);
    let settings = settings.as_ffi_ref();
    let (len, buffer) = (size_of_val(settings) as u32, ptr::from_ref(settings).cast());
    // SAFETY: the handle is open during its callback, and msquic copies the settings.
    unsafe { Api::set_param(handle, ffi::QUIC_PARAM_CONN_SETTINGS, len, buffer) }
}

fn send_ticket(handle: HQUIC) -> Result<(), Status> {
    let send = (Api::get_ffi().ConnectionSendResumptionTicket).expect("the table is full");
    // Saying that no other ticket follows frees the TLS state.
    let last = ffi::QUIC_SEND_RESUMPTION_FLAGS_QUIC_SEND_RESUMPTION_FLAG_FINAL;
    // SAFETY: the handle is open during its callback, and the ticket holds no data of ours.
    Status::ok_from_raw(unsafe { send(handle, last, 0, ptr::null()) })
}
