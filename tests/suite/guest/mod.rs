//! What needs a real driver, another kernel or a machine-wide setting. `cargo xtask vm` runs these.

mod any_kernel;
mod devices;
mod host_traffic;
mod igb;
mod igb_faults;
mod igb_takeovers;
mod igb_trial;
mod new_kernel;
mod old_kernel;
mod slow;

use quicpath_lab::{Lab, Profile, in_vm};

/// virtio_net has had both directions since Linux 6.13.
pub(crate) fn has_zero_copy() -> bool {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    release
        .split('.')
        .map_while(|number| number.parse::<u32>().ok())
        .ge([6, 13])
}

fn virtio(queues: u32) -> Lab {
    Lab::with_queues(Profile::Virtio, queues, queues).unwrap()
}

fn set_machine_wide(file: &str, value: &str) {
    assert!(in_vm(), "this would change the machine");
    std::fs::write(file, value).unwrap();
}

fn set_mtu(lab: &Lab, mtu: u32) {
    for host in [&lab.client, &lab.server] {
        host.run(&format!("ip link set eth0 mtu {mtu}")).unwrap();
    }
}
