//! Converts quinn's numbers and errors to h3's.

use std::{sync::Arc, task::Poll};

use h3::quic::{ConnectionErrorIncoming, StreamErrorIncoming, StreamId};
use quinn::{ConnectionError, ReadError, VarInt, WriteError};

pub(super) type Polled<T, E = StreamErrorIncoming> = Poll<Result<T, E>>;

pub(super) fn var_int(code: u64) -> VarInt {
    VarInt::from_u64(code).unwrap_or(VarInt::MAX)
}

pub(super) fn stream_id(id: quinn::StreamId) -> StreamId {
    StreamId::try_from(u64::from(id)).expect("both crates take any 62 bits")
}

pub(super) fn connection_error(error: ConnectionError) -> ConnectionErrorIncoming {
    match error {
        ConnectionError::ApplicationClosed(close) => ConnectionErrorIncoming::ApplicationClose {
            error_code: close.error_code.into(),
        },
        ConnectionError::TimedOut => ConnectionErrorIncoming::Timeout,
        other => ConnectionErrorIncoming::Undefined(Arc::new(other)),
    }
}

pub(super) fn connection_lost(error: ConnectionError) -> StreamErrorIncoming {
    let connection_error = connection_error(error);
    StreamErrorIncoming::ConnectionErrorIncoming { connection_error }
}

pub(super) fn read_error(error: ReadError) -> StreamErrorIncoming {
    match error {
        ReadError::Reset(code) => terminated(code),
        ReadError::ConnectionLost(error) => connection_lost(error),
        other => StreamErrorIncoming::Unknown(other.into()),
    }
}

pub(super) fn write_error(error: WriteError) -> StreamErrorIncoming {
    match error {
        WriteError::Stopped(code) => terminated(code),
        WriteError::ConnectionLost(error) => connection_lost(error),
        other => StreamErrorIncoming::Unknown(other.into()),
    }
}

fn terminated(code: VarInt) -> StreamErrorIncoming {
    let error_code = code.into();
    StreamErrorIncoming::StreamTerminated { error_code }
}
