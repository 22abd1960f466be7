/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Remembers the answers for a flow's latest packet with one of our IDs. They spare its next
 * packets three look-ups and the hash. A flow that is pushed out only pays for those again,
 * which doubles the program's time.
 */
#pragma once

#include "headers.h"
#include "maps.h"

#define FLOW_BITS 11
/* 2^64 over the golden ratio. */
#define FIBONACCI 0x9e3779b97f4a7c15

struct flow_key {
	__u64 source[2], destination[2];
	__u64 ports_and_epoch;
};

struct flow {
	struct flow_key key;
	__u64 id_prefix;
	__u32 id_tag;
	__u16 listener, worker;
	/* For the shortcut: where in qp_xsks a frame went, from which queue, and its length. */
	__u32 slot;
	__u16 queue, longest_frame;
};

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1 << FLOW_BITS);
	__type(key, __u32);
	__type(value, struct flow);
} qp_flows SEC(".maps");

static __always_inline struct flow_key flow_key(const struct address *source,
                                                const struct address *destination,
                                                const struct udphdr *udp, __u32 epoch)
{
	return (struct flow_key){
		.source = {first_half(source), second_half(source)},
		.destination = {first_half(destination), second_half(destination)},
		.ports_and_epoch = word_of(udp->source | (__u32)udp->dest << 16, epoch),
	};
}

/* The only slot that this flow can be in. Another flow may have it now. */
static __always_inline struct flow *flow_slot(const struct flow_key *key)
{
	__u64 mixed = key->source[0] ^ key->source[1] ^ key->ports_and_epoch;

	return lookup_number(&qp_flows, mixed * FIBONACCI >> (64 - FLOW_BITS));
}

static __always_inline bool same_flow(const struct flow_key *a, const struct flow_key *b)
{
	return a->ports_and_epoch == b->ports_and_epoch && a->source[0] == b->source[0] &&
	       a->source[1] == b->source[1] && a->destination[0] == b->destination[0] &&
	       a->destination[1] == b->destination[1];
}
