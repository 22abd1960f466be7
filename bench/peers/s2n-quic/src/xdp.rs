//! s2n-quic's XDP provider, which leaves the sockets and the XDP program to its user.

mod queue;
mod redirect;

pub(crate) use queue::Queue;
pub(crate) use redirect::Redirect;
