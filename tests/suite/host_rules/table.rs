//! The set-ups that need no more than a developer's kernel has. `guest::devices` has the others.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use quicpath_lab::{FlowLabel, SERVER_MAC};

use super::{rule_sets::*, words::*};

const SECOND_V4: SocketAddr = v4([10, 77, 0, 9], 4433);
const SECOND_V6: SocketAddr =
    SocketAddr::new(IpAddr::V6(Ipv6Addr::new(0xfd77, 0, 0, 0, 0, 0, 0, 9)), 4433);
const ON_SECOND_SUBNET: SocketAddr = v4([10, 77, 1, 1], 4433);

// Filters
rows! {
    no_rules: [
        Serve(""), Dial(BOTH), FAST,
        Wire(|it| (it.mac, it.ttl, it.dscp, it.ecn) == (Some(SERVER_MAC), 64, 0, 2)),
        Wire(|it| it.source.is_ipv4() || it.flow_label == FlowLabel::Steady),
    ];
    ufw: [Server(UFW), Serve(""), Closed(BOTH), Server(UFW_ALLOW), Dial(BOTH), FAST];
    firewalld: [
        Server(FIREWALLD), Serve(""), Closed(BOTH), Server(FIREWALLD_ALLOW), Dial(BOTH), FAST,
    ];
    firewallds_reverse_path_check: [
        SecondCable, Each(SUBNET_ON_ETH1), Server(FIREWALLD), Server(FIREWALLD_ALLOW),
        Serve(""), Dial(&[V6]), FAST,
        Server("ip route add fd77::2 via fd77:1::2"), Stops(In),
    ];
    rp_filter: [
        SecondCable, Each(SUBNET_ON_ETH1), Server("ip route add 10.77.0.2 via 10.77.1.2"),
        Serve(""), Dial(&[V4]), Paths(Fast, Kernel("unseen")), ArrivesBy(&["eth1"]),
        Server("echo 1 > /proc/sys/net/ipv4/conf/eth0/rp_filter"), Stops(In), Closed(&[V4]),
    ];
    // Once the port is closed, a flow that conntrack forgets can never come back.
    established_only: [
        Server(ESTABLISHED_ONLY), Serve(""), Dial(BOTH), FAST,
        Server("nft flush chain inet strict open"), Wait(3), FAST,
        Server("test $(grep -c 'dport=4433.*ASSURED' /proc/net/nf_conntrack) = 2"),
    ];
    netdev_ingress: [
        Server(CHAINS), Serve(""), Dial(BOTH), FAST,
        Server("nft add rule netdev host ingress udp dport 4433 drop"), Stops(In), Closed(BOTH),
    ];
    netdev_egress: [
        Server(CHAINS), Serve(""), Dial(BOTH), FAST,
        Server("nft add rule netdev host egress udp sport 4433 drop"), Stops(Out),
    ];
    // The filters' one instruction returns 0 to pass a packet, and 2 to drop it.
    tc_ingress: [
        Server("tc qdisc add dev eth0 clsact"), Serve(""), Dial(BOTH), FAST,
        Server("tc filter add dev eth0 ingress pref 2 bpf da bytecode '1,6 0 0 0'"),
        Paths(Kernel("shaped"), Fast),
        Server("tc filter add dev eth0 ingress pref 1 bpf da bytecode '1,6 0 0 2'"), Stops(In),
    ];
    tc_egress: [
        Server("tc qdisc add dev eth0 clsact"), Serve(""), Dial(BOTH), FAST,
        Server("tc filter add dev eth0 egress pref 2 bpf da bytecode '1,6 0 0 0'"),
        Paths(Fast, Kernel("shaped")),
        Server("tc filter add dev eth0 egress pref 1 bpf da bytecode '1,6 0 0 2'"), Stops(Out),
    ];
}

