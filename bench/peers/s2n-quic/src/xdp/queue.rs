//! One AF_XDP socket with its own UMEM.

use std::{
    ffi::CString,
    io::{self, ErrorKind},
    os::fd::{AsRawFd, BorrowedFd},
    task,
};

use anyhow::{Context, Result};
use rustix::net::{sockopt, xdp::XdpOptionsFlags};
use s2n_quic::provider::io::{
    Provider,
    xdp::{
        self,
        if_xdp::{Address, XdpFlags},
        io::{rx, tx},
        ring, socket, syscall,
        umem::Umem,
    },
};
use tokio::io::{Interest, unix::AsyncFd};

use crate::endpoint::MAX_MTU;

const RING_LEN: u32 = 2048;
/// What `with_frame_size` takes off to get the MTU: an Ethernet, an IPv4 and a UDP header.
const FRAME_OVERHEAD: u16 = 42;
/// How many frames the kernel sends for one kick in copy mode.
const KICK_BUDGET: u32 = 32;

pub(crate) struct Queue {
    pub(super) socket: socket::Fd,
    /// As the kernel reports it.
    pub(crate) zero_copy: bool,
    umem: Umem,
    rx: ring::Rx,
    fill: ring::Fill,
    tx: ring::Tx,
    completion: ring::Completion,
}

impl Queue {
    /// Opens the queues that the interface uses, which may be fewer than it allows.
    pub(crate) fn open_all(interface: &str) -> Result<Vec<Self>> {
        let mut address = Address {
            flags: XdpFlags::USE_NEED_WAKEUP,
            ..Address::default()
        };
        (address.set_if_name(&CString::new(interface)?))
            .with_context(|| format!("there is no interface {interface}; `ip link` lists them"))?;
        let mut queues = Vec::new();
        loop {
            match Self::open(&mut address) {
                Ok(queue) => queues.push(queue),
                Err(error) if error.kind() == ErrorKind::InvalidInput && !queues.is_empty() => {
                    return Ok(queues);
                }
                Err(error) => {
                    return Err(error).context(format!(
                        "cannot open queue {} of {interface}; it takes root and a free queue",
                        address.queue_id
                    ));
                }
            }
            address.queue_id += 1;
        }
    }

    fn open(address: &mut Address) -> io::Result<Self> {
        let mut umem = Umem::builder();
        umem.frame_count = 2 * RING_LEN;
        let umem = umem.build()?;
        let socket = socket::Fd::open()?;
        socket.attach_umem(&umem)?;

        let offsets = syscall::offsets(&socket)?;
        let rx = ring::Rx::new(socket.clone(), &offsets, RING_LEN)?;
        let tx = ring::Tx::new(socket.clone(), &offsets, RING_LEN)?;
        // The kernel reports late what it took from the fill ring, which must never look full.
        let mut fill = ring::Fill::new(socket.clone(), &offsets, 2 * RING_LEN)?;
        let mut completion = ring::Completion::new(socket.clone(), &offsets, RING_LEN)?;
        fill.init(umem.frames().take(RING_LEN as usize));
        completion.init(umem.frames().skip(RING_LEN as usize));
        syscall::bind(&socket, address)?;

        #[allow(unsafe_code)]
        // SAFETY: `socket` keeps the descriptor open for longer than this borrow is used.
        let options = sockopt::xdp_options(unsafe { BorrowedFd::borrow_raw(socket.as_raw_fd()) })?;
        Ok(Self {
            socket,
            zero_copy: options.contains(XdpOptionsFlags::XDP_OPTIONS_ZEROCOPY),
            umem,
            rx,
            fill,
            tx,
            completion,
        })
    }

    /// Registers the socket with the current runtime.
    pub(crate) fn provider(self) -> Result<impl Provider> {
        #[allow(unsafe_code)]
        // SAFETY: a `socket::Fd` holds one descriptor, which stays open while any clone lives.
        let driver = unsafe { AsyncFd::register_with_interest(self.socket, Interest::READABLE) }
            .map_err(io::Error::from)?;
        let receiving = rx::Channel {
            rx: self.rx,
            fill: self.fill,
            driver,
        };
        let sending = tx::Channel {
            tx: self.tx,
            completion: self.completion,
            driver: KickUntilSent,
        };
        Ok(xdp::Provider::builder()
            .with_rx(rx::Rx::new(vec![receiving], self.umem.clone()))
            .with_tx(tx::Tx::new(vec![sending], self.umem, Default::default()))
            .with_frame_size(MAX_MTU + FRAME_OVERHEAD)?
            .build())
    }
}

/// The crate's `BusyPoll` kicks once, so in copy mode the end of a burst waits for the next one.
struct KickUntilSent;

impl tx::Driver for KickUntilSent {
    fn poll(
        &mut self,
        tx: &mut ring::Tx,
        completion: &mut ring::Completion,
        context: &mut task::Context,
    ) -> Option<bool> {
        tx::BusyPoll.poll(tx, completion, context)
    }

    fn wake(&mut self, tx: &mut ring::Tx, _: &mut ring::Completion) {
        let has_more = |error: io::Error| error.kind() == ErrorKind::WouldBlock;
        for _ in 0..RING_LEN / KICK_BUDGET {
            if !(tx.needs_wakeup() && syscall::wake_tx(tx.socket()).is_err_and(has_more)) {
                return;
            }
        }
    }
}
