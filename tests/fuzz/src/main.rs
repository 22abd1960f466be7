//! libFuzzer targets for quicpath's parsers. Run with `cargo xtask fuzz`.
//!
//! Each target includes its parser's own source file. So the parsers stay private, and the build
//! needs neither TLS nor BPF.

#![no_main]

mod surroundings;
mod targets;

// The paths under which the included files look for their surroundings.
extern crate self as rustls;
use rustls_pki_types as pki_types;
use surroundings::*;

use std::{env, sync::LazyLock};

static TARGET: LazyLock<fn(&[u8])> = LazyLock::new(|| {
    let name = env::var("QUICPATH_FUZZ_TARGET").unwrap_or_default();
    targets::named(&name).expect("QUICPATH_FUZZ_TARGET must name a file in src/targets")
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET(input));
