//! Puts the XDP program on an interface, or into a slot where another program calls it.
//!
//! Attaching and detaching reset many NICs, so a takeover keeps the BPF link that holds the program,
//! and only replaces the program in it.
//!
//! A slot keeps its program when our process is killed, and a dead server's program would stay in the
//! way of the next one's. So the slot gets only an entry program, which calls the real one
//! through an array of our own. The kernel empties that array when the process ends, and the entry
//! then passes every packet. The link of a held NIC outlasts us too, and gets the same entry. So
//! nothing keeps a dead server's maps, which have its key and its clients' addresses.

use std::{
    fs, io,
    os::fd::{AsFd, OwnedFd},
    path::PathBuf,
};

use aya::{
    EbpfLoader,
    maps::{Array, Map, MapData, MapError, MapType, ProgramArray},
    programs::{ProgramFd, ProgramInfo, Xdp, loaded_programs},
};

use super::{Steering, loaded};
use crate::{
    bpf::Slot,
    error::{During, Error, root_cause},
    host::{link::Link, nic::Nic, sys::libbpf},
    sync::lock,
};

const XDP_PROGRAM: &str = "qp_xdp";
const ENTRY_PROGRAM: &str = "qp_call";
const NEXT_PROGRAMS: &str = "qp_next";

/// An entry program, the array that it calls through, and the program in that. A slot takes only
/// a program that agrees with its caller on `xdp.frags`.
const CHAINS: [[&str; 3]; 2] = [
    ["qp_call_nofrags", "qp_next_nofrags", "qp_xdp_nofrags"],
    [ENTRY_PROGRAM, NEXT_PROGRAMS, XDP_PROGRAM],
];

impl Steering {
    /// Has the verifier check the program now, so that attaching it later is quick.
    pub(crate) fn verify_xdp(&self) -> Result<(), Error> {
        self.xdp_program(XDP_PROGRAM).map(drop)
    }

    fn xdp_program(&self, name: &'static str) -> Result<ProgramFd, Error> {
        let mut object = lock(&self.object);
        let program = loaded(&mut object, name, Xdp::load)?;
        (program.fd().during("find a BPF program")?.try_clone()).during("find a BPF program")
    }

    /// The program stays attached while any process has the BPF link that this returns.
    pub(crate) fn attach_xdp(&self, link: &Link) -> Result<OwnedFd, Error> {
        attach(&self.xdp_program(XDP_PROGRAM)?, link)
    }

    /// Puts this process's program into the link. If it is there already, nothing happens.
    pub(crate) fn install_xdp(&self, bpf_link: &OwnedFd) -> Result<(), Error> {
        self.install(XDP_PROGRAM, bpf_link)
    }

    /// The same for a link that outlasts this process.
    pub(crate) fn install_entry(&self, bpf_link: &OwnedFd) -> Result<(), Error> {
        self.chain(NEXT_PROGRAMS, XDP_PROGRAM)?;
        self.install(ENTRY_PROGRAM, bpf_link)
    }

    fn install(&self, program: &'static str, bpf_link: &OwnedFd) -> Result<(), Error> {
        let program = self.xdp_program(program)?;
        libbpf::update_link(bpf_link.as_fd(), program.as_fd()).during("replace the XDP program")
    }

    fn chain(&self, array: &str, program: &'static str) -> Result<(), Error> {
        let program = self.xdp_program(program)?;
        self.with_map(array, |map| {
            ProgramArray::try_from(map)?.set(0, &program, 0)
        })
    }

    pub(crate) fn enter_slot(&self, slot: &Slot, interface: &str) -> Result<Tenancy, Error> {
        let mut open = OpenSlot::vacant(slot, interface)?;
        for [entry, array, program] in CHAINS {
            let entry_program = self.xdp_program(entry)?;
            match open.programs.set(slot.index, &entry_program, 0) {
                Err(error) if root_cause(&error).raw_os_error() == Some(libc::EINVAL) => continue,
                set => set.during("fill the slot for the tail call")?,
            }
            let tenancy = self.pin_entry(entry, open)?;
            self.chain(array, program)?;
            return Ok(tenancy);
        }
        Err(Error::unavailable(
            format!("{slot} takes no XDP program"),
            "name an array that only an XDP program uses",
        ))
    }

    fn pin_entry(&self, name: &'static str, slot: OpenSlot) -> Result<Tenancy, Error> {
        let mut object = lock(&self.object);
        let entry = loaded(&mut object, name, Xdp::load)?;
        let program_id = entry.info().during("find a BPF program")?.id();
        let tenancy = Tenancy { slot, program_id };
        let pin = &tenancy.slot.pin;
        // It may be missing. If it stays, pinning fails.
        let _ = fs::remove_file(pin);
        entry.pin(pin).map_err(|error| {
            Error::unavailable(
                format!("cannot pin a program as {pin:?}: {}", root_cause(&error)),
                "let this user write to that folder",
            )
        })?;
        Ok(tenancy)
    }
}