// Bans
rows! {
    ban_in_by_an_nft_set: [
        Server(NFT_SETS), Serve(""), Dial(BOTH), FAST,
        Server("nft 'add element inet jail from4 { 10.77.0.2 }
                     add element inet jail from6 { fd77::2 }'"),
        Stops(In), Closed(BOTH),
    ];
    ban_out_by_an_nft_set: [
        Server(NFT_SETS), Serve(""), Dial(BOTH), FAST,
        Server("nft 'add element inet jail to4 { 10.77.0.2 }
                     add element inet jail to6 { fd77::2 }'"),
        Stops(Out),
    ];
    ban_in_by_ipset_at_the_default_lease: [
        Server(IPSETS), ServeByDefault, Dial(BOTH), FAST, Server(IPSET_BAN_IN), Stops(In),
    ];
    ban_out_by_ipset_at_the_default_lease: [
        Server(IPSETS), ServeByDefault, Dial(BOTH), FAST, Server(IPSET_BAN_OUT), Stops(Out),
    ];
    ban_in_by_legacy_iptables: [
        Serve(""), Dial(BOTH), FAST,
        Server("iptables-legacy --wait -I INPUT -s 10.77.0.2 -j REJECT
                ip6tables-legacy --wait -t raw -I PREROUTING -s fd77::2 -j DROP"),
        Stops(In),
    ];
    ban_out_by_iptables: [
        Serve(""), Dial(BOTH), FAST,
        Server("iptables-nft -I OUTPUT -d 10.77.0.2 -j REJECT
                ip6tables-nft -t mangle -I POSTROUTING -d fd77::2 -j DROP"),
        Stops(Out),
    ];
}

// Limits and queues. Without them a connection has some 300 packets and 60 KB a second each way.
rows! {
    packet_limit_in: [
        Server(CHAINS),
        Server("nft add rule inet host input udp dport 4433 limit rate over 30/second drop"),
        ServeByDefault, Dial(&[V4]), AtMost(30, Packets(In)), Dropped(In),
    ];
    packet_limit_with_a_deep_bucket: [
        Server(CHAINS),
        Server("nft add rule inet host input udp dport 4433 limit rate over 30/second burst 100 packets drop"),
        ServeByDefault, Dial(&[V4]), Wait(5), AtMost(40, Packets(In)),
    ];
    packet_limit_out: [
        Server("ip6tables-nft -A OUTPUT -p udp -m limit --limit 30/second -j ACCEPT
                ip6tables-nft -A OUTPUT -p udp -j DROP"),
        ServeByDefault, Dial(&[V6]), AtMost(30, Packets(Out)), Dropped(Out),
    ];
    one_early_drop_out: [
        Server(CHAINS),
        Server("nft add rule inet host output udp sport 4433 numgen inc mod 1000000 == 50 drop"),
        ServeByDefault, Dial(&[V4]), Dropped(Out), FAST,
    ];
    // Here the send succeeds, and only the kernel's reports show the loss.
    silent_packet_limit_out: [
        Server(CHAINS),
        Server("nft add rule netdev host egress udp sport 4433 limit rate over 30/second drop"),
        ServeByDefault, Dial(&[V4]), AtMost(30, Packets(Out)), Dropped(Out),
    ];
    // Small packets are exempt, or acknowledgements alone could keep the bucket empty for ever.
    byte_limit_in: [
        Server(CHAINS),
        Server("nft add rule inet host input udp dport 4433 meta length gt 200 limit rate over 5 kbytes/second drop"),
        ServeByDefault, Dial(&[V6]), AtMost(5120, Bytes), Dropped(In),
    ];
    byte_limit_out: [
        Server(CHAINS),
        Server("nft add rule inet host output udp sport 4433 meta length gt 200 limit rate over 5 kbytes/second drop"),
        ServeByDefault, Dial(&[V4]), AtMost(5120, Bytes), Dropped(Out),
    ];
    tbf: [
        Server("tc qdisc add dev eth0 root tbf rate 200kbit burst 4k latency 200ms"),
        Serve(""), Dial(BOTH), Paths(Fast, Kernel("shaped")), AtMost(25_000, Bytes),
    ];
    htb_that_comes_and_goes: [
        Serve(""), Dial(BOTH), FAST,
        Server("tc qdisc add dev eth0 root handle 1: htb default 1
                tc class add dev eth0 parent 1: classid 1:1 htb rate 10mbit"),
        Paths(Fast, Kernel("shaped")),
        Server("tc qdisc delete dev eth0 root"), FAST,
    ];
}

// NAT, marks and rewritten headers
rows! {
    // Conntrack knows the replies as replies, and so leaves them alone.
    masquerade_with_a_second_address: [
        Server(CHAINS), Server(SECOND_ADDRESS),
        Server("nft add rule inet host srcnat meta l4proto udp oifname eth0 masquerade"),
        Serve(""), Dial(&[V4, V6, SECOND_V4, SECOND_V6]), FAST,
        Server("test $(grep -c '^ipv.* udp .*dport=4433 src' /proc/net/nf_conntrack) = 4"),
    ];
    masquerade_with_random_ports: [
        Server(CHAINS),
        Server("nft add rule inet host srcnat meta l4proto udp masquerade fully-random"),
        Serve(""), Dial(BOTH), FAST, Wire(|it| it.source.port() == 4433),
        Server("test $(grep -c '^ipv.* udp .*dport=4433 src' /proc/net/nf_conntrack) = 2"),
    ];
    dockers_published_port: [
        Container, Server(SECOND_ADDRESS), Server(DOCKER), Serve(""),
        Dial(&[V4]), FAST, Wire(|it| it.ttl == 64),
        Dial(&[SECOND_V4]), ServedElsewhere, Wire(|it| (it.source, it.ttl) == (SECOND_V4, 63)),
        JunkIsForwarded(SECOND_V4),
    ];
    kube_proxy: [
        Server(SECOND_ADDRESS), Server(KUBE_PROXY),
        Client("ip route add 10.96.0.0/12 via 10.77.0.1"), Serve(""),
        Dial(&[v4([10, 96, 0, 10], 443), SECOND_V4, v4([10, 77, 0, 1], 30443)]),
        Paths(Kernel("unseen"), Kernel("rewritten")), Wire(|it| it.source != V4),
    ];
    routing_by_fwmark: [
        Client(GATEWAY), Server(TABLE_7), Server(CHAINS),
        Server("ip rule add fwmark 7 table 7; ip -6 rule add fwmark 7 table 7
                nft add rule inet host output udp sport 4433 meta mark set 7"),
        Serve(""), Dial(BOTH), FAST, ArrivesBy(&["gw"]),
    ];
    rewritten_dscp_ttl_label_and_mac: [
        Server(CHAINS),
        Server("nft 'add rule inet host output udp sport 4433 ip dscp set ef ip ttl set 7
                     add rule inet host output udp sport 4433 ip6 dscp set ef ip6 hoplimit set 7
                     add rule netdev host egress udp sport 4433 ether saddr set 02:02:02:02:02:02'
                echo 0 > /proc/sys/net/ipv6/auto_flowlabels"),
        Serve(""), Dial(BOTH), FAST,
        Wire(|it| (it.dscp, it.ecn, it.ttl, it.mac) == (46, 2, 7, Some([2; 6]))),
        Wire(|it| it.flow_label == FlowLabel::Absent),
    ];
    rewritten_ecn: [
        Server("iptables-nft -t mangle -A OUTPUT -p udp -j TOS --set-tos 1/3
                ip6tables-nft -t mangle -A OUTPUT -p udp -j TOS --set-tos 1/3"),
        Serve(""), Dial(BOTH), Paths(Fast, Kernel("rewritten")), Wire(|it| it.ecn == 1),
    ];
}

// Stacked devices
rows! {
    bridge_with_two_ports: [
        SecondCable, Server(BRIDGE), Server("ip address add 10.77.1.1/24 dev br0"),
        Client("ip address add 10.77.1.2/24 dev eth1"),
        Serve("--iface br0"), Dial(&[V4, V6, ON_SECOND_SUBNET]), FAST,
        ArrivesBy(&["eth0", "eth1"]), Wire(|it| it.mac == Some([2, 0, 0, 0x77, 0xb, 1])),
    ];
    bridge_named_by_its_port: [
        Server(BRIDGE), Serve("--iface eth0"), Dial(BOTH), FAST,
        Server("nft 'table bridge host {
                    chain input { type filter hook input priority 0; udp dport 4433 drop; }
                }'"),
        Stops(In),
    ];
    bridge_whose_replies_leave_by_another_port: [
        SecondCable, Client(GATEWAY_ON_ETH1), Server(BRIDGE), Server(TABLE_7),
        Server("ip rule add sport 4433 table 7; ip -6 rule add sport 4433 table 7"),
        Serve("--iface br0"), Dial(BOTH), FAST, ArrivesBy(&["eth1"]),
    ];
    macvlan: [
        Server(MACVLAN), Serve("--iface mv0"), Dial(BOTH), FAST,
        Wire(|it| it.mac == Some([2, 0, 0, 0x77, 0xc, 1])),
        Server("tc qdisc add dev mv0 root tbf rate 10mbit burst 32k latency 100ms"),
        Paths(Fast, Kernel("shaped")),
    ];
    routing_by_a_rule_that_comes_later: [
        Client(GATEWAY), Server(TABLE_7), Serve(""), Dial(BOTH), FAST, ArrivesBy(&["eth0"]),
        Server("ip rule add sport 4433 table 7; ip -6 rule add sport 4433 table 7"),
        Wait(1), FAST, ArrivesBy(&["gw"]),
    ];
}

// Leases survive what connections survive
rows! {
    migration: [Serve(""), Dial(BOTH), FAST, Migrate, FAST];
    takeover: [
        Server(IPSETS), Serve(""), Dial(BOTH), FAST, TakeOver, Dial(BOTH), FAST,
        Server(IPSET_BAN_IN), Stops(In),
    ];
    link_flap: [
        Each("echo 1 > /proc/sys/net/ipv6/conf/eth0/keep_addr_on_down"),
        Serve(""), Dial(BOTH), FAST,
        Server("ip link set eth0 down; sleep 0.1; ip link set eth0 up"), FAST,
        Client("ip link set eth0 down; sleep 0.1; ip link set eth0 up"), FAST,
    ];
    ban_in_without_privileges: [
        Server(IPSETS), Serve("--user nobody"), Dial(BOTH), FAST, Server(IPSET_BAN_IN), Stops(In),
    ];
    ban_out_without_privileges: [
        Server(IPSETS), Serve("--user nobody --engine quinn"), Dial(BOTH), FAST,
        Server(IPSET_BAN_OUT), Stops(Out),
    ];
}
