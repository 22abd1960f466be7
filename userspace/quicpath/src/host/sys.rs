//! The calls that no library we use has a safe wrapper for.

#![allow(unsafe_code)]

use std::{
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    time::Duration,
};

use libc::c_int;
use nix::sys::signal::Signal;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

/// The clock of the calling thread's CPU time, which any thread of the process can read.
pub(super) fn thread_cpu_clock() -> Option<libc::clockid_t> {
    let mut clock = 0;
    // SAFETY: the thread is this one, and the call writes one integer through the pointer.
    let errno = unsafe { libc::pthread_getcpuclockid(libc::pthread_self(), &raw mut clock) };
    (errno == 0).then_some(clock)
}

/// Asks the scheduler for time slices of at most this length, for this thread and those that it
/// starts. Its share of the CPU stays the same. It does nothing before Linux 6.12, or under a policy
/// that the operator has chosen.
pub(crate) fn shorten_time_slice(slice: Duration) -> io::Result<()> {
    let (mut attributes, nanos) = (scheduling()?, slice.as_nanos() as u64);
    if attributes.sched_policy != libc::SCHED_OTHER as u32 || attributes.sched_runtime <= nanos {
        return Ok(());
    }
    attributes.sched_runtime = nanos;
    // SAFETY: the kernel uses only the structure, whose size it has just written into it.
    check(unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw mut attributes, 0) } as c_int)
}

fn scheduling() -> io::Result<libc::sched_attr> {
    // SAFETY: the structure has only integers.
    let mut attributes: libc::sched_attr = unsafe { std::mem::zeroed() };
    let (pointer, size) = (&raw mut attributes, size_of::<libc::sched_attr>());
    // SAFETY: the kernel writes at most `size` bytes through the pointer.
    check(unsafe { libc::syscall(libc::SYS_sched_getattr, 0, pointer, size, 0) } as c_int)?;
    Ok(attributes)
}

