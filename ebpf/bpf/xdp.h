/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * The XDP program. It takes only what a UDP socket would plainly get and leaves every doubtful
 * frame to the kernel, which delivers it to the same worker or drops it for its own reasons.
 */
#pragma once

#include "cid.h"
#include "headers.h"
#include "maps.h"

struct frame {
	const struct qp_config *config;
	struct qp_stats *stats;
	const struct ethhdr *eth;
	/* Of the device that the kernel would give the frame to. */
	const struct qp_mac *mac;
	const void *end;
	__u32 link_header_len;
	__u32 len;
	__u32 queue;
};

/* What the IP header says about a UDP datagram. */
struct envelope {
	struct address source, destination;
	__u32 header_len;
	__u32 udp_len;
	bool checksum_holds;
	bool source_is_remote;
	bool is_scoped;
	bool poses_as_ipv4;
};

/* Workers are dealt to queues in turn, or queues to workers, as in `topology.rs`. */
static __always_inline __u32 home_worker(const struct qp_config *config, __u32 queue, __u32 hash)
{
	if (config->workers <= config->queues)
		return queue % config->workers;

	__u32 homes = (config->workers - queue + config->queues - 1) / config->queues;

	return queue + hash % homes * config->queues;
}

static __always_inline const struct qp_listener *find_listener(const struct address *ip, __u16 port)
{
	const __be32 *words = ip->words;
	__u64 key[] = {word_of(words[0], words[1]), word_of(words[2], words[3]), word_of(port, 0)};

	return bpf_map_lookup_elem(&qp_listeners, key);
}

static __always_inline bool is_own_address(const struct address *ip)
{
	const __be32 *words = ip->words;
	__u64 key[] = {word_of(words[0], words[1]), word_of(words[2], words[3])};

	return bpf_map_lookup_elem(&qp_addresses, key);
}

static __always_inline int redirect(const struct frame *frame, struct qp_listener port,
                                    const __u8 *head)
{
	const struct qp_config *config = frame->config;
	struct qp_stats *stats = frame->stats;
	/* The port decides for a client, because a peer's stateless reset has a random ID. */
	bool by_port = port.worker != QP_ANY_WORKER;
	struct claim claim =
		by_port ? (struct claim){CLAIM_WORKER, port.worker} : read_claim(config, head);

	if (claim.kind == CLAIM_NO_ID)
		return OUTCOME(stats->pass_no_id, XDP_PASS);
	if (frame->queue >= config->queues)
		return OUTCOME(stats->pass_other_queue, XDP_PASS);

	__u32 worker = claim.kind == CLAIM_WORKER ? claim.value
	                                          : home_worker(config, frame->queue, claim.value);
	__u32 slot = (port.listener * config->workers + worker) * config->queues + frame->queue;

	/* The kernel redirects only to a socket on the frame's own queue, so the slot has both. */
	if (bpf_redirect_map(&qp_xsks, slot, XDP_PASS) != XDP_REDIRECT)
		return OUTCOME(stats->pass_other_queue, XDP_PASS);

	struct qp_steered *steered = lookup_number(&qp_steered, worker);

	if (steered)
		steered->to_xsk++;
	if (by_port)
		return OUTCOME(stats->redirect_by_port, XDP_REDIRECT);
	if (claim.kind == CLAIM_WORKER)
		return OUTCOME(stats->redirect_by_id, XDP_REDIRECT);
	if (claim.kind == CLAIM_FIRST_PACKET)
		return OUTCOME(stats->redirect_first_packet, XDP_REDIRECT);
	return OUTCOME(stats->redirect_unknown_id, XDP_REDIRECT);
}

static __always_inline int handle_udp(const struct frame *frame, const struct envelope *ip,
                                      const struct udphdr *udp)
{
	struct qp_stats *stats = frame->stats;
	const struct qp_listener *listener = find_listener(&ip->destination, bpf_ntohs(udp->dest));
	const __u8 *head = (const __u8 *)(udp + 1);

	if (!listener)
		return OUTCOME(stats->pass_not_ours, XDP_PASS);
	if (!same_mac(frame->eth->h_dest, frame->mac->octets))
		return OUTCOME(stats->pass_other_mac, XDP_PASS);
	if (!ip->checksum_holds)
		return OUTCOME(stats->pass_bad_checksum, XDP_PASS);
	if (ip->udp_len != bpf_ntohs(udp->len) ||
	    frame->link_header_len + ip->header_len + ip->udp_len > frame->len)
		return OUTCOME(stats->pass_malformed, XDP_PASS);
	/* Linux would deliver it, and the application would see ::ffff:127.0.0.1 as loopback. */
	if (ip->poses_as_ipv4)
		return OUTCOME(stats->drop_mapped_source, XDP_DROP);
	if (ip->is_scoped)
		return OUTCOME(stats->pass_link_local, XDP_PASS);
	if (!ip->source_is_remote || is_own_address(&ip->source))
		return OUTCOME(stats->pass_source, XDP_PASS);
	if (frame->len > frame->config->max_frame)
		return OUTCOME(stats->pass_too_long, XDP_PASS);
	if (ip->udp_len < sizeof(*udp) + QUIC_HEAD_LEN ||
	    (const void *)(head + QUIC_HEAD_LEN) > frame->end)
		return OUTCOME(stats->pass_no_id, XDP_PASS);
	return redirect(frame, *listener, head);
}

