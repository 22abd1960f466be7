//! What the included files name outside themselves. No parser calls any of the stand-ins here.

#![allow(dead_code, reason = "only code that no target runs uses them")]

#[path = "../../../userspace/quicpath/src/packet"]
pub(crate) mod packet {
    pub(crate) mod datagram;
}

pub(crate) mod error {
    use std::io;

    pub(crate) struct Error;

    impl Error {
        pub(crate) fn unavailable(_cause: String, _remedy: &str) -> Self {
            Self
        }
    }

    impl std::fmt::Display for Error {
        fn fmt(&self, _: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            Ok(())
        }
    }

    pub(crate) fn is_disk_trouble(_: &io::Error) -> bool {
        false
    }

    pub(crate) fn write_remedy(_: &io::Error) -> &'static str {
        ""
    }
}

pub(crate) mod fallback {
    pub(crate) enum FallbackKind {
        KeyFile,
    }

    pub(crate) struct Fallbacks;

    impl Fallbacks {
        pub(crate) fn note(&self, _: FallbackKind, _consequence: &str, _: super::error::Error) {}
    }
}

pub(crate) mod host {
    pub(crate) mod sys {
        pub(crate) fn block_write_signals() {}
    }
}
