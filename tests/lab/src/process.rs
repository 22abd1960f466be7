//! Child processes that do not outlive their owner, and waiting for what they do.

use std::{
    fs,
    io::{BufRead, BufReader, Read},
    process::{Child, Command, ExitStatus, Stdio},
    sync::{Arc, Mutex, PoisonError, mpsc},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};

/// Far more than anything takes. No test asserts a speed.
pub const PATIENCE: Duration = Duration::from_secs(60);
/// Long enough for a server that is built first.
const START_TIMEOUT: Duration = Duration::from_secs(900);

/// Asks until something holds, and less often as time passes. It fails after [`PATIENCE`].
pub fn wait_for(what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !holds()? {
        ensure!(start.elapsed() < PATIENCE, "never happened: {what}");
        let pause = start.elapsed() / 8;
        thread::sleep(pause.clamp(Duration::from_millis(2), Duration::from_millis(250)));
    }
    Ok(())
}

/// Runs a command to its end and returns its output, or an error with what it complained of.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command
        .output()
        .with_context(|| format!("cannot run {command:?}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{command:?} failed: {}",
        complaint.trim()
    );
    Ok(String::from_utf8(output.stdout)?)
}

/// A running program. Dropping it kills it.
#[derive(Debug)]
pub struct Process {
    child: Child,
    ready: String,
    log: Arc<Mutex<String>>,
    log_readers: Vec<JoinHandle<()>>,
}

impl Process {
    /// Starts a program, whose log has all that it prints.
    pub fn start(command: &mut Command) -> Result<Self> {
        let mut process = Self::spawn(command)?;
        let stdout = process.child.stdout.take();
        process.add_to_log(stdout);
        Ok(process)
    }

    /// Starts a server and waits for its first line, which must start with `ready`. Its log has
    /// what it writes to stderr.
    pub fn serve(command: &mut Command) -> Result<Self> {
        let (mut process, (first_line, lines)) = (Self::spawn(command)?, mpsc::channel());
        follow(process.child.stdout.take(), move |line| {
            _ = first_line.send(line.trim_end().to_owned());
        });
        process.ready = lines.recv_timeout(START_TIMEOUT).unwrap_or_default();
        if !process.ready.starts_with("ready") {
            process.stop(Signal::KILL)?;
            bail!("{command:?} did not start: {}", process.log().trim());
        }
        Ok(process)
    }

    fn spawn(command: &mut Command) -> Result<Self> {
        command.stdin(Stdio::null());
        let child = command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn();
        let mut process = Self {
            child: child.with_context(|| format!("cannot run {command:?}"))?,
            ready: String::new(),
            log: Arc::default(),
            log_readers: Vec::new(),
        };
        let stderr = process.child.stderr.take();
        process.add_to_log(stderr);
        Ok(process)
    }

    fn add_to_log(&mut self, pipe: Option<impl Read + Send + 'static>) {
        let log = self.log.clone();
        self.log_readers.push(follow(pipe, move |line| {
            *log.lock().unwrap_or_else(PoisonError::into_inner) += line;
        }));
    }

    /// The line with which it said that it serves.
    pub fn ready_line(&self) -> &str {
        &self.ready
    }

    /// The value of a `name=value` in that line.
    pub fn ready_field(&self, name: &str) -> Option<&str> {
        (self.ready.split(' ')).find_map(|field| field.strip_prefix(name)?.strip_prefix('='))
    }

    /// Its log so far, which may lag. It is complete once the process has been waited for.
    pub fn log(&self) -> String {
        (self.log.lock().unwrap_or_else(PoisonError::into_inner)).clone()
    }

    /// Its process ID.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// A size in `/proc/PID/status`, such as `VmRSS`, in bytes.
    pub fn memory(&self, field: &str) -> Result<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id()))?;
        let kib = (status.lines())
            .find_map(|line| line.strip_prefix(field)?.split_whitespace().nth(1))
            .context("the process has ended")?;
        Ok(kib.parse::<u64>()? * 1024)
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }

    /// Sends it a signal and waits for it to end.
    pub fn stop(&mut self, signal: Signal) -> Result<ExitStatus> {
        self.signal(signal)?;
        self.wait()
    }

    /// Waits for it to end.
    pub fn wait(&mut self) -> Result<ExitStatus> {
        self.wait_until(|_| Ok(false))?;
        Ok(self.child.wait()?)
    }

    /// Waits until it has ended, or `is_done` says so.
    pub fn wait_until(&mut self, is_done: impl Fn(&Self) -> Result<bool>) -> Result<()> {
        wait_for("the process's end", || {
            Ok(is_done(self)? || self.child.try_wait()?.is_some())
        })
        .with_context(|| format!("process {}: {}", self.id(), self.last_words()))?;
        if self.child.try_wait()?.is_some() {
            for reader in self.log_readers.drain(..) {
                _ = reader.join();
            }
        }
        Ok(())
    }

    /// Waits for it to succeed, and returns its log.
    pub fn finish(&mut self) -> Result<String> {
        let status = self.wait()?;
        ensure!(status.success(), "{status}: {}", self.last_words());
        Ok(self.log())
    }

    /// The same, after SIGTERM.
    pub fn terminate(&mut self) -> Result<String> {
        self.signal(Signal::TERM)?;
        self.finish()
    }

    /// The end of its log, in one line.
    pub fn last_words(&self) -> String {
        let log = self.log();
        let lines = Vec::from_iter(log.lines());
        lines[lines.len().saturating_sub(3)..].join(" / ")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if thread::panicking() {
            eprintln!("log of process {}:\n{}", self.id(), self.log());
        }
    }
}

/// Each line comes with its line feed.
fn follow(
    pipe: Option<impl Read + Send + 'static>,
    mut on_line: impl FnMut(&str) + Send + 'static,
) -> JoinHandle<()> {
    thread::spawn(move || {
        let Some(pipe) = pipe else { return };
        let (mut pipe, mut line) = (BufReader::new(pipe), Vec::new());
        while let Ok(1..) = pipe.read_until(b'\n', &mut line) {
            on_line(&String::from_utf8_lossy(&line));
            line.clear();
        }
    })
}
