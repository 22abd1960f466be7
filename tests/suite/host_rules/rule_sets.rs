//! Scripts that set a host up in the way that well-known programs do.

/// Default deny by iptables, with a chain for the operator's own rules.
pub(super) const UFW: &str = "
    for tables in iptables-nft ip6tables-nft; do $tables-restore <<END
*filter
:INPUT DROP
:FORWARD DROP
:before-input -
:user-input -
-A INPUT -j before-input
-A before-input -i lo -j ACCEPT
-A before-input -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
-A before-input -p ipv6-icmp -j ACCEPT
-A before-input -m conntrack --ctstate INVALID -j DROP
-A before-input -m addrtype ! --dst-type LOCAL -j DROP
-A before-input -j user-input
-A user-input -p tcp --dport 22 -j ACCEPT
COMMIT
END
    done";

pub(super) const UFW_ALLOW: &str = "
    iptables-nft -A user-input -p udp --dport 4433 -j ACCEPT
    ip6tables-nft -A user-input -p udp --dport 4433 -j ACCEPT";

/// Zones by interface, a reject at the end, and a reverse-path check for IPv6.
pub(super) const FIREWALLD: &str = "nft 'table inet zones {
    chain public_allow { tcp dport 22 accept; }
    chain public { jump public_allow; meta l4proto { icmp, ipv6-icmp } accept; }
    chain prerouting {
        type filter hook prerouting priority filter + 10
        icmpv6 type { nd-router-advert, nd-neighbor-solicit } accept
        meta nfproto ipv6 fib saddr . mark . iif oif missing drop
    }
    chain input {
        type filter hook input priority filter + 10
        ct state { established, related } accept
        ct state invalid drop
        iifname vmap { lo : accept, eth0 : jump public }
        reject with icmpx admin-prohibited
    }
}'";

pub(super) const FIREWALLD_ALLOW: &str =
    "nft add rule inet zones public_allow udp dport 4433 accept";

/// Conntrack forgets a flow two seconds after the last packet that it saw.
pub(super) const ESTABLISHED_ONLY: &str = "
    nft 'table inet strict {
        chain open { udp dport 4433 accept; }
        chain input {
            type filter hook input priority filter; policy drop
            ct state established accept; meta l4proto ipv6-icmp accept; jump open
        }
        chain output {
            type filter hook output priority filter; policy drop
            ct state established accept; meta l4proto ipv6-icmp accept
        }
    }'
    echo 2 > /proc/sys/net/netfilter/nf_conntrack_udp_timeout
    echo 2 > /proc/sys/net/netfilter/nf_conntrack_udp_timeout_stream";

/// fail2ban's empty sets, for sources and for destinations.
pub(super) const NFT_SETS: &str = "nft 'table inet jail {
    set from4 { type ipv4_addr; }
    set from6 { type ipv6_addr; }
    set to4 { type ipv4_addr; }
    set to6 { type ipv6_addr; }
    chain input {
        type filter hook input priority filter - 1
        udp dport 4433 ip saddr @from4 reject; udp dport 4433 ip6 saddr @from6 reject
    }
    chain output {
        type filter hook output priority filter - 1
        ip daddr @to4 drop; ip6 daddr @to6 drop
    }
}'";

/// The same by ipset, whose changes netlink does not announce.
pub(super) const IPSETS: &str = "
    for way in from to; do
        ipset create ${way}4 hash:ip; ipset create ${way}6 hash:ip family inet6
    done
    iptables-nft -I INPUT -p udp -m multiport --dports 4433 -m set --match-set from4 src -j REJECT
    ip6tables-nft -I INPUT -p udp -m multiport --dports 4433 -m set --match-set from6 src -j REJECT
    iptables-nft -I OUTPUT -m set --match-set to4 dst -j DROP
    ip6tables-nft -I OUTPUT -m set --match-set to6 dst -j DROP";

pub(super) const IPSET_BAN_IN: &str = "ipset add from4 10.77.0.2; ipset add from6 fd77::2";
pub(super) const IPSET_BAN_OUT: &str = "ipset add to4 10.77.0.2; ipset add to6 fd77::2";

