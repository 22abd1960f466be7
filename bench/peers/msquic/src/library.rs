//! What msquic sets for the whole process.

use std::{ffi::c_void, fs, os::fd::BorrowedFd, ptr};

use anyhow::{Context, Result};
use msquic::{Api, Settings, ffi};
use rustix::thread::{CpuSet, sched_getaffinity};

/// Must come before the first registration, which starts the threads.
pub(crate) fn configure(workers: usize) -> Result<()> {
    // `Api::set_param` does not open the library.
    Api::get_ffi();
    set(
        ffi::QUIC_PARAM_GLOBAL_EXECUTION_CONFIG,
        &execution(workers)?,
    )
    .context("msquic refuses this many --workers")?;
    // A worker whose queue is slower than this refuses new connections.
    let patient = Settings::new().set_MaxWorkerQueueDelayUs(u32::MAX);
    set(ffi::QUIC_PARAM_GLOBAL_SETTINGS, patient.as_ffi_ref())?;
    // Retry begins when handshakes use this share of the memory: here all of it.
    set(ffi::QUIC_PARAM_GLOBAL_RETRY_MEMORY_PERCENT, &u16::MAX)
}

pub(crate) fn version() -> Result<String> {
    // SAFETY: this parameter is four integers, and needs no handle.
    let [major, minor, patch, _build]: [u32; 4] =
        unsafe { Api::get_param_auto(ptr::null_mut(), ffi::QUIC_PARAM_GLOBAL_LIBRARY_VERSION) }?;
    Ok(format!("{major}.{minor}.{patch}"))
}

/// msquic neither shows its sockets nor has a setting for their buffers.
pub(crate) fn enlarge_socket_buffers() -> Result<()> {
    for entry in fs::read_dir("/proc/self/fd")? {
        let entry = entry?;
        if fs::read_link(entry.path())?
            .to_string_lossy()
            .starts_with("socket:")
        {
            let number = entry.file_name().to_string_lossy().parse()?;
            // SAFETY: msquic closes no socket while its listener runs.
            peer_common::enlarge_buffers(unsafe { BorrowedFd::borrow_raw(number) })?;
        }
    }
    Ok(())
}

/// `QUIC_GLOBAL_EXECUTION_CONFIG`, with room for the list at its end.
#[repr(C)]
struct Execution {
    flags: ffi::QUIC_GLOBAL_EXECUTION_CONFIG_FLAGS,
    polling_idle_timeout_us: u32,
    processor_count: u32,
    processors: [u16; CpuSet::MAX_CPU],
}

/// By default msquic starts a worker for each of the machine's CPUs, and widens its affinity to
/// the whole NUMA node.
fn execution(workers: usize) -> Result<Execution> {
    let mask = sched_getaffinity(None)?;
    let allowed = (0..CpuSet::MAX_CPU).filter(|cpu| mask.is_set(*cpu));
    let mut processors = [0; _];
    for (slot, cpu) in processors.iter_mut().zip(allowed.cycle()) {
        *slot = cpu.try_into()?;
    }
    Ok(Execution {
        flags: ffi::QUIC_GLOBAL_EXECUTION_CONFIG_FLAGS_QUIC_GLOBAL_EXECUTION_CONFIG_FLAG_AFFINITIZE,
        polling_idle_timeout_us: 0,
        processor_count: workers.try_into()?,
        processors,
    })
}

fn set<T>(parameter: u32, value: &T) -> Result<()> {
    let buffer = ptr::from_ref(value).cast::<c_void>();
    // SAFETY: a global parameter needs no handle; msquic checks the length and copies the value.
    unsafe { Api::set_param(ptr::null_mut(), parameter, size_of::<T>() as u32, buffer) }
        .with_context(|| format!("msquic refuses parameter {parameter:#x}"))
}
