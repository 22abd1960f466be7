//! Stands in for the modules of AF_XDP's sockets, without the `xdp` feature. No socket can be bound,
//! so no value of these types is ever made.

pub(crate) mod sockets {
    use std::sync::Arc;

    use super::{
        queue::Queue,
        rings::{RxRing, TxRing},
    };
    use crate::{error::Error, io::xsk::plan::Plan, packet::topology::LaneId};

    pub(crate) struct Xsk {
        pub(crate) lane: LaneId,
        pub(crate) rx: RxRing,
        pub(crate) tx: Option<TxRing>,
    }

    pub(crate) type BoundQueues = Vec<(Arc<Queue>, Vec<Xsk>)>;

    pub(crate) fn bind_queues(_: Plan<'_>) -> Result<BoundQueues, Error> {
        Err(Error::unavailable(
            "this build has no AF_XDP",
            "turn on the cargo feature `xdp`",
        ))
    }
}

pub(crate) mod queue {
    use std::convert::Infallible;

    use crate::{host::drivers::XskMode, io::xsk::watchdog::Sent};

    pub(crate) struct Queue {
        pub(crate) number: u32,
        pub(crate) mode: XskMode,
        never: Infallible,
    }

    impl Queue {
        pub(crate) fn wake_driver(&self) {
            match self.never {}
        }
        pub(crate) fn sent(&self) -> Sent {
            match self.never {}
        }
        pub(crate) fn gauges(&self) -> crate::packet::counters::QueueGauges {
            match self.never {}
        }
    }
}

pub(crate) mod rings {
    use std::{convert::Infallible, io, os::fd::OwnedFd, sync::Arc, task::Context};

    use crate::{
        host::drivers::XskMode,
        io::reactor::Reactor,
        packet::{
            counters::LaneCounters,
            datagram::{Backlog, FrameSink},
        },
    };

    pub(crate) struct RxRing {
        pub(crate) fd: Arc<OwnedFd>,
        pub(crate) nic: usize,
        pub(crate) awaits_socket: bool,
        never: Infallible,
    }

    impl RxRing {
        pub(crate) fn watch(self, _: &dyn Reactor) -> io::Result<WatchedRxRing> {
            match self.never {}
        }
        pub(crate) fn resume(&mut self) {
            match self.never {}
        }
        pub(crate) fn close(self) -> u64 {
            match self.never {}
        }
    }

    pub(crate) struct WatchedRxRing {
        pub(crate) rx: RxRing,
    }

    impl WatchedRxRing {
        pub(crate) fn poll_driver(&self) {
            match self.rx.never {}
        }
        pub(crate) fn has_frames(&mut self) -> bool {
            match self.rx.never {}
        }
        pub(crate) fn poll_receive(
            &mut self,
            _: &mut Context<'_>,
            _: &mut dyn FrameSink,
        ) -> io::Result<()> {
            match self.rx.never {}
        }
    }

    pub(crate) struct TxRing {
        pub(crate) mode: XskMode,
        pub(crate) nic_segments: bool,
        pub(crate) nic: usize,
        pub(crate) interface: u32,
        pub(crate) frames_given: u64,
        never: Infallible,
    }

    impl TxRing {
        pub(crate) fn watch_draining(
            &mut self,
            _: &mut Context<'_>,
            _: &dyn Reactor,
        ) -> io::Result<()> {
            match self.never {}
        }
        pub(crate) fn frame_capacity(&self) -> u16 {
            match self.never {}
        }
        pub(crate) fn spare(&self) -> usize {
            match self.never {}
        }
        pub(crate) fn reserve(&mut self, _: usize, _: &LaneCounters) -> bool {
            match self.never {}
        }
        pub(crate) fn write(&mut self, _: usize, _: impl FnOnce(&mut [u8])) -> bool {
            match self.never {}
        }
        pub(crate) fn flush(&mut self, _: &LaneCounters) -> Backlog {
            match self.never {}
        }
        pub(crate) fn frames_taken(&mut self) -> u64 {
            match self.never {}
        }
        pub(crate) fn unsent(&mut self) -> u64 {
            match self.never {}
        }
    }
}
