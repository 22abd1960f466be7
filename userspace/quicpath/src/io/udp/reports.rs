//! What became of the sends that asked for a report.
//!
//! A send with `SO_TIMESTAMPING` comes back on the socket's error queue as a whole frame: once for
//! each device that it enters, and once more when a driver has it. That takes no privilege.

use std::{array, io::IoSliceMut, os::fd::BorrowedFd};

use super::{
    control::{Stage, describe_report},
    messages::{RECEIVE_SLOTS, ReceiveMessages},
};

/// The headers, and enough of the payload to know it by.
const HEAD_LEN: usize = 128;

/// A frame is cut short. A mark is the one that the send was queued with.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Report<'a> {
    /// It has come to a device's tc filters and qdisc.
    Entered {
        device: u32,
        frame: &'a [u8],
    },
    /// A NIC's driver has it.
    Left {
        device: u32,
        frame: &'a [u8],
    },
    /// It exceeds the MTU.
    TooLong {
        mark: u64,
    },
    Refused {
        mark: u64,
    },
}

#[derive(Default)]
pub(super) struct Reports {
    /// Those that the send itself gave.
    pub(super) failures: Vec<Report<'static>>,
    messages: Option<ReceiveMessages>,
}

impl Reports {
    pub(super) fn read(&mut self, socket: BorrowedFd<'_>, hear: &mut dyn FnMut(Report<'_>)) {
        for failure in self.failures.drain(..) {
            hear(failure);
        }
        let messages = self.messages.get_or_insert_with(ReceiveMessages::new);
        let (mut heads, mut stages) = ([[0; HEAD_LEN]; RECEIVE_SLOTS], [None; RECEIVE_SLOTS]);
        loop {
            let mut rows = heads.iter_mut();
            let mut buffers: [_; RECEIVE_SLOTS] =
                array::from_fn(|_| IoSliceMut::new(rows.next().map_or(&mut [], |row| row)));
            let describe = |_: &[u8], control: &[u8], len| describe_report(control).zip(Some(len));
            let flags = libc::MSG_ERRQUEUE;
            let count = messages.recvmmsg(socket, flags, &mut buffers, &mut stages, describe);
            let count = count.unwrap_or(0);
            for (head, stage) in heads.iter().zip(&stages[..count]) {
                let Some(((stage, device), len)) = *stage else {
                    continue;
                };
                let frame = &head[..len.min(HEAD_LEN)];
                hear(match stage {
                    Stage::Scheduled => Report::Entered { device, frame },
                    Stage::Sent => Report::Left { device, frame },
                });
            }
            if count < RECEIVE_SLOTS {
                return;
            }
        }
    }
}
