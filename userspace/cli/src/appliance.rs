//! The two duties of a machine's only process: to heed the power button, and to power off.

use std::{
    fs::{self, File},
    io::Read,
    thread,
};

use anyhow::{Result, ensure};
use rustix::{
    process::{Signal, getpid, kill_process},
    system::{RebootCommand, reboot},
};

/// `struct input_event` is a time, then a type, a code and a value.
const EVENT_LEN: usize = 2 * size_of::<usize>() + 8;
const EV_KEY: u16 = 1;
const KEY_POWER: u16 = 116;

/// Turns the power button into SIGTERM, and Ctrl-Alt-Del into SIGINT.
pub(crate) fn start() -> Result<()> {
    ensure!(
        getpid().is_init(),
        "--appliance is for process 1, and powers the machine off; leave it out"
    );
    reboot(RebootCommand::CadOff)?;
    let devices = fs::read_dir("/dev/input").into_iter().flatten().flatten();
    for device in
        devices.filter(|device| device.file_name().as_encoded_bytes().starts_with(b"event"))
    {
        let events = File::open(device.path())?;
        thread::Builder::new()
            .name("quicpath-power".into())
            .spawn(|| watch_power_button(events))?;
    }
    Ok(())
}

fn watch_power_button(mut events: File) {
    let pressed = [
        &EV_KEY.to_ne_bytes()[..],
        &KEY_POWER.to_ne_bytes(),
        &1i32.to_ne_bytes(),
    ]
    .concat();
    let mut event = [0; EVENT_LEN];
    while events.read_exact(&mut event).is_ok() {
        if event.ends_with(&pressed) {
            let _ = kill_process(getpid(), Signal::TERM);
        }
    }
}

/// The kernel would panic if process 1 exited. Any other returns.
pub(crate) fn power_off() {
    if getpid().is_init() {
        rustix::fs::sync();
        // The console may still hold the last words.
        let _ = rustix::termios::tcdrain(std::io::stderr());
        let _ = reboot(RebootCommand::PowerOff);
    }
}
