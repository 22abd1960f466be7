/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* The second half of the XDP program: what becomes of a UDP datagram. */
#pragma once

#include "budgets.h"
#include "cid.h"
#include "flows.h"
#include "headers.h"
#include "junk.h"
#include "maps.h"

/* No XDP action has this number. */
#define UNDECIDED -1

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
struct ip_info {
	struct address source, destination;
	__u32 header_len;
	__u32 udp_len;
	bool checksum_holds;
	bool source_is_remote;
	bool is_scoped;
	bool poses_as_ipv4;
};

/*
 * A worker that reads this queue. With 4 queues and 2 workers, each worker reads two queues. With
 * 2 queues and 4 workers, two workers share each queue, and `hash` chooses between them. The
 * library binds its AF_XDP sockets by the same rule.
 */
static __always_inline __u32 worker_for_queue(const struct qp_config *config, __u32 queue,
                                              __u32 hash)
{
	if (config->workers <= config->queues)
		return queue % config->workers;

	__u32 readers = (config->workers - queue + config->queues - 1) / config->queues;

	return queue + hash % readers * config->queues;
}

static __always_inline const struct qp_listener *find_listener(const struct address *ip, __u16 port)
{
	__u64 key[] = {first_half(ip), second_half(ip), word_of(port, 0)};

	_Static_assert(__builtin_offsetof(struct qp_destination, port) == 2 * sizeof(*key), "key");
	return bpf_map_lookup_elem(&qp_listeners, key);
}

static __always_inline bool is_own_address(const struct address *ip)
{
	__u64 key[] = {first_half(ip), second_half(ip)};

	return bpf_map_lookup_elem(&qp_addresses, key);
}

/* With a `flow`, its next frames may take the shortcut. */
static __always_inline int redirect(const struct frame *frame, struct qp_listener port,
                                    struct claim claim, struct flow *flow)
{
	const struct qp_config *config = frame->config;
	struct qp_stats *stats = frame->stats;

	if (claim.kind == CLAIM_NO_ID)
		return OUTCOME(stats->pass_no_id, XDP_PASS);
	if (claim.kind == CLAIM_OLDER_PROCESS)
		return OUTCOME(stats->pass_older_process, XDP_PASS);

	const __u32 *entry = lookup_number(&qp_queues, frame->queue);

	if (!entry)
		return OUTCOME(stats->pass_other_queue, XDP_PASS);

	/* A queue without sockets wraps round to the highest number. */
	__u32 queue = *entry - 1;

	if (queue >= config->queues)
		return OUTCOME(stats->pass_other_queue, XDP_PASS);

	__u32 worker = claim.kind == CLAIM_WORKER ? claim.value
	                                          : worker_for_queue(config, queue, claim.value);
	__u32 slot = (port.listener * config->workers + worker) * config->queues + queue;

	/* The kernel redirects only to a socket on the frame's own queue, so the slot has both. */
	if (bpf_redirect_map(&qp_xsks, slot, XDP_PASS) != XDP_REDIRECT)
		return OUTCOME(stats->pass_other_queue, XDP_PASS);

	count_steered_to_xsk(worker);
	if (flow) {
		flow->slot = slot;
		flow->queue = frame->queue;
		flow->longest_frame = frame->len;
	}
	if (port.worker != QP_ANY_WORKER)
		return OUTCOME(stats->redirect_by_port, XDP_REDIRECT);
	if (claim.kind == CLAIM_WORKER)
		return OUTCOME(stats->redirect_by_id, XDP_REDIRECT);
	if (claim.kind == CLAIM_FIRST_PACKET)
		return OUTCOME(stats->redirect_first_packet, XDP_REDIRECT);
	return OUTCOME(stats->redirect_unknown_id, XDP_REDIRECT);
}

static __always_inline int shed(const struct frame *frame, const struct ip_info *ip,
                                __u8 first_byte, struct id id, struct claim claim,
                                bool is_known_flow)
{
	struct foreign_packet packet = {&ip->source, claim, first_byte, 1, is_known_flow};

	if (is_short_initial(first_byte, ip->udp_len - sizeof(struct udphdr)))
		return OUTCOME(frame->stats->drop_short_initial, XDP_DROP);
	if (!is_ours(claim))
		return is_over_budget(frame->config, frame->stats, packet) ? XDP_DROP : UNDECIDED;
	if (id.is_long)
		reward_handshake(frame->config, &ip->source, id);
	return UNDECIDED;
}

/* Undecided if a socket would plainly get the datagram. */
static __always_inline int check_deliverable(const struct frame *frame, const struct ip_info *ip,
                                             const struct udphdr *udp, bool is_known_flow)
{
	struct qp_stats *stats = frame->stats;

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
	if (!ip->source_is_remote || (!is_known_flow && is_own_address(&ip->source)))
		return OUTCOME(stats->pass_source, XDP_PASS);
	if (frame->len > frame->config->max_frame)
		return OUTCOME(stats->pass_too_long, XDP_PASS);
	return UNDECIDED;
}

static __always_inline int handle_udp(const struct frame *frame, const struct ip_info *ip,
                                      const struct udphdr *udp)
{
	const struct qp_config *config = frame->config;
	struct qp_stats *stats = frame->stats;
	struct flow_key key = flow_key(&ip->source, &ip->destination, udp, config->epoch);
	struct flow *flow = flow_slot(&key);

	/* For the verifier: the array has every slot. */
	if (!flow)
		return XDP_PASS;

	bool is_known = same_flow(&flow->key, &key);
	struct qp_listener port = {flow->listener, QP_ANY_WORKER};

	if (!is_known) {
		const struct qp_listener *found =
			find_listener(&ip->destination, bpf_ntohs(udp->dest));

		if (!found)
			return OUTCOME(stats->pass_not_ours, XDP_PASS);
		port = *found;
	}

	const __u8 *head = (const __u8 *)(udp + 1);
	bool is_server = port.worker == QP_ANY_WORKER, sheds = is_server && config->junk_interval;
	int verdict = check_deliverable(frame, ip, udp, is_known);

	if (verdict != UNDECIDED)
		return verdict;
	if (!is_known && is_server && config->has_rules && is_denied(&ip->source))
		return OUTCOME(stats->drop_denied, XDP_DROP);
	if (sheds && ip->udp_len < sizeof(*udp) + QUIC_LEAST_PACKET)
		return OUTCOME(stats->drop_runt, XDP_DROP);
	if (ip->udp_len < sizeof(*udp) + QUIC_HEAD_LEN ||
	    (const void *)(head + QUIC_HEAD_LEN) > frame->end)
		return OUTCOME(stats->pass_no_id, XDP_PASS);
	/* The port decides for a client, because a peer's stateless reset has a random ID. */
	if (!is_server)
		return redirect(frame, port, (struct claim){CLAIM_WORKER, port.worker, 0}, NULL);

	struct id id = read_id(head);

	if (is_known && !id.is_long && id.prefix == flow->id_prefix && id.tag == flow->id_tag)
		return redirect(frame, port, (struct claim){CLAIM_WORKER, flow->worker, 0}, flow);

	struct claim claim = read_claim(config, id);

	if (claim.kind == CLAIM_WORKER)
		*flow = (struct flow){key, id.prefix, id.tag, port.listener, claim.value, 0, 0, 0};
	verdict = sheds ? shed(frame, ip, head[0], id, claim, is_known) : UNDECIDED;
	return verdict == UNDECIDED ? redirect(frame, port, claim, NULL) : verdict;
}
