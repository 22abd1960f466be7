//! The BPF object of quicpath, and the layouts of its maps.
//!
//! This crate is a part of quicpath's implementation and makes no promise of stability.

pub use layout::*;

/// The ELF object with the programs `qp_xdp`, `qp_call`, their twins without `xdp.frags`, `qp_reuseport`, `qp_filter` and `qp_witness`.
pub static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/quicpath.bpf.o"));

#[allow(missing_docs, non_camel_case_types, unsafe_code)]
mod layout {
    include!(concat!(env!("OUT_DIR"), "/layout.rs"));

    macro_rules! plain_data {
        ($($layout:ty),*) => {$(
            // SAFETY: a `repr(C)` structure of integers without padding, so that all its bytes
            // are initialised and every bit pattern is a value.
            unsafe impl aya::Pod for $layout {}
        )*};
    }

    plain_data!(
        qp_address, qp_binding, qp_config, qp_flow, qp_lease, qp_lengths, qp_prefix, qp_queue,
        qp_slots, qp_stats, qp_steered
    );
}
