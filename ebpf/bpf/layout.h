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
/* As the worker of a listener: the connection ID decides. */
#define QP_ANY_WORKER 0xffffffff

/** A hardware address. */
struct qp_mac {
	/** In the order of the wire. */
	__u8 octets[6];
} __attribute__((aligned(2)));

/** The one entry of qp_config. */
struct qp_config {
	/** The SipHash key that masks the tag of a connection ID. */
	__u64 cid_key[2];
	/** A bit for each generation of older processes that still have connections. */
	__u64 elders;
	/** Nanoseconds between two junk packets of one kind, or zero to shed none. */
	__u64 junk_interval;
	/** This process's. */
	__u32 generation;
	/** 1 if qp_sources has entries. */
	__u32 has_rules;
	/** How many workers there are. */
	__u32 workers;
	/** Listeners times workers. */
	__u32 lanes;
	/** How many receive queues have AF_XDP sockets. */
	__u32 queues;
	/** The longest Ethernet frame that fits a UMEM frame. */
	__u16 max_frame;
	/** The interface's hardware address. */
	struct qp_mac mac;
	/** Rises with each change to the maps, and so empties qp_flows. */
	__u32 epoch;
};

/** An IPv6 address, or an IPv4 address mapped into ::ffff:0:0/96. */
struct qp_address {
	/** The address in network order. */
	__u8 octets[16];
} __attribute__((aligned(4)));

/** A key of qp_listeners. */
struct qp_destination {
	/** One of the host's addresses. */
	struct qp_address address;
	/** The UDP port in host order. */
	__u32 port;
};

/** A key of qp_sources. */
struct qp_prefix {
	/** In bits. IPv4 prefixes are 96 longer than they are written. */
	__u32 len;
	/** Its first address. */
	struct qp_address address;
};

/** A value of qp_listeners. */
struct qp_listener {
	/** The position among the addresses to listen on. Client ports share the one after the
	 * last. */
	__u32 listener;
	/** The worker whose client port this is, or else QP_ANY_WORKER. */
	__u32 worker;
};

/** A value of qp_workers: the AF_XDP socket in the same slot of qp_xsks. */
struct qp_binding {
	/** The listener's position among the addresses to listen on. */
	__u32 listener;
	/** The worker that reads the socket. */
	__u32 worker;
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
	/** To AF_XDP: a long header with an ID that the client chose. */
	__u64 redirect_first_packet;
	/** To AF_XDP: a short header with an ID that is not ours. */
	__u64 redirect_unknown_id;
	/** To AF_XDP: addressed to a worker's client port. */
	__u64 redirect_by_port;

	/** To the kernel: neither IPv4 nor IPv6, such as ARP or a second VLAN tag. */
	__u64 pass_not_ip;
	/** To the kernel: tagged for a VLAN that has no device on the interface. */
	__u64 pass_other_vlan;
	/** To the kernel: another protocol, or an IPv6 extension header. */
	__u64 pass_not_udp;
	/** To the kernel: the IPv4 header has options. */
	__u64 pass_ip_options;
	/** To the kernel: an IPv4 fragment. */
	__u64 pass_fragment;
	/** To the kernel: a header is cut short, or contradicts another. */
	__u64 pass_malformed;
	/** To the kernel: no listener has this address and port. */
	__u64 pass_not_ours;
	/** To the kernel: addressed to another MAC. */
	__u64 pass_other_mac;
	/** To the kernel: a wrong IPv4 header checksum, or no UDP checksum over IPv6. */
	__u64 pass_bad_checksum;
	/** To the kernel: an IPv6 link-local address, whose scope only the kernel knows. */
	__u64 pass_link_local;
	/** To the kernel: the source is the host itself, or impossible. */
	__u64 pass_source;
	/** To the kernel: longer than a UMEM frame, or with an empty first buffer. */
	__u64 pass_too_long;
	/** To the kernel: no connection ID that a worker could be chosen by. */
	__u64 pass_no_id;
	/** To the kernel: the worker has no AF_XDP socket on the frame's queue. */
	__u64 pass_other_queue;
	/** To the kernel: for a connection of an older process. */
	__u64 pass_older_process;

	/** Dropped: an IPv6 source that a dual-stack socket would show as an IPv4 address. */
	__u64 drop_mapped_source;
	/** Dropped: the source is denied, or not allowed. */
	__u64 drop_denied;
	/** Dropped: shorter than any QUIC packet. */
	__u64 drop_runt;
	/** Dropped: an Initial in a datagram of less than 1,200 bytes. */
	__u64 drop_short_initial;
	/** Dropped: an Initial with an ID that is not ours, over the budget. */
	__u64 drop_initial_rate;
	/** Dropped: another long header with an ID that is not ours, over the budget. */
	__u64 drop_early_rate;
	/** Dropped: a short header with an ID that is not ours, over the budget. */
	__u64 drop_unknown_id_rate;
	/** Dropped: what may be a stateless reset or call for one, over the budget. */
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
