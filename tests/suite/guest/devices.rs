//! The rows of `host_rules` whose devices a developer's kernel may lack.

use std::net::SocketAddr;

use crate::host_rules::words::*;

/// The lab's addresses move to VLAN 10 on the device `$lower`.
macro_rules! vlan_on {
    ($lower:literal) => {
        concat!(
            "lower=",
            $lower,
            "; ip address flush dev $lower; ip link add v10 link $lower up type vlan id 10
             ip address add 10.77.0.$n/24 dev v10; ip address add fd77::$n/64 dev v10 nodad"
        )
    };
}

/// They move to a bond of both cables.
macro_rules! bond {
    ($mode:literal) => {
        concat!(
            "ip address flush dev eth0
             ip link add bond0 address 02:00:00:77:0d:0$n type bond miimon 50 mode ",
            $mode,
            "
             for slave in eth0 eth1; do ip link set $slave down; ip link set $slave master bond0; done
             ip link set bond0 up
             ip address add 10.77.0.$n/24 dev bond0; ip address add fd77::$n/64 dev bond0 nodad"
        )
    };
}

/// Or the two ends could choose different cables.
const PREFER_ETH0: &str = "ip link set bond0 type bond primary eth0";

/// veth would hand a tag over beside the frame, where XDP does not see it.
const TAGS_IN_FRAMES: &str = "
    for nic in $(ip -brief link | grep -o '^eth.'); do ethtool -K $nic rxvlan off txvlan off; done";

/// Keys for a test: each host's is 32 times its number.
const WIREGUARD: &str = "
    key() { head -c 32 /dev/zero | tr '\\0' $1 | base64; }
    ip link add wg0 up type wireguard; ip address add 10.78.0.$n/24 dev wg0
    peer=$((3 - n))
    wg setconf wg0 /proc/self/fd/0 <<END
[Interface]
ListenPort = 51820
PrivateKey = $(key $n)
[Peer]
PublicKey = $(key $peer | wg pubkey)
Endpoint = 10.77.0.$peer:51820
AllowedIPs = 10.78.0.0/24
END";

/// So many that a hash all but surely gives each slave some, in both directions.
const MANY: &[SocketAddr] = &[V4; 20];

rows! {
    // The address stays, but the kernel takes nothing from a VLAN that has gone.
    #[ignore = "runs in `cargo xtask vm`"]
    vlan: [
        Each(TAGS_IN_FRAMES), Each(vlan_on!("eth0")), Serve("--iface v10"), Dial(BOTH), FAST,
        Server("ip link delete v10; ip address add 10.77.0.1/24 dev eth0"), Stops(In),
    ];
    #[ignore = "runs in `cargo xtask vm`"]
    vlan_whose_tags_the_nic_strips: [
        Each(vlan_on!("eth0")), Serve("--iface v10"), Dial(BOTH), Paths(Kernel("tags_stripped"), Fast),
        Each(TAGS_IN_FRAMES), FAST,
    ];
    #[ignore = "runs in `cargo xtask vm`"]
    bond_that_fails_over: [
        SecondCable, Each(bond!("active-backup")), Each(PREFER_ETH0),
        Serve("--iface bond0"), Dial(BOTH), FAST, ArrivesBy(&["bond0", "eth0"]),
        Client("ip link set eth0 down"), FAST, ArrivesBy(&["bond0", "eth1"]),
    ];
    #[ignore = "runs in `cargo xtask vm`"]
    bond_that_hashes: [
        SecondCable, Each(bond!("balance-xor xmit_hash_policy layer3+4")),
        Serve("--iface bond0 --lease 4000ms"), Dial(MANY),
        FAST, ArrivesBy(&["bond0", "eth0", "eth1"]),
    ];
    #[ignore = "runs in `cargo xtask vm`"]
    vlan_on_a_bond: [
        SecondCable, Each(TAGS_IN_FRAMES), Each(bond!("active-backup")), Each(PREFER_ETH0),
        Each(vlan_on!("bond0")), Serve("--iface v10"), Dial(BOTH), FAST,
    ];
    // A socket outside the VRF gets its packets only if the host allows that.
    #[ignore = "runs in `cargo xtask vm`"]
    vrf: [
        Server("ip link add red up type vrf table 7; ip link set eth0 master red
                ip route add 10.77.0.0/24 dev red"),
        Serve(""), Closed(&[V4]),
        Server("echo 1 > /proc/sys/net/ipv4/udp_l3mdev_accept"), Dial(&[V4]), FAST,
    ];
    #[ignore = "runs in `cargo xtask vm`"]
    wireguard: [
        Each(WIREGUARD), Serve(""), Dial(&[v4([10, 78, 0, 1], 4433)]),
        Paths(Kernel("unseen"), Kernel("unseen")),
        Wire(|it| (it.device == "wg0") == (it.source.port() == 4433)),
    ];
}