/// Attaches an entry program with nothing to call, which passes every packet.
pub(crate) fn attach_idle_program(link: &Link) -> Result<OwnedFd, Error> {
    let object = EbpfLoader::new().btf(None).load(quicpath_ebpf::OBJECT);
    let mut object = object.during("create the BPF maps")?;
    let entry = loaded(&mut object, ENTRY_PROGRAM, Xdp::load)?;
    attach(entry.fd().during("find a BPF program")?, link)
}

fn attach(program: &ProgramFd, link: &Link) -> Result<OwnedFd, Error> {
    let cause = match libbpf::create_link(program.as_fd(), link.index) {
        Ok(bpf_link) => return Ok(bpf_link),
        Err(cause) => cause,
    };
    Link::named(&link.name)?.hook_is_free()?;
    let reason = (link.ask_why_refused(program.as_fd())).unwrap_or(cause.to_string());
    Err(Error::unavailable(
        format!("{} refused the XDP program: {reason}", link.name),
        Nic::of(link).attach_remedy(&reason),
    ))
}

/// It takes `CAP_SYS_ADMIN`.
pub(crate) fn program_name(id: u32) -> Option<String> {
    let program = loaded_programs().flatten().find(|it| it.id() == id)?;
    Some(String::from_utf8_lossy(program.name()).into())
}

/// Fails if the slot is missing, or holds a program that is not some quicpath's for this interface.
pub(crate) fn check_slot(slot: &Slot, interface: &str) -> Result<(), Error> {
    OpenSlot::vacant(slot, interface).map(drop)
}

struct OpenSlot {
    programs: ProgramArray<MapData>,
    /// The same map. Reading a program array gives IDs, and aya has no call for that.
    program_ids: Array<MapData, u32>,
    map_id: u32,
    index: u32,
    /// Marks the slot's program as that of a quicpath on this interface, which has ended or let go if
    /// we got its queues. Asking for a program's name takes `CAP_SYS_ADMIN`.
    pin: PathBuf,
}

impl OpenSlot {
    fn new(slot: &Slot, interface: &str) -> Result<Self, Error> {
        let Slot { map: path, index } = slot;
        let unopened = |error: MapError| {
            let cause = root_cause(&error);
            let remedy = match cause.kind() {
                io::ErrorKind::NotFound => "load your XDP program first, and pin its array there",
                _ => "name a pinned map that this user may read and write",
            };
            Error::unavailable(format!("cannot open the BPF map {path:?}: {cause}"), remedy)
        };
        let map = MapData::from_pin(path).map_err(unopened)?;
        let info = map.info().map_err(unopened)?;
        if !matches!(info.map_type(), Ok(MapType::ProgramArray)) {
            return Err(Error::unavailable(
                format!("{path:?} is not a program array"),
                "name the map that your XDP program passes to bpf_tail_call",
            ));
        }
        if *index >= info.max_entries() {
            return Err(Error::unavailable(
                format!("there is no {slot}"),
                format!("choose one below {}", info.max_entries()),
            ));
        }
        let copy = (map.fd().as_fd().try_clone_to_owned()).during("open a BPF map")?;
        let copy = MapData::from_fd(copy).map_err(unopened)?;
        Ok(Self {
            programs: Map::ProgramArray(map).try_into().map_err(unopened)?,
            program_ids: Map::Array(copy).try_into().map_err(unopened)?,
            map_id: info.id(),
            index: *index,
            pin: path.with_file_name({
                let mut name = path.file_name().unwrap_or_default().to_owned();
                // A BPF file system allows no dot in a name.
                name.push(format!("_quicpath_{index}_{}", interface.replace('.', "_")));
                name
            }),
        })
    }

    fn vacant(slot: &Slot, interface: &str) -> Result<Self, Error> {
        let open = Self::new(slot, interface)?;
        match open.program_id() {
            Some(id) if open.pinned_id() != Some(id) => Err(Error::unavailable(
                format!("{slot} holds another program (ID {id})"),
                "choose an empty slot",
            )),
            _ => Ok(open),
        }
    }

    fn program_id(&self) -> Option<u32> {
        self.program_ids.get(&self.index, 0).ok()
    }

    fn pinned_id(&self) -> Option<u32> {
        Some(ProgramInfo::from_pin(&self.pin).ok()?.id())
    }
}

/// Our entry program in a slot. Dropping it empties the slot, unless a successor has it by now.
pub(crate) struct Tenancy {
    slot: OpenSlot,
    program_id: u32,
}

impl Tenancy {
    /// Whether the operator has pinned another array in place of the one that has our program.
    pub(crate) fn is_replaced(&self, slot: &Slot, interface: &str) -> bool {
        OpenSlot::new(slot, interface).is_ok_and(|open| open.map_id != self.slot.map_id)
    }
}

impl Drop for Tenancy {
    /// What a process without privileges must leave is harmless, and the next start replaces it.
    fn drop(&mut self) {
        let (slot, ours) = (&mut self.slot, Some(self.program_id));
        let is_gone = slot.program_id() != ours || slot.programs.clear_index(&slot.index).is_ok();
        if is_gone && slot.pinned_id() == ours {
            let _ = fs::remove_file(&slot.pin);
        }
    }
}
