/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Gives a new connection to a worker that reads its queue. The SO_REUSEPORT program chooses the
 * worker, and only XDP knows the queue, so XDP leaves a note. A note that is lost costs only speed.
 */
#pragma once

#include "cid.h"
#include "maps.h"

#define HOME_BITS 14
#define GROUP_BITS 12
#define GROUP_MASK ((1 << GROUP_BITS) - 1)
#define NOTE_MASK ((1 << 2 * GROUP_BITS) - 1)

/* By a hash of a first packet's ID: most of that ID, how many groups of workers read its NIC, and
 * which of them reads its queue. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1 << HOME_BITS);
	__type(key, __u32);
	__type(value, __u64);
} qp_homes SEC(".maps");

static __always_inline __u64 *home_of(struct id id)
{
	return lookup_number(&qp_homes, id.prefix * FIBONACCI >> (64 - HOME_BITS));
}

static __always_inline void note_queue(struct id id, const struct qp_slots *slots)
{
	__u64 *home = home_of(id);

	if (home)
		*home = (id.prefix & ~(__u64)NOTE_MASK) | slots->groups << GROUP_BITS |
		        slots->position % slots->groups;
}

/*
 * The nearest worker that reads the packet's queue. With 4 queues and 2 workers, each worker reads
 * two queues. With 2 queues and 4 workers, two workers share each queue. The library binds its
 * sockets by the same rule, and `topology.rs` has the twin of this function.
 */
static __always_inline __u32 move_to_queue(const struct qp_config *config, __u32 worker,
                                           struct id id)
{
	const __u64 *home = home_of(id);
	__u64 note = home ? *home : 0;
	__u32 groups = note >> GROUP_BITS & GROUP_MASK;

	if ((note ^ id.prefix) > NOTE_MASK || !groups)
		return worker;
	worker += (note & GROUP_MASK) - worker % groups;
	return worker < config->workers ? worker : worker - groups;
}
