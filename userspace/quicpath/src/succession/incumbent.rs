//! The thread that waits for a successor, hands over to it, and then takes what it forwards.
//! If the successor ends, this process is an orphan, and waits for a [restart](super::restart).

use std::{
    collections::HashMap,
    io,
    net::{SocketAddr, UdpSocket},
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, Weak, atomic::Ordering::SeqCst},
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
    Predecessor, Relatives,
    channel::{self, Channel, Door, Message, Offer, Role, VERSION},
    envelope,
};
use crate::{
    Error,
    cid::{CidCodec, GENERATIONS},
    error::During,
    fast_path::Switch,
    keys::Secret,
    lane::Inbox,
    steer::{Steering, replace_filter},
};

/// How often an orphan looks whether its workers have ended.
const ORPHANS_TICK: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 10_000_000,
};

/// What the thread tells the workers.
pub(crate) struct Orders {
    /// Another process has taken over.
    pub(crate) retiring: watch::Sender<bool>,
    /// That process has ended.
    pub(crate) stop: watch::Sender<bool>,
    /// A restart needs the ports, so the grace period is over.
    pub(crate) dismissed: watch::Sender<bool>,
}

/// All that a takeover touches. It keeps no port or program alive.
pub(crate) struct Estate {
    pub(crate) secret: Secret,
    pub(crate) codec: CidCodec,
    pub(crate) addresses: Vec<SocketAddr>,
    /// The listeners' lanes.
    pub(crate) sockets: Vec<Weak<UdpSocket>>,
    pub(crate) inboxes: Vec<Inbox>,
    pub(crate) relatives: Arc<Relatives>,
    pub(crate) steering: Weak<Steering>,
    pub(crate) fast_path: Option<Switch>,
    pub(crate) door: Option<OwnedFd>,
    pub(crate) bequests: Vec<(String, OwnedFd)>,
    /// Whether a successor has taken over and then ended.
    pub(crate) is_orphan: bool,
}

enum Outcome {
    TakenOver,
    Dismissed,
}

/// Dropping it ends the thread.
#[derive(Debug)]
pub(crate) struct Incumbent {
    doorbell: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

impl Incumbent {
    pub(crate) fn start(estate: Estate, orders: Orders) -> Result<Self, Error> {
        let doorbell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC).during("create an eventfd")?);
        let interruption = doorbell.clone();
        let thread = thread::Builder::new()
            .name("quicpath-heir".into())
            .spawn(move || estate.run(&orders, &interruption));
        Ok(Self {
            doorbell,
            thread: Some(thread.during("start the thread for takeovers")?),
        })
    }
}

impl Drop for Incumbent {
    fn drop(&mut self) {
        let _ = rustix::io::write(&self.doorbell, &1u64.to_ne_bytes());
        self.thread.take().map(JoinHandle::join);
    }
}

impl Estate {
    pub(crate) fn open_door(
        address: SocketAddr,
        predecessor: Option<&mut Predecessor>,
    ) -> io::Result<OwnedFd> {
        (predecessor.and_then(|predecessor| predecessor.door.take()))
            .map_or_else(|| Door::Takeover.open(address), Ok)
    }

    fn run(mut self, orders: &Orders, interruption: &OwnedFd) {
        while let Some(heir) = self.await_heir(orders, interruption) {
            tracing::info!("a new process has taken over; finishing this one's connections");
            self.retire(true);
            orders.retiring.send_replace(true);
            if !self.take_forwarded(&heir, interruption) {
                break;
            }
            tracing::warn!("the new process has ended, so this one shuts down too");
            orders.stop.send_replace(true);
            self.retire(false);
            self.is_orphan = true;
        }
        // The next older process may be an orphan now, and learns that when its channel closes.
        self.door = None;
        self.relatives.change_elders(HashMap::clear);
    }

