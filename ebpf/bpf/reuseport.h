/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* The SO_REUSEPORT program: the same steering for datagrams that take the kernel's UDP stack. */
#pragma once

#include <linux/udp.h>

#include "cid.h"
#include "homes.h"
#include "maps.h"

/* The context does not name the listener, but the kernel refuses a socket of another group. */
static __always_inline bool select_socket(struct sk_reuseport_md *ctx, __u32 workers, __u32 worker)
{
#pragma unroll
	for (__u32 listener = 0; listener < QP_MAX_LISTENERS; listener++) {
		__u64 slot = word_of(listener * workers + worker, 0);

		if (bpf_sk_select_reuseport(ctx, &qp_sockets, &slot, 0) == 0)
			return true;
	}
	return false;
}

SEC("sk_reuseport")
int qp_reuseport(struct sk_reuseport_md *ctx)
{
	const struct qp_config *config = only_entry(&qp_config);
	struct qp_stats *stats = only_entry(&qp_stats);
	__u64 head[QUIC_HEAD_WORDS] = {};

	/* For the verifier: these arrays have their entry. */
	if (!config || !stats)
		return SK_PASS;
	if (bpf_skb_load_bytes(ctx, sizeof(struct udphdr), head, QUIC_HEAD_LEN) != 0)
		return OUTCOME(stats->socket_no_id, SK_PASS);

	struct id id = read_id((const __u8 *)head);
	struct claim claim = read_claim(config, id);

	if (claim.kind == CLAIM_NO_ID)
		return OUTCOME(stats->socket_no_id, SK_PASS);

	__u32 worker = claim.value % config->workers;

	if (claim.kind == CLAIM_FIRST_PACKET)
		worker = move_to_queue(config, worker, id);
	if (!select_socket(ctx, config->workers, worker))
		return OUTCOME(stats->socket_closed, SK_PASS);

	struct qp_steered *steered = lookup_number(&qp_steered, worker);

	if (steered)
		steered->to_socket++;
	if (is_ours(claim))
		return OUTCOME(stats->socket_by_id, SK_PASS);
	if (claim.kind == CLAIM_FIRST_PACKET)
		return OUTCOME(stats->socket_first_packet, SK_PASS);
	return OUTCOME(stats->socket_unknown_id, SK_PASS);
}
