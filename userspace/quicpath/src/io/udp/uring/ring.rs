//! One io_uring with one socket, and the memory that is lent to the kernel for it.
//!
//! The receive buffers are lent while the multishot receive is armed. A queue of trains and its message
//! headers are lent from [`Ring::start_sends`] until the last completion for it. `Ring` holds all
//! of that memory meanwhile, and frees it only when the kernel has confirmed that it is done.

#![allow(unsafe_code)]

use std::{
    collections::VecDeque,
    io, mem,
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    time::{Duration, Instant},
};

use io_uring::{
    IoUring, Probe, cqueue, opcode, squeue,
    types::{Fixed, Napi, RecvMsgOut, SubmitArgs, Timespec},
};
use rustix::io::Errno;

use super::{
    buffers,
    buffers::{Buffers, Filled},
};
use crate::io::udp::{batch::SendQueue, control::CONTROL_LEN, messages::SendMessages};

const SOCKET: Fixed = Fixed(0);
/// A send's `user_data` is its train's index.
const RECEIVE: u64 = u64::MAX;
const CANCEL: u64 = u64::MAX - 1;

const POLLER_IDLE_MS: u32 = 10;
const CLOSING_PATIENCE: Duration = Duration::from_secs(1);
/// Only the poller can end its requests, and on a busy host it may wait long for a CPU.
const POLLER_PATIENCE: Duration = Duration::from_secs(30);
/// Below this, pinning pages costs more than copying them.
const ZERO_COPY_FROM: usize = 16 * 1024;

/// Tells a multishot receive how much of each buffer is for the address and control messages.
struct ReceiveHeader(libc::msghdr);

// SAFETY: its pointers are null, and nothing writes to it.
unsafe impl Sync for ReceiveHeader {}

static RECEIVE_HEADER: ReceiveHeader = {
    // SAFETY: the structure has only integers and raw pointers.
    let mut header: libc::msghdr = unsafe { mem::zeroed() };
    header.msg_namelen = size_of::<libc::sockaddr_in6>().next_multiple_of(8) as _;
    header.msg_controllen = CONTROL_LEN as _;
    ReceiveHeader(header)
};

/// Who does the kernel's share of a receive, and when.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum UringMode {
    /// The one thread that uses the ring, when it asks.
    Deferred,
    /// The thread that armed the receive, at its next system call.
    Cooperative,
    /// A kernel thread, which also submits, and sleeps when idle.
    Polled,
}

pub(super) struct Ring {
    ring: IoUring,
    /// `None` only during `drop`.
    buffers: Option<Buffers>,
    /// The kernel's flag for pending work can stay set when there is none. After a call that found
    /// nothing, it is ignored until the next signal.
    ignores_work_flag: bool,
    is_armed: bool,
    is_cancelling: bool,
    received: VecDeque<Filled>,
    receive_error: Option<Errno>,
    messages: SendMessages,
    sends: SendQueue,
    /// Sends without a result, and sends whose memory the kernel may still read.
    unanswered: usize,
    outstanding: usize,
}

impl Ring {
    /// The ring takes no requests before [`Self::enable`].
    pub(super) fn new(socket: BorrowedFd<'_>, mode: UringMode, entries: u32) -> io::Result<Self> {
        let mut builder = IoUring::builder();
        // A zero-copy send completes twice, and each buffer once.
        let completions = 2 * entries + u32::from(buffers::COUNT) + 2;
        builder
            .setup_r_disabled()
            .setup_submit_all()
            .setup_cqsize(completions);
        match mode {
            UringMode::Deferred => builder
                .setup_single_issuer()
                .setup_defer_taskrun()
                .setup_taskrun_flag(),
            UringMode::Cooperative => builder.setup_coop_taskrun().setup_taskrun_flag(),
            UringMode::Polled => builder.setup_sqpoll(POLLER_IDLE_MS),
        };
        let ring: IoUring = builder.build(entries)?;
        // SAFETY: `drop` frees the buffers only when no receive is armed.
        let buffers = Some(unsafe { Buffers::register(&ring) }?);
        ring.submitter().register_files(&[socket.as_raw_fd()])?;
        Ok(Self {
            ring,
            buffers,
            ignores_work_flag: false,
            is_armed: false,
            is_cancelling: false,
            received: VecDeque::with_capacity(buffers::COUNT.into()),
            receive_error: None,
            messages: SendMessages::default(),
            sends: SendQueue::default(),
            unanswered: 0,
            outstanding: 0,
        })
    }

    /// A deferred ring belongs to the calling thread from here on.
    pub(super) fn enable(&self) -> io::Result<()> {
        self.ring.submitter().register_enable_rings()
    }