    /// Meanwhile it notes the end of each older process. `None` once interrupted, and once an
    /// orphan has no sockets left.
    fn await_heir(&mut self, orders: &Orders, interruption: &OwnedFd) -> Option<Channel> {
        loop {
            if self.is_orphan {
                let is_closed = |socket: &Weak<UdpSocket>| socket.strong_count() == 0;
                if self.sockets.iter().all(is_closed) {
                    return None;
                }
                if *orders.dismissed.borrow() || self.sockets.iter().any(is_closed) {
                    self.door = None;
                } else if self.door.is_none() {
                    // The orphan before this one may have the name for a moment longer.
                    self.door = Door::Orphan.open(self.addresses[0]).ok();
                }
            }
            let elders: Vec<_> = self.relatives.elders().into_iter().collect();
            let mut watched = vec![PollFd::new(interruption, PollFlags::IN)];
            watched.extend(
                elders
                    .iter()
                    .map(|(_, channel)| PollFd::new(channel, PollFlags::empty())),
            );
            watched.extend(
                self.door
                    .iter()
                    .map(|door| PollFd::new(door, PollFlags::IN)),
            );
            let _ = poll(&mut watched, self.is_orphan.then_some(&ORPHANS_TICK));
            if !watched[0].revents().is_empty() {
                return None;
            }
            for ((generation, _), channel) in elders.iter().zip(&watched[1..]) {
                if !channel.revents().is_empty() {
                    self.forget(*generation);
                }
            }
            match self.door.as_ref().map(Channel::accept) {
                Some(Ok(caller)) if self.admit(&caller, orders, interruption) => {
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
        self.relatives
            .change_elders(|elders| _ = elders.remove(&generation));
        let told =
            (self.steering.upgrade()).map(|steering| steering.set_elders(self.relatives.running()));
        if let Some(Err(error)) = told {
            tracing::warn!("packets for an ended process still take the kernel socket: {error}");
        }
    }

    /// Returns whether the caller has taken over. If not, all is as it was.
    fn admit(&self, caller: &Channel, orders: &Orders, interruption: &OwnedFd) -> bool {
        if !caller.peer_user().is_ok_and(channel::is_trusted) {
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
                orders.dismissed.send_replace(true);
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
        self.relatives.expect(0);
        if has_released {
            self.reclaim();
        }
        false
    }

    fn hand_over(
        &self,
        heir: &Channel,
        interruption: &OwnedFd,
        has_released: &mut bool,
    ) -> io::Result<Outcome> {
        self.offer(heir)?;
        match heir.receive(Some(interruption.as_fd()))?.0 {
            Message::Release => {}
            Message::Dismiss if self.is_orphan => return Ok(Outcome::Dismissed),
            _ => return Err(channel::out_of_turn()),
        }
        *has_released = true;
        self.fast_path.iter().for_each(Switch::suspend);
        self.steering
            .upgrade()
            .iter()
            .for_each(|steering| steering.release_sockets());
        heir.send(&Message::Released, None)?;
        loop {
            match heir.receive(Some(interruption.as_fd()))?.0 {
                Message::Datagrams(message) => self.deliver(&message),
                Message::Commit => {
                    heir.send(&Message::Retired, None)?;
                    return Ok(Outcome::TakenOver);
                }
                _ => return Err(channel::out_of_turn()),
            }
        }
    }

    fn offer(&self, heir: &Channel) -> io::Result<()> {
        let (own, elders) = (self.codec.generation, self.relatives.elders());
        let next = (1..GENERATIONS)
            .map(|step| (own + step) % GENERATIONS)
            .find(|generation| !elders.contains_key(generation))
            .ok_or_else(|| io::Error::other("too many older processes still have connections"))?;
        let sockets = self
            .live_sockets()
            .ok_or_else(|| io::Error::other("it is shutting down"))?;
        // A restart opens the usual door for itself.
        let door = self.door.as_ref().filter(|_| !self.is_orphan);
        let descriptors: Vec<_> = (sockets.iter().map(|socket| (Role::Udp, socket.as_fd())))
            .chain(door.map(|door| (Role::Door, door.as_fd())))
            .chain(
                elders
                    .iter()
                    .map(|(&generation, fd)| (Role::Elder(generation), fd.as_fd())),
            )
            .chain(
                self.bequests
                    .iter()
                    .map(|(name, fd)| (Role::Application(name.clone()), fd.as_fd())),
            )
            .collect();
        // Both read the sockets for a moment, and this one must not reset the other's connections.
        self.relatives.expect(1 << next);
        let offer = Offer {
            version: VERSION,
            secret: self.secret,
            own_generation: own,
            next_generation: next,
            addresses: self.addresses.clone(),
            workers: self.codec.workers,
            descriptors: descriptors.len(),
        };
        heir.send(&Message::Offer(offer), None)?;
        (descriptors.into_iter())
            .try_for_each(|(role, fd)| heir.send(&Message::Descriptor(role), Some(fd)))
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
            tracing::warn!("steering in user space: {reason}");
        }
        if let Err(fallback) = replace_filter(steering.as_deref(), &sockets) {
            tracing::warn!("{fallback}");
        }
        if !self.is_orphan {
            self.fast_path.iter().for_each(Switch::resume);
        }
    }

    fn retire(&mut self, is_retired: bool) {
        // It hears of no later takeover, so any generation may be running.
        self.relatives.expect(u64::MAX);
        self.relatives.is_retired.store(is_retired, SeqCst);
        self.inboxes.iter().for_each(Inbox::wake);
        (self.door, self.bequests) = Default::default();
    }

    /// Returns whether it was the successor that ended this.
    fn take_forwarded(&self, heir: &Channel, interruption: &OwnedFd) -> bool {
        let mut buffer = vec![0; channel::MAX_MESSAGE_LEN];
        loop {
            let mut watched = [interruption, &heir.0].map(|fd| PollFd::new(fd, PollFlags::IN));
            let _ = poll(&mut watched, None);
            if !watched[0].revents().is_empty() {
                return false;
            }
            match recv(&heir.0, &mut buffer[..], RecvFlags::DONTWAIT) {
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
