/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* What the programs and user space must agree on. The Rust types are generated from this file. */
#pragma once

#include <linux/types.h>

/* A connection ID is a prefix followed by a tag, which is masked by SipHash of the prefix. From
 * its lowest bit up, the tag has the lane, the process's generation, and zeros as a check.
 * A lane is one worker's share of one listener, and its number is listener * workers + worker. */
#define QP_CID_PREFIX_LEN 8
#define QP_CID_LEN 12
#define QP_LANE_BITS 14
#define QP_GENERATION_BITS 6

/* Prefixes that are allowed or denied, without the two that stand for all other addresses. */
#define QP_MAX_RULES 65536
/* How many packets a rested budget lets through at once. */
#define QP_JUNK_BURST 4096
/* The same for the first packets of handshakes, and for each worker. A real client's are paid back
 * only a round trip later. One source's half holds 4,096 hellos of two datagrams each. */
#define QP_HANDSHAKE_BURST 16384

#define QP_MAX_LISTENERS 8

/* How long a flow is observed, as a part of a lease's time: for its first lease, and to renew it.
 * The first run is the longer, to use up the burst that a rate limit allows. */
#define QP_FIRST_RUN 16
#define QP_RENEWAL_RUN 100
/* A first run also has this many packets, unless they would take longer than a term. */
#define QP_FIRST_PACKETS 256
/* A lease allows this many times the rate of its run. Without a bound, a peer could keep to a rate
 * limit only while it is observed. */
#define QP_HEADROOM 4

/** The one entry of qp_config. */
struct qp_config {
	/** The SipHash key that masks the tag of a connection ID. */
	__u64 cid_key[2];
	/** A bit for each generation of older processes that still have connections. */
	__u64 elders;
	/** Nanoseconds between two junk packets of one kind, or zero to shed none. */
	__u64 junk_interval;
	/** Nanoseconds of a lease's term, or zero without AF_XDP. */
	__u64 term;
	/** What the monotonic clock leaves over, when divided by `term`, as a term ends. */
	__u64 term_phase;
	/** A bit for each NIC, by its position, on which the host does what no run would show: it
	 * has tc filters, or strips VLAN tags. */
	__u64 barred_nics;
	/** This process's. */
	__u32 generation;
	/** 1 if qp_sources has entries. */
	__u32 has_rules;
	/** How many workers there are. */
	__u32 workers;
	/** How many addresses are listened on. */
	__u32 listeners;
	/** Listeners times workers. */
	__u32 lanes;
	/** Rises with each change to the maps or the firewall, and so voids all leases. */
	__u32 epoch;
};

/** An IPv6 address, or an IPv4 address mapped into ::ffff:0:0/96. */
struct qp_address {
	/** The address in network order. */
	__u8 octets[16];
} __attribute__((aligned(4)));

/** A key of qp_leases. */
struct qp_flow {
	/** The peer's. */
	struct qp_address source;
	/** The host's. */
	struct qp_address destination;
	/** In host order. */
	__u32 source_port;
	/** In host order. */
	__u32 destination_port;
};

/** No packet has been seen to reach our socket as it arrived. */
#define QP_UNCONFIRMED 0
/** Every packet takes the kernel, and is counted on both sides of it. */
#define QP_OBSERVED 1
/** The last such run lost none. */
#define QP_LEASED 2

/** A value of qp_leases. A worker names the lane and leaves the rest zero. */
struct qp_lease {
	/** When the lease ends, on the monotonic clock. */
	__u64 until;
	/** The device, VLAN, MAC addresses, hop limit and DSCP that it is valid for. */
	__u64 link[3];
	/** The connection ID of the latest frame that was redirected. */
	__u64 id_prefix;
	/** The rest of that ID. */
	__u32 id_tag;
	/** The slot of qp_xsks that it went to. */
	__u32 slot;
	/** The receive queue that it came from, plus one. Zero until there is such a frame. */
	__u16 queue;
	/** The longest frame that the slot takes. */
	__u16 max_frame;
	/** The worker that reads the slot. */
	__u16 worker;
	/** QP_UNCONFIRMED, QP_OBSERVED or QP_LEASED. */
	__u16 state;
	/** That of qp_config when the flow was observed. */
	__u32 epoch;
	/** Frames under the leases of the latest term. */
	__u32 redirected;
	/** How many there may be. */
	__u64 allowance;
	/** A bit for each worker, modulo 64, that has had no frame since one was passed. */
	__u64 unmarked;

	/** The listener's position among the addresses. Client ports and then seats follow. */
	__u32 listener;
	/** The worker or the seat that asked for the lease. */
	__u32 asker;
	/** For a seat, the cookie of the only socket whose arrivals count. Otherwise zero. */
	__u64 socket;

	/** How many nanoseconds a run must last. After a loss, that is a whole term. */
	__u64 run;
	/** When this run began. */
	__u64 run_start;
	/** When XDP last passed a frame to the kernel. */
	__u64 passed_at;
	/** The fingerprint of that frame. */
	__u64 last_passed;
	/** The fingerprint of the latest datagram that reached our socket. */
	__u64 last_arrived;
	/** Frames that XDP has passed in this run. */
	__u32 passed;
	/** Datagrams that have reached our socket in this run. */
	__u32 arrived;
};

/** A key of qp_queues. */
struct qp_queue {
	/** The NIC's index. */
	__u32 interface;
	/** The NIC's number for the receive queue. */
	__u32 number;
};

