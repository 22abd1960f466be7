//! Where a lane puts what it receives.

use std::io::{self, IoSliceMut};

use crate::packet::datagram::RecvMeta;

/// A stack's receive buffers, which the lane fills without a buffer of its own in between.
pub(crate) trait Sink {
    /// How many more datagrams it is sure to take.
    fn room(&self) -> usize;

    /// Takes one datagram, which is still in the UMEM.
    fn push(&mut self, meta: RecvMeta, payload: &[u8]);

    /// Lends buffers to `fill`, which puts a datagram or a batch in each of the first few, and
    /// returns how many. That lets the kernel write straight into them.
    fn lend(
        &mut self,
        fill: impl FnOnce(&mut [IoSliceMut<'_>], &mut [RecvMeta]) -> io::Result<usize>,
    ) -> io::Result<()>;
}
