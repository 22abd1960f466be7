//! No URL leads out of the root or to a hidden dot file, and no redirect leads to another host.

#[path = "../../../../userspace/app/src/site/request.rs"]
pub(super) mod subject;

use std::os::unix::ffi::OsStrExt;

use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use subject::{INDEX, Target, folder_location};

pub(super) fn check(input: &[u8]) {
    let Ok(url) = str::from_utf8(input) else {
        return;
    };
    check_target(url, false);
    check_target(url, true);
}

fn check_target(url: &str, shows_dot_files: bool) {
    let Some(target) = Target::parse(url, shows_dot_files) else {
        return;
    };
    assert_eq!(target.is_index, url.ends_with('/'));
    assert!(!target.is_index || target.path.ends_with(INDEX));

    // As bytes, because `Path::components` would hide a `.` or an empty name.
    let mut encoded = String::new();
    for name in target
        .path
        .as_os_str()
        .as_bytes()
        .split(|&byte| byte == b'/')
    {
        assert!(!name.is_empty() && !name.contains(&0));
        assert!(name != b"." && name != b"..");
        assert!(shows_dot_files || name[0] != b'.' || name == b".well-known");
        encoded += &format!("/{}", percent_encode(name, NON_ALPHANUMERIC));
    }
    assert_eq!(
        Target::parse(&encoded, shows_dot_files).map(|again| again.path),
        Some(target.path)
    );

    if let Ok(uri) = url.parse() {
        let location = folder_location(&uri);
        assert!(location.starts_with("./") && !location.contains(['\r', '\n']));
    }
}
