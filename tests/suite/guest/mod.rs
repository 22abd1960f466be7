//! What needs a real driver, another kernel or a machine-wide setting. `cargo xtask vm` runs these.

mod any_kernel;
mod devices;
mod host_traffic;
mod igb;
mod igb_faults;
mod igb_trial;
mod new_kernel;
mod old_kernel;

use quicpath_lab::{Lab, Profile, in_vm};

use crate::support::set_mtu;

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

/// What needs minutes, and a machine that does nothing else.
mod slow {
    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    #[ignore = "runs in `cargo xtask vm igb --filter guest::slow`"]
    async fn twenty_takeovers_lose_no_client_with_an_idle_timeout_of_2_s() {
        super::igb::expect_takeovers_without_a_reset(20, std::time::Duration::from_secs(2)).await;
    }
}