/** A value of qp_queues. A lane's socket is in slot `first + lane * stride` of qp_xsks. */
struct qp_slots {
	/** The slot of lane zero. */
	__u32 first;
	/** How many of the NIC's queues have sockets. */
	__u32 stride;
	/** This queue's position among those. */
	__u32 position;
	/** The longest Ethernet frame that fits a UMEM frame. */
	__u32 max_frame;
	/** The NIC's position among ours. */
	__u32 nic;
	/** How many groups of workers read different queues of the NIC. */
	__u32 groups;
};

/** A key of qp_sources. */
struct qp_prefix {
	/** In bits. IPv4 prefixes are 96 longer than they are written. */
	__u32 len;
	/** Its first address. */
	struct qp_address address;
};

/** A value of qp_workers: the AF_XDP socket in the same slot of qp_xsks. */
struct qp_binding {
	/** The listener's position among the addresses to listen on. */
	__u32 listener;
	/** The worker that reads the socket. */
	__u32 worker;
	/** The index of the NIC that the socket is bound to. */
	__u32 interface;
	/** The receive queue that the socket is bound to. */
	__u32 queue;
	/** 1 if the kernel confirmed zero-copy mode. */
	__u32 zero_copy;
};

/** The one entry of qp_lengths. It shows whether the NIC's buffers are too short for packets. */
struct qp_lengths {
	/** The longest frame that held all of its IP packet. */
	__u32 longest_whole;
	/** The length of the latest frame that was counted in `cut`. */
	__u32 cut_at;
	/** Frames that end before their IP packet does, where a NIC's buffer might. */
	__u64 cut;
};

/** A value of qp_steered, which has an entry for each worker. */
struct qp_steered {
	/** Frames redirected to one of the worker's AF_XDP sockets. */
	__u64 to_xsk;
	/** Datagrams, or GRO batches of them, given to the worker's kernel socket. */
	__u64 to_socket;
};

/** The one entry of qp_stats. Each run of a program ends in exactly one of these counters. */
struct qp_stats {
	/** To AF_XDP: the connection ID names a worker. */
	__u64 redirect_by_id;
	/** To AF_XDP: an ID that is not ours, where junk is not shed. */
	__u64 redirect_unknown_id;
	/** To AF_XDP: for a worker's client port, or for an endpoint of the one call. */
	__u64 redirect_by_port;

	/** To the kernel: a long header, as in a handshake. */
	__u64 pass_long_header;
	/** To the kernel: no worker has asked for a lease on the flow. */
	__u64 pass_no_lease;
	/** To the kernel: observed on its way, to earn or renew a lease. */
	__u64 pass_observed;
	/** To the kernel: another device, VLAN, MAC, hop limit or DSCP than the lease is for. */
	__u64 pass_other_link;
	/** To the kernel: neither IPv4 nor IPv6, such as ARP or a second VLAN tag. */
	__u64 pass_not_ip;
	/** To the kernel: another protocol, or an IPv6 extension header. */
	__u64 pass_not_udp;
	/** To the kernel: the IPv4 header has options. */
	__u64 pass_ip_options;
	/** To the kernel: an IPv4 fragment. */
	__u64 pass_fragment;
	/** To the kernel: a header is cut short, or contradicts another. */
	__u64 pass_malformed;
	/** To the kernel: no listener has this port. */
	__u64 pass_not_ours;
	/** To the kernel: a wrong IPv4 header checksum, or no UDP checksum over IPv6. */
	__u64 pass_bad_checksum;
	/** To the kernel: an IPv6 link-local address, whose scope only the kernel knows. */
	__u64 pass_link_local;
	/** To the kernel: an IPv6 packet with an IPv4-mapped address. */
	__u64 pass_source;
	/** To the kernel: longer than a UMEM frame, or with an empty first buffer. */
	__u64 pass_too_long;
	/** To the kernel: no connection ID of ours. */
	__u64 pass_no_id;
	/** To the kernel: the worker has no AF_XDP socket on the frame's queue. */
	__u64 pass_other_queue;
	/** To the kernel: for a connection of an older process. */
	__u64 pass_older_process;

	/** Filtered out: the source is denied, or not allowed. */
	__u64 drop_denied;
	/** Filtered out: shorter than any QUIC packet. */
	__u64 drop_runt;
	/** Filtered out: an Initial in a datagram of less than 1,200 bytes. */
	__u64 drop_short_initial;
	/** Filtered out: an Initial with an ID that is not ours, over the budget. */
	__u64 drop_initial_rate;
	/** Filtered out: another long header with an ID that is not ours, over the budget. */
	__u64 drop_early_rate;
	/** Filtered out: a short header with an ID that is not ours, over the budget. */
	__u64 drop_unknown_id_rate;
	/** Filtered out: what may be a stateless reset or call for one, over the budget. */
	__u64 drop_reset_rate;

	/** Kernel socket chosen: the connection ID names a worker. */
	__u64 socket_by_id;
	/** Kernel socket chosen: a long header with an ID that the client chose. */
	__u64 socket_first_packet;
	/** Kernel socket chosen: a short header with an ID that is not ours. */
	__u64 socket_unknown_id;
	/** Left to the kernel's own hash: no connection ID. */
	__u64 socket_no_id;
	/** Left to the kernel's own hash: the worker's socket is closed. */
	__u64 socket_closed;

	/** Kept by the socket filter: a datagram has one of our IDs. */
	__u64 keep_own_id;
	/** Kept by the socket filter: none has, and the budget has room. */
	__u64 keep_in_budget;
};
