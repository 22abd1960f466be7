//! Puts the XDP program on an interface. Attaching and detaching reset many NICs, so a takeover keeps
//! the BPF link that holds the program, and only replaces the program in it.

use std::os::fd::{AsFd, OwnedFd};

use aya::programs::{ProgramFd, Xdp, loaded_programs};

use super::{Steering, XDP_PROGRAM, loaded};
use crate::{
    error::{During, Error},
    host::{link::Link, nic::Nic, sys::xdp},
    sync::lock,
};

impl Steering {
    /// Has the verifier check the program now, so that attaching it later is quick.
    pub(crate) fn verify_xdp(&self) -> Result<(), Error> {
        self.xdp_program(XDP_PROGRAM).map(drop)
    }

    pub(super) fn xdp_program(&self, name: &'static str) -> Result<ProgramFd, Error> {
        let mut object = lock(&self.object);
        let program = loaded(&mut object, name, Xdp::load)?;
        (program.fd().during("find a BPF program")?.try_clone()).during("find a BPF program")
    }

    /// The program stays attached while any process has the BPF link that this returns.
    pub(crate) fn attach_xdp(&self, link: &Link) -> Result<OwnedFd, Error> {
        let program = self.xdp_program(XDP_PROGRAM)?;
        let cause = match xdp::create_link(program.as_fd(), link.index) {
            Ok(bpf_link) => return Ok(bpf_link),
            Err(cause) => cause,
        };
        Link::named(&link.name)?.hook_is_free()?;
        let reason = (link.ask_why_refused(program.as_fd())).unwrap_or(cause.to_string());
        Err(Error::unavailable(
            format!("{} refused the XDP program: {reason}", link.name),
            Nic::named(&link.name).attach_remedy(&reason),
        ))
    }

    /// Puts this process's program into the link. If it is there already, nothing happens.
    pub(crate) fn install_xdp(&self, bpf_link: &OwnedFd) -> Result<(), Error> {
        let program = self.xdp_program(XDP_PROGRAM)?;
        xdp::update_link(bpf_link.as_fd(), program.as_fd()).during("replace the XDP program")
    }
}

/// It takes `CAP_SYS_ADMIN`.
pub(crate) fn program_name(id: u32) -> Option<String> {
    let program = loaded_programs().flatten().find(|it| it.id() == id)?;
    Some(String::from_utf8_lossy(program.name()).into())
}
