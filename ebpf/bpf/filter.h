/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * The socket filter. It runs after the host's firewall, so it bears witness for leases, and the
 * junk that it sheds was meant for no one else.
 *
 * It runs once for a whole GRO batch, and keeps or drops all of it. The datagrams of a batch have
 * the same addresses and ports, and all but the last have the same size.
 *
 * Its code counts against the socket's net.core.optmem_max, which is 20 KiB on Linux 6.1 and must
 * also hold the control messages of a send.
 */
#pragma once

#include "budgets.h"
#include "cid.h"
#include "headers.h"
#include "junk.h"
#include "lease.h"
#include "maps.h"

/* A filter answers with the number of bytes to keep. */
#define FILTER_DROP 0
#define FILTER_KEEP -1

#define FLOW_BITS 11

/* By a hash of the source and ports, that hash: flows that have lately had one of our IDs. */
struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1 << FLOW_BITS);
	__type(key, __u32);
	__type(value, __u64);
} qp_heard SEC(".maps");

/* The data of `skb` starts at the UDP header. Whole words, for the reason in `stack.h`. */
struct batch {
	struct __sk_buff *skb;
	const struct qp_config *config;
	struct address source __attribute__((aligned(8)));
	__u64 datagram_len;
	__u64 has_own_id;
	/* Of the first datagram. */
	__u64 first_byte, claim_kind, claim_value, claim_mask;
};

/* `position` is 0 for the source, and 1 for the destination. */
static __always_inline struct address load_address(const struct __sk_buff *skb, __u32 position)
{
	__u32 ipv4_at = __builtin_offsetof(struct iphdr, saddr) + position * sizeof(__be32);
	__u32 ipv6_at =
		__builtin_offsetof(struct ipv6hdr, saddr) + position * sizeof(struct in6_addr);
	__u64 words[2] = {};

	if (skb->protocol == bpf_htons(ETH_P_IP)) {
		bpf_skb_load_bytes_relative(skb, ipv4_at, words, sizeof(__be32), BPF_HDR_START_NET);
		return from_ipv4(*(const __be32 *)words);
	}
	bpf_skb_load_bytes_relative(skb, ipv6_at, words, sizeof(words), BPF_HDR_START_NET);
	return from_ipv6((const struct in6_addr *)words);
}

/* The size of all but the last datagram of the batch. */
static __always_inline __u32 stride_of(const struct __sk_buff *skb)
{
	__u32 len = skb->len - sizeof(struct udphdr), stride = skb->gso_size;

	return stride && stride < len ? stride : len;
}

static __always_inline __u32 count_datagrams(const struct __sk_buff *skb)
{
	__u32 len = skb->len - sizeof(struct udphdr), stride = stride_of(skb);

	return stride ? (len + stride - 1) / stride : 1;
}

/* Tells the flow's lease, if it has one, that the host has delivered this batch. */
static __always_inline void bear_witness(struct __sk_buff *skb, const struct address *source)
{
	struct address destination = load_address(skb, 1);
	__u64 udp = 0, ip = 0, tail = 0;

	bpf_skb_load_bytes(skb, 0, &udp, sizeof(udp));

	struct qp_lease *lease = find_lease(source, &destination, (const struct udphdr *)&udp);

	if (!lease)
		return;
	/* With SO_REUSEPORT, the kernel now gives the flow to another endpoint. So must XDP. */
	if (lease->socket && lease->socket != bpf_get_socket_cookie(skb)) {
		lease->allowance = 0;
		/* Or else clang joins this store to the last one below, by an offset that depends
		 * on the path. Linux 6.1 refuses that without CAP_PERFMON. */
		barrier();
		return;
	}
	bpf_skb_load_bytes_relative(skb, 0, &ip, sizeof(ip), BPF_HDR_START_NET);
	bpf_skb_load_bytes(skb, skb->len - sizeof(tail), &tail, sizeof(tail));

	const struct iphdr *ipv4 = (const void *)&ip;
	const struct ipv6hdr *ipv6 = (const void *)&ip;
	bool is_ipv4 = skb->protocol == bpf_htons(ETH_P_IP);
	__u8 traffic_class = is_ipv4 ? ipv4->tos : ipv6_traffic_class(&ip);

	/* XDP has not counted it, so it could stand in for a frame that the host has dropped. */
	if (is_ipv4 ? ipv4->ihl != 5 : ipv6->nexthdr != IPPROTO_UDP)
		return;
	note_arrival(lease, count_datagrams(skb), fingerprint(tail, traffic_class));
}

