//! The thread that waits for a successor, hands over to it, and then takes what it forwards.
//! If the successor ends, this process is an orphan, and waits for a restart.

use std::{
    collections::HashMap,
    io,
    net::{SocketAddr, UdpSocket},
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, Weak, mpsc},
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
    identity::Identity,
    names::{SocketName, is_trusted, peer},
    predecessor::Predecessor,
    protocol::{
        Channel, LONG_SILENCE, MAX_MESSAGE_LEN, Message, Offer, Role, VERSION, first_readable,
        has_ended, out_of_turn,
    },
};
use crate::{
    bpf::{filter::replace_filter, steering::Steering},
    error::{During, Error},
    fallback::{FallbackKind, Fallbacks},
    io::xsk::fast_path::FastPathSwitch,
    lane::misrouted::{Inbox, OtherProcesses},
    packet::cid::GENERATIONS,
    sync::Flag,
};

/// How often an orphan looks whether its workers have ended.
const ORPHAN_POLL: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 10_000_000,
};

/// How long datagrams wait in the sockets for a successor that is about to commit.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// What a server's handle and this thread tell its workers. Clones share them.
#[derive(Debug, Clone, Default)]
pub(crate) struct WorkerSignals {
    /// Another process is about to take over, or has.
    pub(crate) paused: watch::Sender<bool>,
    /// Another process has taken over.
    pub(crate) retiring: Flag,
    /// The server shuts down, as when that process has ended.
    pub(crate) stop: Flag,
    /// A restart needs the ports, so the grace period is over.
    pub(crate) dismissed: Flag,
}

/// All that a takeover touches. It keeps no port or program alive.
pub(crate) struct Handover {
    pub(crate) identity: Arc<Identity>,
    pub(crate) addresses: Vec<SocketAddr>,
    /// The listeners' lanes.
    pub(crate) sockets: Vec<Weak<UdpSocket>>,
    pub(crate) inboxes: Vec<Inbox>,
    pub(crate) steering: Weak<Steering>,
    pub(crate) fast_path: Option<FastPathSwitch>,
    /// Where a successor connects.
    pub(crate) listener: Option<OwnedFd>,
    /// The application's own, by name.
    pub(crate) descriptors: Vec<(String, OwnedFd)>,
    pub(crate) fallbacks: Fallbacks,
}

/// The thread's own state.
struct Keeper {
    handover: Handover,
    signals: WorkerSignals,
    /// Readable once the thread is to end.
    interruption: Arc<OwnedFd>,
    /// Whether a successor has taken over and then ended.
    is_orphan: bool,
}

enum Outcome {
    TakenOver,
    Dismissed,
}

/// Dropping it ends the thread.
#[derive(Debug)]
pub(crate) struct HandoverThread {
    /// Closes at the drop.
    go_ahead: Option<mpsc::Sender<()>>,
    interruption: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

impl HandoverThread {
    /// It answers nobody until [`Self::go_ahead`], since a predecessor has the same listener.
    pub(crate) fn start(handover: Handover, signals: WorkerSignals) -> Result<Self, Error> {
        let interruption = Arc::new(eventfd(0, EventfdFlags::CLOEXEC).during("create an eventfd")?);
        let (go_ahead, may_go) = mpsc::channel();
        let keeper = Keeper {
            handover,
            signals,
            interruption: interruption.clone(),
            is_orphan: false,
        };
        let thread = thread::Builder::new()
            .name("quicpath-take".into())
            .spawn(move || {
                if may_go.recv().is_ok() {
                    keeper.run()
                }
            });
        Ok(Self {
            go_ahead: Some(go_ahead),
            interruption,
            thread: Some(thread.during("start the thread for takeovers")?),
        })
    }

