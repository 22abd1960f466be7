//! The thread that waits for a successor, hands over to it, and then takes what it forwards.
//! If the successor ends, this process is an orphan, and waits for a restart.

use std::{
    collections::HashMap,
    io,
    net::{SocketAddr, UdpSocket},
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, Weak},
    thread::{self, JoinHandle},
    time::Duration,
};

use rustix::{
    event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll},
    io::Errno,
    net::{RecvFlags, recv},
};
use tokio::sync::watch;

use super::{
    envelope,
    generations::Generations,
    keys::Secret,
    predecessor::Predecessor,
    protocol::{
        Channel, MAX_MESSAGE_LEN, Message, Offer, Role, SocketName, VERSION, is_trusted,
        out_of_turn,
    },
};
use crate::{
    bpf::{filter::replace_filter, steering::Steering},
    error::{During, Error},
    fallback::{FallbackKind, Fallbacks},
    io::xsk::fast_path::FastPathSwitch,
    lane::misrouted::{Inbox, OtherProcesses},
    packet::cid::{CidCodec, GENERATIONS},
};

/// How often an orphan looks whether its workers have ended.
const ORPHAN_POLL_INTERVAL: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 10_000_000,
};

/// What the thread tells the workers.
pub(crate) struct WorkerSignals {
    /// Another process has taken over.
    pub(crate) retiring: watch::Sender<bool>,
    /// That process has ended.
    pub(crate) stop: watch::Sender<bool>,
    /// A restart needs the ports, so the grace period is over.
    pub(crate) dismissed: watch::Sender<bool>,
}

/// All that a takeover touches. It keeps no port or program alive.
pub(crate) struct Handover {
    pub(crate) secret: Secret,
    pub(crate) codec: CidCodec,
    pub(crate) addresses: Vec<SocketAddr>,
    /// The listeners' lanes.
    pub(crate) sockets: Vec<Weak<UdpSocket>>,
    pub(crate) inboxes: Vec<Inbox>,
    pub(crate) generations: Arc<Generations>,
    pub(crate) steering: Weak<Steering>,
    pub(crate) fast_path: Option<FastPathSwitch>,
    /// Where a successor connects.
    pub(crate) listener: Option<OwnedFd>,
    /// The application's own, by name.
    pub(crate) descriptors: Vec<(String, OwnedFd)>,
    /// Whether a successor has taken over and then ended.
    pub(crate) is_orphan: bool,
    pub(crate) fallbacks: Fallbacks,
}

enum Outcome {
    TakenOver,
    Dismissed,
}

