//! The calls that no library we use has a safe wrapper for.

#![allow(unsafe_code)]

pub(crate) mod ethtool;
#[cfg(feature = "xdp")]
pub(crate) mod xdp;

use std::{
    io, mem,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    ptr,
    time::Duration,
};

use libc::c_int;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

/// Through libc, because rustix's own look-up of the vDSO crashes under valgrind.
pub(super) fn monotonic_time() -> Duration {
    read_clock(libc::CLOCK_MONOTONIC).unwrap_or_default()
}

/// The clock of the calling thread's CPU time, which any thread of the process can read.
pub(super) fn thread_cpu_clock() -> Option<libc::clockid_t> {
    let mut clock = 0;
    // SAFETY: the thread is this one, and the call writes one integer through the pointer.
    let errno = unsafe { libc::pthread_getcpuclockid(libc::pthread_self(), &raw mut clock) };
    (errno == 0).then_some(clock)
}

/// `None` for the clock of a thread that has ended.
pub(super) fn read_clock(clock: libc::clockid_t) -> Option<Duration> {
    // SAFETY: the structure has only integers.
    let mut time: libc::timespec = unsafe { std::mem::zeroed() };
    // SAFETY: the pointer is to a live `timespec`.
    check(unsafe { libc::clock_gettime(clock, &raw mut time) }).ok()?;
    Some(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

/// Has this thread's writes fail with `EFBIG` or `EPIPE`, where a signal would end the process.
pub(crate) fn block_write_signals() {
    // SAFETY: a signal set is plain integers, and each call uses only this one. They fail only for
    // a wrong argument.
    unsafe {
        let mut signals: libc::sigset_t = mem::zeroed();
        libc::sigemptyset(&mut signals);
        libc::sigaddset(&mut signals, libc::SIGXFSZ);
        libc::sigaddset(&mut signals, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &signals, ptr::null_mut());
    }
}

/// The real, effective and saved IDs of the user, and those of the group.
pub(super) fn user_and_group_ids() -> io::Result<([u32; 3], [u32; 3])> {
    let (mut uids, mut gids) = ([0; 3], [0; 3]);
    let [real, effective, saved] = &mut uids;
    // SAFETY: the call writes one integer through each reference.
    check(unsafe { libc::getresuid(real, effective, saved) })?;
    let [real, effective, saved] = &mut gids;
    // SAFETY: as above.
    check(unsafe { libc::getresgid(real, effective, saved) })?;
    Ok((uids, gids))
}

/// Through the C library, which changes every thread. The system call changes only the caller.
pub(super) fn set_groups_of_process(groups: &[u32]) -> io::Result<()> {
    // SAFETY: the call only reads that many integers.
    check(unsafe { libc::setgroups(groups.len(), groups.as_ptr()) })
}

/// For every thread, as above.
pub(super) fn set_ids_of_process(uid: u32, gid: u32) -> io::Result<()> {
    // SAFETY: the call takes no pointer.
    check(unsafe { libc::setresgid(gid, gid, gid) })?;
    // SAFETY: as above.
    check(unsafe { libc::setresuid(uid, uid, uid) })
}

/// Asks `bpf` for a map of no type, which the kernel refuses as invalid if the call gets that far.
pub(super) fn try_bpf() -> io::Result<()> {
    const MAP_CREATE: c_int = 0;
    // valgrind reads the attributes whatever their size is said to be.
    let attributes = [0u64; 32];
    // SAFETY: with a size of zero, the kernel reads nothing through the pointer.
    let result = unsafe { libc::syscall(libc::SYS_bpf, MAP_CREATE, attributes.as_ptr(), 0) };
    check(result as c_int)
}

/// One that is not bound, and that no child process inherits.
pub(crate) fn udp_socket(family: AddressFamily) -> io::Result<OwnedFd> {
    Ok(socket_with(
        family,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        None,
    )?)
}

/// One that is not bound, and that no child process inherits.
pub(crate) fn xdp_socket() -> rustix::io::Result<OwnedFd> {
    socket_with(
        AddressFamily::XDP,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        None,
    )
}

/// Reads an option that consists of `N` integers. The kernel may fill fewer.
fn option<T: Integer, const N: usize>(
    fd: impl AsFd,
    level: c_int,
    name: c_int,
) -> io::Result<[T; N]> {
    let mut value = [T::default(); N];
    let mut len = size_of_val(&value) as libc::socklen_t;
    let fd = fd.as_fd().as_raw_fd();
    // SAFETY: the kernel writes at most `len` bytes to `value`, and any bytes are an `Integer`.
    check(unsafe { libc::getsockopt(fd, level, name, value.as_mut_ptr().cast(), &mut len) })?;
    Ok(value)
}

/// Sets an option that consists of `N` integers, none of which is a pointer.
pub(crate) fn set_option<const N: usize>(
    fd: impl AsFd,
    level: c_int,
    name: c_int,
    value: [u32; N],
) -> io::Result<()> {
    let len = size_of_val(&value) as libc::socklen_t;
    let fd = fd.as_fd().as_raw_fd();
    // SAFETY: the kernel only reads `len` bytes from `value`.
    check(unsafe { libc::setsockopt(fd, level, name, value.as_ptr().cast(), len) })
}

trait Integer: Copy + Default {}
impl Integer for u32 {}
impl Integer for u64 {}

fn check(result: c_int) -> io::Result<()> {
    match result {
        0.. => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

pub(crate) fn is_zero_copy(xsk: impl AsFd) -> io::Result<bool> {
    let [flags] = option::<u32, 1>(xsk, libc::SOL_XDP, libc::XDP_OPTIONS)?;
    Ok(flags & libc::XDP_OPTIONS_ZEROCOPY != 0)
}

/// Frames that the kernel dropped on their way to an AF_XDP socket.
pub(crate) struct XskDrops {
    pub(crate) no_frame: u64,
    pub(crate) ring_full: u64,
}

pub(crate) fn xsk_drops(xsk: impl AsFd) -> io::Result<XskDrops> {
    let [no_frame, _, _, ring_full, _, _] = option(xsk, libc::SOL_XDP, libc::XDP_STATISTICS)?;
    Ok(XskDrops {
        no_frame,
        ring_full,
    })
}

/// How many frames one kick sends in copy mode. Before Linux 6.17 it is fixed at 32.
pub(crate) fn set_kick_budget(xsk: impl AsFd, frames: u32) -> io::Result<()> {
    const XDP_MAX_TX_SKB_BUDGET: c_int = 9;
    set_option(xsk, libc::SOL_XDP, XDP_MAX_TX_SKB_BUDGET, [frames])
}

/// Has every receive call poll the driver. None of ours blocks, so the time only needs to be above zero.
pub(crate) fn set_busy_poll(socket: impl AsFd) -> io::Result<()> {
    const PACKETS_PER_POLL: u32 = 64;
    set_option(&socket, libc::SOL_SOCKET, libc::SO_BUSY_POLL, [1])?;
    set_option(
        &socket,
        libc::SOL_SOCKET,
        libc::SO_BUSY_POLL_BUDGET,
        [PACKETS_PER_POLL],
    )
}

/// Keeps the queue's interrupts off for as long as the socket is polled often enough.
pub(crate) fn prefer_busy_poll(socket: impl AsFd) -> io::Result<()> {
    set_option(socket, libc::SOL_SOCKET, libc::SO_PREFER_BUSY_POLL, [1])
}

/// Whether the socket has had a packet from a queue that can be polled.
pub(crate) fn has_napi(socket: impl AsFd) -> bool {
    option::<u32, 1>(socket, libc::SOL_SOCKET, libc::SO_INCOMING_NAPI_ID).is_ok_and(|[id]| id != 0)
}

pub(crate) struct SocketMemory {
    /// Bytes that were sent and are still in a qdisc or a driver.
    pub(crate) unsent: u32,
    pub(crate) receive_drops: u32,
}

pub(crate) fn socket_memory(socket: impl AsFd) -> io::Result<SocketMemory> {
    let values = option::<u32, 9>(socket, libc::SOL_SOCKET, libc::SO_MEMINFO)?;
    Ok(SocketMemory {
        unsent: values[libc::SK_MEMINFO_WMEM_ALLOC as usize],
        receive_drops: values[libc::SK_MEMINFO_DROPS as usize],
    })
}