static __always_inline __u64 hash_flow(const struct batch *batch)
{
	__u64 ports = 0;

	bpf_skb_load_bytes(batch->skb, 0, &ports, 2 * sizeof(__be16));
	return (first_half(&batch->source) ^ second_half(&batch->source) ^ ports) * FIBONACCI;
}

/* For bpf_loop(), which stops at 1. It goes on past a handshake, because each has its reward. */
static long look_for_own_id(__u64 index, struct batch *batch)
{
	__u32 at = sizeof(struct udphdr) + index * batch->datagram_len;
	__u64 head[QUIC_HEAD_WORDS] = {};

	if (bpf_skb_load_bytes(batch->skb, at, head, QUIC_HEAD_LEN) != 0)
		return 1;

	struct id id = read_id((const __u8 *)head);
	struct claim claim = read_claim(batch->config, id);

	if (index == 0) {
		batch->first_byte = *(const __u8 *)head;
		batch->claim_kind = claim.kind;
		batch->claim_value = claim.value;
		batch->claim_mask = claim.mask;
	}
	if (!is_ours(claim))
		return 0;
	batch->has_own_id = true;
	if (!id.is_long)
		return 1;
	reward_handshake(batch->config, &batch->source, id);
	return 0;
}

static __always_inline int filter(struct batch *batch, struct qp_stats *stats)
{
	const struct qp_config *config = batch->config;
	__u32 stride = stride_of(batch->skb);

	if (config->has_rules && is_denied(&batch->source))
		return OUTCOME(stats->drop_denied, FILTER_DROP);
	if (config->term && may_any_be_under_way())
		bear_witness(batch->skb, &batch->source);
	if (!config->junk_interval)
		return OUTCOME(stats->keep_in_budget, FILTER_KEEP);
	if (stride < QUIC_LEAST_PACKET)
		return OUTCOME(stats->drop_runt, FILTER_DROP);

	__u32 datagrams = count_datagrams(batch->skb);
	__u64 flow = hash_flow(batch);
	__u64 *heard = lookup_number(&qp_heard, flow >> (64 - FLOW_BITS));

	/* Not only the first counts: GRO joins a peer's packet to junk that forges its address. */
	batch->datagram_len = stride;
	bpf_loop(datagrams, look_for_own_id, batch, 0);
	if (batch->has_own_id) {
		if (heard)
			*heard = flow;
		return OUTCOME(stats->keep_own_id, FILTER_KEEP);
	}

	struct foreign_packet packet = {
		.source = &batch->source,
		.claim = {batch->claim_kind, batch->claim_value, batch->claim_mask},
		.first_byte = batch->first_byte,
		.datagrams = datagrams,
		.is_known_flow = heard && *heard == flow,
	};

	if (is_short_initial(packet.first_byte, stride))
		return OUTCOME(stats->drop_short_initial, FILTER_DROP);
	if (is_over_budget(config, stats, packet))
		return FILTER_DROP;
	return OUTCOME(stats->keep_in_budget, FILTER_KEEP);
}

SEC("socket")
int qp_filter(struct __sk_buff *skb)
{
	struct batch batch = {
		.skb = skb,
		.config = only_entry(&qp_config),
		.source = load_address(skb, 0),
	};
	struct qp_stats *stats = only_entry(&qp_stats);

	/* For the verifier: these arrays have their entry. */
	if (!batch.config || !stats || filter(&batch, stats) == FILTER_KEEP)
		return FILTER_KEEP;

	__u64 cookie = bpf_get_socket_cookie(skb);
	__u64 *shed = bpf_map_lookup_elem(&qp_shed, &cookie);

	if (shed)
		++*shed;
	return FILTER_DROP;
}

/* For a client's port or a seat, where nothing is shed or denied. */
SEC("socket")
int qp_witness(struct __sk_buff *skb)
{
	if (may_any_be_under_way()) {
		struct address source = load_address(skb, 0);

		bear_witness(skb, &source);
	}
	return FILTER_KEEP;
}
