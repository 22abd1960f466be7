/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Redirects the usual frame before the full program looks at it: one without a VLAN tag, whose
 * flow and connection ID are those of a frame that the full program has redirected. Only what can
 * differ between those two frames is checked. Any doubt leaves the frame to the full program,
 * which takes about 1.45 times as long.
 */
#pragma once

#include "cid.h"
#include "flows.h"
#include "headers.h"
#include "maps.h"

static __always_inline bool redirect_as_before(struct xdp_md *ctx, struct flow_key key,
                                               const struct udphdr *udp, __u64 udp_at,
                                               __u64 udp_len)
{
	const __u8 *head = (const void *)(udp + 1), *id = head + QUIC_SHORT_ID_AT;
	const struct flow *flow = flow_slot(&key);

	if (!flow || !same_flow(&flow->key, &key) || flow->queue != ctx->rx_queue_index)
		return false;
	if (head[0] & QUIC_LONG_HEADER || load_le64(id) != flow->id_prefix ||
	    load_le32(id + QP_CID_PREFIX_LEN) != flow->id_tag)
		return false;
	if (udp_len != bpf_ntohs(udp->len) || udp_len < sizeof(*udp) + QUIC_LEAST_PACKET)
		return false;

	/* A frame no longer than one before it fits a UMEM frame, and is no news to the watchdog.
	 */
	__u64 len = bpf_xdp_get_buff_len(ctx);

	if (len < udp_at + udp_len || len > flow->longest_frame ||
	    bpf_redirect_map(&qp_xsks, flow->slot, XDP_PASS) != XDP_REDIRECT)
		return false;

	count_steered_to_xsk(flow->worker);

	struct qp_stats *stats = only_entry(&qp_stats);

	if (stats)
		stats->redirect_by_id++;
	return true;
}

static __always_inline bool shortcut_ipv4(struct xdp_md *ctx, const struct qp_config *config,
                                          const struct iphdr *ip)
{
	const struct udphdr *udp = (const void *)(ip + 1);

	if (ip->version != 4 || ip->ihl != 5 || ip->protocol != IPPROTO_UDP || is_fragment(ip) ||
	    !ipv4_checksum_holds(ip))
		return false;

	struct address source = from_ipv4(ip->saddr), destination = from_ipv4(ip->daddr);

	return redirect_as_before(ctx, flow_key(&source, &destination, udp, config->epoch), udp,
	                          ETH_HLEN + sizeof(*ip), bpf_ntohs(ip->tot_len) - sizeof(*ip));
}

static __always_inline bool shortcut_ipv6(struct xdp_md *ctx, const struct qp_config *config,
                                          const struct ipv6hdr *ip)
{
	const struct udphdr *udp = (const void *)(ip + 1);
	struct address source = from_ipv6(&ip->saddr), destination = from_ipv6(&ip->daddr);

	/* Mapped addresses would match the flow of an IPv4 client. */
	if (ip->version != 6 || ip->nexthdr != IPPROTO_UDP || !udp->check ||
	    is_mapped(&destination))
		return false;
	return redirect_as_before(ctx, flow_key(&source, &destination, udp, config->epoch), udp,
	                          ETH_HLEN + sizeof(*ip), bpf_ntohs(ip->payload_len));
}

/* Returns whether the frame is redirected and counted. */
static __always_inline bool take_shortcut(struct xdp_md *ctx)
{
	const struct qp_config *config = only_entry(&qp_config);
	const struct ethhdr *eth = (const void *)(long)ctx->data;
	const void *packet = eth + 1, *end = (const void *)(long)ctx->data_end;
	const __u64 after_ip = sizeof(struct udphdr) + QUIC_HEAD_LEN;

	if (!config || packet + sizeof(struct iphdr) + after_ip > end ||
	    !same_mac(eth->h_dest, config->mac.octets))
		return false;
	if (eth->h_proto == bpf_htons(ETH_P_IP))
		return shortcut_ipv4(ctx, config, packet);
	if (eth->h_proto == bpf_htons(ETH_P_IPV6) &&
	    packet + sizeof(struct ipv6hdr) + after_ip <= end)
		return shortcut_ipv6(ctx, config, packet);
	return false;
}
