/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* The second half of the XDP program: what becomes of a UDP datagram. */
#pragma once

#include "cid.h"
#include "headers.h"
#include "homes.h"
#include "lease.h"
#include "maps.h"

/* No XDP action has this number. */
#define UNDECIDED -1

struct frame {
	struct xdp_md *ctx;
	const struct qp_config *config;
	struct qp_stats *stats;
	const struct ethhdr *eth;
	const void *end;
	/* Zero without a tag. */
	__u32 vlan;
	__u32 link_header_len;
	__u32 len;
};

/* What the IP header says about a UDP datagram. */
struct ip_info {
	struct address source, destination;
	__u32 header_len;
	__u32 udp_len;
	__u8 hop_limit, traffic_class;
};

static __always_inline struct link link_of(const struct frame *frame, const struct ip_info *ip)
{
	const __u32 *macs = (const __u32 *)frame->eth;
	__u32 marks = ip->hop_limit << 8 | (ip->traffic_class & ~ECN_MASK);

	return (struct link){{word_of(macs[0], macs[1]), word_of(macs[2], marks),
	                      word_of(frame->ctx->ingress_ifindex, frame->vlan)}};
}

static __always_inline const struct qp_slots *find_slots(const struct xdp_md *ctx)
{
	__u64 key = word_of(ctx->ingress_ifindex, ctx->rx_queue_index);

	return bpf_map_lookup_elem(&qp_queues, &key);
}

/* A worker's first frame after one that was passed gets a destination MAC of zeros. The worker
 * then reads its kernel socket first, which may still have older packets of the flow. */
static __always_inline void mark_if_first(const struct frame *frame, struct qp_lease *lease)
{
	__u64 worker = 1ULL << lease->worker % 64;
	__u16 *mac = (__u16 *)frame->eth->h_dest;

	if (lease->unmarked & worker) {
		lease->unmarked &= ~worker;
		mac[0] = mac[1] = mac[2] = 0;
	}
}

static __always_inline int enter_slot(const struct frame *frame, struct qp_lease *lease,
                                      __u64 *outcome)
{
	if (frame->len > lease->max_frame)
		return OUTCOME(frame->stats->pass_too_long, XDP_PASS);
	if (bpf_redirect_map(&qp_xsks, lease->slot, XDP_PASS) != XDP_REDIRECT)
		return OUTCOME(frame->stats->pass_other_queue, XDP_PASS);
	mark_if_first(frame, lease);
	lease->redirected++;
	if (!lease->socket)
		count_steered_to_xsk(lease->worker);
	return OUTCOME(*outcome, XDP_REDIRECT);
}

/* The connection ID picks a listener's worker, since one flow can carry the connections of several.
 * The flow picks a client's, because a peer's stateless reset has a random ID, and a seat, whose
 * IDs are its program's own. */
static __always_inline int redirect(const struct frame *frame, struct qp_lease *lease, struct id id)
{
	const struct qp_config *config = frame->config;
	struct qp_stats *stats = frame->stats;
	__u32 queue = frame->ctx->rx_queue_index + 1;
	bool is_by_flow = lease->listener >= config->listeners;

	/* This spares the usual frame the hash and a look-up. */
	if (lease->queue == queue) {
		if (is_by_flow)
			return enter_slot(frame, lease, &stats->redirect_by_port);
		if (lease->id_prefix == id.prefix && lease->id_tag == id.tag)
			return enter_slot(frame, lease, &stats->redirect_by_id);
	}

	const struct qp_slots *slots = find_slots(frame->ctx);

	if (!slots)
		return OUTCOME(stats->pass_other_queue, XDP_PASS);
	if (config->barred_nics >> slots->nic & 1)
		return OUTCOME(stats->pass_observed, XDP_PASS);

	struct claim claim = read_claim(config, id);
	__u32 first_lane = lease->listener * config->workers;
	bool is_by_id = !is_by_flow && claim.kind == CLAIM_WORKER;

	if (!is_by_flow && claim.kind == CLAIM_OLDER_PROCESS)
		return OUTCOME(stats->pass_older_process, XDP_PASS);
	if (!is_by_flow && !is_by_id && config->junk_interval)
		return OUTCOME(stats->pass_no_id, XDP_PASS);

	lease->id_prefix = id.prefix;
	lease->id_tag = id.tag;
	lease->queue = is_by_id || is_by_flow ? queue : 0;
	lease->worker = is_by_id ? claim.value : lease->asker;
	/* The kernel redirects only to a socket on the frame's own queue. */
	lease->slot = slots->first + (first_lane + lease->worker) * slots->stride;
	lease->max_frame = slots->max_frame;
	if (is_by_id)
		return enter_slot(frame, lease, &stats->redirect_by_id);
	if (is_by_flow)
		return enter_slot(frame, lease, &stats->redirect_by_port);
	return enter_slot(frame, lease, &stats->redirect_unknown_id);
}