    /// Has [`Self::wait`], or else the kernel's poller, run the driver of the socket's queue.
    pub(super) fn register_napi(&self) -> io::Result<()> {
        let mut napi = Napi::new()
            .set_busy_poll_timeout(1)
            .set_prefer_busy_poll(true);
        self.ring.submitter().register_napi(&mut napi)
    }

    pub(super) fn has_zero_copy_send(&self) -> bool {
        let mut probe = Probe::new();
        self.ring.submitter().register_probe(&mut probe).is_ok()
            && probe.is_supported(opcode::SendMsgZc::CODE)
    }

    /// Returns whether the receive had ended and is now armed again.
    pub(super) fn arm_receive(&mut self) -> io::Result<bool> {
        if let Some(errno) = self.receive_error.take() {
            return Err(errno.into());
        }
        if self.is_armed {
            return Ok(false);
        }
        let receive = opcode::RecvMsgMulti::new(SOCKET, &RECEIVE_HEADER.0, buffers::GROUP);
        // SAFETY: the header is static, and `is_armed` keeps the buffers alive.
        self.is_armed = unsafe {
            self.ring
                .submission()
                .push(&receive.build().user_data(RECEIVE))
        }
        .is_ok();
        Ok(self.is_armed)
    }

    /// Takes effect with the next submission. The receive is armed until its last completion.
    pub(super) fn cancel_receive(&mut self) {
        if self.is_armed && !self.is_cancelling {
            let cancel = opcode::AsyncCancel::new(RECEIVE).build().user_data(CANCEL);
            // SAFETY: the request refers to no memory.
            self.is_cancelling = unsafe { self.ring.submission().push(&cancel) }.is_ok();
        }
    }

    pub(super) fn is_armed(&self) -> bool {
        self.is_armed
    }

    pub(super) fn has_completions(&mut self) -> bool {
        !self.ring.completion().is_empty()
    }

    pub(super) fn has_received(&self) -> bool {
        !self.received.is_empty()
    }

