/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Rations the packets that have none of our IDs, since each costs a worker microseconds.
 *
 * A budget is the time up to which its packets are paid for. CPUs share it without a lock: a race
 * lets one packet more through, and a refusal writes nothing.
 */
#pragma once

#include "cid.h"
#include "headers.h"
#include "maps.h"

#define HASHED_BUDGETS 4096
#define SEEN_BITS 19
/* What a client that has heard us earns back, in packets. */
#define REFUND 4
/* Repeats and resets are seldom junk, so their budgets are this many times larger. */
#define LENIENCE 8
/* How often one refused Initial may come back. */
#define REPEAT_INTERVAL_NS 100000000
#define REPEAT_BURST 4

enum budget {
	BUDGET_INITIAL,
	BUDGET_REPEAT,
	BUDGET_EARLY,
	BUDGET_UNKNOWN_ID,
	BUDGET_RESET,
	BUDGETS,
};

/* After the budgets come each one's shares by source, and then those of single Initials. */
#define SLOTS_BY_INITIAL (BUDGETS + BUDGETS * HASHED_BUDGETS)
#define BUDGET_SLOTS (SLOTS_BY_INITIAL + HASHED_BUDGETS)

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, BUDGET_SLOTS);
	__type(key, __u32);
	__type(value, __u64);
} qp_budgets SEC(".maps");

/* Each word has the 16-bit marks of the last four refused or rewarded IDs that hash to it. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1 << SEEN_BITS);
	__type(key, __u32);
	__type(value, __u64);
} qp_seen SEC(".maps");

struct bill {
	const struct address *source;
	__u64 packets;
	__u64 now;
};

static __always_inline bool has_credit(__u32 slot, __u64 now, __u64 allowance)
{
	const __u64 *paid_until = lookup_number(&qp_budgets, slot);

	return paid_until && *paid_until < now + allowance;
}

static __always_inline bool spend(__u32 slot, __u64 now, __u64 cost, __u64 allowance)
{
	__u64 *paid_until = lookup_number(&qp_budgets, slot);

	if (!paid_until || *paid_until >= now + allowance)
		return false;
	*paid_until = (*paid_until > now ? *paid_until : now) + cost;
	return true;
}

static __always_inline void give_back(__u32 slot, __u64 amount)
{
	__u64 *paid_until = lookup_number(&qp_budgets, slot);
	__u64 before = paid_until ? *paid_until : 0;

	if (paid_until && before > amount)
		*paid_until = before - amount;
}

/* Not inlined, to keep the socket filter small. */
static __noinline __u32 hash_word(const struct qp_config *config, __u64 word)
{
	return siphash_word(config->cid_key, word);
}

/* By IPv4 address, or by /64. */
static __always_inline __u32 hash_source(const struct qp_config *config, const struct address *ip)
{
	return hash_word(config, is_mapped(ip) ? second_half(ip) : first_half(ip));
}

static __always_inline __u32 share_of(enum budget budget, __u32 source_hash)
{
	return BUDGETS + budget * HASHED_BUDGETS + source_hash % HASHED_BUDGETS;
}

/* Takes two hashes of an ID, and notes it if it is new. */
static __always_inline bool was_seen(__u32 place, __u32 hash)
{
	__u64 *marks = lookup_number(&qp_seen, place >> (32 - SEEN_BITS));
	__u64 mark = (hash & 0xffff) | 1;

	if (!marks)
		return false;

	__u64 word = *marks;

	if ((word & 0xffff) == mark || (word >> 16 & 0xffff) == mark ||
	    (word >> 32 & 0xffff) == mark || word >> 48 == mark)
		return true;
	*marks = word << 16 | mark;
	return false;
}

/* One source gets half of a budget at most. */
static __always_inline bool admit(const struct qp_config *config, enum budget budget,
                                  struct bill bill)
{
	bool is_lenient = budget == BUDGET_REPEAT || budget == BUDGET_RESET;
	bool is_handshake = budget != BUDGET_UNKNOWN_ID && budget != BUDGET_RESET;
	__u64 interval = config->junk_interval / (is_lenient ? LENIENCE : 1);
	__u64 burst = is_handshake ? (__u64)config->workers * QP_HANDSHAKE_BURST : QP_JUNK_BURST;
	__u64 cost = interval * bill.packets, allowance = interval * burst;

	return has_credit(budget, bill.now, allowance) &&
	       spend(share_of(budget, hash_source(config, bill.source)), bill.now, 2 * cost,
	             allowance) &&
	       spend(budget, bill.now, cost, allowance);
}

/* A real client sends a refused Initial again, and random junk never does. */
static __always_inline bool admit_initial(const struct qp_config *config, struct bill bill,
                                          struct claim claim)
{
	if (admit(config, BUDGET_INITIAL, bill))
		return true;
	return was_seen(claim.value, claim.mask) &&
	       spend(SLOTS_BY_INITIAL + claim.value % HASHED_BUDGETS, bill.now,
	             REPEAT_INTERVAL_NS * bill.packets, REPEAT_INTERVAL_NS * REPEAT_BURST) &&
	       admit(config, BUDGET_REPEAT, bill);
}

/* Real handshakes pay for themselves, so the budgets limit junk and not the rate of clients. */
static __always_inline void reward_handshake(const struct qp_config *config,
                                             const struct address *source, struct id id)
{
	/* An ID stays valid for as long as the process runs, and must not earn for ever. */
	if (was_seen(id.tag, id.prefix >> 32))
		return;

	__u64 amount = REFUND * config->junk_interval;
	__u32 source_hash = hash_source(config, source);

	give_back(BUDGET_INITIAL, amount);
	give_back(BUDGET_EARLY, amount);
	give_back(share_of(BUDGET_INITIAL, source_hash), 2 * amount);
	give_back(share_of(BUDGET_EARLY, source_hash), 2 * amount);
}