static __always_inline int handle_ipv4(const struct frame *frame, const struct iphdr *ip)
{
	const struct udphdr *udp = (const void *)(ip + 1);
	struct qp_stats *stats = frame->stats;

	if ((const void *)(ip + 1) > frame->end || ip->version != 4)
		return OUTCOME(stats->pass_malformed, XDP_PASS);
	if (ip->protocol != IPPROTO_UDP)
		return OUTCOME(stats->pass_not_udp, XDP_PASS);
	/* Taking even the first fragment would keep the kernel from reassembling the datagram. */
	if (ip->frag_off & bpf_htons(IPV4_MORE_FRAGMENTS | IPV4_FRAGMENT_OFFSET))
		return OUTCOME(stats->pass_fragment, XDP_PASS);
	if (ip->ihl > 5)
		return OUTCOME(stats->pass_ip_options, XDP_PASS);
	if (ip->ihl < 5 || bpf_ntohs(ip->tot_len) < sizeof(*ip) ||
	    (const void *)(udp + 1) > frame->end)
		return OUTCOME(stats->pass_malformed, XDP_PASS);

	struct envelope envelope = {
		.source = from_ipv4(ip->saddr),
		.destination = from_ipv4(ip->daddr),
		.header_len = sizeof(*ip),
		.udp_len = bpf_ntohs(ip->tot_len) - sizeof(*ip),
		.checksum_holds = ipv4_checksum_holds(ip),
		.source_is_remote = is_remote_ipv4(ip->saddr),
	};

	return handle_udp(frame, &envelope, udp);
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

	struct envelope envelope = {
		.source = from_ipv6(&ip->saddr),
		.destination = from_ipv6(&ip->daddr),
		.header_len = sizeof(*ip),
		.udp_len = bpf_ntohs(ip->payload_len),
		.checksum_holds = udp->check != 0,
	};

	/* It would match the entry of an IPv4 address in qp_listeners. */
	if (is_mapped(&envelope.destination))
		return OUTCOME(stats->pass_not_ours, XDP_PASS);
	envelope.source_is_remote = is_remote_ipv6(&envelope.source);
	envelope.is_scoped =
		is_link_local(&envelope.source) || is_link_local(&envelope.destination);
	envelope.poses_as_ipv4 = is_mapped(&envelope.source);
	return handle_udp(frame, &envelope, udp);
}

static __always_inline int handle_ethernet(struct frame *frame)
{
	const void *packet = frame->eth + 1;
	__be16 protocol = frame->eth->h_proto;

	frame->mac = &frame->config->mac;
	frame->link_header_len = ETH_HLEN;
	if (protocol == bpf_htons(ETH_P_8021Q)) {
		const struct vlan_tag *tag = packet;

		packet = tag + 1;
		if (packet > frame->end)
			return OUTCOME(frame->stats->pass_malformed, XDP_PASS);

		frame->mac = lookup_number(&qp_vlans, bpf_ntohs(tag->control) & VLAN_ID_MASK);
		if (!frame->mac)
			return OUTCOME(frame->stats->pass_other_vlan, XDP_PASS);
		frame->link_header_len += sizeof(*tag);
		protocol = tag->protocol;
	}
	if (protocol == bpf_htons(ETH_P_IP))
		return handle_ipv4(frame, packet);
	if (protocol == bpf_htons(ETH_P_IPV6))
		return handle_ipv6(frame, packet);
	return OUTCOME(frame->stats->pass_not_ip, XDP_PASS);
}

SEC("xdp")
int qp_xdp(struct xdp_md *ctx)
{
	struct frame frame = {
		.config = only_entry(&qp_config),
		.stats = only_entry(&qp_stats),
		.eth = (const void *)(long)ctx->data,
		.end = (const void *)(long)ctx->data_end,
		/* Without CAP_PERFMON the verifier does not allow `end - eth`. */
		.len = bpf_xdp_get_buff_len(ctx),
		.queue = ctx->rx_queue_index,
	};

	/* For the verifier: these arrays have their entry, and drivers pass on no runts. */
	if (!frame.config || !frame.stats || (const void *)(frame.eth + 1) > frame.end)
		return XDP_PASS;
	return handle_ethernet(&frame);
}
