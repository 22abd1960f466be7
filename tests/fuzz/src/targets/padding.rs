//! Padding is all zeros, and starts at the end of a frame.

#[path = "../../../../userspace/app/src/tls/padding.rs"]
mod subject;

use subject::start_of_padding;

const PING: u8 = 0x01;

pub(super) fn check(input: &[u8]) {
    let payload = [input, &[0; 32]].concat();
    if let Some(start) = start_of_padding(&payload) {
        assert!(payload[start..].iter().all(|&byte| byte == 0));
        let with_ping = [&payload[..start], &[PING], &[0; 32]].concat();
        assert_eq!(start_of_padding(&with_ping), Some(start + 1));
    }
}
