//! Puts the XDP program on an interface. Attaching and detaching reset many NICs, so a takeover keeps
//! the BPF link that holds the program, and only replaces the program in it.

use std::os::fd::{AsFd, OwnedFd};

use aya::{
    maps::{Array, Map, MapData, MapInfo},
    programs::{ProgramFd, ProgramInfo, Xdp, loaded_links, loaded_programs},
};
use quicpath_ebpf::qp_config;

use super::{Steering, XDP_PROGRAM, loaded};
use crate::{
    error::{During, Error},
    host::{link::Link, nic::Nic, sys::xdp},
    packet::cid::CidCodec,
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

    pub(crate) fn attach_xdp(&self, link: &Link) -> Result<(), Error> {
        let program = self.xdp_program(XDP_PROGRAM)?;
        let cause = match xdp::create_link(program.as_fd(), link.index) {
            Ok(bpf_link) => {
                self.adopt_bpf_link(bpf_link);
                return Ok(());
            }
            Err(cause) => cause,
        };
        Link::named(&link.name)?.hook_is_free()?;
        let reason = (link.ask_why_refused(program.as_fd())).unwrap_or(cause.to_string());
        Err(Error::unavailable(
            format!("{} refused the XDP program: {reason}", link.name),
            Nic::named(&link.name).attach_remedy(&reason),
        ))
    }

    /// The link keeps the program that it has until [`Self::install_xdp`].
    pub(crate) fn adopt_bpf_link(&self, bpf_link: OwnedFd) {
        *lock(&self.link) = Some(bpf_link);
    }

    pub(crate) fn share_bpf_link(&self) -> Option<OwnedFd> {
        lock(&self.link).as_ref()?.try_clone().ok()
    }

    /// Puts this process's program into its link. If it is there already, nothing happens.
    pub(crate) fn install_xdp(&self) -> Result<(), Error> {
        let program = self.xdp_program(XDP_PROGRAM)?;
        let bpf_link = lock(&self.link);
        let update = |bpf_link: &OwnedFd| xdp::update_link(bpf_link.as_fd(), program.as_fd());
        (bpf_link.as_ref().map_or(Ok(()), update)).during("replace the XDP program")
    }

    /// The program stays attached while another process has the link too.
    pub(crate) fn detach_xdp(&self) {
        lock(&self.link).take();
        lock(&self.tenancy).take();
    }
}

/// It takes `CAP_SYS_ADMIN`.
pub(crate) fn program_name(id: u32) -> Option<String> {
    Some(String::from_utf8_lossy(find_program(id)?.name()).into())
}

fn find_program(id: u32) -> Option<ProgramInfo> {
    loaded_programs()
        .flatten()
        .find(|program| program.id() == id)
}

/// The BPF link of a predecessor whose release cannot pass it on. Finding it takes `CAP_SYS_ADMIN`.
///
/// The hook may be another server's. A predecessor's program has the same key as this process.
pub(crate) fn find_bpf_link(link: &Link, codec: &CidCodec) -> Option<OwnedFd> {
    let id = link.xdp_program?;
    let program = find_program(id)?;
    let is_config = |map: &u32| MapInfo::from_id(*map).is_ok_and(|map| map.name() == b"qp_config");
    let config = program.map_ids().ok()??.into_iter().find(is_config)?;
    let config =
        Array::<_, qp_config>::try_from(Map::Array(MapData::from_id(config).ok()?)).ok()?;
    if config.get(&0, 0).ok()?.cid_key != codec.key {
        return None;
    }
    let bpf_link = loaded_links()
        .flatten()
        .find(|link| link.program_id() == id)?;
    xdp::open_link(bpf_link.id()).ok()
}