/// Has this thread's writes fail with `EFBIG` or `EPIPE`, where a signal would end the process.
pub(crate) fn block_write_signals() {
    // It fails only for a wrong argument.
    let _ = (Signal::SIGXFSZ | Signal::SIGPIPE).thread_block();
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
pub(crate) fn option<T: Integer, const N: usize>(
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

pub(crate) trait Integer: Copy + Default {}
impl Integer for u32 {}
impl Integer for u64 {}

pub(super) fn check(result: c_int) -> io::Result<()> {
    match result {
        0.. => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Whether a socket filter is attached, of either kind.
pub(crate) fn has_filter(socket: impl AsFd) -> bool {
    let (fd, mut len) = (socket.as_fd().as_raw_fd(), 0);
    let (level, name) = (libc::SOL_SOCKET, libc::SO_GET_FILTER);
    // SAFETY: with a length of zero, the kernel writes only the filter's length, to `len`.
    let result = unsafe { libc::getsockopt(fd, level, name, std::ptr::null_mut(), &mut len) };
    // The kernel refuses to show an eBPF program.
    check(result).map_or_else(|it| it.raw_os_error() == Some(libc::EACCES), |()| len > 0)
}

/// Tells the socket's network namespace from all others.
pub(crate) fn namespace_of(socket: impl AsFd) -> io::Result<u64> {
    option(socket, libc::SOL_SOCKET, libc::SO_NETNS_COOKIE).map(|[cookie]| cookie)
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

/// Borrows the signal by which glibc has every thread follow a `setuid`. glibc lets no program
/// handle, block or wait for that signal, so it reaches every thread and nothing of the program's.
pub(super) mod signal {
    use std::{
        ffi::c_void,
        io, mem, process, ptr,
        sync::{Mutex, MutexGuard, OnceLock},
    };

    use libc::{c_int, siginfo_t};
    use nix::errno::Errno;

    use super::check;
    use crate::sync::lock;

    const SIGSETXID: c_int = 33;

    type Handler = unsafe extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

    /// The kernel's `struct sigaction`. The rest differs between architectures, and is only copied.
    #[repr(C)]
    #[derive(Clone, Copy, Default)]
    struct Action {
        handler: usize,
        rest: [usize; 7],
    }

    static WORK: OnceLock<(fn(), Handler)> = OnceLock::new();

    /// Has other threads call a function. Dropping it gives the signal back to glibc.
    pub(in crate::host) struct Errand {
        of_glibc: Action,
        _alone: MutexGuard<'static, ()>,
    }

    impl Errand {
        /// `work` must be the same each time, and fit for a signal handler. `None` with another C
        /// library, or if the process has never had a second thread.
        pub(in crate::host) fn new(work: fn()) -> io::Result<Option<Self>> {
            static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
            let (_alone, of_glibc) = (lock(&ONE_AT_A_TIME), swap_action(None)?);
            let has_handler = ![libc::SIG_DFL, libc::SIG_IGN].contains(&of_glibc.handler);
            if !(cfg!(target_env = "gnu") && has_handler) {
                return Ok(None);
            }
            // SAFETY: it is the address of glibc's handler, which is installed with `SA_SIGINFO`.
            let next = unsafe { mem::transmute::<usize, Handler>(of_glibc.handler) };
            WORK.get_or_init(|| (work, next));
            let handler = on_signal as Handler as usize;
            swap_action(Some(&Action {
                handler,
                ..of_glibc
            }))?;
            Ok(Some(Self { of_glibc, _alone }))
        }

        /// glibc sends `SI_TKILL`, and its handler ignores any other code. So this one may be late.
        pub(in crate::host) fn send(&self, thread: i32) -> io::Result<()> {
            // SAFETY: it consists of integers.
            let mut info: siginfo_t = unsafe { mem::zeroed() };
            (info.si_signo, info.si_code) = (SIGSETXID, libc::SI_QUEUE);
            let (call, process) = (libc::SYS_rt_tgsigqueueinfo, process::id());
            // SAFETY: the kernel only reads `info`.
            check(unsafe { libc::syscall(call, process, thread, SIGSETXID, &info) } as c_int)
        }
    }

    impl Drop for Errand {
        fn drop(&mut self) {
            // If ours stays, it still calls glibc's.
            let _ = swap_action(Some(&self.of_glibc));
        }
    }

    unsafe extern "C" fn on_signal(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
        let Some(&(work, next)) = WORK.get() else {
            return;
        };
        // SAFETY: the kernel passes a valid `info`, because the flags are glibc's.
        if unsafe { (*info).si_code } != libc::SI_QUEUE {
            // SAFETY: these are the arguments that the kernel would have given it.
            return unsafe { next(signal, info, context) };
        }
        let errno = Errno::last_raw();
        work();
        Errno::set_raw(errno);
    }

    /// Returns the action so far. glibc's own `sigaction` refuses this signal.
    fn swap_action(new: Option<&Action>) -> io::Result<Action> {
        const MASK_LEN: usize = 8;
        let (new, mut old) = (new.map_or(ptr::null(), ptr::from_ref), Action::default());
        let call = libc::SYS_rt_sigaction;
        // SAFETY: both are larger than the kernel's structure. A new action is glibc's own, or
        // differs from that only in a handler of the same signature.
        check(unsafe { libc::syscall(call, SIGSETXID, new, &raw mut old, MASK_LEN) } as c_int)?;
        Ok(old)
    }
}

/// aya keeps a link's descriptor to itself, and a takeover must pass that on.
#[cfg(feature = "xdp")]
pub(crate) mod libbpf {
    use std::{
        ffi::CString,
        io,
        os::{
            fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
            unix::ffi::OsStrExt,
        },
        path::Path,
        ptr,
    };

    use libc::c_int;

    use super::check;

    pub(crate) fn possible_cpus() -> u32 {
        aya::util::nr_cpus().unwrap_or(1) as u32
    }

    /// The driver's `NETDEV_XDP_ACT_*` bits. Before Linux 6.3 they are all clear.
    pub(in crate::host) fn xdp_features(interface: u32) -> Option<u64> {
        let mut query = libbpf_sys::bpf_xdp_query_opts {
            sz: size_of::<libbpf_sys::bpf_xdp_query_opts>() as _,
            ..Default::default()
        };
        // SAFETY: libbpf writes only within the `sz` bytes of `query`.
        let result = unsafe { libbpf_sys::bpf_xdp_query(interface as c_int, 0, &mut query) };
        (result == 0).then_some(query.feature_flags)
    }

    /// Whether the device has tcx programs on its way in, and on its way out. Asking takes
    /// `CAP_NET_ADMIN` and Linux 6.6.
    pub(in crate::host) fn has_tcx_programs(interface: u32) -> Option<[bool; 2]> {
        let mut counts = [0; 2];
        let hooks = [libbpf_sys::BPF_TCX_INGRESS, libbpf_sys::BPF_TCX_EGRESS];
        for (hook, count) in hooks.into_iter().zip(&mut counts) {
            let (interface, null) = (interface as c_int, ptr::null_mut());
            // SAFETY: libbpf writes only the count, because it is zero and the other pointers are null.
            check(unsafe { libbpf_sys::bpf_prog_query(interface, hook, 0, null, null, count) })
                .ok()?;
        }
        Some(counts.map(|count| count > 0))
    }

    /// Attaches in the driver, never generically: generic XDP sees a GSO batch as one frame. The program
    /// stays attached until the link's last descriptor is closed.
    pub(crate) fn create_link(program: BorrowedFd<'_>, interface: u32) -> io::Result<OwnedFd> {
        let options = libbpf_sys::bpf_link_create_opts {
            sz: size_of::<libbpf_sys::bpf_link_create_opts>() as _,
            flags: libbpf_sys::XDP_FLAGS_DRV_MODE,
            ..Default::default()
        };
        let (program, kind) = (program.as_raw_fd(), libbpf_sys::BPF_XDP);
        // SAFETY: libbpf only reads the `sz` bytes of `options`, and returns a new descriptor.
        unsafe {
            owned(libbpf_sys::bpf_link_create(
                program,
                interface as c_int,
                kind,
                &options,
            ))
        }
    }

    /// # Safety
    ///
    /// `result` is a negative errno, or a descriptor that nothing else owns.
    unsafe fn owned(result: c_int) -> io::Result<OwnedFd> {
        if result < 0 {
            return Err(io::Error::from_raw_os_error(-result));
        }
        // SAFETY: as the caller promises.
        Ok(unsafe { OwnedFd::from_raw_fd(result) })
    }

    pub(in crate::host) fn pin(object: BorrowedFd<'_>, path: &Path) -> io::Result<()> {
        let path = CString::new(path.as_os_str().as_bytes())?;
        // SAFETY: libbpf only reads the string.
        check(unsafe { libbpf_sys::bpf_obj_pin(object.as_raw_fd(), path.as_ptr()) })
    }

    pub(in crate::host) fn open_pin(path: &Path) -> io::Result<OwnedFd> {
        let path = CString::new(path.as_os_str().as_bytes())?;
        // SAFETY: libbpf only reads the string, and returns a new descriptor.
        unsafe { owned(libbpf_sys::bpf_obj_get(path.as_ptr())) }
    }

    /// The index of the device that an XDP link is on, or zero once it is detached, and the ID of
    /// its program.
    pub(in crate::host) fn read_link(link: BorrowedFd<'_>) -> io::Result<(u32, u32)> {
        let mut info = libbpf_sys::bpf_link_info::default();
        let mut len = size_of_val(&info) as u32;
        // SAFETY: the kernel writes at most `len` bytes to `info`, whose zeros name no buffer.
        check(unsafe {
            libbpf_sys::bpf_link_get_info_by_fd(link.as_raw_fd(), &mut info, &mut len)
        })?;
        // SAFETY: all of the union is initialised, and any bytes are an integer.
        Ok((unsafe { info.__bindgen_anon_1.xdp.ifindex }, info.prog_id))
    }

    /// Takes the program off the device, whoever else has the link. That takes no privilege.
    pub(crate) fn detach_link(link: BorrowedFd<'_>) -> io::Result<()> {
        // SAFETY: it takes no pointer.
        check(unsafe { libbpf_sys::bpf_link_detach(link.as_raw_fd()) })
    }

    /// Swaps the link's program for this one. That takes no privilege, and resets no NIC.
    pub(crate) fn update_link(link: BorrowedFd<'_>, program: BorrowedFd<'_>) -> io::Result<()> {
        // SAFETY: the options may be null.
        check(unsafe {
            libbpf_sys::bpf_link_update(link.as_raw_fd(), program.as_raw_fd(), ptr::null())
        })
    }
}

#[cfg(not(feature = "xdp"))]
pub(crate) mod libbpf {
    use std::{
        io,
        os::fd::{BorrowedFd, OwnedFd},
        path::Path,
    };

    pub(crate) fn pin(_: BorrowedFd<'_>, _: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(crate) fn open_pin(_: &Path) -> io::Result<OwnedFd> {
        Err(io::ErrorKind::NotFound.into())
    }

    pub(crate) fn read_link(_: BorrowedFd<'_>) -> io::Result<(u32, u32)> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(crate) fn detach_link(_: BorrowedFd<'_>) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(crate) fn possible_cpus() -> u32 {
        1
    }

    pub(crate) fn xdp_features(_: u32) -> Option<u64> {
        None
    }

    pub(crate) fn has_tcx_programs(_: u32) -> Option<[bool; 2]> {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_slice_only_shrinks_and_the_priority_stays() {
        let nice = rustix::process::nice(3).unwrap();
        for micros in [300, 600] {
            shorten_time_slice(Duration::from_micros(micros)).unwrap();
            let now = scheduling().unwrap();
            // Before Linux 6.12 it reads as zero.
            assert!(matches!(now.sched_runtime, 0 | 300_000));
            assert_eq!(now.sched_nice, nice);
        }
    }
}