/// An empty chain at each hook, for a row to add its own rules to.
pub(super) const CHAINS: &str = "
    nft 'table inet host {
        chain input { type filter hook input priority filter; }
        chain output { type route hook output priority mangle; }
        chain srcnat { type nat hook postrouting priority srcnat; }
    }
    table netdev host {
        chain ingress { type filter hook ingress device eth0 priority filter; }
        chain egress { type filter hook egress device eth0 priority filter; }
    }'";

pub(super) const SECOND_ADDRESS: &str =
    "ip address add 10.77.0.9/24 dev eth0; ip address add fd77::9/64 dev eth0 nodad";

/// `docker run --publish 10.77.0.9:4433:4433/udp`
pub(super) const DOCKER: &str = "
    echo 1 > /proc/sys/net/ipv4/ip_forward
    ip link add docker0 up type bridge; ip link set veth0 master docker0 up
    ip address add 172.17.0.1/16 dev docker0
    iptables-nft-restore <<END
*nat
:published -
-A PREROUTING -m addrtype --dst-type LOCAL -j published
-A POSTROUTING -s 172.17.0.0/16 ! -o docker0 -j MASQUERADE
-A published -d 10.77.0.9 ! -i docker0 -p udp --dport 4433 -j DNAT --to-destination 172.17.0.2:4433
COMMIT
*filter
:FORWARD DROP
-A FORWARD -i docker0 -j ACCEPT
-A FORWARD -o docker0 -d 172.17.0.2 -p udp --dport 4433 -j ACCEPT
COMMIT
END";

/// A cluster IP, an external IP and a node port, for a pod on the host's network.
pub(super) const KUBE_PROXY: &str = "iptables-nft-restore <<END
*nat
:services -
:endpoint -
-A PREROUTING -j services
-A services -d 10.96.0.10 -p udp --dport 443 -j endpoint
-A services -d 10.77.0.9 -p udp --dport 4433 -j endpoint
-A services -m addrtype --dst-type LOCAL -p udp --dport 30443 -j REDIRECT --to-ports 4433
-A endpoint ! -s 10.244.0.0/16 -j MARK --or-mark 0x4000
-A endpoint -p udp -j DNAT --to-destination 10.77.0.1:4433
-A POSTROUTING -m mark --mark 0x4000/0x4000 -j MASQUERADE --random-fully
COMMIT
END";

/// The lab's addresses move to `br0`, whose ports are all of the host's cables.
pub(super) const BRIDGE: &str = "
    ip address flush dev eth0
    ip link add br0 address 02:00:00:77:0b:01 up type bridge
    for port in $(ip -brief link | grep -o '^eth.'); do ip link set $port master br0; done
    ip address add 10.77.0.1/24 dev br0; ip address add fd77::1/64 dev br0 nodad";

/// They move to a macvlan.
pub(super) const MACVLAN: &str = "
    ip address flush dev eth0
    ip link add mv0 link eth0 address 02:00:00:77:0c:01 up type macvlan mode bridge
    ip address add 10.77.0.1/24 dev mv0; ip address add fd77::1/64 dev mv0 nodad";

/// For the client: a router `gw` on the first cable, which has its own hardware address.
pub(super) const GATEWAY: &str = "
    ip link add gw link eth0 up type macvlan
    ip address add 10.77.0.3/32 dev gw; ip address add fd77::3/128 dev gw nodad";

/// For the client: that router is at the end of the second cable.
pub(super) const GATEWAY_ON_ETH1: &str =
    "ip address add 10.77.0.3/32 dev eth1; ip address add fd77::3/128 dev eth1 nodad";

/// Table 7 leads to that router.
pub(super) const TABLE_7: &str =
    "ip route add default via 10.77.0.3 table 7; ip route add default via fd77::3 table 7";

/// For both hosts.
pub(super) const SUBNET_ON_ETH1: &str =
    "ip address add 10.77.1.$n/24 dev eth1; ip address add fd77:1::$n/64 dev eth1 nodad";
