//! Runs another project's program, and leaves nothing of it behind.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};

const TIMEOUT: Duration = Duration::from_secs(60);

/// Dropping it kills it.
pub(crate) struct Program {
    child: Child,
    log: PathBuf,
}

impl Program {
    /// What it prints goes to a file in `folder`, which is its working directory.
    pub(crate) fn start(command: &mut Command, folder: &Path) -> Result<Self> {
        let log = folder.join("log");
        let file = File::create(&log)?;
        let child = (command.current_dir(folder).stdin(Stdio::null()))
            .stdout(file.try_clone()?)
            .stderr(file)
            .spawn()
            .with_context(|| format!("cannot run {command:?}"))?;
        Ok(Self { child, log })
    }

    /// Waits for it to succeed, and returns what it printed.
    pub(crate) fn finish(mut self) -> Result<String> {
        self.wait_until(|_| Ok(false))?;
        self.log()
    }

    /// Waits until it has succeeded, or `is_done` says so.
    pub(crate) fn wait_until(&mut self, is_done: impl Fn(&Self) -> Result<bool>) -> Result<()> {
        let deadline = Instant::now() + TIMEOUT;
        while !is_done(self)? {
            if let Some(status) = self.child.try_wait()? {
                ensure!(status.success(), "{status}: {}", self.last_words()?);
                break;
            }
            if Instant::now() > deadline {
                bail!("not done after {TIMEOUT:?}: {}", self.last_words()?);
            }
            thread::sleep(Duration::from_millis(10));
        }
        Ok(())
    }

    pub(crate) fn log(&self) -> Result<String> {
        Ok(String::from_utf8_lossy(&fs::read(&self.log)?).into())
    }

    fn last_words(&self) -> Result<String> {
        let log = self.log()?;
        let lines = Vec::from_iter(log.lines());
        Ok(lines[lines.len().saturating_sub(3)..].join(" / "))
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
