//! The one-time token, and the wait for the one client that has it.

use std::{collections::VecDeque, fmt, io, str::FromStr, time::Duration};

use anyhow::{Result, anyhow};
use aws_lc_rs::{constant_time::verify_slices_are_equal, rand};
use tokio::{
    io::AsyncReadExt,
    net::{TcpListener, TcpStream},
    task::{AbortHandle, JoinSet},
    time::sleep,
};

/// The oldest connection makes room for the next, so that silent ones cannot shut the client out.
const MOST_UNPROVED: usize = 64;
/// `accept` fails at once for as long as descriptors or memory are short.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub(super) struct Token(pub(super) [u8; 16]);

impl Token {
    pub(super) fn random() -> Result<Self> {
        let mut bytes = [0; _];
        rand::fill(&mut bytes)
            .map_err(|_| anyhow!("there are no random numbers; allow the call getrandom"))?;
        Ok(Self(bytes))
    }

    /// Returns the first connection that opens with this token. Others are closed without a byte
    /// in reply, and the listener is closed too.
    pub(super) async fn admit(self, listener: TcpListener) -> TcpStream {
        let (mut checks, mut by_age) = (JoinSet::new(), VecDeque::<AbortHandle>::new());
        loop {
            tokio::select! {
                biased;
                Some(checked) = checks.join_next() => {
                    if let Ok(Ok(stream)) = checked {
                        return stream;
                    }
                }
                accepted = listener.accept() => {
                    let Ok((stream, _)) = accepted else {
                        sleep(PAUSE_AFTER_ERROR).await;
                        continue;
                    };
                    by_age.retain(|check| !check.is_finished());
                    if by_age.len() == MOST_UNPROVED && let Some(oldest) = by_age.pop_front() {
                        oldest.abort();
                    }
                    by_age.push_back(checks.spawn(self.check(stream)));
                    // So that a token which has arrived is read before a crowd can displace it.
                    tokio::task::yield_now().await;
                }
            }
        }
    }

    async fn check(self, mut stream: TcpStream) -> io::Result<TcpStream> {
        let mut shown = [0; size_of::<Self>()];
        stream.read_exact(&mut shown).await?;
        verify_slices_are_equal(&shown, &self.0).map_err(|_| io::ErrorKind::PermissionDenied)?;
        Ok(stream)
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&hex::encode(self.0))
    }
}

impl FromStr for Token {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        (hex::FromHex::from_hex(text).map(Self))
            .map_err(|_| "give the 32 hexadecimal digits that `quicpath trial serve` printed")
    }
}
