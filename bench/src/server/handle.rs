//! The client's end of the pipe to a server's half.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Child, ChildStdout, Command, Stdio},
};

use anyhow::{Context, Result, anyhow};
use serde::de::DeserializeOwned;

use super::Request;

pub(crate) struct Handle {
    child: Child,
    replies: BufReader<ChildStdout>,
}

impl Handle {
    pub(crate) fn spawn(command: &mut Command) -> Result<Self> {
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = child.with_context(|| format!("cannot run {command:?}"))?;
        let replies = BufReader::new(child.stdout.take().context("no pipe")?);
        Ok(Self { child, replies })
    }

    pub(crate) fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T> {
        let (request, mut reply) = (serde_json::to_string(request)? + "\n", String::new());
        // A half that has ended gives an empty reply, which is reported below.
        let _ = (self.child.stdin.as_ref()).map(|mut pipe| pipe.write_all(request.as_bytes()));
        self.replies.read_line(&mut reply)?;
        let parsed: Result<T, String> = serde_json::from_str(&reply).map_err(|_| {
            anyhow!("the server's half answered {reply:?}; check that --remote runs `quicpath-bench server-half` of this commit")
        })?;
        parsed.map_err(|error| anyhow!(error))
    }
}

impl Drop for Handle {
    /// Waiting closes its input, on which it stops its server and removes its files.
    fn drop(&mut self) {
        let _ = self.child.wait();
    }
}
