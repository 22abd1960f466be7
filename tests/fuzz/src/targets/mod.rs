//! One file for each parser. Its `check` panics if the parser breaks a promise on the input.

#![allow(
    dead_code,
    unused_imports,
    reason = "the included files hold more than parsers"
)]

macro_rules! targets {
    ($($name:ident),*) => {
        pub(crate) fn named(name: &str) -> Option<fn(&[u8])> {
            match name {
                $(stringify!($name) => Some($name::check),)*
                _ => None,
            }
        }
    };
}

mod cid;
mod config;
mod control;
mod envelope;
mod key_file;
mod padding;
mod pem;
mod range;
mod url;
mod values;
mod wire;

targets!(
    cid, config, control, envelope, key_file, padding, pem, range, url, values, wire
);
