//! Boots the appliance, fetches its page, and presses its power button.

use std::{
    fs,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use quicpath_lab::{CLIENT_V4, Host, SERVER_V4};

use super::{image::Image, machine::Machine, qemu::Guest};

const TIMEOUT: Duration = Duration::from_secs(120);

pub(super) fn check(image: &Image, machine: &Machine, host: &Host) -> Result<()> {
    host.run(&format!(
        "ip address add {CLIENT_V4}/24 dev tap0; ip link set tap0 up"
    ))?;
    let (kernel, initramfs, start) = (image.kernel()?, image.appliance(), Instant::now());
    // `rdinit` has the kernel forget the earlier words that it would pass on as flags.
    let words = format!(
        "rdinit=/init address={SERVER_V4}/24 gateway={CLIENT_V4} -- --zero-copy on --workers 3"
    );
    let mut guest = Guest::boot(host, machine, &kernel, &initramfs, &words)?;
    let ready = guest.await_line("ready ", TIMEOUT)?;
    let boot_time = start.elapsed();
    ensure!(
        ready.contains("zero_copy=true workers=3"),
        "the command line was not heeded"
    );

    let downloads = tempfile::tempdir()?;
    host.download(SERVER_V4.into(), "index.html", downloads.path())?;
    let page = fs::read_to_string(downloads.path().join("index.html"))?;
    ensure!(page.contains("quicpath"), "the appliance served {page:?}");

    guest.press_power_button()?;
    guest.await_power_off()?;
    let megabytes = |file| anyhow::Ok(fs::metadata(file)?.len() as f64 / 1e6);
    println!(
        "The appliance served its page and powered off. It was ready after {:.1} s under emulation.\n\
         kernel     {:4.1} MB  {}\ninitramfs  {:4.1} MB  {}",
        boot_time.as_secs_f64(),
        megabytes(&kernel)?,
        kernel.display(),
        megabytes(&initramfs)?,
        initramfs.display(),
    );
    Ok(())
}
