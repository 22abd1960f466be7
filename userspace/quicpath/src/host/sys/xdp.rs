//! The calls of libbpf on a device's hooks. aya keeps a link's descriptor to itself, and a takeover must
//! pass that on.

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
    ptr,
};

use libc::c_int;

use super::check;

/// The driver's `NETDEV_XDP_ACT_*` bits. Before Linux 6.3 they are all clear.
pub(crate) fn xdp_features(interface: u32) -> Option<u64> {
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
pub(crate) fn has_tcx_programs(interface: u32) -> io::Result<[bool; 2]> {
    let mut counts = [0; 2];
    let hooks = [libbpf_sys::BPF_TCX_INGRESS, libbpf_sys::BPF_TCX_EGRESS];
    for (hook, count) in hooks.into_iter().zip(&mut counts) {
        let (interface, null) = (interface as c_int, ptr::null_mut());
        // SAFETY: libbpf writes only the count, because it is zero and the other pointers are null.
        check(unsafe { libbpf_sys::bpf_prog_query(interface, hook, 0, null, null, count) })?;
    }
    Ok(counts.map(|count| count > 0))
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
    // SAFETY: libbpf only reads the `sz` bytes of `options`.
    let link = unsafe { libbpf_sys::bpf_link_create(program, interface as c_int, kind, &options) };
    if link < 0 {
        return Err(io::Error::from_raw_os_error(-link));
    }
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(link) })
}

/// Swaps the link's program for this one. That takes no privilege, and resets no NIC.
pub(crate) fn update_link(link: BorrowedFd<'_>, program: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: the options may be null.
    check(unsafe {
        libbpf_sys::bpf_link_update(link.as_raw_fd(), program.as_raw_fd(), ptr::null())
    })
}
