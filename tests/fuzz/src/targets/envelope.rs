//! An envelope that opens describes the bytes behind it, and opens alike once it is sealed again.

#[path = "../../../../userspace/quicpath/src/takeover/envelope.rs"]
mod subject;

use subject::{LEN, open, seal};

pub(super) fn check(message: &[u8]) {
    let Some((lane, meta, datagrams)) = open(message) else {
        return;
    };
    assert_eq!(
        (datagrams, meta.len),
        (&message[LEN..], message.len() - LEN)
    );
    assert!(meta.stride > 0);
    assert!(open(&message[..LEN - 1]).is_none());

    let resealed = [&seal(lane, &meta), datagrams].concat();
    let (same_lane, same_meta, _) = open(&resealed).expect("our own envelope does not open");
    assert_eq!((same_lane, same_meta), (lane, meta));
}
