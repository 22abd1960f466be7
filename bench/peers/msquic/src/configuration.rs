//! The TLS and transport settings of a connection.

use std::{path::Path, ptr};

use anyhow::{Context, Result};
use msquic::{
    Api, BufferRef, CertificateFile, Configuration, Credential, CredentialConfig, Registration,
    ServerResumptionLevel, Settings, ffi,
};
use peer_common::{ALPN, CONCURRENT_STREAMS, CONNECTION_WINDOW, FAN_OUT_ALPN, Flags, IDLE_TIMEOUT};

/// msquic takes only powers of two, so it gets the next larger one.
pub(crate) const STREAM_WINDOW: u32 = peer_common::STREAM_WINDOW.next_power_of_two();

pub(crate) fn protocols() -> [BufferRef; 2] {
    [ALPN, FAN_OUT_ALPN].map(BufferRef::from)
}

pub(crate) fn open(registration: &Registration, flags: &Flags) -> Result<Configuration> {
    let configuration = Configuration::open(registration, &protocols(), None)?;
    let settings = settings(flags);
    // SAFETY: the handle is open, and msquic copies the settings.
    unsafe {
        Api::set_param(
            configuration.as_raw(),
            ffi::QUIC_PARAM_CONFIGURATION_SETTINGS,
            size_of_val(&settings) as u32,
            ptr::from_ref(&settings).cast(),
        )
    }?;
    (configuration.load_credential(&credential(flags)?))
        .context("--cert and --key must be a matching pair of PEM files")?;
    Ok(configuration)
}

fn settings(flags: &Flags) -> ffi::QUIC_SETTINGS {
    let cubic = ffi::QUIC_CONGESTION_CONTROL_ALGORITHM_QUIC_CONGESTION_CONTROL_ALGORITHM_CUBIC;
    let mut settings = Settings::new()
        .set_StreamRecvWindowDefault(STREAM_WINDOW)
        .set_ConnFlowControlWindow(CONNECTION_WINDOW)
        .set_PeerBidiStreamCount(CONCURRENT_STREAMS)
        .set_CongestionControlAlgorithm(cubic as u16)
        .set_IdleTimeoutMs(IDLE_TIMEOUT.as_millis() as u64)
        .set_HandshakeIdleTimeoutMs(IDLE_TIMEOUT.as_millis() as u64)
        .set_ServerResumptionLevel(ServerResumptionLevel::ResumeOnly);
    if flags.datagrams {
        settings = settings.set_DatagramReceiveEnabled();
    }
    let mut settings = *settings.as_ffi_ref();
    // Send buffering costs a copy. `Settings` cannot turn it off: mark its zero as meant.
    // SAFETY: the union's fields are two views of one integer.
    unsafe { settings.__bindgen_anon_1.IsSet.set_SendBufferingEnabled(1) };
    settings
}

fn credential(flags: &Flags) -> Result<CredentialConfig> {
    let name = |file: &Path| {
        (file.to_str().map(String::from)).with_context(|| format!("{file:?} is not named in UTF-8"))
    };
    let files = CertificateFile::new(name(&flags.key)?, name(&flags.cert)?);
    Ok(CredentialConfig::new().set_credential(Credential::CertificateFile(files)))
}
