/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * A flow's lease on the way in. XDP counts a run of frames that it passes to the kernel, and the
 * socket filter counts those that come out at our socket. If the host has delivered them all,
 * unchanged, XDP may redirect the flow until the term ends.
 *
 * All leases end together, so that a rate limit sees the whole load while they are renewed. Nothing
 * is locked: a flow keeps to one CPU, and a race only makes the counts differ, which refuses it.
 */
#pragma once

#include "headers.h"
#include "maps.h"

/* Under RPS a busy flow always has a frame under way. This is two ticks of the slowest clock. */
#define LONGEST_FOLLOWING_NS 20000000

/* A frame that takes longer from XDP to its socket may count as lost. */
#define LONGEST_WAY_NS 1000000000

/* When XDP last passed a frame of any busy flow. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u64);
} qp_last_pass SEC(".maps");

/* How a frame came, and what else a rule may tell it apart by. */
struct link {
	__u64 words[3];
};

static __always_inline struct qp_lease *find_lease(const struct address *source,
                                                   const struct address *destination,
                                                   const struct udphdr *udp)
{
	__u64 key[] = {first_half(source), second_half(source), first_half(destination),
	               second_half(destination),
	               word_of(bpf_ntohs(udp->source), bpf_ntohs(udp->dest))};

	_Static_assert(sizeof(key) == sizeof(struct qp_flow), "key");
	return bpf_map_lookup_elem(&qp_leases, key);
}

/* `tail` is a datagram's last eight bytes. In QUIC they are of its authentication tag. */
static __always_inline __u64 fingerprint(__u64 tail, __u8 traffic_class)
{
	return tail ^ (traffic_class & ECN_MASK);
}

static __always_inline void note_pass(struct qp_lease *lease, __u64 now, __u64 fingerprint)
{
	__u64 *last_pass = only_entry(&qp_last_pass);

	/* The clock is coarse, so CPUs seldom write this. */
	if (last_pass && *last_pass < now)
		*last_pass = now;
	lease->passed++;
	lease->passed_at = now;
	lease->last_passed = fingerprint;
	lease->unmarked = -1;
}

/* If not, the filter has nothing to count. That saves 1% of the receiving core while the program
 * is off a veth. */
static __always_inline bool may_any_be_under_way(void)
{
	const __u64 *last_pass = only_entry(&qp_last_pass);

	return last_pass && bpf_ktime_get_coarse_ns() < *last_pass + LONGEST_WAY_NS;
}

static __always_inline bool is_one_under_way(const struct qp_lease *lease)
{
	return lease->last_passed != lease->last_arrived;
}

/* For a leased flow: QUIC drops a request that overtakes its handshake. */
static __always_inline bool must_follow(const struct qp_lease *lease, __u64 now)
{
	return is_one_under_way(lease) && now - lease->passed_at < LONGEST_FOLLOWING_NS;
}

static __always_inline void note_arrival(struct qp_lease *lease, __u32 datagrams, __u64 fingerprint)
{
	lease->arrived += datagrams;
	barrier();
	lease->last_arrived = fingerprint;
}

static __always_inline bool is_current(const struct qp_config *config, const struct qp_lease *lease,
                                       __u64 now)
{
	return now < lease->until && lease->redirected < lease->allowance &&
	       lease->epoch == config->epoch;
}

static __always_inline bool is_for_link(const struct qp_lease *lease, const struct link *link)
{
	return !((lease->link[0] ^ link->words[0]) | (lease->link[1] ^ link->words[1]) |
	         (lease->link[2] ^ link->words[2]));
}

/* What was seen under other rules, or on another link, proves nothing. */
static __always_inline void start_over(const struct qp_config *config, struct qp_lease *lease,
                                       const struct link *link)
{
	lease->allowance = 0;
	lease->link[0] = link->words[0];
	lease->link[1] = link->words[1];
	lease->link[2] = link->words[2];
	lease->queue = 0;
	lease->passed = 0;
	lease->state = QP_UNCONFIRMED;
	lease->epoch = config->epoch;
	if (lease->run != config->term)
		lease->run = config->term / QP_FIRST_RUN;
}

static __always_inline void start_run(struct qp_lease *lease, __u64 start)
{
	lease->state = QP_OBSERVED;
	lease->run_start = start;
	lease->passed = lease->arrived = 0;
}

/* A renewal is due to end soon after its term began, so a sparse flow needs only one frame. */
static __always_inline __u64 start_of_renewal(const struct qp_lease *lease, __u64 now)
{
	__u64 earliest = now - lease->run + lease->run / 10;

	return lease->until > earliest ? lease->until : earliest;
}

/* A run takes longer while it lacks frames. A renewal wants its share of the last lease's. */
static __always_inline bool is_run_over(const struct qp_config *config,
                                        const struct qp_lease *lease, __u64 now)
{
	__u64 len = lease->run;

	if (len != config->term / QP_RENEWAL_RUN) {
		if (lease->passed < QP_FIRST_PACKETS)
			len = config->term;
	} else if (lease->passed < lease->redirected / QP_RENEWAL_RUN) {
		len += config->term / QP_FIRST_RUN;
	}
	return now >= lease->run_start + len;
}

/* For a frame of a flow without a current lease. Returns whether that has changed. */
static __always_inline bool review(const struct qp_config *config, struct qp_lease *lease,
                                   const struct link *link, __u64 now)
{
	if (lease->epoch != config->epoch || !is_for_link(lease, link)) {
		start_over(config, lease, link);
		return false;
	}
	/* Until the latest frame has arrived, the counts tell nothing. */
	if (is_one_under_way(lease))
		return false;
	barrier();
	if (lease->state != QP_OBSERVED) {
		bool is_due = lease->state == QP_LEASED && now >= lease->until &&
		              lease->passed_at < lease->until;

		start_run(lease, is_due ? start_of_renewal(lease, now) : now);
		return false;
	}
	if (lease->passed != lease->arrived) {
		lease->run = config->term;
		start_run(lease, now);
		return false;
	}

	__u64 elapsed = (lease->passed_at + config->term - config->term_phase) % config->term;
	__u64 until = lease->passed_at - elapsed + config->term;

	if (!is_run_over(config, lease, now) || now >= until)
		return false;

	__u64 observed = lease->passed_at - lease->run_start;
	__u64 allowance = lease->passed * config->term * QP_HEADROOM /
	                  (observed > lease->run ? observed : lease->run);

	if (until != lease->until)
		lease->redirected = 0;
	if (allowance <= lease->redirected)
		return false;
	lease->state = QP_LEASED;
	lease->run = config->term / QP_RENEWAL_RUN;
	lease->allowance = allowance;
	lease->until = until;
	return true;
}
