/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* What the socket filter sheds. */
#pragma once

#include "budgets.h"
#include "cid.h"
#include "headers.h"
#include "maps.h"

/* A packet without one of our IDs. */
struct foreign_packet {
	const struct address *source;
	struct claim claim;
	__u8 first_byte;
	/* Its own, and those that GRO has joined to it. */
	__u32 datagrams;
	bool is_known_flow;
};

static __always_inline bool is_denied(const struct address *ip)
{
	const __be32 *words = ip->words;
	__u64 key[] = {word_of(128, words[0]), word_of(words[1], words[2]), word_of(words[3], 0)};
	const __u32 *is_allowed = bpf_map_lookup_elem(&qp_sources, key);

	_Static_assert(__builtin_offsetof(struct qp_prefix, address) == sizeof(*words), "key");
	return is_allowed && !*is_allowed;
}

static __always_inline bool is_initial(__u8 first_byte)
{
	return (first_byte & (QUIC_LONG_HEADER | QUIC_LONG_TYPE)) == QUIC_LONG_HEADER;
}

/* RFC 9000 section 14.1. */
static __always_inline bool is_short_initial(__u8 first_byte, __u32 datagram_len)
{
	return is_initial(first_byte) && datagram_len < QUIC_LEAST_INITIAL;
}

/* Pays for the packet from the budget of its kind, or else counts it as dropped. */
static __always_inline bool is_over_budget(const struct qp_config *config, struct qp_stats *stats,
                                           struct foreign_packet packet)
{
	struct bill bill = {packet.source, packet.datagrams, bpf_ktime_get_coarse_ns()};

	if (is_initial(packet.first_byte) && packet.claim.kind == CLAIM_FIRST_PACKET) {
		if (!admit_initial(config, bill, packet.claim))
			return OUTCOME(stats->drop_initial_rate, true);
	} else if (packet.first_byte & QUIC_LONG_HEADER) {
		if (!admit(config, BUDGET_EARLY, bill))
			return OUTCOME(stats->drop_early_rate, true);
	} else if (packet.claim.kind == CLAIM_DEAD_ID || packet.is_known_flow) {
		/* A peer's stateless reset has a random ID, but comes from a known flow. */
		if (!admit(config, BUDGET_RESET, bill))
			return OUTCOME(stats->drop_reset_rate, true);
	} else if (!admit(config, BUDGET_UNKNOWN_ID, bill)) {
		return OUTCOME(stats->drop_unknown_id_rate, true);
	}
	return false;
}
