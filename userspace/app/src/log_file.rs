//! Appends lines to any of the logs, and counts those that are lost.
//!
//! The program must block SIGXFSZ, or a write past `ulimit -f` ends it.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use rustix::{
    fs::{SeekFrom, fstat, ftruncate, seek, tell},
    io::{Errno, retry_on_intr, write},
};

static DROPPED: AtomicU64 = AtomicU64::new(0);

/// The lines that this process has lost of its log, its qlog files and its key log.
pub fn lines_dropped() -> u64 {
    DROPPED.load(Relaxed)
}

/// Counts each line that ends in `text` as lost.
pub fn drop_lines(text: &[u8]) {
    let lines = text.iter().filter(|&&byte| byte == b'\n').count();
    DROPPED.fetch_add(lines as u64, Relaxed);
}

/// A file or pipe of lines, in which one that was cut short is never joined to the next.
#[derive(Debug)]
pub struct LogFile<F> {
    pub(crate) file: F,
    ends_in_torn_line: bool,
}

impl<F: AsFd> LogFile<F> {
    /// It writes at the file's own position.
    pub fn new(file: F) -> Self {
        Self {
            file,
            ends_in_torn_line: false,
        }
    }

    /// After an error, the lines that are missing have been counted.
    pub fn append(&mut self, text: &[u8]) -> io::Result<()> {
        let file = self.file.as_fd();
        if self.ends_in_torn_line {
            write_some(file, b"\n").inspect_err(|_| drop_lines(text))?;
            self.ends_in_torn_line = false;
        }
        let mut done = 0;
        while done < text.len() {
            done += write_some(file, &text[done..]).inspect_err(|_| {
                drop_lines(&text[done..]);
                let torn = text[..done].iter().rev().take_while(|&&byte| byte != b'\n');
                let torn = torn.count() as u64;
                self.ends_in_torn_line = torn > 0 && take_back(file, torn).is_none();
            })?;
        }
        Ok(())
    }
}

fn write_some(file: BorrowedFd<'_>, bytes: &[u8]) -> Result<usize, Errno> {
    match retry_on_intr(|| write(file, bytes))? {
        0 => Err(Errno::NOSPC),
        len => Ok(len),
    }
}

/// Removes the last `len` bytes, unless it is a pipe or another process has written since.
fn take_back(file: BorrowedFd<'_>, len: u64) -> Option<u64> {
    let end = tell(file).ok()?;
    if fstat(file).ok()?.st_size as u64 != end {
        return None;
    }
    let start = end.checked_sub(len)?;
    ftruncate(file, start).ok()?;
    seek(file, SeekFrom::Start(start)).ok()
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use rustix::fs::{OFlags, fcntl_setfl};

    use super::*;

    #[test]
    fn a_torn_line_that_cannot_be_taken_back_is_counted_and_ended() {
        let (mut reader, writer) = io::pipe().unwrap();
        fcntl_setfl(&writer, OFlags::NONBLOCK).unwrap();
        let (mut log, before) = (LogFile::new(writer), lines_dropped());
        let more_than_a_pipe_holds = [&b"whole\n"[..], &vec![b'x'; 4 << 20], b"\n"].concat();
        log.append(&more_than_a_pipe_holds).unwrap_err();
        log.append(b"lost\n").unwrap_err();
        assert_eq!(lines_dropped() - before, 2);
        assert!(reader.read(&mut vec![0; 4 << 20]).unwrap() > 0);
        log.append(b"next\n").unwrap();
        drop(log);
        assert_eq!(io::read_to_string(reader).unwrap(), "\nnext\n");
    }
}
