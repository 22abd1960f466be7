/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* From the first bytes of a QUIC packet to a worker. The library decodes IDs the same way. */
#pragma once

#include <stdbool.h>

#include "layout.h"
#include "siphash.h"

/* RFC 8999: the only parts of a header that are the same in every version of QUIC. */
#define QUIC_LONG_HEADER 0x80
#define QUIC_LONG_ID_LEN_AT 5
#define QUIC_LONG_ID_AT 6
#define QUIC_SHORT_ID_AT 1

/* RFC 9000: the type of a long header is zero for an Initial, and the least lengths. */
#define QUIC_LONG_TYPE 0x30
#define QUIC_LEAST_INITIAL 1200
#define QUIC_LEAST_PACKET 21

/* Every packet that a server can act on is longer than this. */
#define QUIC_HEAD_LEN (QUIC_LONG_ID_AT + QP_CID_LEN)
#define QUIC_HEAD_WORDS ((QUIC_HEAD_LEN + 7) / 8)

enum claim_kind {
	/* The ID is ours, and `value` is its worker. */
	CLAIM_WORKER,
	/* An older process issued it, and `value` is its worker there. */
	CLAIM_OLDER_PROCESS,
	/* In these three, `value` is a keyed hash of the ID. */
	CLAIM_FIRST_PACKET,
	CLAIM_UNKNOWN_ID,
	/* A process issued it that has ended. */
	CLAIM_DEAD_ID,
	CLAIM_NO_ID,
};

struct claim {
	enum claim_kind kind;
	__u32 value;
	/* More bits of that hash. */
	__u32 mask;
};

static __always_inline bool is_ours(struct claim claim)
{
	return claim.kind == CLAIM_WORKER || claim.kind == CLAIM_OLDER_PROCESS;
}

/* Byte by byte, because an ID is not aligned. */
static __always_inline __u32 load_le32(const __u8 *at)
{
	return at[0] | at[1] << 8 | at[2] << 16 | (__u32)at[3] << 24;
}

static __always_inline __u64 load_le64(const __u8 *at)
{
	return load_le32(at) | (__u64)load_le32(at + 4) << 32;
}

struct id {
	__u64 prefix;
	__u32 tag;
	__u32 len;
	bool is_long;
};

static __always_inline struct id load_id(const __u8 *at, __u32 len, bool is_long)
{
	struct id id = {load_le64(at), load_le32(at + QP_CID_PREFIX_LEN), len, is_long};

	/* Keeps the compiler from merging two calls into one with a variable offset, which
	 * Linux 6.1 refuses without CAP_PERFMON. */
	barrier_var(id.prefix);
	barrier_var(id.tag);
	return id;
}

/* `head` has QUIC_HEAD_LEN bytes. The fixed bit is not checked: it may be greased (RFC 9287). */
static __always_inline struct id read_id(const __u8 *head)
{
	if (head[0] & QUIC_LONG_HEADER)
		return load_id(head + QUIC_LONG_ID_AT, head[QUIC_LONG_ID_LEN_AT], true);
	return load_id(head + QUIC_SHORT_ID_AT, QP_CID_LEN, false);
}

static __always_inline struct claim read_claim(const struct qp_config *config, struct id id)
{
	/* A client's first ID has at least eight bytes (RFC 9000 section 7.2). */
	if (id.len < QP_CID_PREFIX_LEN)
		return (struct claim){CLAIM_NO_ID, 0, 0};

	__u64 hash = siphash_word(config->cid_key, id.prefix);
	__u32 tag = id.tag ^ (__u32)hash;
	__u32 lane = tag & ((1 << QP_LANE_BITS) - 1), generation = tag >> QP_LANE_BITS;
	struct claim foreign = {id.is_long ? CLAIM_FIRST_PACKET : CLAIM_UNKNOWN_ID, hash >> 32,
	                        hash};

	if (id.len != QP_CID_LEN || generation >> QP_GENERATION_BITS)
		return foreign;

	bool is_own = generation == config->generation;

	if (!is_own && !(config->elders >> generation & 1))
		return id.is_long ? foreign : (struct claim){CLAIM_DEAD_ID, foreign.value, 0};
	if (lane >= config->lanes)
		return foreign;
	return (struct claim){is_own ? CLAIM_WORKER : CLAIM_OLDER_PROCESS, lane % config->workers,
	                      0};
}