/// Dropping it ends the thread.
#[derive(Debug)]
pub(crate) struct HandoverThread {
    interruption: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

impl HandoverThread {
    pub(crate) fn start(handover: Handover, signals: WorkerSignals) -> Result<Self, Error> {
        let interruption = Arc::new(eventfd(0, EventfdFlags::CLOEXEC).during("create an eventfd")?);
        let watched = interruption.clone();
        let thread = thread::Builder::new()
            .name("quicpath-take".into())
            .spawn(move || handover.run(&signals, &watched));
        Ok(Self {
            interruption,
            thread: Some(thread.during("start the thread for takeovers")?),
        })
    }
}

impl Drop for HandoverThread {
    fn drop(&mut self) {
        let _ = rustix::io::write(&self.interruption, &1u64.to_ne_bytes());
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

impl Handover {
    /// Takes the predecessor's socket for successors, or else opens one.
    pub(crate) fn listen(
        address: SocketAddr,
        predecessor: Option<&mut Predecessor>,
    ) -> io::Result<OwnedFd> {
        (predecessor.and_then(|predecessor| predecessor.listener.take()))
            .map_or_else(|| SocketName::Takeover.listen(address), Ok)
    }

    fn run(mut self, signals: &WorkerSignals, interruption: &OwnedFd) {
        while let Some(successor) = self.await_successor(signals, interruption) {
            tracing::info!("a new process has taken over; finishing this one's connections");
            self.set_retired(true);
            signals.retiring.send_replace(true);
            if !self.take_forwarded(&successor, interruption) {
                break;
            }
            tracing::warn!("the new process has ended, so this one shuts down too");
            signals.stop.send_replace(true);
            self.set_retired(false);
            self.is_orphan = true;
        }
        // The next older process may be an orphan now, and learns that when its channel closes.
        self.listener = None;
        self.generations.change_older(HashMap::clear);
    }

    /// Meanwhile it notes the end of each older process. `None` once interrupted, and once an
    /// orphan has no sockets left.
    fn await_successor(
        &mut self,
        signals: &WorkerSignals,
        interruption: &OwnedFd,
    ) -> Option<Channel> {
        loop {
            if self.is_orphan {
                let is_closed = |socket: &Weak<UdpSocket>| socket.strong_count() == 0;
                if self.sockets.iter().all(is_closed) {
                    return None;
                }
                if *signals.dismissed.borrow() || self.sockets.iter().any(is_closed) {
                    self.listener = None;
                } else if self.listener.is_none() {
                    // The orphan before this one may have the name for a moment longer.
                    self.listener = SocketName::Orphan.listen(self.addresses[0]).ok();
                }
            }
            let older: Vec<_> = self.generations.older().into_iter().collect();
            let mut watched = vec![PollFd::new(interruption, PollFlags::IN)];
            watched.extend(
                older
                    .iter()
                    .map(|(_, channel)| PollFd::new(channel, PollFlags::empty())),
            );
            watched.extend(
                self.listener
                    .iter()
                    .map(|listener| PollFd::new(listener, PollFlags::IN)),
            );
            let _ = poll(
                &mut watched,
                self.is_orphan.then_some(&ORPHAN_POLL_INTERVAL),
            );
            if !watched[0].revents().is_empty() {
                return None;
            }
            for ((generation, _), channel) in older.iter().zip(&watched[1..]) {
                if !channel.revents().is_empty() {
                    self.forget(*generation);
                }
            }
            match self.listener.as_ref().map(Channel::accept) {
                Some(Ok(caller)) if self.admit(&caller, signals, interruption) => {
                    return Some(caller);
                }
                // Out of descriptors, it fails again at once.
                Some(Err(error)) if error.kind() != io::ErrorKind::WouldBlock => {
                    thread::sleep(Duration::from_millis(100))
                }
                _ => {}
            }
        }
    }

    fn forget(&self, generation: u32) {
        self.generations
            .change_older(|older| _ = older.remove(&generation));
        if let Some(steering) = self.steering.upgrade()
            && let Err(error) = steering.set_older_generations(self.generations.running())
        {
            tracing::warn!("packets for an ended process still take the kernel socket: {error}");
        }
    }

    /// Returns whether the caller has taken over. If not, all is as it was.
    fn admit(&self, caller: &Channel, signals: &WorkerSignals, interruption: &OwnedFd) -> bool {
        if !caller.peer_user().is_ok_and(is_trusted) {
            let own = rustix::process::geteuid().as_raw();
            let _ = caller.send(
                &Message::Refused(format!("it admits only root and user {own}")),
                None,
            );
            return false;
        }
        let mut has_released = false;
        let error = match self.hand_over(caller, interruption, &mut has_released) {
            Ok(Outcome::TakenOver) => return true,
            Ok(Outcome::Dismissed) => {
                tracing::warn!("a new process needs the ports, so this one closes its connections");
                signals.dismissed.send_replace(true);
                return false;
            }
            Err(error) => error,
        };
        // This process has stopped serving, and the caller goes on without it.
        if error.kind() == io::ErrorKind::Interrupted {
            return false;
        }
        let _ = caller.send(&Message::Refused(error.to_string()), None);
        tracing::warn!(
            "a takeover failed, and this process goes on serving: {error}; look at the other's log"
        );
        self.generations.expect_newer(0);
        if has_released {
            self.reclaim();
        }
        false
    }

    fn hand_over(
        &self,
        successor: &Channel,
        interruption: &OwnedFd,
        has_released: &mut bool,
    ) -> io::Result<Outcome> {
        self.offer(successor)?;
        let interfaces = match successor.receive(Some(interruption.as_fd()))?.0 {
            Message::Release(interfaces) => interfaces,
            Message::Dismiss if self.is_orphan => return Ok(Outcome::Dismissed),
            _ => return Err(out_of_turn()),
        };
        *has_released = true;
        let bpf_links = self.fast_path.as_ref().map(|it| it.suspend(&interfaces));
        if let Some(steering) = self.steering.upgrade() {
            steering.release_sockets();
        }
        for (interface, bpf_link) in bpf_links.unwrap_or_default() {
            let message = Message::Descriptor(Role::BpfLink(interface));
            successor.send(&message, Some(bpf_link.as_fd()))?;
        }
        successor.send(&Message::Released, None)?;
        loop {
            match successor.receive(Some(interruption.as_fd()))?.0 {
                Message::Datagrams(message) => self.deliver(&message),
                Message::Commit => {
                    successor.send(&Message::Retired, None)?;
                    if let Some(fast_path) = &self.fast_path {
                        fast_path.retire();
                    }
                    return Ok(Outcome::TakenOver);
                }
                _ => return Err(out_of_turn()),
            }
        }
    }

    fn offer(&self, successor: &Channel) -> io::Result<()> {
        let (own, older) = (self.codec.generation, self.generations.older());
        let next = (1..GENERATIONS)
            .map(|step| (own + step) % GENERATIONS)
            .find(|generation| !older.contains_key(generation))
            .ok_or_else(|| io::Error::other("too many older processes still have connections"))?;
        let sockets = self
            .live_sockets()
            .ok_or_else(|| io::Error::other("it is shutting down"))?;
        // A restart listens under the usual name by itself.
        let listener = self.listener.as_ref().filter(|_| !self.is_orphan);
        let descriptors: Vec<_> = (sockets.iter().map(|socket| (Role::Udp, socket.as_fd())))
            .chain(listener.map(|listener| (Role::Listener, listener.as_fd())))
            .chain(
                older
                    .iter()
                    .map(|(&generation, fd)| (Role::OlderProcess(generation), fd.as_fd())),
            )
            .chain(
                self.descriptors
                    .iter()
                    .map(|(name, fd)| (Role::Application(name.clone()), fd.as_fd())),
            )
            .collect();
        // Both read the sockets for a moment, and this one must not reset the other's connections.
        self.generations.expect_newer(1 << next);
        let offer = Offer {
            version: VERSION,
            secret: self.secret,
            own_generation: own,
            next_generation: next,
            addresses: self.addresses.clone(),
            workers: self.codec.workers,
            descriptors: descriptors.len(),
        };
        successor.send(&Message::Offer(offer), None)?;
        for (role, fd) in descriptors {
            successor.send(&Message::Descriptor(role), Some(fd))?;
        }
        Ok(())
    }

    fn live_sockets(&self) -> Option<Vec<Arc<UdpSocket>>> {
        self.sockets.iter().map(Weak::upgrade).collect()
    }

    fn reclaim(&self) {
        let steering = self.steering.upgrade();
        let sockets = self.live_sockets().unwrap_or_default();
        if let Some(steering) = &steering
            && let Err(reason) = steering.attach_reuseport(&sockets)
        {
            (self.fallbacks).note(
                FallbackKind::SocketPrograms,
                "steering in user space",
                reason,
            );
        }
        replace_filter(steering.as_deref(), &sockets, &self.fallbacks);
        if let Some(fast_path) = &self.fast_path
            && !self.is_orphan
        {
            fast_path.resume();
        }
    }

    /// A retired process leaves the sockets to its successor. An orphan reads them again.
    fn set_retired(&mut self, is_retired: bool) {
        // It hears of no later takeover, so any generation may be running.
        self.generations.expect_newer(u64::MAX);
        self.generations.set_retired(is_retired);
        for inbox in &self.inboxes {
            inbox.wake();
        }
        (self.listener, self.descriptors) = Default::default();
    }

    /// Returns whether it was the successor that ended this.
    fn take_forwarded(&self, successor: &Channel, interruption: &OwnedFd) -> bool {
        let mut buffer = vec![0; MAX_MESSAGE_LEN];
        loop {
            let mut watched = [interruption, &successor.0].map(|fd| PollFd::new(fd, PollFlags::IN));
            let _ = poll(&mut watched, None);
            if !watched[0].revents().is_empty() {
                return false;
            }
            match recv(&successor.0, &mut buffer[..], RecvFlags::DONTWAIT) {
                Err(Errno::AGAIN | Errno::INTR) => {}
                Ok((0, _)) | Err(_) => return true,
                Ok((len, _)) => self.deliver(&buffer[..len]),
            }
        }
    }

    fn deliver(&self, message: &[u8]) {
        if let Some((lane, meta, bytes)) = envelope::open(message)
            && let Some(inbox) = self.inboxes.get(lane as usize)
        {
            inbox.deliver(meta, bytes);
        }
    }
}
