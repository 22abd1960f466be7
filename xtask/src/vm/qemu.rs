//! A guest under software emulation, in a lab's namespace, with its console on our output.

use std::{
    io::{BufRead, BufReader, Write},
    path::Path,
    process::{Child, Stdio},
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use quicpath_lab::Host;

use super::machine::Machine;

const MACHINE: &str =
    "-accel tcg -machine q35 -nodefaults -display none -serial mon:stdio -no-reboot";
/// Emulating the mitigations would only cost time.
///
/// In zero-copy mode the module virtio_net sends each frame behind a header from the wrong physical
/// page. Without KASLR that page is just above 1 GiB, and reserving the range keeps it zero.
const KERNEL_WORDS: &str =
    "console=ttyS0 loglevel=5 panic=-1 mitigations=off nokaslr memmap=32M$0x40000000";
const POWER_OFF_TIMEOUT: Duration = Duration::from_secs(60);
/// What the kernel says of a fault of its own.
const KERNEL_FAULTS: [&str; 4] = ["Kernel panic", "cut here", "BUG:", "Oops:"];

pub(super) struct Guest {
    qemu: Child,
    console: Receiver<String>,
    label: &'static str,
    /// Whether the console's lines are kept from our output.
    pub(super) is_quiet: bool,
}

impl Guest {
    pub(super) fn boot(
        host: &Host,
        machine: &Machine,
        kernel: &Path,
        initramfs: &Path,
        words: &str,
    ) -> Result<Self> {
        let mut command = machine.command(host);
        command.args(MACHINE.split_whitespace());
        command
            .arg("-kernel")
            .arg(kernel)
            .arg("-initrd")
            .arg(initramfs);
        command.args(["-append", &format!("{KERNEL_WORDS} {words}")]);
        let mut qemu = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot run QEMU")?;
        let (output, (lines, console)) =
            (qemu.stdout.take().context("no console")?, mpsc::channel());
        thread::spawn(move || {
            for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
                let line = String::from_utf8_lossy(&line).trim_end().to_owned();
                if lines.send(line).is_err() {
                    break;
                }
            }
        });
        Ok(Self {
            qemu,
            console,
            label: machine.label,
            is_quiet: false,
        })
    }

    /// `None` once the machine is off.
    fn next_line(&mut self, deadline: Instant) -> Result<Option<String>> {
        let line = match self
            .console
            .recv_timeout(deadline.saturating_duration_since(Instant::now()))
        {
            Ok(line) => line,
            Err(RecvTimeoutError::Disconnected) => return Ok(None),
            Err(RecvTimeoutError::Timeout) => bail!("the guest hangs"),
        };
        // Not the monitor's echo.
        if !self.is_quiet && !line.contains("(qemu)") && !line.contains("monitor - type") {
            println!("{}{line}", self.label);
        }
        if KERNEL_FAULTS.iter().any(|fault| line.contains(fault)) {
            let trace =
                std::iter::from_fn(|| self.console.recv_timeout(Duration::from_secs(1)).ok());
            for line in trace.take(100) {
                println!("{}{line}", self.label);
            }
            bail!("the guest's kernel failed");
        }
        Ok(Some(line))
    }

    pub(super) fn await_line(&mut self, start: &str, time_limit: Duration) -> Result<String> {
        let deadline = Instant::now() + time_limit;
        loop {
            let line = self
                .next_line(deadline)?
                .with_context(|| format!("the guest never said {start:?}"))?;
            if line.starts_with(start) {
                return Ok(line);
            }
        }
    }

    /// Has `guest/obey.sh` run a line of shell, and returns what the console shows meanwhile.
    pub(super) fn obey(&mut self, command: &str, time_limit: Duration) -> Result<Vec<String>> {
        const STATUS: &str = "obeyed with status ";
        let keys = self.qemu.stdin.as_mut().context("no keyboard")?;
        writeln!(keys, "{command}; echo {STATUS}$?")?;
        let (deadline, mut lines) = (Instant::now() + time_limit, Vec::new());
        while let Some(line) = self.next_line(deadline)? {
            match line.strip_prefix(STATUS) {
                Some("0") => return Ok(lines),
                Some(_) => break,
                None => lines.push(line),
            }
        }
        bail!("`{command}` failed in the guest:\n{}", lines.join("\n"))
    }

    pub(super) fn press_power_button(&mut self) -> Result<()> {
        // Ctrl-A c switches from the console to QEMU's monitor and back.
        let keys = self.qemu.stdin.as_mut().context("no keyboard")?;
        Ok(keys.write_all(b"\x01csystem_powerdown\n\x01c")?)
    }

    pub(super) fn await_power_off(mut self) -> Result<()> {
        let (deadline, mut powered_off) = (Instant::now() + POWER_OFF_TIMEOUT, false);
        while let Some(line) = self.next_line(deadline)? {
            powered_off |= line.ends_with("reboot: Power down");
        }
        ensure!(
            self.qemu.wait()?.success() && powered_off,
            "the guest did not power off cleanly"
        );
        Ok(())
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        let _ = self.qemu.kill();
        let _ = self.qemu.wait();
    }
}
