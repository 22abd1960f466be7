//! Child processes that do not outlive their owner.

use std::{
    io::{BufRead, BufReader, Read},
    process::{Child, Command, ExitStatus, Stdio},
    sync::{Arc, Mutex, PoisonError, mpsc},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};

const EXIT_TIMEOUT: Duration = Duration::from_secs(30);
/// Long enough for a server that is built first.
const START_TIMEOUT: Duration = Duration::from_secs(900);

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

/// A running server. Dropping it kills it.
#[derive(Debug)]
pub struct Process {
    child: Child,
    ready: String,
    log: Arc<Mutex<String>>,
    log_reader: Option<JoinHandle<()>>,
}

impl Process {
    /// Starts a server and waits for its first line, which must start with `ready`.
    pub fn serve(command: &mut Command) -> Result<Self> {
        let command = command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = command
            .spawn()
            .with_context(|| format!("cannot run {command:?}"))?;
        let (first_line, lines) = mpsc::channel();
        follow(child.stdout.take(), move |line| _ = first_line.send(line));
        let log = Arc::new(Mutex::new(String::new()));
        let written = log.clone();
        let log_reader = follow(child.stderr.take(), move |line| {
            *written.lock().unwrap_or_else(PoisonError::into_inner) += &(line + "\n");
        });
        let mut process = Self {
            child,
            ready: lines.recv_timeout(START_TIMEOUT).unwrap_or_default(),
            log,
            log_reader: Some(log_reader),
        };
        if !process.ready.starts_with("ready") {
            process.stop(Signal::KILL)?;
            bail!("{command:?} did not start: {}", process.log().trim());
        }
        Ok(process)
    }

    /// The line with which it said that it serves.
    pub fn ready_line(&self) -> &str {
        &self.ready
    }

    /// The value of a `name=value` in that line.
    pub fn ready_field(&self, name: &str) -> Option<&str> {
        (self.ready.split(' ')).find_map(|field| field.strip_prefix(name)?.strip_prefix('='))
    }

    /// What it has written to stderr. Complete once it has been waited for.
    pub fn log(&self) -> String {
        self.log
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
    }

    /// Its process ID.
    pub fn id(&self) -> u32 {
        self.child.id()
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
        let deadline = Instant::now() + EXIT_TIMEOUT;
        while Instant::now() < deadline {
            if let Some(status) = self.child.try_wait()? {
                self.log_reader.take().map(JoinHandle::join);
                return Ok(status);
            }
            thread::sleep(Duration::from_millis(2));
        }
        bail!("process {} does not end", self.id())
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

fn follow(
    pipe: Option<impl Read + Send + 'static>,
    mut on_line: impl FnMut(String) + Send + 'static,
) -> JoinHandle<()> {
    thread::spawn(move || {
        let Some(pipe) = pipe else { return };
        for line in BufReader::new(pipe).lines().map_while(Result::ok) {
            on_line(line);
        }
    })
}