    /// Shows the oldest received message to `read`, and gives its buffer back to the kernel.
    pub(super) fn take_received<T>(
        &mut self,
        read: impl FnOnce(Option<RecvMsgOut<'_>>) -> T,
    ) -> Option<T> {
        let (buffers, buffer) = (self.buffers.as_mut()?, self.received.pop_front()?);
        let result = read(RecvMsgOut::parse(buffers.contents(&buffer), &RECEIVE_HEADER.0).ok());
        buffers.provide(buffer);
        Some(result)
    }

    /// Whether sends are here, finished or not.
    pub(super) fn holds_sends(&self) -> bool {
        !self.sends.is_empty()
    }

    pub(super) fn is_sending(&self) -> bool {
        self.outstanding > 0
    }

    /// Swaps `sends` for an empty queue, and submits as many of its trains as fit.
    pub(super) fn start_sends(&mut self, sends: &mut SendQueue, zero_copy: bool) {
        assert!(!self.is_sending());
        mem::swap(sends, &mut self.sends);
        let mut queue = self.ring.submission();
        // One entry stays free for the receive.
        let room = (queue.capacity() - queue.len()).saturating_sub(1);
        let headers = self.messages.describe(&self.sends).iter().take(room);
        let last = headers.len().saturating_sub(1);
        // A failure cancels the rest of a chain, so that a peer's trains are retried in order.
        // Never with zero-copy sends: a cancelled one completes twice, each time as if for good.
        let is_chain = !zero_copy && self.sends.has_consecutive_trains();
        for (index, (header, transmit)) in headers.zip(self.sends.transmits()).enumerate() {
            // A send that waited for room would be overtaken by later ones.
            let (header, flags) = (&raw const header.msg_hdr, libc::MSG_DONTWAIT as u32);
            let mut send: squeue::Entry = if zero_copy && transmit.contents.len() >= ZERO_COPY_FROM
            {
                opcode::SendMsgZc::new(SOCKET, header).flags(flags).build()
            } else {
                opcode::SendMsg::new(SOCKET, header).flags(flags).build()
            };
            if is_chain && index < last {
                send = send.flags(squeue::Flags::IO_LINK);
            }
            // SAFETY: while `outstanding` is not zero, the headers and the trains' bytes are
            // neither changed nor freed.
            self.outstanding +=
                usize::from(unsafe { queue.push(&send.user_data(index as u64)) }.is_ok());
        }
        self.unanswered = self.outstanding;
    }

    /// Swaps the queue back once it is finished. Trains that were queued then have an outcome.
    pub(super) fn finish_sends(&mut self, sends: &mut SendQueue) -> bool {
        if !self.is_sending() {
            mem::swap(sends, &mut self.sends);
        }
        !self.is_sending()
    }

    /// Whether work is left that no signal will announce. A poller that was woken needs no more.
    pub(super) fn must_be_driven(&mut self) -> bool {
        !self.ring.params().is_setup_sqpoll() && self.needs_entering()
    }

    fn needs_entering(&mut self) -> bool {
        let is_polled = self.ring.params().is_setup_sqpoll();
        let queue = self.ring.submission();
        (queue.taskrun() && !self.ignores_work_flag)
            || queue.cq_overflow()
            || (!queue.is_empty() && (!is_polled || queue.need_wakeup()))
    }

    pub(super) fn note_signal(&mut self) {
        self.ignores_work_flag = false;
    }

    /// Submits and collects, with at most one system call. Returns whether it made one.
    pub(super) fn drive(&mut self) -> io::Result<bool> {
        let enters = self.needs_entering();
        if enters {
            // No send waits, so neither does this: it only has linked ones run in the same call.
            let is_polled = self.ring.params().is_setup_sqpoll();
            let had_submissions = !self.ring.submission().is_empty();
            let awaited = if is_polled { 0 } else { self.unanswered };
            retry_later(self.ring.submit_and_wait(awaited))?;
            self.ignores_work_flag = self.ring.completion().is_empty() && !had_submissions;
        }
        self.collect();
        Ok(enters)
    }

    fn collect(&mut self) {
        for completion in self.ring.completion() {
            let (result, flags) = (completion.result(), completion.flags());
            let outcome = usize::try_from(result).map_err(|_| Errno::from_raw_os_error(-result));
            let is_last = !cqueue::more(flags);
            match completion.user_data() {
                // If it missed a receive that was between two rounds, another may be tried.
                CANCEL => self.is_cancelling = false,
                RECEIVE => {
                    if let Some(id) = cqueue::buffer_select(flags) {
                        // SAFETY: this ring's completion names the buffer, and is seen only once.
                        self.received
                            .push_back(unsafe { Filled::new(id, outcome.unwrap_or(0)) });
                    }
                    self.is_armed &= !is_last;
                    // ENOBUFS only says that all buffers are full. The rest waits in the socket.
                    let passing = [Errno::NOBUFS, Errno::NOMEM, Errno::CANCELED, Errno::INTR];
                    self.receive_error = outcome.err().filter(|errno| !passing.contains(errno));
                }
                train => {
                    if !cqueue::notif(flags) {
                        self.sends.trains[train as usize].outcome = Some(outcome.map(drop));
                        self.unanswered -= 1;
                    }
                    self.outstanding -= usize::from(is_last);
                }
            }
        }
    }

    /// Whether a request refers to the socket. A zero-copy send that has its result does not.
    fn uses_socket(&self) -> bool {
        self.is_armed || self.unanswered > 0
    }

    /// Returns once the kernel uses none of our memory.
    fn quiesce(&mut self) -> io::Result<()> {
        let start = Instant::now();
        self.collect();
        while self.is_armed || self.is_sending() {
            self.cancel_receive();
            self.wait(Duration::from_millis(10))?;
            let is_overdue = if self.uses_socket() && self.ring.params().is_setup_sqpoll() {
                start.elapsed() > POLLER_PATIENCE
            } else {
                (self.is_armed || self.is_sending()) && start.elapsed() > CLOSING_PATIENCE
            };
            if is_overdue {
                return Err(io::ErrorKind::TimedOut.into());
            }
        }
        Ok(())
    }

    /// Submits, and blocks for a completion. Returns whether the time ran out instead.
    pub(super) fn wait(&mut self, patience: Duration) -> io::Result<bool> {
        let patience = Timespec::from(patience);
        let waited =
            (self.ring.submitter()).submit_with_args(1, &SubmitArgs::new().timespec(&patience));
        self.collect();
        match waited {
            Err(error) if error.raw_os_error() == Some(libc::ETIME) => Ok(true),
            waited => retry_later(waited).map(|()| false),
        }
    }
}

/// What was not submitted stays queued.
fn retry_later(entered: io::Result<usize>) -> io::Result<()> {
    match entered {
        Err(error)
            if !matches!(
                error.raw_os_error(),
                Some(libc::EINTR | libc::EAGAIN | libc::EBUSY)
            ) =>
        {
            Err(error)
        }
        _ => Ok(()),
    }
}

impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }
}

impl Drop for Ring {
    /// The kernel tears a closed ring down in the background, and would keep the port until then.
    fn drop(&mut self) {
        let quiet = self.quiesce();
        if !self.uses_socket() {
            let _ = self.ring.submitter().unregister_files();
        }
        if let Err(error) = quiet {
            let remedy = if error.kind() == io::ErrorKind::TimedOut {
                "look for a stalled device or qdisc, or an overloaded host"
            } else {
                "drop a socket on the thread that opened it"
            };
            tracing::warn!("io_uring's buffers are leaked: {error}; {remedy}");
            mem::forget((
                self.buffers.take(),
                mem::take(&mut self.messages),
                mem::take(&mut self.sends),
            ));
        }
    }
}