    pub(crate) fn go_ahead(&self) {
        if let Some(go_ahead) = &self.go_ahead {
            let _ = go_ahead.send(());
        }
    }
}

impl Drop for HandoverThread {
    fn drop(&mut self) {
        self.go_ahead = None;
        let _ = rustix::io::write(&self.interruption, &1u64.to_ne_bytes());
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

impl Keeper {
    fn run(mut self) {
        while let Some(successor) = self.await_successor() {
            // It hears of no later takeover, so any generation may be running.
            self.generations().expect_newer(u64::MAX);
            self.set_paused(true);
            (self.handover.listener, self.handover.descriptors) = Default::default();
            self.signals.retiring.raise();
            tracing::info!("a new process has taken over; finishing this one's connections");
            if !self.take_forwarded(&successor) {
                break;
            }
            tracing::warn!("the new process has ended, so this one shuts down too");
            self.signals.stop.raise();
            self.set_paused(false);
            self.is_orphan = true;
        }
        // The next older process may be an orphan now, and learns that when its channel closes.
        self.handover.listener = None;
        self.generations().change_older(HashMap::clear);
    }

    /// Meanwhile it notes the end of each older process. `None` once interrupted, and once an
    /// orphan has no sockets left.
    fn await_successor(&mut self) -> Option<Channel> {
        loop {
            let handover = &mut self.handover;
            if self.is_orphan {
                let is_closed = |socket: &Weak<UdpSocket>| socket.strong_count() == 0;
                if handover.sockets.iter().all(is_closed) {
                    return None;
                }
                if self.signals.dismissed.is_raised() || handover.sockets.iter().any(is_closed) {
                    handover.listener = None;
                } else if handover.listener.is_none() {
                    handover.listener = SocketName::Orphan.listen(handover.addresses[0]).ok();
                }
            }
            let older = handover.identity.generations.older();
            let ends = older.values().map(|it| PollFd::new(it, PollFlags::empty()));
            let calls = (handover.listener.iter()).map(|it| PollFd::new(it, PollFlags::IN));
            let mut watched = vec![PollFd::new(&self.interruption, PollFlags::IN)];
            watched.extend(ends.chain(calls));
            let _ = poll(&mut watched, self.is_orphan.then_some(&ORPHAN_POLL));
            if !watched[0].revents().is_empty() {
                return None;
            }
            for (generation, channel) in older.keys().zip(&watched[1..]) {
                if !channel.revents().is_empty() {
                    handover.forget(*generation);
                }
            }
            if let Some(caller) = handover.accept()
                && self.admit(&caller)
            {
                return Some(caller);
            }
        }
    }

    /// Returns whether the caller has taken over. If not, all is as it was.
    fn admit(&self, caller: &Channel) -> bool {
        let mut has_released = false;
        let error = match self.hand_over(caller, &mut has_released) {
            Ok(Outcome::TakenOver) => return true,
            Ok(Outcome::Dismissed) => {
                tracing::warn!("a new process needs the ports, so this one closes its connections");
                self.signals.dismissed.raise();
                return false;
            }
            Err(error) => error,
        };
        // This process has stopped serving, and the caller goes on without it.
        if error.kind() == io::ErrorKind::Interrupted {
            return false;
        }
        // It only wanted a look, as `--check` does, or has found a mistake of its own.
        if has_ended(&error) && !has_released {
            return false;
        }
        refuse(caller, error.to_string());
        if has_released {
            self.generations().expect_newer(0);
            self.set_paused(false);
            self.handover.reclaim(self.is_orphan);
        }
        tracing::warn!(
            "a takeover failed, and this process goes on serving: {error}; look at the other's log"
        );
        false
    }

    fn hand_over(&self, successor: &Channel, has_released: &mut bool) -> io::Result<Outcome> {
        let Some(sockets) = self.handover.live_sockets() else {
            // The process may still hold other ports, so the caller is to wait for its end.
            if !self.is_orphan {
                first_readable(&[self.interruption.as_fd(), successor.0.as_fd()], None);
            }
            return Err(io::ErrorKind::Interrupted.into());
        };
        let generation = self.handover.offer(successor, sockets, self.is_orphan)?;
        let interfaces = match self.hear(successor)? {
            Message::Dismiss if self.is_orphan => return Ok(Outcome::Dismissed),
            // Without privileges, this process could not have the queues back.
            _ if successor.is_closed() => return Err(io::ErrorKind::UnexpectedEof.into()),
            Message::Release(interfaces) => interfaces,
            _ => return Err(out_of_turn()),
        };
        *has_released = true;
        // If this process is late to hear of the commit, it must not reset the other's connections.
        self.generations().expect_newer(1 << generation);
        let bpf_links = self
            .handover
            .fast_path
            .as_ref()
            .map(|it| it.suspend(&interfaces));
        if let Some(steering) = self.handover.steering.upgrade() {
            steering.release_sockets();
        }
        for (interface, bpf_link) in bpf_links.unwrap_or_default() {
            let message = Message::Descriptor(Role::BpfLink(interface));
            successor.send(&message, Some(bpf_link.as_fd()))?;
        }
        successor.send(&Message::Released, None)?;
        let Message::Pause = self.hear(successor)? else {
            return Err(out_of_turn());
        };
        self.set_paused(true);
        successor.send(&Message::Paused, None)?;
        if !successor.is_readable_within(LONGEST_PAUSE) {
            self.set_paused(false);
        }
        let Message::Commit = self.hear(successor)? else {
            return Err(out_of_turn());
        };
        if let Some(fast_path) = &self.handover.fast_path {
            fast_path.retire();
        }
        Ok(Outcome::TakenOver)
    }

    /// Waits for as long as the successor lives, and tells other callers why they cannot take over.
    fn hear(&self, successor: &Channel) -> io::Result<Message> {
        let mut watched = vec![successor.0.as_fd(), self.interruption.as_fd()];
        let mut readable = first_readable(&watched, Some(LONG_SILENCE));
        if readable.is_none() {
            let process = match peer(&successor.0)?.pid() {
                0 => "a process in another container".into(),
                id => format!("process {id}"),
            };
            let cause = format!("{process} has begun a takeover, and is slow or stalled");
            let reason = Error::unavailable(cause, "if that lasts, kill that process");
            let (refusal, consequence) = (reason.to_string(), "no other upgrade can start");
            (self.handover.fallbacks).note(FallbackKind::Takeover, consequence, reason);
            watched.extend(self.handover.listener.as_ref().map(AsFd::as_fd));
            while !matches!(readable, Some(0 | 1)) {
                if let Some(caller) = self.handover.accept() {
                    refuse(&caller, refusal.clone());
                }
                readable = first_readable(&watched, None);
            }
            self.handover.fallbacks.clear(FallbackKind::Takeover);
        }
        match readable {
            Some(0) => Ok(successor.receive()?.0),
            _ => Err(io::ErrorKind::Interrupted.into()),
        }
    }

    fn set_paused(&self, is_paused: bool) {
        self.generations()
            .set_reading(!is_paused, &self.handover.inboxes);
        self.signals.paused.send_replace(is_paused);
    }

    /// Returns whether it was the successor that ended this.
    fn take_forwarded(&self, successor: &Channel) -> bool {
        let mut buffer = vec![0; MAX_MESSAGE_LEN];
        while first_readable(&[self.interruption.as_fd(), successor.0.as_fd()], None) != Some(0) {
            match recv(&successor.0, &mut buffer[..], RecvFlags::DONTWAIT) {
                Err(Errno::AGAIN | Errno::INTR) => {}
                Ok((0, _)) | Err(_) => return true,
                Ok((len, _)) => self.handover.deliver(&buffer[..len]),
            }
        }
        false
    }

    fn generations(&self) -> &Generations {
        &self.handover.identity.generations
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

    /// The next caller, if there is one and it may take over.
    fn accept(&self) -> Option<Channel> {
        let caller = Channel::accept(self.listener.as_ref()?).inspect_err(|error| {
            // Out of descriptors, it fails again at once.
            if error.kind() != io::ErrorKind::WouldBlock {
                thread::sleep(Duration::from_millis(100));
            }
        });
        let caller = caller.ok()?;
        if !peer(&caller.0).is_ok_and(|peer| is_trusted(peer.uid())) {
            let own = rustix::process::geteuid().as_raw();
            refuse(&caller, format!("it admits only root and user {own}"));
            return None;
        }
        Some(caller)
    }

    fn forget(&self, generation: u32) {
        let generations = &self.identity.generations;
        generations.change_older(|older| _ = older.remove(&generation));
        if let Some(steering) = self.steering.upgrade()
            && let Err(error) = steering.set_older_generations(generations.running())
        {
            tracing::warn!("packets for an ended process still take the kernel socket: {error}");
        }
    }

    /// Returns the successor's generation.
    fn offer(
        &self,
        successor: &Channel,
        sockets: Vec<Arc<UdpSocket>>,
        is_orphan: bool,
    ) -> io::Result<u32> {
        let Identity {
            secret,
            codec,
            generations,
            ..
        } = &*self.identity;
        let older = generations.older();
        let next = (1..GENERATIONS)
            .map(|step| (codec.generation + step) % GENERATIONS)
            .find(|generation| !older.contains_key(generation))
            .ok_or_else(|| io::Error::other("too many older processes still have connections"))?;
        let mut descriptors = Vec::from_iter(sockets.iter().map(|it| (Role::Udp, it.as_fd())));
        // A restart listens under the usual name by itself.
        if let Some(listener) = self.listener.as_ref().filter(|_| !is_orphan) {
            descriptors.push((Role::Listener, listener.as_fd()));
        }
        for (&generation, channel) in &older {
            descriptors.push((Role::OlderProcess(generation), channel.as_fd()));
        }
        for (name, descriptor) in &self.descriptors {
            descriptors.push((Role::Application(name.clone()), descriptor.as_fd()));
        }
        let offer = Offer {
            version: VERSION,
            secret: *secret,
            own_generation: codec.generation,
            next_generation: next,
            addresses: self.addresses.clone(),
            workers: codec.workers,
            descriptors: descriptors.len(),
        };
        successor.send(&Message::Offer(offer), None)?;
        for (role, fd) in descriptors {
            successor.send(&Message::Descriptor(role), Some(fd))?;
        }
        Ok(next)
    }

    fn live_sockets(&self) -> Option<Vec<Arc<UdpSocket>>> {
        self.sockets.iter().map(Weak::upgrade).collect()
    }

    /// Puts this process's programs back, after a takeover that has failed.
    fn reclaim(&self, is_orphan: bool) {
        let steering = self.steering.upgrade();
        let sockets = self.live_sockets().unwrap_or_default();
        if let Some(steering) = &steering
            && let Err(reason) = steering.attach_reuseport(&sockets)
        {
            let consequence = "steering in user space";
            (self.fallbacks).note(FallbackKind::SocketPrograms, consequence, reason);
        }
        replace_filter(steering.as_deref(), &sockets, &self.fallbacks);
        if let Some(fast_path) = &self.fast_path
            && !is_orphan
        {
            fast_path.resume();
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

fn refuse(caller: &Channel, reason: String) {
    // If this fails, the caller has gone.
    let _ = caller.send(&Message::Refused(reason), None);
}
