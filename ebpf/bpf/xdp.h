/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * The XDP program. It takes only the frames of a flow that has a lease, and drops none. All else
 * goes to the kernel, which delivers it to the same worker or does with it what the host wants.
 */
#pragma once

#include "datagram.h"
#include "headers.h"
#include "lengths.h"
#include "maps.h"

static __always_inline int handle_ipv4(const struct frame *frame, const struct iphdr *ip)
{
	const struct udphdr *udp = (const void *)(ip + 1);
	struct qp_stats *stats = frame->stats;

	if ((const void *)(ip + 1) > frame->end || ip->version != 4)
		return OUTCOME(stats->pass_malformed, XDP_PASS);
	if (ip->protocol != IPPROTO_UDP)
		return OUTCOME(stats->pass_not_udp, XDP_PASS);
	/* Taking even the first fragment would keep the kernel from reassembling the datagram. */
	if (is_fragment(ip))
		return OUTCOME(stats->pass_fragment, XDP_PASS);
	if (ip->ihl > 5)
		return OUTCOME(stats->pass_ip_options, XDP_PASS);
	if (ip->ihl < 5 || bpf_ntohs(ip->tot_len) < sizeof(*ip) ||
	    (const void *)(udp + 1) > frame->end)
		return OUTCOME(stats->pass_malformed, XDP_PASS);
	if (!ipv4_checksum_holds(ip))
		return OUTCOME(stats->pass_bad_checksum, XDP_PASS);

	struct ip_info ip_info = {
		.source = from_ipv4(ip->saddr),
		.destination = from_ipv4(ip->daddr),
		.header_len = sizeof(*ip),
		.udp_len = bpf_ntohs(ip->tot_len) - sizeof(*ip),
		.hop_limit = ip->ttl,
		.traffic_class = ip->tos,
	};

	return handle_udp(frame, &ip_info, udp);
}

static __always_inline int handle_ipv6(const struct frame *frame, const struct ipv6hdr *ip)
{
	const struct udphdr *udp = (const void *)(ip + 1);
	struct qp_stats *stats = frame->stats;

	if ((const void *)(ip + 1) > frame->end || ip->version != 6)
		return OUTCOME(stats->pass_malformed, XDP_PASS);
	if (ip->nexthdr != IPPROTO_UDP)
		return OUTCOME(stats->pass_not_udp, XDP_PASS);
	if ((const void *)(udp + 1) > frame->end)
		return OUTCOME(stats->pass_malformed, XDP_PASS);
	if (!udp->check)
		return OUTCOME(stats->pass_bad_checksum, XDP_PASS);

	struct ip_info ip_info = {
		.source = from_ipv6(&ip->saddr),
		.destination = from_ipv6(&ip->daddr),
		.header_len = sizeof(*ip),
		.udp_len = bpf_ntohs(ip->payload_len),
		.hop_limit = ip->hop_limit,
		.traffic_class = ipv6_traffic_class(ip),
	};

	/* It would match the lease of an IPv4 flow. */
	if (is_mapped(&ip_info.source) || is_mapped(&ip_info.destination))
		return OUTCOME(stats->pass_source, XDP_PASS);
	return handle_udp(frame, &ip_info, udp);
}

static __always_inline int handle_ethernet(struct frame *frame)
{
	const void *packet = frame->eth + 1;
	__be16 protocol = frame->eth->h_proto;

	frame->link_header_len = ETH_HLEN;
	if (protocol == bpf_htons(ETH_P_8021Q)) {
		const struct vlan_tag *tag = packet;

		packet = tag + 1;
		if (packet > frame->end)
			return OUTCOME(frame->stats->pass_malformed, XDP_PASS);
		frame->vlan = 1 << 16 | tag->control;
		frame->link_header_len += sizeof(*tag);
		protocol = tag->protocol;
	}
	if (protocol == bpf_htons(ETH_P_IP))
		return handle_ipv4(frame, packet);
	if (protocol == bpf_htons(ETH_P_IPV6))
		return handle_ipv6(frame, packet);
	return OUTCOME(frame->stats->pass_not_ip, XDP_PASS);
}

static __always_inline int handle_frame(struct xdp_md *ctx)
{
	struct frame frame = {
		.ctx = ctx,
		.config = only_entry(&qp_config),
		.stats = only_entry(&qp_stats),
		.eth = (const void *)(long)ctx->data,
		.end = (const void *)(long)ctx->data_end,
		/* Without CAP_PERFMON the verifier does not allow `end - eth`. */
		.len = bpf_xdp_get_buff_len(ctx),
	};

	/* For the verifier: these arrays have their entry. */
	if (!frame.config || !frame.stats)
		return XDP_PASS;
	/* At a jumbo MTU, mlx5 may leave the first buffer empty. */
	if ((const void *)(frame.eth + 1) > frame.end)
		return OUTCOME(frame.stats->pass_too_long, XDP_PASS);

	int verdict = handle_ethernet(&frame);

	/* Last and on its own: among the branches above, it would exhaust the verifier of
	 * Linux 6.1. */
	note_length(ctx);
	return verdict;
}

/*
 * With "frags", drivers accept the program at a jumbo MTU. It reads only a frame's first buffer,
 * and redirects no frame that is longer than one.
 */
SEC("xdp.frags")
int qp_xdp(struct xdp_md *ctx)
{
	return handle_frame(ctx);
}

/* For a tail call from a program without "frags": the kernel wants both to agree. */
SEC("xdp")
int qp_xdp_nofrags(struct xdp_md *ctx)
{
	return handle_frame(ctx);
}
