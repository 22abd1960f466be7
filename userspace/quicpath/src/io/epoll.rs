//! A reactor on bare epoll, with which the tests drive the datapath without an async runtime.

use std::{
    io,
    mem::MaybeUninit,
    os::fd::OwnedFd,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker},
    time::{Duration, Instant},
};

use rustix::event::{EventfdFlags, epoll, eventfd};

use super::reactor::{Descriptor, Interest, Reactor, Watch};
use crate::sync::lock;

/// Only a lost wake-up makes a test wait this long.
const TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct Epoll {
    epoll: Arc<OwnedFd>,
    /// By the number that epoll reports.
    watches: Mutex<Vec<Arc<Mutex<Readiness>>>>,
    alarm: Arc<Alarm>,
}

#[derive(Default)]
struct Readiness {
    has_event: bool,
    waker: Option<Waker>,
}

/// Ends a sleep, from any thread.
struct Alarm {
    is_woken: AtomicBool,
    eventfd: OwnedFd,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, SeqCst);
        rustix::io::write(&self.eventfd, &1u64.to_ne_bytes()).unwrap();
    }
}

impl Epoll {
    pub(crate) fn new() -> Arc<Self> {
        let epoll = Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC).unwrap());
        let eventfd = eventfd(0, EventfdFlags::CLOEXEC).unwrap();
        epoll::add(
            &epoll,
            &eventfd,
            epoll::EventData::new_u64(u64::MAX),
            epoll::EventFlags::IN | epoll::EventFlags::ET,
        )
        .unwrap();
        Arc::new(Self {
            epoll,
            watches: Mutex::default(),
            alarm: Arc::new(Alarm {
                is_woken: false.into(),
                eventfd,
            }),
        })
    }

    pub(crate) fn waker(&self) -> Waker {
        self.alarm.clone().into()
    }

    /// Returns once [`Self::waker`] has been woken, or at the given time.
    pub(crate) fn sleep(&self, until: Option<Instant>) {
        let deadline = until.unwrap_or(Instant::now() + TIMEOUT);
        while !self.alarm.is_woken.swap(false, SeqCst) {
            let Some(left) = deadline.checked_duration_since(Instant::now()) else {
                return assert!(until.is_some(), "nothing woke the caller");
            };
            let mut events = [MaybeUninit::uninit(); 16];
            // io_uring interrupts the wait when it has work for this thread.
            let Ok((events, _)) =
                epoll::wait(&self.epoll, &mut events, left.try_into().ok().as_ref())
            else {
                continue;
            };
            for event in events {
                if let Some(readiness) = lock(&self.watches).get(event.data.u64() as usize) {
                    let mut readiness = lock(readiness);
                    readiness.has_event = true;
                    if let Some(waker) = readiness.waker.take() {
                        waker.wake();
                    }
                }
            }
        }
    }

    pub(crate) fn block_on<T>(&self, mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>) -> T {
        loop {
            if let Poll::Ready(value) = poll(&mut Context::from_waker(&self.waker())) {
                return value;
            }
            self.sleep(None);
        }
    }
}

impl Reactor for Epoll {
    fn watch(&self, fd: Arc<dyn Descriptor>, interest: Interest) -> io::Result<Box<dyn Watch>> {
        let events = match interest {
            Interest::Readable => epoll::EventFlags::IN,
            Interest::Writable => epoll::EventFlags::OUT,
        };
        let (mut watches, readiness) = (lock(&self.watches), Arc::<Mutex<Readiness>>::default());
        epoll::add(
            &self.epoll,
            fd.as_fd(),
            epoll::EventData::new_u64(watches.len() as u64),
            events | epoll::EventFlags::ET,
        )?;
        watches.push(readiness.clone());
        Ok(Box::new(EpollWatch {
            epoll: self.epoll.clone(),
            fd,
            readiness,
        }))
    }

    fn is_single_threaded(&self) -> bool {
        true
    }
}

struct EpollWatch {
    epoll: Arc<OwnedFd>,
    fd: Arc<dyn Descriptor>,
    readiness: Arc<Mutex<Readiness>>,
}

impl Watch for EpollWatch {
    fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut readiness = lock(&self.readiness);
        if std::mem::take(&mut readiness.has_event) {
            return Poll::Ready(Ok(()));
        }
        readiness.waker = Some(cx.waker().clone());
        Poll::Pending
    }
}

impl Drop for EpollWatch {
    fn drop(&mut self) {
        epoll::delete(&self.epoll, self.fd.as_fd()).unwrap();
    }
}
