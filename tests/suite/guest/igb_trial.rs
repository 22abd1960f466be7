//! `quicpath trial` on igb, whose link goes down with every attach.

use std::process::Command;

use quicpath_lab::Lab;
use serde_json::Value;

use super::igb::igb;
use crate::{
    support::*,
    trial::{drive, interface_settings, mode, offer},
};

/// Returns the report, and whether the client's exit status was zero.
fn try_zero_copy(lab: &Lab, quicpath: Command) -> (Value, bool) {
    let settings = interface_settings(&lab.server);
    let mut server = offer(quicpath, "--iface eth0 --yes --zero-copy on");
    let flags = "--modes zero-copy --loads download,upload --json";
    let ended = drive(lab, &server, flags).output().unwrap();
    let complaint = String::from_utf8_lossy(&ended.stderr);
    let report = serde_json::from_slice(&ended.stdout).expect(&complaint);
    assert!(server.wait().unwrap().success());
    assert!(server.log().contains("warning:"), "{}", server.log());
    assert_eq!(interface_settings(&lab.server), settings);
    (report, ended.status.success())
}

#[test]
#[ignore = "runs in `cargo xtask vm`"]
fn it_qualifies_an_unknown_driver_for_zero_copy_mode() {
    let lab = igb(2);
    let (report, has_succeeded) = try_zero_copy(&lab, posing_as(&lab, "unlisted"));
    let zero_copy = mode(&report, "zero-copy");
    assert!(has_succeeded && zero_copy["status"] == "passed", "{report}");
    assert!(
        zero_copy["fast_path_share"].as_f64() > Some(0.9),
        "{report}"
    );
    assert!(
        report["notes"]
            .to_string()
            .contains("untested on the driver"),
        "{report}"
    );
}

/// ice's frames are too small for igb at an MTU of 1,500.
#[test]
#[ignore = "runs in `cargo xtask vm`"]
fn it_catches_a_zero_copy_mode_that_loses_long_frames() {
    let lab = igb(2);
    let (report, has_succeeded) = try_zero_copy(&lab, posing_as(&lab, "ice"));
    let zero_copy = mode(&report, "zero-copy");
    assert!(
        !has_succeeded && zero_copy["status"] == "failed",
        "{report}"
    );
    // The trial's own check races the watchdog, which ends the loss within a second.
    let reason = zero_copy["reason"].as_str().unwrap();
    println!("{reason}");
    assert!(
        reason.contains("loses its own packets of 1500 bytes")
            || reason.contains("cuts packets off"),
        "{reason}"
    );
    assert!(
        report["verdict"]["text"]
            .to_string()
            .contains("--zero-copy off"),
        "{report}"
    );
}
