/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* Notes what the watchdog needs to tell that the NIC cuts packets short, the host's own too. */
#pragma once

#include "maps.h"

/* A NIC's buffers come in steps of this size, and some start with a time stamp. */
#define BUFFER_STEP 128
#define TIME_STAMP_LEN 16
#define SHORTEST_BUFFER 512

/* `claimed_len` is what the frame's length should be by its IP header. */
static __always_inline void note_length(__u32 len, __u32 claimed_len)
{
	if (len < SHORTEST_BUFFER)
		return;

	struct qp_lengths *lengths = only_entry(&qp_lengths);

	if (!lengths)
		return;
	if (len >= claimed_len) {
		if (len > lengths->longest_whole)
			lengths->longest_whole = len;
	} else if (len % BUFFER_STEP == 0 || (len + TIME_STAMP_LEN) % BUFFER_STEP == 0) {
		lengths->cut_at = len;
		lengths->cut++;
	}
}
