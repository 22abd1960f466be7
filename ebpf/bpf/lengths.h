/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* Notes what the watchdog needs to tell that the NIC cuts packets short, the host's own too. */
#pragma once

#include "headers.h"
#include "maps.h"

/* A NIC's buffers come in steps of this size, and some start with a time stamp. */
#define BUFFER_STEP 128
#define TIME_STAMP_LEN 16
#define SHORTEST_BUFFER 512

static __always_inline __u32 length_by_ip(__be16 protocol, const void *packet,
                                          __u32 link_header_len)
{
	__u32 v4_len = bpf_ntohs(((const struct iphdr *)packet)->tot_len);
	__u32 v6_len = bpf_ntohs(((const struct ipv6hdr *)packet)->payload_len);

	/* Keeps the compiler from merging loads into one with a variable offset. */
	barrier_var(v4_len);
	barrier_var(v6_len);
	if (protocol == bpf_htons(ETH_P_IP))
		return link_header_len + v4_len;
	if (protocol == bpf_htons(ETH_P_IPV6))
		return link_header_len + sizeof(struct ipv6hdr) + v6_len;
	return 0;
}

/* What the frame's length should be by its IP header. Zero if it has none. */
static __always_inline __u32 claimed_length(const struct xdp_md *ctx)
{
	const struct ethhdr *eth = (const void *)(long)ctx->data;
	const struct vlan_tag *tag = (const void *)(eth + 1);

	if ((const void *)(tag + 1) + sizeof(struct ipv6hdr) > (const void *)(long)ctx->data_end)
		return 0;

	__u32 untagged = length_by_ip(eth->h_proto, tag, ETH_HLEN);
	__u32 tagged = length_by_ip(tag->protocol, tag + 1, ETH_HLEN + sizeof(*tag));

	return eth->h_proto == bpf_htons(ETH_P_8021Q) ? tagged : untagged;
}

static __always_inline void note_length(struct xdp_md *ctx)
{
	__u32 len = bpf_xdp_get_buff_len(ctx);

	if (len < SHORTEST_BUFFER)
		return;

	struct qp_lengths *lengths = only_entry(&qp_lengths);
	__u32 claimed_len = claimed_length(ctx);

	if (!lengths || !claimed_len)
		return;
	if (len >= claimed_len) {
		if (len > lengths->longest_whole)
			lengths->longest_whole = len;
	} else if (len % BUFFER_STEP == 0 || (len + TIME_STAMP_LEN) % BUFFER_STEP == 0) {
		lengths->cut_at = len;
		lengths->cut++;
	}
}