/* A lease covers short headers only, so that rules on handshakes see every one. */
static __always_inline int pass_long_header(const struct frame *frame, struct id id)
{
	const struct qp_slots *slots = frame->config->workers > 1 ? find_slots(frame->ctx) : NULL;

	if (slots)
		note_queue(id, slots);
	return OUTCOME(frame->stats->pass_long_header, XDP_PASS);
}

/* Undecided for a short header, which is then in `id`. */
static __always_inline int check_header(const struct frame *frame, const struct ip_info *ip,
                                        const struct udphdr *udp, struct id *id)
{
	const __u8 *head = (const __u8 *)(udp + 1);

	if (ip->udp_len < sizeof(*udp) + QUIC_HEAD_LEN ||
	    (const void *)(head + QUIC_HEAD_LEN) > frame->end)
		return OUTCOME(frame->stats->pass_no_id, XDP_PASS);
	*id = read_id(head);
	/* A lane that drains relies on this: it looks for new clients only on its socket. */
	return id->is_long ? pass_long_header(frame, *id) : UNDECIDED;
}

static __always_inline int handle_other_flow(const struct frame *frame, const struct ip_info *ip,
                                             const struct udphdr *udp)
{
	struct qp_stats *stats = frame->stats;
	struct id id;

	if (!lookup_number(&qp_listeners, bpf_ntohs(udp->dest)))
		return OUTCOME(stats->pass_not_ours, XDP_PASS);

	int verdict = check_header(frame, ip, udp, &id);

	if (verdict != UNDECIDED)
		return verdict;
	if (is_link_local(&ip->source))
		return OUTCOME(stats->pass_link_local, XDP_PASS);
	return OUTCOME(stats->pass_no_lease, XDP_PASS);
}

static __always_inline int handle_udp(const struct frame *frame, const struct ip_info *ip,
                                      const struct udphdr *udp)
{
	const struct qp_config *config = frame->config;
	struct qp_stats *stats = frame->stats;
	__u32 len = frame->link_header_len + ip->header_len + ip->udp_len;

	if (ip->udp_len != bpf_ntohs(udp->len) || ip->udp_len < sizeof(*udp) || len > frame->len)
		return OUTCOME(stats->pass_malformed, XDP_PASS);

	struct qp_lease *lease = find_lease(&ip->source, &ip->destination, udp);

	/* Tested only once: without CAP_PERFMON, the verifier would follow a second test both ways.
	 */
	if (!lease)
		return handle_other_flow(frame, ip, udp);

	struct link link = link_of(frame, ip);
	__u64 now = bpf_ktime_get_coarse_ns(), tail = 0;
	bool is_leased = is_current(config, lease, now) || review(config, lease, &link, now);
	struct id id;
	int verdict = check_header(frame, ip, udp, &id);

	if (verdict == UNDECIDED) {
		if (!is_leased) {
			verdict = OUTCOME(stats->pass_observed, XDP_PASS);
		} else if (must_follow(lease, now)) {
			verdict = OUTCOME(stats->pass_observed, XDP_PASS);
			/* A frame that only follows does not prolong the wait. */
			now = lease->passed_at;
		} else if (!is_for_link(lease, &link)) {
			verdict = OUTCOME(stats->pass_other_link, XDP_PASS);
		} else {
			verdict = redirect(frame, lease, id);
		}
	}
	if (verdict == XDP_PASS) {
		bpf_xdp_load_bytes(frame->ctx, len - sizeof(tail), &tail, sizeof(tail));
		note_pass(lease, now, fingerprint(tail, ip->traffic_class));
	}
	return verdict;
}
