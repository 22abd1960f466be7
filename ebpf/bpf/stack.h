/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Map keys, written to the stack in whole words. Without CAP_PERFMON, the verifier of Linux 6.1
 * takes a narrow store to a word that is in use for an attack on a spilled pointer.
 */
#pragma once

#include <linux/types.h>
#include <bpf/bpf_helpers.h>

/* 2^64 over the golden ratio, for quick hashes. */
#define FIBONACCI 0x9e3779b97f4a7c15

/* The word that has these two halves in memory, in this order. */
static __always_inline __u64 word_of(__u32 first, __u32 second)
{
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
	__u64 word = first | (__u64)second << 32;
#else
	__u64 word = second | (__u64)first << 32;
#endif

	/* Or else the compiler would store the halves after all. */
	barrier_var(word);
	return word;
}

static __always_inline void *lookup_number(void *map, __u32 number)
{
	__u64 key = word_of(number, 0);

	return bpf_map_lookup_elem(map, &key);
}
