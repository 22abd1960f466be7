/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* The maps. The loader sets the sizes that depend on workers and queues. */
#pragma once

#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

#include "layout.h"
#include "stack.h"

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct qp_config);
} qp_config SEC(".maps");

/* By each of our ports, how many listeners, client ports and seats have it. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u32);
} qp_listeners SEC(".maps");

/* The busy flows. Workers add and remove them, and the programs grant and renew their leases. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 1);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, struct qp_flow);
	__type(value, struct qp_lease);
} qp_leases SEC(".maps");

/* 1 for a prefix whose packets are let in, and 0 for one that is denied. The longest decides. */
struct {
	__uint(type, BPF_MAP_TYPE_LPM_TRIE);
	/* New rules are added before the old ones go. */
	__uint(max_entries, 2 * (QP_MAX_RULES + 2));
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, struct qp_prefix);
	__type(value, __u32);
} qp_sources SEC(".maps");

/* The receive queues that have sockets. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 1);
	__type(key, struct qp_queue);
	__type(value, struct qp_slots);
} qp_queues SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_XSKMAP);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u32);
} qp_xsks SEC(".maps");

/* For people only: bpftool cannot show the values of qp_xsks. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 1);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, __u32);
	__type(value, struct qp_binding);
} qp_workers SEC(".maps");

/* Slot listener * workers + worker. */
struct {
	__uint(type, BPF_MAP_TYPE_REUSEPORT_SOCKARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u32);
} qp_sockets SEC(".maps");

/* By a socket's cookie, how often the filter has dropped something for it. */
struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_HASH);
	__uint(max_entries, 1);
	__type(key, __u64);
	__type(value, __u64);
} qp_shed SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct qp_steered);
} qp_steered SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct qp_stats);
} qp_stats SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct qp_lengths);
} qp_lengths SEC(".maps");

static __always_inline void *only_entry(void *map)
{
	return lookup_number(map, 0);
}

static __always_inline void count(__u64 *counter)
{
	/* Merged into one increment at a variable offset, these would need CAP_PERFMON on
	 * Linux 6.1. */
	barrier_var(counter);
	++*counter;
}

static __always_inline void count_steered_to_xsk(__u32 worker)
{
	struct qp_steered *steered = lookup_number(&qp_steered, worker);

	if (steered)
		steered->to_xsk++;
}

/* Evaluates to the verdict, so that no branch can return without naming its counter. */
#define OUTCOME(counter, verdict) (count(&(counter)), (verdict))
